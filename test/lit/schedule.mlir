// RUN: placedc-opt --assign-placements --split-microbatches --microbatches 3 --schedule %s | FileCheck %s

// Each piece is sent as soon as it is made, and the first stage goes on to the next. The second stage makes its own
// constant when the first piece arrives.
// CHECK-LABEL: @waves
// CHECK: %[[A0:.*]] = placed.elementwise exp
// CHECK-NEXT: %[[M0:.*]] = placed.to_global %[[A0]]
// CHECK-DAG: placed.parameter "w"
// CHECK-DAG: %[[A1:.*]] = placed.elementwise exp
// CHECK-DAG: placed.elementwise mul %[[M0]]
// CHECK: %[[M1:.*]] = placed.to_global %[[A1]]
// CHECK-DAG: %[[A2:.*]] = placed.elementwise exp
// CHECK-DAG: placed.elementwise mul %[[M1]]
// CHECK: %[[M2:.*]] = placed.to_global %[[A2]]
// CHECK: placed.elementwise mul %[[M2]]
// CHECK-NEXT: placed.concat
#first = #placed.placement<cpu, [0]>
#second = #placed.placement<cpu, [1]>
!t = tensor<3x4xf32>
func.func @waves(%x: !t) -> !t {
  %w = placed.parameter "w" : tensor<4xf32>
  %rows = placed.broadcast %w [1] : tensor<4xf32> -> !t
  %a = placed.elementwise exp %x {placed.stage = 0, placed.placement = #first} : !t -> !t
  %b = placed.elementwise mul %a, %rows {placed.stage = 1, placed.placement = #second} : !t, !t -> !t
  return %b : !t
}
