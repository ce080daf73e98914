// RUN: placedc-opt --fuse --fuse-horizontally %s | FileCheck %s

// The first kernel waits past the scan for the others. The last needs one of them.
// CHECK-LABEL: @levels
// CHECK-NEXT: placed.kernel scan
// CHECK: placed.kernel combo({{.*}} -> (tensor<8xf32>, tensor<5xf32>)
// CHECK: placed.elementwise sin
// CHECK: placed.elementwise cos
// CHECK: placed.kernel rows
// CHECK: placed.elementwise tan
!a = tensor<8xf32>
!b = tensor<5xf32>
func.func @levels(%x: !a, %y: !b) -> (!a, !b, !b) attributes {placed.device = "cuda"} {
  %0 = placed.elementwise sin %x : !a -> !a
  %sums = placed.scan sum %y : !b -> !b
  %1 = placed.elementwise cos %sums : !b -> !b
  %2 = placed.elementwise tan %1 : !b -> !b
  return %0, %1, %2 : !a, !b, !b
}
