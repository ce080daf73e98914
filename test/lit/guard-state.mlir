// RUN: placedc-opt --guard-state %s | FileCheck %s

// The check comes after the write in the source. It moves ahead, and both states wait for it.
// CHECK-LABEL: @cache_and_counter
// CHECK: placed.check %[[FITS:[0-9]+]]
// CHECK-NEXT: %[[OK:.*]] = placed.reduce min %[[FITS]]
// CHECK: %[[LENGTH:.*]] = placed.elementwise select %{{.*}}, %arg2, %arg1
// CHECK: %[[AT:.*]] = placed.elementwise select %{{.*}}, %arg2,
// CHECK-NEXT: %[[CACHE:.*]] = placed.scatter set %arg0[%[[AT]]]
// CHECK-NEXT: return %[[CACHE]], %[[LENGTH]]
!index = tensor<2xi64>
func.func @cache_and_counter(%cache: tensor<6xf32> {placed.state = "cache"}, %length: !index {placed.state = "length"},
                             %at: !index {placed.input = "at"}, %new: tensor<2xf32> {placed.input = "new"})
    -> (tensor<6xf32> {placed.state = "cache"}, !index {placed.state = "length"}) {
  %0 = placed.scatter set %cache[%at], %new batch 0 : tensor<6xf32>, tensor<2xf32>, !index -> tensor<6xf32>
  %fits = placed.elementwise ge %at, %length : !index, !index -> tensor<2xi1>
  placed.check %fits, "out of range" : tensor<2xi1>
  return %0, %at : tensor<6xf32>, !index
}
