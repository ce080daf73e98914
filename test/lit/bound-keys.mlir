// RUN: placedc-opt --bound-keys %s | FileCheck %s

!long = tensor<1x200x2x4xf32>
!short = tensor<1x100x2x4xf32>
!queries = tensor<1x1x200x1xi64>
!keys = tensor<1x1x1x200xi64>

// Four bands of queries get a start and a stop, which both layers share.
// CHECK-LABEL: @causal
// CHECK: %[[RANGES:.*]] = placed.elementwise select {{.*}} -> tensor<1x1x4x2xi64>
// CHECK-NEXT: placed.attention {{.*}} within %[[RANGES]]
// CHECK: placed.elementwise le
// CHECK: placed.attention {{.*}} within %[[RANGES]]
func.func @causal(%x: !long, %query_at: !queries, %key_at: !keys) -> !long {
  %y = placed.attention %x, %x, %x, %query_at, %key_at {scale = 0.5} : !long, !long, !long, !queries, !keys -> !long mask {
  ^bb0(%query: tensor<i64>, %key: tensor<i64>):
    %open = placed.elementwise le %key, %query : tensor<i64>, tensor<i64> -> tensor<i1>
    placed.yield %open : tensor<i1>
  }
  %z = placed.attention %y, %y, %y, %query_at, %key_at {scale = 0.5} : !long, !long, !long, !queries, !keys -> !long mask {
  ^bb0(%query: tensor<i64>, %key: tensor<i64>):
    %open = placed.elementwise le %key, %query : tensor<i64>, tensor<i64> -> tensor<i1>
    placed.yield %open : tensor<i1>
  }
  return %z : !long
}

// CHECK-LABEL: @few_keys
// CHECK-NOT: within
func.func @few_keys(%x: !short, %padding: tensor<1x1x1x100xi1>) -> !short {
  %y = placed.attention %x, %x, %x, %padding {scale = 0.5} : !short, !short, !short, tensor<1x1x1x100xi1> -> !short
  return %y : !short
}

// CHECK-LABEL: @stored_mask
// CHECK-NOT: within
func.func @stored_mask(%x: !long, %mask: tensor<1x1x200x200xi1>) -> !long {
  %y = placed.attention %x, %x, %x, %mask {scale = 0.5} : !long, !long, !long, tensor<1x1x200x200xi1> -> !long
  return %y : !long
}
