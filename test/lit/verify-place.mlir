// RUN: placedc-opt --verify-place --split-input-file --verify-diagnostics %s

func.func @f() {
  // expected-error@below {{every value must have a placement}}
  %0 = placed.iota : tensor<4xi64>
  return
}

// -----

!t = tensor<4xf32, #placed.placement<cpu, [0]>>
!elsewhere = tensor<4xf32, #placed.placement<cpu, [1]>>
func.func @f(%x: !t, %y: !elsewhere) {
  // expected-error@below {{add has values on cpu:0 and cpu:1, and only a to_global can move one}}
  %0 = placed.elementwise add %x, %y : !t, !elsewhere -> !t
  return
}

// -----

!t = tensor<4xf32, #placed.placement<cpu, [0]>>
func.func @f(%x: !t) -> !t {
  // expected-error@below {{`placed.stage` cannot exist after the place phase}}
  %0 = placed.elementwise exp %x {placed.stage = 1} : !t -> !t
  return %0 : !t
}
