// RUN: placedc-opt --fuse --bufferize --plan-memory --split-input-file %s | FileCheck %s

// CHECK-LABEL: @reuse{{.*}}placed.arena = 2048
// CHECK: placed.offset = array<i64: 0>
// CHECK: placed.offset = array<i64: 1024>
// CHECK: placed.offset = array<i64: 0>
// CHECK: placed.result = array<i64: 0>
!t = tensor<256xf32>
func.func @reuse(%x: !t) -> !t {
  %0 = placed.scan sum %x : !t -> !t
  %1 = placed.scan sum %0 : !t -> !t
  %2 = placed.scan sum %1 : !t -> !t
  %3 = placed.scan sum %2 : !t -> !t
  return %3 : !t
}

// -----

// The first piece stays until the second exchange has waited for its reader.
// CHECK-LABEL: @sent
// CHECK: placed.offset = array<i64: 0>
// CHECK: placed.exchange 0
// CHECK: placed.offset = array<i64: 1024>
// CHECK: placed.exchange 1{{.*}}{placed.reclaims = array<i64: 0>}
// CHECK: placed.offset = array<i64: 0>
!t = tensor<256xf32>
#peer = array<i64: 1, 0>
func.func @sent(%x: !t) -> !t {
  %0 = placed.scan sum %x : !t -> !t
  %1 = placed.exchange 0(%0) to [#peer] from [#peer] : (!t) -> !t
  %2 = placed.scan sum %1 : !t -> !t
  %3 = placed.exchange 1(%2) to [#peer] from [#peer] : (!t) -> !t
  %4 = placed.scan sum %3 : !t -> !t
  %5 = placed.scan sum %4 : !t -> !t
  return %5 : !t
}

// -----

// A large piece is written past the caches, and a small one is not.
// CHECK-LABEL: @streamed
// CHECK: placed.kernel rows{{.*}}placed.streamed{{.*}}tensor<32768xf32>
// CHECK-NOT: placed.streamed
!large = tensor<32768xf32>
!small = tensor<256xf32>
#peer = array<i64: 1, 0>
func.func @streamed(%x: !large, %y: !small) -> (!large, !small) {
  %0 = placed.elementwise exp %x : !large -> !large
  %1 = placed.exchange 0(%0) to [#peer] from [#peer] : (!large) -> !large
  %2 = placed.elementwise exp %y : !small -> !small
  %3 = placed.exchange 1(%2) to [#peer] from [#peer] : (!small) -> !small
  return %1, %3 : !large, !small
}
