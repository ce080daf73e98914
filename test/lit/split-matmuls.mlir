// RUN: placedc-opt --split-matmuls %s | FileCheck %s

// CHECK-LABEL: @deep
// CHECK: %[[PARTS:.*]] = placed.matmul {{.*}} -> tensor<{{[0-9]+}}x16x16xf32>
// CHECK: %[[SUM:.*]] = placed.reduce sum %[[PARTS]] over [0]
// CHECK: placed.elementwise cast %[[SUM]]
func.func @deep(%x: tensor<16x65536xbf16>, %w: tensor<65536x16xbf16>) -> tensor<16x16xbf16>
    attributes {placed.device = "cuda"} {
  %0 = placed.matmul %x, %w : tensor<16x65536xbf16>, tensor<65536x16xbf16> -> tensor<16x16xbf16>
  return %0 : tensor<16x16xbf16>
}

// CHECK-LABEL: @prime
// CHECK: placed.concat
// CHECK: placed.matmul {{.*}} -> tensor<{{[0-9]+}}x16x16xf32>
func.func @prime(%x: tensor<65537x16xf32>) -> tensor<16x16xf32> attributes {placed.device = "cuda"} {
  %0 = placed.transpose %x [1, 0] : tensor<65537x16xf32> -> tensor<16x65537xf32>
  %1 = placed.matmul %0, %x : tensor<16x65537xf32>, tensor<65537x16xf32> -> tensor<16x16xf32>
  return %1 : tensor<16x16xf32>
}

// CHECK-LABEL: @enough_tiles
// CHECK-NEXT: placed.matmul %arg0, %arg1
func.func @enough_tiles(%x: tensor<128x768xbf16>, %w: tensor<768x3072xbf16>) -> tensor<128x3072xbf16>
    attributes {placed.device = "cuda"} {
  %0 = placed.matmul %x, %w : tensor<128x768xbf16>, tensor<768x3072xbf16> -> tensor<128x3072xbf16>
  return %0 : tensor<128x3072xbf16>
}
