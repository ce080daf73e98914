// RUN: placedc-opt --winograd --cpu x86-64-v3 %s | FileCheck %s

// CHECK-LABEL: @fixed_weight
// CHECK: placed.matmul {{.*}} : tensor<16x36x48xf32>, tensor<16x48x48xf32>
// CHECK: placed.repair_product
func.func @fixed_weight(%x: tensor<1x14x14x48xf32>) -> tensor<1x12x12x48xf32> attributes {placed.device = "cpu"} {
  %w = placed.parameter "w" : tensor<432x48xf32>
  %0 = placed.windows %x dim 1 stride 1 dilation 1 : tensor<1x14x14x48xf32> -> tensor<1x12x3x14x48xf32>
  %1 = placed.windows %0 dim 3 stride 1 dilation 1 : tensor<1x12x3x14x48xf32> -> tensor<1x12x3x12x3x48xf32>
  %2 = placed.transpose %1 [0, 1, 3, 2, 4, 5] : tensor<1x12x3x12x3x48xf32> -> tensor<1x12x12x3x3x48xf32>
  %3 = placed.reshape %2 : tensor<1x12x12x3x3x48xf32> -> tensor<1x12x12x432xf32>
  %4 = placed.matmul %3, %w : tensor<1x12x12x432xf32>, tensor<432x48xf32> -> tensor<1x12x12x48xf32>
  return %4 : tensor<1x12x12x48xf32>
}

// Its sums could not be folded.
// CHECK-LABEL: @changing_weight
// CHECK: placed.matmul {{.*}}, %arg1
func.func @changing_weight(%x: tensor<1x14x14x48xf32>, %w: tensor<432x48xf32>) -> tensor<1x12x12x48xf32>
    attributes {placed.device = "cpu"} {
  %0 = placed.windows %x dim 1 stride 1 dilation 1 : tensor<1x14x14x48xf32> -> tensor<1x12x3x14x48xf32>
  %1 = placed.windows %0 dim 3 stride 1 dilation 1 : tensor<1x12x3x14x48xf32> -> tensor<1x12x3x12x3x48xf32>
  %2 = placed.transpose %1 [0, 1, 3, 2, 4, 5] : tensor<1x12x3x12x3x48xf32> -> tensor<1x12x12x3x3x48xf32>
  %3 = placed.reshape %2 : tensor<1x12x12x3x3x48xf32> -> tensor<1x12x12x432xf32>
  %4 = placed.matmul %3, %w : tensor<1x12x12x432xf32>, tensor<432x48xf32> -> tensor<1x12x12x48xf32>
  return %4 : tensor<1x12x12x48xf32>
}
