// RUN: placedc-opt --assign-placements --split-microbatches --microbatches 2 --schedule-training %s | FileCheck %s

// CHECK-LABEL: @one_forward_one_backward
// CHECK: elementwise exp
// CHECK-NEXT: elementwise sin
// CHECK: elementwise exp
// CHECK-NEXT: elementwise sin
!t = tensor<2x4xf32>
func.func @one_forward_one_backward(%x: !t) -> !t attributes {placed.schedule = "1f1b"} {
  %a = placed.elementwise exp %x {placed.task = "forward", placed.task_stage = 0} : !t -> !t
  %b = placed.elementwise sin %a {placed.task = "backward", placed.task_stage = 0} : !t -> !t
  return %b : !t
}

// CHECK-LABEL: @all_forwards_first
// CHECK: elementwise exp
// CHECK-NOT: elementwise sin
// CHECK: elementwise exp
// CHECK-COUNT-2: elementwise sin
func.func @all_forwards_first(%x: !t) -> !t attributes {placed.schedule = "gpipe"} {
  %a = placed.elementwise exp %x {placed.task = "forward", placed.task_stage = 0} : !t -> !t
  %b = placed.elementwise sin %a {placed.task = "backward", placed.task_stage = 0} : !t -> !t
  return %b : !t
}
