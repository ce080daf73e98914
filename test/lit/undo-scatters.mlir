// RUN: placedc-opt --undo-scatters %s | FileCheck %s

// The writes may overlap, so they are taken back last first.
// CHECK: %[[WAS0:.*]] = placed.gather %arg0[%arg1]
// CHECK-NEXT: %[[ONE:.*]] = placed.scatter set %arg0[%arg1]
// CHECK-NEXT: %[[WAS1:.*]] = placed.gather %[[ONE]][%arg1]
// CHECK-NEXT: %[[TWO:.*]] = placed.scatter sum %[[ONE]][%arg1]
// CHECK: %[[AT:.*]] = placed.elementwise select {{.*}}, %arg1 :
// CHECK-NEXT: %[[BACK1:.*]] = placed.scatter set %[[TWO]][%[[AT]]], %[[WAS1]]
// CHECK-NEXT: %[[BACK0:.*]] = placed.scatter set %[[BACK1]][%[[AT]]], %[[WAS0]]
// CHECK-NEXT: return %[[BACK0]]
!cache = tensor<64xf32>
func.func @twice(%cache: !cache {placed.state = "cache"}, %at: tensor<2xi64>, %new: tensor<2xf32>, %ok: tensor<i1>)
    -> (!cache {placed.state = "cache"}) {
  %0 = placed.scatter set %cache[%at], %new batch 0 : !cache, tensor<2xf32>, tensor<2xi64> -> !cache
  %1 = placed.scatter sum %0[%at], %new batch 0 : !cache, tensor<2xf32>, tensor<2xi64> -> !cache
  %all = placed.broadcast %ok [] : tensor<i1> -> tensor<64xi1>
  %kept = placed.elementwise select %all, %1, %cache : tensor<64xi1>, !cache, !cache -> !cache
  return %kept : !cache
}
