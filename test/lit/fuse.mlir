// RUN: placedc-opt --fuse %s | FileCheck %s

!t = tensor<16x32xf32>

// CHECK-LABEL: @softmax
// CHECK-NEXT: placed.kernel rows(%arg0)
// CHECK-NOT: placed.kernel
func.func @softmax(%x: !t) -> !t {
  %0 = placed.elementwise exp %x : !t -> !t
  %1 = placed.reduce sum %0 over [1] : !t -> tensor<16xf32>
  %2 = placed.broadcast %1 [0] : tensor<16xf32> -> !t
  %3 = placed.elementwise div %0, %2 : !t, !t -> !t
  return %3 : !t
}

// Inside its user, the sum of a column would be computed again for every row.
// CHECK-LABEL: @columns
// CHECK: %[[SUM:.*]] = placed.kernel rows(%arg0) {{.*}} -> tensor<32xf32>
// CHECK: placed.kernel rows(%[[SUM]], %arg0)
func.func @columns(%x: !t) -> !t {
  %0 = placed.reduce sum %x over [0] : !t -> tensor<32xf32>
  %1 = placed.broadcast %0 [1] : tensor<32xf32> -> !t
  %2 = placed.elementwise div %x, %1 : !t, !t -> !t
  return %2 : !t
}

// CHECK-LABEL: @epilogue
// CHECK-NEXT: placed.kernel matmul(%arg1, %arg0)
// CHECK: placed.elementwise tanh
// CHECK-NEXT: placed.yield
// CHECK-NOT: placed.kernel
func.func @epilogue(%x: !t, %panels: tensor<2x32x16xf32>) -> !t {
  %0 = placed.packed_matmul %x, %panels : !t, tensor<2x32x16xf32> -> !t
  %1 = placed.elementwise tanh %0 : !t -> !t
  return %1 : !t
}

// CHECK-LABEL: @dense_view
// CHECK-NEXT: placed.alias %arg0 start 96
func.func @dense_view(%x: !t) -> tensor<2x32xf32> {
  %0 = placed.slice %x dim 0 start 3 step 1 : !t -> tensor<2x32xf32>
  return %0 : tensor<2x32xf32>
}

// CHECK-LABEL: @gradients_of_one_attention
// CHECK-NEXT: %{{.*}}:2 = placed.kernel attention_gradient(%arg0, %arg1)
// CHECK-NOT: placed.kernel
!heads = tensor<1x6x2x4xf32>
func.func @gradients_of_one_attention(%g: !heads, %x: !heads) -> (!heads, !heads) {
  %dq = placed.attention_gradient query %g, %x, %x, %x {scale = 0.5} : !heads, !heads, !heads, !heads -> !heads
  %dv = placed.attention_gradient value %g, %x, %x, %x {scale = 0.5} : !heads, !heads, !heads, !heads -> !heads
  return %dq, %dv : !heads, !heads
}
