// RUN: placedc-opt --split-reductions %s | FileCheck %s
// RUN: placedc-opt --split-reductions --fuse %s | FileCheck %s --check-prefix=FUSED

// CHECK-LABEL: @matrix
// CHECK-NEXT: %[[ROWS:.*]] = placed.reduce max %arg0 over [1]
// CHECK-NEXT: placed.reduce max %[[ROWS]] over [0]
// FUSED-LABEL: @matrix
// FUSED: placed.kernel rows(%arg0) {{.*}} -> tensor<500xf32>
// FUSED: placed.kernel rows({{.*}} -> tensor<f32>
func.func @matrix(%x: tensor<500x500xf32>) -> tensor<f32> {
  %0 = placed.reduce max %x over [0, 1] : tensor<500x500xf32> -> tensor<f32>
  return %0 : tensor<f32>
}

// CHECK-LABEL: @vector
// CHECK: placed.reduce sum {{.*}} : tensor<48x4166xf32> -> tensor<48xf32>
// CHECK: placed.slice {{.*}} dim 0 start 199968 step 1 {{.*}} -> tensor<35xf32>
// CHECK: placed.elementwise add
// The length is prime, and still the squares are not stored.
// FUSED-LABEL: @vector
// FUSED-NEXT: placed.kernel rows(%arg0) {{.*}} -> tensor<48xf32>
func.func @vector(%x: tensor<200003xf32>) -> tensor<f32> {
  %squares = placed.elementwise mul %x, %x : tensor<200003xf32>, tensor<200003xf32> -> tensor<200003xf32>
  %0 = placed.reduce sum %squares over [0] : tensor<200003xf32> -> tensor<f32>
  return %0 : tensor<f32>
}

// CHECK-LABEL: @no_rest
// CHECK: placed.reduce sum {{.*}} : tensor<48x4100xf32> -> tensor<48xf32>
// CHECK-NOT: placed.slice
func.func @no_rest(%x: tensor<196800xf32>) -> tensor<f32> {
  %0 = placed.reduce sum %x over [0] : tensor<196800xf32> -> tensor<f32>
  return %0 : tensor<f32>
}
