// RUN: placedc-opt --recompute %s | FileCheck %s

// The gradient reads a second exp, of a barrier. The tanh, which it does not read, is not repeated.
// CHECK-LABEL: @step
// CHECK: placed.elementwise exp %arg0
// CHECK-NEXT: %[[Y:.*]] = placed.elementwise tanh
// CHECK-NEXT: %[[X:.*]] = placed.barrier %arg0
// CHECK-NEXT: %[[AGAIN:.*]] = placed.elementwise exp %[[X]] {placed.task = "backward"
// CHECK-NEXT: placed.elementwise mul %arg1, %[[AGAIN]]
!t = tensor<4xf32>
func.func @step(%x: !t, %g: !t) -> (!t, !t) attributes {placed.schedule = "1f1b"} {
  %a = placed.elementwise exp %x {placed.task = "forward", placed.task_stage = 0, placed.region = 1} : !t -> !t
  %y = placed.elementwise tanh %a {placed.task = "forward", placed.task_stage = 0, placed.region = 1} : !t -> !t
  %d = placed.elementwise mul %g, %a {placed.task = "backward", placed.task_stage = 0, placed.region = 1} : !t, !t -> !t
  return %y, %d : !t, !t
}
