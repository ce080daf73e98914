// RUN: placedc-opt --narrow-weights --precision int4 %s | FileCheck %s
// RUN: placedc-opt --narrow-weights --pack-weights --precision int4 --cpu x86-64-v4 %s | FileCheck %s --check-prefix CPU

// Two blocks of 9 words hold each row of 128 weights. A split's unit is counted in words too.
// CHECK: placed.encodings = {w = ["int4", 0, "float32", 1, array<i64: 4, 64, 0, 16, 0, 1>]}
// CHECK: %[[W:.*]] = placed.parameter "w" {{.*}}unit=9{{.*}} : tensor<5x18xi32>
// CHECK: placed.parameter "w:scale" : tensor<5xf32>
// CHECK: placed.dequantize %[[W]] dim 1 {{.*}} -> tensor<5x128xf32>
// CHECK: placed.matmul %arg0

// CPU: %[[W:.*]] = placed.parameter "w" {{.*}} : tensor<1x18x16xi32>
// CPU-NOT: placed.dequantize
// CPU: %[[X:.*]] = placed.quantize %arg0 group 64 span 64
// CPU: placed.packed_matmul %[[X]], %[[W]] {format =
func.func @linear(%x: tensor<3x128xf32>) -> tensor<3x5xf32> attributes {placed.device = "cpu"} {
  %w = placed.parameter "w" {sbp = #placed.sbp<[S(1, unit=32)]>} : tensor<5x128xf32>
  %0 = placed.transpose %w [1, 0] : tensor<5x128xf32> -> tensor<128x5xf32>
  %1 = placed.matmul %x, %0 : tensor<3x128xf32>, tensor<128x5xf32> -> tensor<3x5xf32>
  return %1 : tensor<3x5xf32>
}
