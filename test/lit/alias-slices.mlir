// RUN: placedc-opt --fuse --alias-slices %s | FileCheck %s

// The keys are one run of their tensor. The values are not, and the kernel still finds them.
// CHECK-LABEL: @attend
// CHECK: %[[KEYS:.*]] = placed.alias %arg1 start 48
// CHECK: placed.kernel attention({{.*}}%[[KEYS]]
// CHECK-NOT: dim 0
// CHECK: placed.slice {{.*}} dim 3 start 4
// CHECK-NOT: dim 0
// CHECK: placed.attention
!t = tensor<1x6x1x4xf32>
func.func @attend(%q: !t, %keys: tensor<3x6x1x4xf32>, %values: tensor<1x6x1x8xf32>) -> !t {
  %k = placed.slice %keys dim 0 start 2 step 1 : tensor<3x6x1x4xf32> -> !t
  %v = placed.slice %values dim 3 start 4 step 1 : tensor<1x6x1x8xf32> -> !t
  %y = placed.attention %q, %k, %v {scale = 1.0 : f64} : !t, !t, !t -> !t
  return %y : !t
}
