// RUN: placedc-opt --scatter-in-place %s | FileCheck %s

// A write along dimension 1 becomes one of whole rows of the state, and the result is a reshape of it.
// CHECK-LABEL: @through_a_transpose
// CHECK: %[[ROWS:.*]] = placed.reshape %arg0 : tensor<2x5x4xf32> -> tensor<10x4xf32>
// CHECK-NEXT: %[[NEW:.*]] = placed.scatter set %[[ROWS]]
// CHECK-NEXT: placed.reshape %[[NEW]] : tensor<10x4xf32> -> tensor<2x5x4xf32>
func.func @through_a_transpose(%cache: tensor<2x5x4xf32> {placed.state = "cache"}, %at: tensor<1xi64> {placed.input = "at"},
                               %new: tensor<1x2x4xf32> {placed.input = "new"}) -> (tensor<2x5x4xf32> {placed.state = "cache"}) {
  %0 = placed.transpose %cache [1, 0, 2] : tensor<2x5x4xf32> -> tensor<5x2x4xf32>
  %1 = placed.scatter set %0[%at], %new batch 0 : tensor<5x2x4xf32>, tensor<1x2x4xf32>, tensor<1xi64> -> tensor<5x2x4xf32>
  %2 = placed.transpose %1 [1, 0, 2] : tensor<5x2x4xf32> -> tensor<2x5x4xf32>
  return %2 : tensor<2x5x4xf32>
}

// CHECK-LABEL: @through_a_slice
// CHECK: %[[NEW:.*]] = placed.scatter set %arg0
// CHECK-NEXT: return %[[NEW]]
func.func @through_a_slice(%cache: tensor<6x4xf32> {placed.state = "cache"}, %at: tensor<1xi64> {placed.input = "at"},
                           %new: tensor<1x4xf32> {placed.input = "new"}) -> (tensor<6x4xf32> {placed.state = "cache"}) {
  %head = placed.slice %cache dim 0 start 0 step 1 : tensor<6x4xf32> -> tensor<3x4xf32>
  %tail = placed.slice %cache dim 0 start 3 step 1 : tensor<6x4xf32> -> tensor<3x4xf32>
  %0 = placed.scatter set %tail[%at], %new batch 0 : tensor<3x4xf32>, tensor<1x4xf32>, tensor<1xi64> -> tensor<3x4xf32>
  %1 = placed.concat %head, %0 dim 0 : tensor<3x4xf32>, tensor<3x4xf32> -> tensor<6x4xf32>
  return %1 : tensor<6x4xf32>
}

// What was written comes back in another place, so the concat stays.
// CHECK-LABEL: @moved
// CHECK: placed.concat
func.func @moved(%cache: tensor<6x4xf32> {placed.state = "cache"}, %at: tensor<1xi64> {placed.input = "at"},
                 %new: tensor<1x4xf32> {placed.input = "new"}) -> (tensor<6x4xf32> {placed.state = "cache"}) {
  %head = placed.slice %cache dim 0 start 0 step 1 : tensor<6x4xf32> -> tensor<3x4xf32>
  %0 = placed.scatter set %head[%at], %new batch 0 : tensor<3x4xf32>, tensor<1x4xf32>, tensor<1xi64> -> tensor<3x4xf32>
  %1 = placed.concat %head, %0 dim 0 : tensor<3x4xf32>, tensor<3x4xf32> -> tensor<6x4xf32>
  return %1 : tensor<6x4xf32>
}
