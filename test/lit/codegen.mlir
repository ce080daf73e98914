// RUN: placedc-opt --pipeline --codegen --cpu x86-64-v4 %s | FileCheck %s -D#LANES=16
// RUN: placedc-opt --pipeline --codegen --cpu neoverse-n1 %s | FileCheck %s -D#LANES=4

// Both entries share one kernel. It takes four of the target's vectors at a time, and one whole one for the rest.
// CHECK: func.func @rows_0
// CHECK: scf.for
// CHECK: arith.mulf {{.*}} : vector<[[#mul(LANES, 4)]]xf32>
// CHECK: arith.mulf {{.*}} : vector<[[#LANES]]xf32>
// CHECK-NOT: func.func
!t = tensor<1027xf32>
func.func @square(%x: !t) -> !t {
  %0 = placed.elementwise mul %x, %x : !t, !t -> !t
  return %0 : !t
}
func.func @again(%x: !t) -> !t {
  %0 = placed.elementwise mul %x, %x : !t, !t -> !t
  return %0 : !t
}
