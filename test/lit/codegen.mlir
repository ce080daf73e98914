// RUN: placedc-opt --pipeline --codegen --cpu x86-64-v4 %s | FileCheck %s -D#LANES=16
// RUN: placedc-opt --pipeline --codegen --cpu neoverse-n1 %s | FileCheck %s -D#LANES=4

// Both entries share one kernel. Its vectors are as wide as the target's, with a narrower one for the rest.
// CHECK: func.func @rows_0
// CHECK: scf.for
// CHECK: arith.mulf {{.*}} : vector<[[#LANES]]xf32>
// CHECK: arith.mulf {{.*}} : vector<3xf32>
// CHECK-NOT: func.func
!t = tensor<67xf32>
func.func @square(%x: !t) -> !t {
  %0 = placed.elementwise mul %x, %x : !t, !t -> !t
  return %0 : !t
}
func.func @again(%x: !t) -> !t {
  %0 = placed.elementwise mul %x, %x : !t, !t -> !t
  return %0 : !t
}
