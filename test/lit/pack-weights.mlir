// RUN: placedc-opt --pack-weights --cpu x86-64-v3 %s | FileCheck %s

// The weight is stored once, in panels, and its other user reads it through views.
// CHECK-LABEL: @tied
// CHECK: %[[W:.*]] = placed.parameter "w" {packing = {{.*}}} : tensor<2x5x16xf32>
// CHECK-NOT: placed.parameter
// CHECK: placed.reshape %[[W]]
// CHECK: placed.packed_matmul %arg0, %[[W]]
// CHECK: placed.gather
func.func @tied(%x: tensor<3x5xf32>, %i: tensor<3xi64>) -> (tensor<3x32xf32>, tensor<3x5xf32>)
    attributes {placed.device = "cpu"} {
  %w = placed.parameter "w" : tensor<32x5xf32>
  %0 = placed.transpose %w [1, 0] : tensor<32x5xf32> -> tensor<5x32xf32>
  %1 = placed.matmul %x, %0 : tensor<3x5xf32>, tensor<5x32xf32> -> tensor<3x32xf32>
  %2 = placed.gather %w[%i] batch 0 : tensor<32x5xf32>, tensor<3xi64> -> tensor<3x5xf32>
  return %1, %2 : tensor<3x32xf32>, tensor<3x5xf32>
}

// CHECK-LABEL: @activations
// CHECK: placed.concat %arg0, {{.*}} -> tensor<5x8xf32>
// CHECK: placed.packed_matmul %arg0, {{.*}} tensor<1x5x8xf32>
func.func @activations(%x: tensor<5x5xf32>) -> tensor<5x5xf32> attributes {placed.device = "cpu"} {
  %0 = placed.matmul %x, %x : tensor<5x5xf32>, tensor<5x5xf32> -> tensor<5x5xf32>
  return %0 : tensor<5x5xf32>
}
