// RUN: placedc-opt --narrow-factors %s | FileCheck %s

!wide = tensor<8x8xf32>

// CHECK-LABEL: @both_narrow
// CHECK: %[[W:.*]] = placed.elementwise cast %arg1 : tensor<8x8xi8> -> tensor<8x8xf16>
// CHECK: placed.matmul %arg0, %[[W]] : tensor<8x8xf16>, tensor<8x8xf16> -> tensor<8x8xf32>
func.func @both_narrow(%x: tensor<8x8xf16>, %w: tensor<8x8xi8>) -> !wide attributes {placed.device = "cuda"} {
  %0 = placed.elementwise cast %x : tensor<8x8xf16> -> !wide
  %1 = placed.elementwise cast %w : tensor<8x8xi8> -> !wide
  %2 = placed.matmul %0, %1 : !wide, !wide -> !wide
  return %2 : !wide
}

// Neither type holds the other's values.
// CHECK-LABEL: @two_types
// CHECK: placed.matmul {{.*}} : tensor<8x8xf32>, tensor<8x8xf32>
func.func @two_types(%x: tensor<8x8xf16>, %w: tensor<8x8xbf16>) -> !wide attributes {placed.device = "cuda"} {
  %0 = placed.elementwise cast %x : tensor<8x8xf16> -> !wide
  %1 = placed.elementwise cast %w : tensor<8x8xbf16> -> !wide
  %2 = placed.matmul %0, %1 : !wide, !wide -> !wide
  return %2 : !wide
}
