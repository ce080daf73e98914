// RUN: placedc-opt --split-reductions --fuse --merge-reductions %s | FileCheck %s

// CHECK-LABEL: @statistics
// CHECK-NEXT: placed.kernel rows(%arg0) {{.*}} -> (tensor<4096xf32>, tensor<4096x512xf32>)
// CHECK-NOT: placed.kernel
!t = tensor<4096x512xf32>
func.func @statistics(%x: !t) -> (tensor<4096xf32>, !t) attributes {placed.device = "cuda"} {
  %sum = placed.reduce sum %x over [1] : !t -> tensor<4096xf32>
  %wide = placed.broadcast %sum [0] : tensor<4096xf32> -> !t
  %0 = placed.elementwise div %x, %wide : !t, !t -> !t
  return %sum, %0 : tensor<4096xf32>, !t
}

// The kernel that stores a value also makes the first step of its columns' sums.
// CHECK-LABEL: @bias
// CHECK-NEXT: placed.kernel rows(%arg0) {{.*}} -> (tensor<4096x512xf32>, tensor<64x512xf32>)
// CHECK: placed.kernel rows({{.*}} -> tensor<512xf32>
func.func @bias(%x: !t) -> (!t, tensor<512xf32>) attributes {placed.device = "cuda"} {
  %0 = placed.elementwise tanh %x : !t -> !t
  %sum = placed.reduce sum %0 over [0] : !t -> tensor<512xf32>
  return %0, %sum : !t, tensor<512xf32>
}

// No team has both a row and a column.
// CHECK-LABEL: @crossed
// CHECK-COUNT-3: placed.kernel rows
func.func @crossed(%x: !t) -> (tensor<4096xf32>, tensor<512xf32>) attributes {placed.device = "cuda"} {
  %rows = placed.reduce sum %x over [1] : !t -> tensor<4096xf32>
  %columns = placed.reduce sum %x over [0] : !t -> tensor<512xf32>
  return %rows, %columns : tensor<4096xf32>, tensor<512xf32>
}
