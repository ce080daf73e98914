// RUN: placedc-opt --fuse --bufferize %s | FileCheck %s

!t = tensor<8xf32>

// CHECK-LABEL: @state_in_place
// CHECK-NEXT: placed.kernel scatter(%arg0,
// CHECK-NOT: placed.kernel
func.func @state_in_place(%cache: !t {placed.state = "cache"}, %i: tensor<8xi64>, %new: !t)
    -> (!t {placed.state = "cache"}) {
  %0 = placed.scatter set %cache[%i], %new batch 0 : !t, !t, tensor<8xi64> -> !t
  return %0 : !t
}

// CHECK-LABEL: @update_in_place
// CHECK-NEXT: placed.kernel rows(%arg0) {placed.in_place, placed.result = array<i64: 0>}
// CHECK-NOT: placed.kernel
func.func @update_in_place(%s: !t {placed.state = "s"}) -> (!t {placed.state = "s"}) {
  %0 = placed.elementwise exp %s : !t -> !t
  return %0 : !t
}

// CHECK-LABEL: @input_is_copied
// CHECK-NEXT: %[[COPY:.*]] = placed.kernel rows(%arg0) {placed.result = array<i64: 0>}
// CHECK: placed.kernel scatter(%[[COPY]],
func.func @input_is_copied(%x: !t, %i: tensor<8xi64>, %new: !t) -> !t {
  %0 = placed.scatter set %x[%i], %new batch 0 : !t, !t, tensor<8xi64> -> !t
  return %0 : !t
}

// Both old values are read before either is overwritten.
// CHECK-LABEL: @swap
// CHECK: %[[B:.*]] = placed.kernel rows(%arg1) :
// CHECK: %[[A:.*]] = placed.kernel rows(%arg0) :
// CHECK: placed.kernel rows(%[[B]]) {placed.result = array<i64: 0>}
// CHECK: placed.kernel rows(%[[A]]) {placed.result = array<i64: 1>}
func.func @swap(%a: !t {placed.state = "a"}, %b: !t {placed.state = "b"})
    -> (!t {placed.state = "a"}, !t {placed.state = "b"}) {
  return %b, %a : !t, !t
}

// A peer may still be reading when the state changes.
// CHECK-LABEL: @sent_state
// CHECK-NEXT: %[[SENT:.*]] = placed.kernel rows(%arg0) :
// CHECK: placed.exchange 0(%[[SENT]])
func.func @sent_state(%s: !t {placed.state = "s"}) -> (!t {placed.state = "s"}) {
  %0 = placed.exchange 0(%s) to [array<i64: 1, 0>] from [array<i64: 1, 0>] : (!t) -> !t
  return %0 : !t
}

// The updates are read from the old value while the copy is written.
// CHECK-LABEL: @updates_from_the_target
// CHECK-NEXT: %[[COPY:.*]] = placed.kernel rows(%arg0)
// CHECK: placed.kernel scatter(%[[COPY]], %arg0, %arg1)
func.func @updates_from_the_target(%s: !t {placed.state = "s"}, %i: tensor<8xi64>) -> (!t {placed.state = "s"}) {
  %0 = placed.scatter sum %s[%i], %s batch 0 : !t, !t, tensor<8xi64> -> !t
  return %0 : !t
}
