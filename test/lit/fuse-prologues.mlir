// RUN: placedc-opt --fuse --fuse-prologues --split-input-file %s | FileCheck %s

// The sum of a whole row is computed in each block of the matmul.
// CHECK-LABEL: func.func @norm
// CHECK-NEXT: placed.kernel matmul
// CHECK: placed.reduce
// CHECK: placed.matmul
// CHECK-NOT: placed.kernel
!t = tensor<2x8xf32>
func.func @norm(%x: !t, %w: tensor<8x8xf32>) -> !t attributes {placed.device = "cuda"} {
  %0 = placed.reduce sum %x over [1] : !t -> tensor<2xf32>
  %1 = placed.broadcast %0 [0] : tensor<2xf32> -> !t
  %2 = placed.elementwise div %x, %1 : !t, !t -> !t
  %3 = placed.matmul %2, %w : !t, tensor<8x8xf32> -> !t
  return %3 : !t
}

// -----

// A tanh is too slow to repeat in every block.
// CHECK-LABEL: func.func @costly
// CHECK-NEXT: placed.kernel rows
// CHECK: placed.kernel matmul
!t = tensor<2x8xf32>
func.func @costly(%x: !t, %w: tensor<8x8xf32>) -> !t attributes {placed.device = "cuda"} {
  %0 = placed.elementwise tanh %x : !t -> !t
  %1 = placed.matmul %0, %w : !t, tensor<8x8xf32> -> !t
  return %1 : !t
}

// -----

// CHECK-LABEL: func.func @updates
// CHECK-NEXT: placed.kernel scatter
// CHECK: placed.elementwise tanh
!t = tensor<2x8xf32>
!cache = tensor<16x8xf32>
func.func @updates(%cache: !cache, %at: tensor<2xi64>, %x: !t) -> !cache attributes {placed.device = "cuda"} {
  %0 = placed.elementwise tanh %x : !t -> !t
  %1 = placed.scatter set %cache[%at], %0 batch 0 : !cache, !t, tensor<2xi64> -> !cache
  return %1 : !cache
}
