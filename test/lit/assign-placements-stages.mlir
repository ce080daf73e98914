// RUN: placedc-opt --assign-placements %s | FileCheck %s

// CHECK-DAG: #[[P0:p[0-9]*]] = #placed.placement<cpu, [0]>
// CHECK-DAG: #[[P1:p[0-9]*]] = #placed.placement<cpu, [1]>
// CHECK-DAG: #[[P2:p[0-9]*]] = #placed.placement<cpu, [2, 3]>
#p0 = #placed.placement<cpu, [0]>
#p1 = #placed.placement<cpu, [1]>
#p2 = #placed.placement<cpu, [2, 3]>
!t = tensor<4xf32>

// An op that no stage claims joins the latest among its operands', and a value that skips a stage goes straight there.
// CHECK-LABEL: @skip
// CHECK: %[[A:.*]] = placed.elementwise exp %arg0 : tensor<4xf32, #[[P0]]>
// CHECK: placed.to_global %[[A]] {placement = #[[P1]]}
// CHECK: %[[C:.*]] = placed.elementwise neg {{.*}} -> tensor<4xf32, #[[P2]]>
// CHECK: %[[SKIPPED:.*]] = placed.to_global %[[A]] {placement = #[[P2]]}
// CHECK: placed.elementwise add %[[SKIPPED]], %[[C]] {{.*}} -> tensor<4xf32, #[[P2]]>
func.func @skip(%x: !t) -> !t {
  %a = placed.elementwise exp %x {placed.stage = 0, placed.placement = #p0} : !t -> !t
  %b = placed.elementwise tanh %a {placed.stage = 1, placed.placement = #p1} : !t -> !t
  %c = placed.elementwise neg %b {placed.stage = 2, placed.placement = #p2} : !t -> !t
  %d = placed.elementwise add %a, %c : !t, !t -> !t
  return %d : !t
}

// A tied weight, and what is computed from it alone, is made on both stages. Only the activation moves.
// CHECK-LABEL: @tied
// CHECK-DAG: placed.parameter "w" : tensor<4xf32, #[[P0]]>
// CHECK-DAG: placed.parameter "w" : tensor<4xf32, #[[P1]]>
// CHECK-NOT: placed.to_global
// CHECK: %[[A:.*]] = placed.elementwise mul %arg0
// CHECK-NEXT: placed.to_global %[[A]]
// CHECK-NOT: placed.to_global
func.func @tied(%x: !t) -> !t {
  %w = placed.parameter "w" : !t
  %e = placed.elementwise exp %w {placed.stage = 0, placed.placement = #p0} : !t -> !t
  %a = placed.elementwise mul %x, %e {placed.stage = 0, placed.placement = #p0} : !t, !t -> !t
  %b = placed.elementwise add %a, %e {placed.stage = 1, placed.placement = #p1} : !t, !t -> !t
  return %b : !t
}
