// RUN: placedc-opt --padding mask --pack-tokens --split-input-file --verify-diagnostics %s | FileCheck %s

// CHECK-LABEL: @product
// CHECK: placed.set_size "tokens[0:10]"
// CHECK: %[[ROWS:.*]] = placed.gather %arg0
// CHECK: placed.matmul {{.*}} -> tensor<1x?x3xf32, #placed.extents<["tokens[0:10]"]>>
// CHECK: placed.elementwise exp {{.*}} -> tensor<1x?x3xf32, #placed.extents<["tokens[0:10]"]>>
// CHECK: %[[WHOLE:.*]] = placed.gather {{.*}} -> tensor<2x5x3xf32>
// CHECK: return %[[WHOLE]]
func.func @product(%x: tensor<2x5x4xf32> {placed.input = "x"}, %mask: tensor<2x5xi64> {placed.input = "mask"})
    -> tensor<2x5x3xf32> {
  %w = placed.parameter "w" : tensor<4x3xf32>
  %h = placed.matmul %x, %w : tensor<2x5x4xf32>, tensor<4x3xf32> -> tensor<2x5x3xf32>
  %y = placed.elementwise exp %h : tensor<2x5x3xf32> -> tensor<2x5x3xf32>
  return %y : tensor<2x5x3xf32>
}

// -----

func.func @unmasked(%x: tensor<2x5x4xf32> {placed.input = "x"}, %mask: tensor<2x5xi64> {placed.input = "mask"})
    -> tensor<2x3xf32> {
  %w = placed.parameter "w" : tensor<4x3xf32>
  %h = placed.matmul %x, %w : tensor<2x5x4xf32>, tensor<4x3xf32> -> tensor<2x5x3xf32>
  // expected-error @below {{this reads the positions that `mask` marks as padding}}
  %y = placed.reduce sum %h over [1] : tensor<2x5x3xf32> -> tensor<2x3xf32>
  return %y : tensor<2x3xf32>
}
