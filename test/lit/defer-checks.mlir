// RUN: placedc-opt --fuse --defer-checks %s | FileCheck %s

// CHECK-LABEL: @gpu
// CHECK-NEXT: placed.kernel
// CHECK: placed.check %arg0, "first"
// CHECK-NEXT: placed.check %arg1, "second"
// CHECK-NEXT: return
!t = tensor<8xf32>
func.func @gpu(%a: tensor<i1>, %b: tensor<i1>, %x: !t) -> !t attributes {placed.device = "cuda"} {
  placed.check %a, "first" : tensor<i1>
  placed.check %b, "second" : tensor<i1>
  placed.check %a, "again" : tensor<i1>
  %0 = placed.scan sum %x : !t -> !t
  return %0 : !t
}

// CHECK-LABEL: @cpu
// CHECK-NEXT: placed.check
func.func @cpu(%a: tensor<i1>, %x: !t) -> !t attributes {placed.device = "cpu"} {
  placed.check %a, "first" : tensor<i1>
  %0 = placed.scan sum %x : !t -> !t
  return %0 : !t
}
