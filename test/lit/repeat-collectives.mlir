// RUN: placedc-opt --repeat-collectives %s | FileCheck %s

// CHECK-LABEL: @gathers
// CHECK: %[[FIRST:.*]] = placed.barrier %arg0 id 0
// CHECK-NEXT: placed.to_global %[[FIRST]]
// CHECK-NEXT: elementwise exp
// CHECK-NEXT: %[[SECOND:.*]] = placed.barrier %arg0 id 1
// CHECK-NEXT: placed.to_global %[[SECOND]]
// CHECK-NEXT: elementwise mul
!t = tensor<4xf32, #placed.placement<cpu, [0, 1]>>
func.func @gathers(%shard: !t) -> !t attributes {placed.schedule = "1f1b"} {
  %w = placed.to_global %shard {sbp = #placed.sbp<[B]>, placed.gathers} : !t to !t
  %a = placed.elementwise exp %w {placed.task = "forward", placed.task_stage = 0} : !t -> !t
  %b = placed.elementwise mul %a, %w {placed.task = "backward", placed.task_stage = 0} : !t, !t -> !t
  return %b : !t
}

// CHECK-LABEL: @scatters
// CHECK: %[[A:.*]] = placed.to_global
// CHECK-NEXT: %[[B:.*]] = placed.to_global
// CHECK-NEXT: %[[SUM:.*]] = placed.elementwise add %[[A]], %[[B]]
// CHECK-NEXT: return %[[SUM]]
func.func @scatters(%x: !t, %y: !t) -> !t attributes {placed.schedule = "1f1b"} {
  %a = placed.elementwise neg %x {placed.microbatch = 0} : !t -> !t
  %b = placed.elementwise neg %y {placed.microbatch = 1} : !t -> !t
  %sum = placed.elementwise add %a, %b {placed.microbatch = 1} : !t, !t -> !t
  %g = placed.to_global %sum {sbp = #placed.sbp<[S(0)]>, placed.scatters} : !t to !t
  return %g : !t
}
