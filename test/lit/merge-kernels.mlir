// RUN: placedc-opt --fuse --merge-kernels --bufferize --plan-memory %s | FileCheck %s

!t = tensor<32x32xf32>

// Both states are updated in place, in one pass.
// CHECK-LABEL: @momentum
// CHECK-NEXT: %{{.*}}:2 = placed.kernel rows({{.*}}) {placed.in_place, placed.result = array<i64: 1, 0>}
// CHECK-NOT: placed.kernel
func.func @momentum(%w: !t {placed.state = "w"}, %m: !t {placed.state = "m"}, %g: !t)
    -> (!t {placed.state = "w"}, !t {placed.state = "m"}) {
  %new_m = placed.elementwise add %m, %g : !t, !t -> !t
  %new_w = placed.elementwise sub %w, %new_m : !t, !t -> !t
  return %new_w, %new_m : !t, !t
}

// The sum is a result of the function, and the normalised rows are in the arena.
// CHECK-LABEL: @residual
// CHECK-NEXT: %{{.*}}:2 = placed.kernel rows({{.*}}) {placed.offset = array<i64: -1, 0>, placed.result = array<i64: 0, -1>}
// CHECK: placed.kernel scan
func.func @residual(%x: !t, %y: !t) -> (!t, !t) {
  %sum = placed.elementwise add %x, %y : !t, !t -> !t
  %total = placed.reduce sum %sum over [1] : !t -> tensor<32xf32>
  %wide = placed.broadcast %total [0] : tensor<32xf32> -> !t
  %normal = placed.elementwise div %sum, %wide : !t, !t -> !t
  %later = placed.scan sum %normal : !t -> !t
  return %sum, %later : !t, !t
}

// Each row of the second needs other rows of the first.
// CHECK-LABEL: @other_rows
// CHECK-NOT: :2 = placed.kernel
// CHECK: return
func.func @other_rows(%x: !t) -> (!t, !t) {
  %first = placed.elementwise exp %x : !t -> !t
  %flipped = placed.slice %first dim 0 start 31 step -1 : !t -> !t
  %second = placed.elementwise tanh %flipped : !t -> !t
  return %first, %second : !t, !t
}

// CHECK-LABEL: @not_past_other_work
// CHECK-NOT: :2 = placed.kernel
// CHECK: return
func.func @not_past_other_work(%x: !t) -> (!t, !t, !t) {
  %first = placed.elementwise exp %x : !t -> !t
  %between = placed.scan sum %x : !t -> !t
  %second = placed.elementwise tanh %x : !t -> !t
  return %first, %between, %second : !t, !t, !t
}
