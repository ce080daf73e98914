// RUN: placedc-opt --verify-prepare --split-input-file --verify-diagnostics %s

func.func @f(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error@below {{`placed.region` cannot exist after the prepare phase: the prepare phase removes it}}
  %0 = placed.elementwise exp %x {placed.region = 1} : tensor<4xf32> -> tensor<4xf32>
  return %0 : tensor<4xf32>
}

// -----

func.func @f(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error@below {{has no attribute `placed.stgae`. Did you mean}}
  %0 = placed.elementwise exp %x {placed.stgae = 1} : tensor<4xf32> -> tensor<4xf32>
  return %0 : tensor<4xf32>
}

// -----

func.func @f(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error@below {{has no attribute `placd.stage`}}
  %0 = placed.elementwise exp %x {placd.stage = 1} : tensor<4xf32> -> tensor<4xf32>
  return %0 : tensor<4xf32>
}

// -----

func.func @f(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error@below {{`placed.task` must be one of forward, backward, update}}
  %0 = placed.elementwise exp %x {placed.task = "sideways"} : tensor<4xf32> -> tensor<4xf32>
  return %0 : tensor<4xf32>
}

// -----

// expected-error@below {{a port has no attribute `placed.sate`}}
func.func @f(%x: tensor<4xf32> {placed.sate = "x"}) {
  return
}

// -----

func.func @f(%x: tensor<4xf32>) {
  // expected-error@below {{placed.alias cannot exist after the prepare phase: the local phase makes it}}
  %0 = placed.alias %x start 0 : tensor<4xf32> -> tensor<2xf32>
  return
}

// -----

func.func @f(%x: tensor<4xf32> {placed.state = "x"}) -> (tensor<4xi64> {placed.state = "x"}) {
  // expected-error@below {{`x` is a tensor<4xf32>, and cannot become a tensor<4xi64>}}
  %0 = placed.iota : tensor<4xi64>
  return %0 : tensor<4xi64>
}
