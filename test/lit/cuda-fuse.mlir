// RUN: placedc-opt --placement cuda:0 --pipeline --split-input-file %s | FileCheck %s

// cuBLASLt reads a transposed weight where it lies and adds a bias. It has no tanh, so that is a kernel of its own.
// CHECK-LABEL: func.func @many_rows
// CHECK: placed.kernel gemm
// CHECK: placed.transpose
// CHECK: placed.matmul
// CHECK: placed.elementwise add
// CHECK: placed.kernel gemm
// CHECK-NOT: placed.elementwise
// CHECK: placed.kernel rows
// CHECK: placed.elementwise tanh
!t = tensor<1024x1024xf32>
!w = tensor<1024x1024xf32>
func.func @many_rows(%x: !t, %w: !w, %bias: tensor<1024xf32>) -> !t {
  %turned = placed.transpose %w [1, 0] : !w -> !w
  %0 = placed.matmul %x, %turned : !t, !w -> !t
  %wide = placed.broadcast %bias [1] : tensor<1024xf32> -> !t
  %1 = placed.elementwise add %0, %wide : !t, !t -> !t
  %2 = placed.matmul %1, %w : !t, !w -> !t
  %3 = placed.elementwise tanh %2 : !t -> !t
  return %3 : !t
}

// -----

// With few rows the kernel is generated, and takes any epilogue.
// CHECK-LABEL: func.func @few_rows
// CHECK: placed.kernel matmul
// CHECK-NOT: placed.kernel
// CHECK: placed.elementwise tanh
!t = tensor<2x8xf32>
func.func @few_rows(%x: !t, %w: tensor<8x8xf32>) -> !t {
  %0 = placed.matmul %x, %w : !t, tensor<8x8xf32> -> !t
  %1 = placed.elementwise tanh %0 : !t -> !t
  return %1 : !t
}
