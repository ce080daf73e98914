// RUN: placedc-opt --verify-link --split-input-file --verify-diagnostics %s

func.func @f(%x: tensor<4xf32>) attributes {placed.arena = 64} {
  // expected-error@below {{needs either `placed.result` or `placed.offset`}}
  %0 = placed.kernel rows(%x) : (tensor<4xf32>) -> tensor<4xf32> {
  ^bb0(%a: tensor<4xf32>):
    %b = placed.elementwise exp %a : tensor<4xf32> -> tensor<4xf32>
    placed.yield %b : tensor<4xf32>
  }
  return
}

// -----

func.func @f(%x: tensor<4xf32>) attributes {placed.arena = 64} {
  // expected-error@below {{writes past the end of its arena of 64 bytes}}
  %0 = placed.kernel rows(%x) {placed.offset = array<i64: 64>} : (tensor<4xf32>) -> tensor<4xf32> {
  ^bb0(%a: tensor<4xf32>):
    %b = placed.elementwise exp %a : tensor<4xf32> -> tensor<4xf32>
    placed.yield %b : tensor<4xf32>
  }
  return
}

// -----

func.func @f(%x: tensor<4xf32>) attributes {placed.arena = 64} {
  // expected-error@below {{a kernel has no attribute `placed.ofset`. Did you mean}}
  %0 = placed.kernel rows(%x) {placed.ofset = array<i64: 0>} : (tensor<4xf32>) -> tensor<4xf32> {
  ^bb0(%a: tensor<4xf32>):
    %b = placed.elementwise exp %a : tensor<4xf32> -> tensor<4xf32>
    placed.yield %b : tensor<4xf32>
  }
  return
}

// -----

func.func @f(%x: tensor<4xf32>) -> tensor<4xf32> attributes {placed.arena = 64} {
  %0 = placed.kernel rows(%x) {placed.offset = array<i64: 0>} : (tensor<4xf32>) -> tensor<4xf32> {
  ^bb0(%a: tensor<4xf32>):
    %b = placed.elementwise exp %a : tensor<4xf32> -> tensor<4xf32>
    placed.yield %b : tensor<4xf32>
  }
  // expected-error@below {{no kernel writes result 0}}
  return %0 : tensor<4xf32>
}

// -----

func.func @f(%x: tensor<4xf32>) attributes {placed.arena = 64} {
  // expected-error@below {{placed.exchange cannot exist after the link phase}}
  placed.exchange 0(%x) to [array<i64: 1>] from [] : (tensor<4xf32>) -> ()
  return
}

// -----

func.func @f(%x: tensor<4xf32>) attributes {placed.arena = 64} {
  %0 = placed.kernel rows(%x) {placed.offset = array<i64: 0>} : (tensor<4xf32>) -> tensor<4xf32> {
  ^bb0(%a: tensor<4xf32>):
    %b = placed.elementwise exp %a : tensor<4xf32> -> tensor<4xf32>
    placed.yield %b : tensor<4xf32>
  }
  placed.send 0(%0) to [array<i64: 1>] : tensor<4xf32>
  // expected-error@below {{offset 8 of the arena overlaps a value that is still needed}}
  %1 = placed.kernel rows(%x) {placed.offset = array<i64: 8>} : (tensor<4xf32>) -> tensor<4xf32> {
  ^bb0(%a: tensor<4xf32>):
    %b = placed.elementwise tanh %a : tensor<4xf32> -> tensor<4xf32>
    placed.yield %b : tensor<4xf32>
  }
  placed.await send 0
  return
}

// -----

func.func @f() attributes {placed.arena = 0} {
  // expected-error@below {{offset 0 of the inbox overlaps}}
  %0:2 = placed.receive 0 from [array<i64: 1>, array<i64: 2>] at [0, 0] : tensor<4xf32>, tensor<4xf32>
  return
}
