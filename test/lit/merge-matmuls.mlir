// RUN: placedc-opt --merge-matmuls %s | FileCheck %s

!x = tensor<5x8xf32>
!w = tensor<8x8xf32>

// CHECK-LABEL: @shared_input
// CHECK: placed.concat {{.*}} -> tensor<16x8xf32>
// CHECK: %[[PRODUCT:.*]] = placed.matmul {{.*}} -> tensor<5x16xf32>
// CHECK: placed.concat {{.*}} -> tensor<16xf32>
// CHECK: %[[SUM:.*]] = placed.elementwise add %[[PRODUCT]]
// CHECK: placed.slice %[[SUM]] dim 1 start 0
// CHECK: placed.slice %[[SUM]] dim 1 start 8
// CHECK-NOT: placed.matmul
func.func @shared_input(%x: !x) -> (!x, !x) attributes {placed.device = "cuda"} {
  %wq = placed.parameter "wq" : !w
  %0 = placed.transpose %wq [1, 0] : !w -> !w
  %1 = placed.matmul %x, %0 : !x, !w -> !x
  %bq = placed.parameter "bq" : tensor<8xf32>
  %2 = placed.broadcast %bq [1] : tensor<8xf32> -> !x
  %q = placed.elementwise add %1, %2 : !x, !x -> !x
  %wk = placed.parameter "wk" : !w
  %3 = placed.transpose %wk [1, 0] : !w -> !w
  %4 = placed.matmul %x, %3 : !x, !w -> !x
  %bk = placed.parameter "bk" : tensor<8xf32>
  %5 = placed.broadcast %bk [1] : tensor<8xf32> -> !x
  %k = placed.elementwise add %4, %5 : !x, !x -> !x
  return %q, %k : !x, !x
}

// These would have to be copied in every call.
// CHECK-LABEL: @changing_weights
// CHECK-COUNT-2: placed.matmul
func.func @changing_weights(%x: !x, %wq: !w, %wk: !w) -> (!x, !x) attributes {placed.device = "cuda"} {
  %0 = placed.transpose %wq [1, 0] : !w -> !w
  %q = placed.matmul %x, %0 : !x, !w -> !x
  %1 = placed.transpose %wk [1, 0] : !w -> !w
  %k = placed.matmul %x, %1 : !x, !w -> !x
  return %q, %k : !x, !x
}
