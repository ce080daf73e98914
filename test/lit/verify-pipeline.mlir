// RUN: placedc-opt --verify-pipeline --split-input-file --verify-diagnostics %s

!t = tensor<4xf32, #placed.placement<cpu, [0]>>
func.func @f(%x: !t) -> !t {
  // expected-error@below {{`placed.microbatch` cannot exist after the pipeline phase}}
  %0 = placed.elementwise exp %x {placed.microbatch = 1} : !t -> !t
  return %0 : !t
}

// -----

!t = tensor<4xf32, #placed.placement<cpu, [0]>>
func.func @f(%x: !t) -> !t {
  // expected-error@below {{`placed.task` cannot exist after the pipeline phase}}
  %0 = placed.elementwise exp %x {placed.task = "forward"} : !t -> !t
  return %0 : !t
}

// -----

func.func @f() {
  // expected-error@below {{every value must have a placement}}
  %0 = placed.iota : tensor<4xi64>
  return
}
