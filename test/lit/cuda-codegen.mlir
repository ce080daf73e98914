// RUN: placedc-opt --placement cuda:0 --pipeline --codegen-cuda --split-input-file %s | FileCheck %s

// Neighbouring threads take neighbouring 16 bytes.
// CHECK-LABEL: gpu.func @rows_0
// CHECK-SAME: kernel
// CHECK-SAME: known_block_size = array<i32: 128, 1, 1>
// CHECK: vector.load {{.*}} {alignment = 16 : i64} : memref<4096xbf16>, vector<8xbf16>
// CHECK: arith.mulf {{.*}} : vector<8xf32>
// CHECK: vector.store {{.*}} {alignment = 16 : i64} : memref<4096xbf16>, vector<8xbf16>
!t = tensor<4096xbf16>
func.func @square(%x: !t) -> !t {
  %0 = placed.elementwise mul %x, %x : !t, !t -> !t
  return %0 : !t
}

// -----

// A slice that starts at an odd element promises no more than it can.
// CHECK-LABEL: gpu.func @rows_0
// CHECK: vector.load {{.*}} {alignment = 4 : i64} : memref<64xf32>, vector<4xf32>
func.func @shifted(%x: tensor<68xf32>) -> tensor<64xf32> {
  %0 = placed.slice %x dim 0 start 3 step 1 : tensor<68xf32> -> tensor<64xf32>
  return %0 : tensor<64xf32>
}

// -----

// A row is read once, reduced by shuffles and through shared memory, and stored from the same registers.
// CHECK-LABEL: gpu.func @rows_0
// CHECK-SAME: workgroup({{.*}} : memref<4xf32, #gpu.address_space<workgroup>>
// CHECK: vector.load {{.*}} memref<4096xf32>
// CHECK-COUNT-5: gpu.shuffle xor
// CHECK: gpu.barrier
// CHECK-NOT: vector.load
// CHECK: vector.store
// CHECK-NOT: gpu.func
!t = tensor<8x512xf32>
func.func @normalise(%x: !t) -> !t {
  %sum = placed.reduce sum %x over [1] : !t -> tensor<8xf32>
  %wide = placed.broadcast %sum [0] : tensor<8xf32> -> !t
  %0 = placed.elementwise div %x, %wide : !t, !t -> !t
  return %0 : !t
}

// -----

// Attention in 16 bits is on tensor cores, unless there is only one query.
// CHECK-LABEL: gpu.func @attention_0
// CHECK: nvgpu.ldmatrix
// CHECK: nvvm.mma.sync {{.*}} shape = #nvvm.shape<m = 16, n = 8, k = 16>
// CHECK: llvm.nvvm.ex2.approx.ftz
// CHECK: nvgpu.ldmatrix {{.*}} transpose = true
// CHECK-LABEL: gpu.func @attention_1
// CHECK-NOT: nvvm.mma.sync
// CHECK: gpu.shuffle xor
// CHECK-NOT: nvvm.mma.sync
!many = tensor<1x128x2x64xbf16>
!one = tensor<1x1x2x64xbf16>
func.func @prompt(%q: !many, %k: !many, %v: !many) -> !many {
  %0 = placed.attention %q, %k, %v {scale = 0.125 : f64} : !many, !many, !many -> !many
  return %0 : !many
}
func.func @token(%q: !one, %k: !many, %v: !many) -> !one {
  %0 = placed.attention %q, %k, %v {scale = 0.125 : f64} : !one, !many, !many -> !one
  return %0 : !one
}
