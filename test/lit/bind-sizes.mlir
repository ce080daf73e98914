// RUN: placedc-opt --fuse --bind-sizes --split-input-file --verify-diagnostics %s | FileCheck %s

// A kernel is given the symbols that it names, even if none of its operands has them.
// CHECK-LABEL: @from_inputs
// CHECK: %[[N:.*]] = placed.size "n[1:64]"
// CHECK: placed.kernel rows(%arg0, %[[N]])
// CHECK: placed.sizes = ["n[1:64]"]
// CHECK: placed.kernel rows(%arg1)
// CHECK-NOT: placed.sizes
// CHECK: placed.kernel rows(%[[N]])
!rows = tensor<?xf32, #placed.extents<["n[1:64]"]>>
func.func @from_inputs(%x: !rows, %fixed: tensor<4xf32>) -> (!rows, tensor<4xf32>, tensor<i64>) {
  %0 = placed.elementwise exp %x : !rows -> !rows
  %1 = placed.elementwise exp %fixed : tensor<4xf32> -> tensor<4xf32>
  %2 = placed.size "2*n[1:64]" : tensor<i64>
  return %0, %1, %2 : !rows, tensor<4xf32>, tensor<i64>
}

// -----

// A size from data is read where it was computed.
// CHECK-LABEL: @from_data
// CHECK: placed.kernel rows(%arg0)
// CHECK: placed.sizes = ["u[0:8]"]
!some = tensor<?xi64, #placed.extents<["u[0:8]"]>>
func.func @from_data(%count: tensor<i64>) -> !some {
  placed.set_size "u[0:8]" = %count : tensor<i64>
  %0 = placed.iota : !some
  return %0 : !some
}

// -----

!some = tensor<?xi64, #placed.extents<["u[0:8]"]>>
func.func @too_early(%count: tensor<i64>) -> !some {
  // expected-error@below {{the size u is needed before it is known}}
  %0 = placed.iota : !some
  placed.set_size "u[0:8]" = %count : tensor<i64>
  return %0 : !some
}
