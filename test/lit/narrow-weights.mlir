// RUN: placedc-opt --narrow-weights --precision bf16 %s | FileCheck %s --check-prefixes CHECK,BF16
// RUN: placedc-opt --narrow-weights --precision int8 %s | FileCheck %s --check-prefixes CHECK,INT8
// RUN: placedc-opt --narrow-weights %s | FileCheck %s --check-prefix AS-IS

// The weight of a matmul is narrowed, through its views. The bias is not. A scale is for each column of the product.
// BF16: placed.encodings = {w = ["bf16", 0, "float32"]}
// INT8: placed.encodings = {w = ["int8", 0, "float32"]}
// BF16: placed.parameter "w" : tensor<5x3xbf16>
// INT8: placed.parameter "w" : tensor<5x3xi8>
// INT8: placed.parameter "w:scale" : tensor<5xf32>
// CHECK: placed.parameter "b" : tensor<2x5xf32>
// BF16: placed.matmul {{.*}} : tensor<2x3xbf16>, tensor<3x5xbf16>
// INT8: %[[Y:.*]] = placed.matmul %arg0, {{.*}} : tensor<2x3xf32>, tensor<3x5xf32>
// INT8: placed.elementwise mul %[[Y]]
// CHECK: placed.elementwise add {{.*}} -> tensor<2x5xf32>
// AS-IS-NOT: placed.encodings
// AS-IS: placed.parameter "w" : tensor<5x3xf32>
!y = tensor<2x5xf32>
func.func @linear(%x: tensor<2x3xf32>) -> !y {
  %w = placed.parameter "w" : tensor<5x3xf32>
  %b = placed.parameter "b" : !y
  %0 = placed.transpose %w [1, 0] : tensor<5x3xf32> -> tensor<3x5xf32>
  %1 = placed.matmul %x, %0 : tensor<2x3xf32>, tensor<3x5xf32> -> !y
  %2 = placed.elementwise add %1, %b : !y, !y -> !y
  return %2 : !y
}
