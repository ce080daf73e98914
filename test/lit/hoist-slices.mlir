// RUN: placedc-opt --hoist-slices %s | FileCheck %s

// CHECK-LABEL: @first_row
// CHECK: %[[ROW:.*]] = placed.slice %arg0
// CHECK-NEXT: placed.matmul %[[ROW]], %arg1 {{.*}} -> tensor<1x5xf32>
// CHECK-NEXT: %[[Y:.*]] = placed.elementwise tanh
// CHECK-NEXT: return %[[Y]]
func.func @first_row(%x: tensor<8x4xf32>, %w: tensor<4x5xf32>) -> tensor<1x5xf32> {
  %0 = placed.matmul %x, %w : tensor<8x4xf32>, tensor<4x5xf32> -> tensor<8x5xf32>
  %1 = placed.elementwise tanh %0 : tensor<8x5xf32> -> tensor<8x5xf32>
  %2 = placed.slice %1 dim 0 start 0 step 1 : tensor<8x5xf32> -> tensor<1x5xf32>
  return %2 : tensor<1x5xf32>
}

// CHECK-LABEL: @also_read_whole
// CHECK-NEXT: placed.elementwise tanh %arg0
// CHECK-NEXT: placed.slice
func.func @also_read_whole(%x: tensor<8x4xf32>) -> (tensor<1x4xf32>, tensor<8x4xf32>) {
  %0 = placed.elementwise tanh %x : tensor<8x4xf32> -> tensor<8x4xf32>
  %1 = placed.slice %0 dim 0 start 0 step 1 : tensor<8x4xf32> -> tensor<1x4xf32>
  return %1, %0 : tensor<1x4xf32>, tensor<8x4xf32>
}

// A row of the result is two rows of the operand.
// CHECK-LABEL: @merged
// CHECK-NEXT: placed.reshape %arg0
// CHECK-NEXT: placed.slice
func.func @merged(%x: tensor<8x4xf32>) -> tensor<1x8xf32> {
  %0 = placed.reshape %x : tensor<8x4xf32> -> tensor<4x8xf32>
  %1 = placed.slice %0 dim 0 start 1 step 1 : tensor<4x8xf32> -> tensor<1x8xf32>
  return %1 : tensor<1x8xf32>
}
