// RUN: placedc-opt --fuse --overlap-exchanges --split-input-file %s | FileCheck %s

// The sum of the first gradient and its all-gather wait for the second gradient.
// CHECK-LABEL: @gradients
// CHECK: placed.exchange 0
// CHECK: placed.kernel scan
// CHECK: placed.kernel rows
// CHECK: placed.exchange 1
// CHECK-NEXT: placed.exchange 2
!t = tensor<8xf32>
#peer = array<i64: 1, 0>
func.func @gradients(%x: !t) -> (!t, !t) attributes {placed.schedule = "1f1b"} {
  %0 = placed.exchange 0(%x) to [#peer] from [#peer] : (!t) -> !t
  %1 = placed.elementwise add %0, %x : !t, !t -> !t
  %2 = placed.exchange 1(%1) to [#peer] from [#peer] : (!t) -> !t
  %3 = placed.scan sum %x : !t -> !t
  %4 = placed.exchange 2(%3) to [#peer] from [#peer] : (!t) -> !t
  return %2, %4 : !t, !t
}

// -----

// The next stage is not kept waiting.
// CHECK-LABEL: @stage
// CHECK: placed.kernel rows
// CHECK: placed.exchange 1
// CHECK: placed.kernel scan
!t = tensor<8xf32>
#peer = array<i64: 1, 0>
func.func @stage(%x: !t) -> !t attributes {placed.schedule = "1f1b"} {
  %0 = placed.exchange 0(%x) to [#peer] from [#peer] : (!t) -> !t
  %1 = placed.elementwise add %0, %x : !t, !t -> !t
  placed.exchange 1(%1) to [#peer] from [] : (!t) -> ()
  %2 = placed.scan sum %x : !t -> !t
  return %2 : !t
}
