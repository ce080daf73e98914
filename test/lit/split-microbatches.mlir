// RUN: placedc-opt --assign-placements --split-microbatches --microbatches 2 --split-input-file %s | FileCheck %s

// The pieces may be uneven, and a sum over the batch accumulates.
// CHECK-LABEL: @sum{{.*}}placed.microbatches = 2
// CHECK: %[[X0:.*]] = placed.slice %arg0 dim 0 start 0 {{.*}} -> tensor<4x3xf32
// CHECK: %[[X1:.*]] = placed.slice %arg0 dim 0 start 4 {{.*}} -> tensor<3x3xf32
// CHECK: %[[Y0:.*]] = placed.elementwise exp %[[X0]] {placed.microbatch = 0
// CHECK: %[[Y1:.*]] = placed.elementwise exp %[[X1]] {placed.microbatch = 1
// CHECK: %[[S0:.*]] = placed.reduce sum %[[Y0]]
// CHECK: %[[S1:.*]] = placed.reduce sum %[[Y1]]
// CHECK: %[[S:.*]] = placed.elementwise add %[[S0]], %[[S1]]
// CHECK: return %[[S]]
func.func @sum(%x: tensor<7x3xf32>) -> tensor<3xf32> {
  %y = placed.elementwise exp %x : tensor<7x3xf32> -> tensor<7x3xf32>
  %s = placed.reduce sum %y over [0] : tensor<7x3xf32> -> tensor<3xf32>
  return %s : tensor<3xf32>
}

// -----

// An op that couples the rows gets them joined again.
// CHECK-LABEL: @coupled
// CHECK-COUNT-2: placed.elementwise exp {{.*}} -> tensor<2xf32
// CHECK: %[[JOINED:.*]] = placed.concat
// CHECK: placed.scan sum %[[JOINED]] : tensor<4xf32
!t = tensor<4xf32>
func.func @coupled(%x: !t) -> !t {
  %y = placed.elementwise exp %x : !t -> !t
  %s = placed.scan sum %y : !t -> !t
  return %s : !t
}

// -----

// A batch of one row has nothing to split.
// CHECK-LABEL: @one_row
// CHECK-NOT: placed.microbatch
!t = tensor<1x4xf32>
func.func @one_row(%x: !t) -> !t {
  %y = placed.elementwise exp %x : !t -> !t
  return %y : !t
}

// -----

// A batch whose size varies is cut in each call. With one row, the second microbatch is empty.
// CHECK-LABEL: @varying
// CHECK: placed.slice %arg0 dim 0 start 0 {{.*}} -> tensor<?xf32, #placed.extents<["((n[1:8] + 1) // 2)"]
// CHECK: placed.slice %arg0 dim 0 start "{{.*}}" {{.*}} -> tensor<?xf32, #placed.extents<["(n[1:8] // 2)"]
// CHECK-COUNT-2: placed.reduce sum
!t = tensor<?xf32, #placed.extents<["n[1:8]"]>>
func.func @varying(%x: !t) -> tensor<f32> {
  %s = placed.reduce sum %x over [0] : !t -> tensor<f32>
  return %s : tensor<f32>
}
