// RUN: placedc-opt --refine-splits %s | FileCheck %s

// A third of the columns is sliced out and cut into 4 heads of 2.
// CHECK-LABEL: @fused_qkv
// CHECK: placed.parameter "qkv" {sbp = #placed.sbp<[S(1, outer=3, unit=2)]>}
func.func @fused_qkv(%x: tensor<5x8xf32>) -> tensor<5x4x2xf32> {
  %w = placed.parameter "qkv" {sbp = #placed.sbp<[S(1)]>} : tensor<8x24xf32>
  %0 = placed.matmul %x, %w : tensor<5x8xf32>, tensor<8x24xf32> -> tensor<5x24xf32>
  %1 = placed.slice %0 dim 1 start 8 step 1 : tensor<5x24xf32> -> tensor<5x8xf32>
  %2 = placed.reshape %1 : tensor<5x8xf32> -> tensor<5x4x2xf32>
  return %2 : tensor<5x4x2xf32>
}

// A state is refined like a weight. An input's SBP and an explicit unit are exact.
// CHECK-LABEL: @exact
// CHECK-SAME: {placed.input = "x", placed.sbp = #placed.sbp<[S(0)]>}
// CHECK-SAME: {placed.sbp = #placed.sbp<[S(0, unit=4)]>, placed.state = "s"}
// CHECK: placed.parameter "w" {sbp = #placed.sbp<[S(0, unit=2)]>}
func.func @exact(%x: tensor<12xf32> {placed.input = "x", placed.sbp = #placed.sbp<[S(0)]>},
                 %s: tensor<12xf32> {placed.state = "s", placed.sbp = #placed.sbp<[S(0)]>}) {
  %w = placed.parameter "w" {sbp = #placed.sbp<[S(0, unit=2)]>} : tensor<12xf32>
  %0 = placed.reshape %x : tensor<12xf32> -> tensor<3x4xf32>
  %1 = placed.reshape %s : tensor<12xf32> -> tensor<3x4xf32>
  %2 = placed.reshape %w : tensor<12xf32> -> tensor<3x4xf32>
  return
}
