// RUN: placedc-opt --pin-terms --fuse %s | FileCheck %s

// The first microbatch's term has a kernel of its own, ahead of the second's.
// CHECK-LABEL: @step
// CHECK: placed.kernel rows(%arg0)
// CHECK: elementwise exp
// CHECK: placed.kernel rows(
// CHECK: elementwise sin
// CHECK-NOT: placed.kernel
// CHECK: elementwise add
!t = tensor<4xf32>
func.func @step(%x: !t, %y: !t) -> !t attributes {placed.schedule = "1f1b"} {
  %a = placed.elementwise exp %x {placed.microbatch = 0} : !t -> !t loc("layer")
  %b = placed.elementwise sin %y {placed.microbatch = 1} : !t -> !t loc("layer")
  %sum = placed.elementwise add %a, %b {placed.microbatch = 1} : !t, !t -> !t loc("layer")
  return %sum : !t
}
