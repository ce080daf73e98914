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

// CHECK-LABEL: @enough_tiles
// CHECK-NEXT: placed.matmul %arg0, %arg1
func.func @enough_tiles(%x: tensor<128x768xbf16>, %w: tensor<768x3072xbf16>) -> tensor<128x3072xbf16>
    attributes {placed.device = "cuda"} {
  %0 = placed.matmul %x, %w : tensor<128x768xbf16>, tensor<768x3072xbf16> -> tensor<128x3072xbf16>
  return %0 : tensor<128x3072xbf16>
}
