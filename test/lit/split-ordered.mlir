// RUN: placedc-opt --split-ordered %s | FileCheck %s

// CHECK-LABEL: @scatter
// CHECK: %[[ORDER:.*]] = placed.sort %arg1
// CHECK: %[[IDS:.*]] = placed.gather %arg1[%[[ORDER]]]
// CHECK: %[[ROWS:.*]] = placed.gather %arg2[%[[ORDER]]]
// The rows are added to the dense gradient, and not to zeros.
// CHECK: placed.scatter sum %arg0[%[[IDS]]], %[[ROWS]] {{.*}} {placed.grouped}
// CHECK-NEXT: return
!table = tensor<50x8xf32>
func.func @scatter(%dense: !table, %ids: tensor<99xi64>, %rows: tensor<99x8xf32>) -> !table attributes {placed.device = "cuda"} {
  %zero = placed.constant 0.0 : f64 -> tensor<f32>
  %zeros = placed.broadcast %zero [] : tensor<f32> -> !table
  %sparse = placed.scatter sum %zeros[%ids], %rows batch 0 : !table, tensor<99x8xf32>, tensor<99xi64> -> !table
  %0 = placed.elementwise add %dense, %sparse : !table, !table -> !table
  return %0 : !table
}

// CHECK-LABEL: @sort
// CHECK: placed.sort {{.*}} {placed.sorted_runs = 1 : i64} : tensor<256x64xf32>
// CHECK: placed.sort {{.*}} {placed.sorted_runs = 64 : i64} : tensor<16x1024xf32>
// CHECK: placed.sort {{.*}} {placed.sorted_runs = 1024 : i64} : tensor<1x16384xf32>
func.func @sort(%x: tensor<16384xf32>) -> tensor<16384xi64> attributes {placed.device = "cuda"} {
  %0 = placed.sort %x : tensor<16384xf32> -> tensor<16384xi64>
  return %0 : tensor<16384xi64>
}

// CHECK-LABEL: @scan
// CHECK: placed.scan sum {{.*}} -> tensor<20x1024xf64>
// CHECK: placed.scan sum {{.*}} -> tensor<20xf64>
func.func @scan(%x: tensor<20000xf32>) -> tensor<20000xf32> attributes {placed.device = "cuda"} {
  %0 = placed.scan sum %x : tensor<20000xf32> -> tensor<20000xf32>
  return %0 : tensor<20000xf32>
}
