// RUN: placedc-opt --verify-prepare --split-input-file --verify-diagnostics %s

!n = tensor<?xf32, #placed.extents<["n[1:8]"]>>
!m = tensor<?xf32, #placed.extents<["m[1:8]"]>>
func.func @elementwise(%x: !n, %y: !m) {
  // expected-error@below {{the sizes of add do not agree in every call: float32[n], float32[m] -> float32[n]}}
  %0 = placed.elementwise add %x, %y : !n, !m -> !n
  return
}

// -----

!lhs = tensor<2x?xf32, #placed.extents<["n[1:8]"]>>
!rhs = tensor<?x2xf32, #placed.extents<["n[1:8] + 1"]>>
func.func @matmul(%x: !lhs, %y: !rhs) {
  // expected-error@below {{the sizes of matmul do not agree}}
  %0 = placed.matmul %x, %y : !lhs, !rhs -> tensor<2x2xf32>
  return
}

// -----

!rows = tensor<?x4xf32, #placed.extents<["n[1:8]"]>>
func.func @reshape(%x: !rows) {
  %0 = placed.reshape %x : !rows -> tensor<?xf32, #placed.extents<["4*n[1:8]"]>>
  // expected-error@below {{the sizes of reshape do not agree}}
  %1 = placed.reshape %x : !rows -> tensor<32xf32>
  return
}

// -----

!n = tensor<?xf32, #placed.extents<["n[1:8]"]>>
func.func @concat(%x: !n, %y: tensor<1xf32>) {
  // expected-error@below {{the sizes of concat do not agree}}
  %0 = placed.concat %x, %y dim 0 : !n, tensor<1xf32> -> !n
  return
}

// -----

!n = tensor<?xf32, #placed.extents<["n[1:8]"]>>
func.func @slice(%x: !n) {
  %0 = placed.slice %x dim 0 start "n[1:8] - 1" step 1 : !n -> tensor<1xf32>
  // expected-error@below {{a slice reads outside its input}}
  %1 = placed.slice %x dim 0 start "n[1:8]" step 1 : !n -> tensor<1xf32>
  return
}
