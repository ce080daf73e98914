// RUN: placedc-opt --sort-groups %s | FileCheck %s

// At most 200 // 16 blocks are full, and each group may have one more.
// CHECK-LABEL: @many_rows
// CHECK: placed.set_size "placedc_blocks0[0:16]"
// CHECK: %[[X:.*]] = placed.gather {{.*}} -> tensor<?x16x1x8xf32
// CHECK: placed.matmul %[[X]], %arg1 by
// CHECK-NOT: group_count
func.func @many_rows(%x: tensor<200x8xf32>, %w: tensor<4x8x6xf32>, %e: tensor<200xi64>) -> tensor<200x6xf32> {
  %0 = placed.matmul %x, %w by (%e : tensor<200xi64>) {group_count = 4}
      : tensor<200x8xf32>, tensor<4x8x6xf32> -> tensor<200x6xf32>
  return %0 : tensor<200x6xf32>
}

// CHECK-LABEL: @few_rows
// CHECK-NOT: placed.sort
// CHECK: placed.matmul {{.*}} -> tensor<2x1x6xf32>
func.func @few_rows(%x: tensor<2x8xf32>, %w: tensor<4x8x6xf32>, %e: tensor<2xi64>) -> tensor<2x6xf32> {
  %0 = placed.matmul %x, %w by (%e : tensor<2xi64>) {group_count = 4}
      : tensor<2x8xf32>, tensor<4x8x6xf32> -> tensor<2x6xf32>
  return %0 : tensor<2x6xf32>
}
