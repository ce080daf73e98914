// RUN: placedc-opt --lower-exchanges --split-input-file %s | FileCheck %s

// Each receive starts one exchange early, so the first two need room of their own. The third takes the first one's.
// CHECK-LABEL: @chain
// CHECK-NEXT: placed.send 0(%arg0)
// CHECK-NEXT: %[[A:.*]] = placed.receive 0 from [array<i64: 1, 0>] at [0]
// CHECK-NEXT: %[[B:.*]] = placed.receive 1 from [array<i64: 1, 0>] at [1024]
// CHECK-NEXT: placed.scan max %arg0
// CHECK-NEXT: placed.await receive 0
// CHECK-NEXT: placed.scan sum %[[A]]
// CHECK-NEXT: placed.release 0
// CHECK-NEXT: placed.send 1
// CHECK-NEXT: %[[C:.*]] = placed.receive 2 from [array<i64: 1, 0>] at [0]
// CHECK-NEXT: placed.await send 0
// CHECK-NEXT: placed.await receive 1
// CHECK-NEXT: placed.scan sum %[[B]]
// CHECK-NEXT: placed.release 1
// CHECK-NEXT: placed.send 2
// CHECK-NEXT: placed.await receive 2
// CHECK-NEXT: placed.scan sum %[[C]]
// CHECK-NEXT: placed.release 2
!t = tensor<256xf32>
#peer = array<i64: 1, 0>
func.func @chain(%x: !t) -> (!t, !t) {
  %a = placed.exchange 0(%x) to [#peer] from [#peer] : (!t) -> !t
  %meanwhile = placed.scan max %x : !t -> !t
  %0 = placed.scan sum %a : !t -> !t
  %b = placed.exchange 1(%0) to [#peer] from [#peer] {placed.reclaims = array<i64: 0>} : (!t) -> !t
  %1 = placed.scan sum %b : !t -> !t
  %c = placed.exchange 2(%1) to [#peer] from [#peer] : (!t) -> !t
  %2 = placed.scan sum %c : !t -> !t
  return %2, %meanwhile : !t, !t
}

// -----

// With a GPU, a piece arrives in the arena, where it has no room before its exchange. Nothing reads this one.
// CHECK-LABEL: @unread
// CHECK-NEXT: placed.scan
// CHECK-NEXT: placed.send 0
// CHECK-NEXT: placed.receive 0 from [array<i64: 1, 0>] at [4096] in_arena
// CHECK-NEXT: placed.await receive 0
// CHECK-NEXT: placed.release 0
// CHECK-NEXT: placed.scan
!t = tensor<256xf32>
#peer = array<i64: 1, 0>
func.func @unread(%x: !t) -> !t {
  %0 = placed.scan sum %x : !t -> !t
  %a = placed.exchange 0(%0) to [#peer] from [#peer] {placed.receive_offsets = array<i64: 4096>} : (!t) -> !t
  %1 = placed.scan sum %0 : !t -> !t
  return %1 : !t
}
