// RUN: placedc-opt --simplify %s | FileCheck %s

// CHECK-LABEL: @transposes_cancel
// CHECK-NEXT: %[[Y:.*]] = placed.elementwise exp %arg0
// CHECK-NEXT: return %[[Y]]
func.func @transposes_cancel(%x: tensor<2x3x4xf32>) -> tensor<2x3x4xf32> {
  %0 = placed.transpose %x [2, 0, 1] : tensor<2x3x4xf32> -> tensor<4x2x3xf32>
  %1 = placed.elementwise exp %0 : tensor<4x2x3xf32> -> tensor<4x2x3xf32>
  %2 = placed.transpose %1 [1, 2, 0] : tensor<4x2x3xf32> -> tensor<2x3x4xf32>
  return %2 : tensor<2x3x4xf32>
}
