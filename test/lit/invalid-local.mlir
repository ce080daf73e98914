// RUN: placedc-opt --split-input-file --verify-diagnostics %s

func.func @f() {
  // expected-error@below {{must be tensor<i64>}}
  %0 = placed.per_worker [0, 1] : tensor<2xi64>
  return
}

// -----

func.func @f(%a: tensor<2x3xf32>, %b: tensor<i64>) {
  // expected-error@below {{needs a result of shape [2, 2]}}
  %0 = placed.dynamic_slice %a dim 1 start %b : tensor<2x3xf32>, tensor<i64> -> tensor<1x2xf32>
  return
}

// -----

func.func @f(%a: tensor<4xf32>, %b: tensor<i64>) {
  // expected-error@below {{reads outside its input}}
  %0 = placed.dynamic_slice %a dim 0 start %b : tensor<4xf32>, tensor<i64> -> tensor<5xf32>
  return
}

// -----

func.func @f(%a: tensor<4xf32>) {
  // expected-error@below {{needs peers for each piece}}
  placed.exchange 0(%a) to [] from [] : (tensor<4xf32>) -> ()
  return
}

// -----

func.func @f(%a: tensor<2x3xf32>) {
  // expected-error@below {{needs panels of rank 3 or more}}
  %0 = placed.packed_matmul %a, %a : tensor<2x3xf32>, tensor<2x3xf32> -> tensor<2x3xf32>
  return
}

// -----

func.func @f(%a: tensor<2x3xf32>, %b: tensor<1x3x8xf32>) {
  // expected-error@below {{needs panels of shape [2, 3, 8]}}
  %0 = placed.packed_matmul %a, %b : tensor<2x3xf32>, tensor<1x3x8xf32> -> tensor<2x9xf32>
  return
}

// -----

func.func @f(%a: tensor<2x3xf32>, %b: tensor<1x3x8xf32>) {
  // expected-error@below {{needs a result of shape [2, 8]}}
  %0 = placed.packed_matmul %a, %b : tensor<2x3xf32>, tensor<1x3x8xf32> -> tensor<3x8xf32>
  return
}

// -----

func.func @f(%a: tensor<4xf32>) {
  // expected-error@below {{needs a body that takes its operands and yields its result}}
  %0 = placed.kernel rows(%a) : (tensor<4xf32>) -> tensor<4xf32> {
  ^bb0(%x: tensor<4xi64>):
    placed.yield %x
    : tensor<4xi64>
  }
  return
}

// -----

func.func @f(%a: tensor<4xf32>) {
  // expected-error@below {{expects a non-empty block}}
  %0 = placed.kernel rows(%a) : (tensor<4xf32>) -> tensor<4xf32> {
  ^bb0(%x: tensor<4xf32>):
  }
  return
}

// -----

func.func @f(%a: tensor<4xf32>) {
  // expected-error@below {{reaches outside its input}}
  %0 = placed.alias %a start 3 : tensor<4xf32> -> tensor<2xf32>
  return
}

// -----

func.func @f(%a: tensor<4xf32>) {
  // expected-error@below {{and type 'f32'}}
  %0 = placed.alias %a start 0 : tensor<4xf32> -> tensor<2xi32>
  return
}

// -----

func.func @f(%a: tensor<4xf32>, %b: tensor<5xf32>) {
  // expected-error@below {{of this kind has only one result}}
  %0:2 = placed.kernel scan(%a, %b) : (tensor<4xf32>, tensor<5xf32>) -> (tensor<4xf32>, tensor<5xf32>) {
  ^bb0(%x: tensor<4xf32>, %y: tensor<5xf32>):
    placed.yield %x, %y : tensor<4xf32>, tensor<5xf32>
  }
  return
}

// -----

func.func @f() {
  // expected-error@below {{each piece has its sources and its offset}}
  %0 = placed.receive 0 from [array<i64: 1>] at [] : tensor<4xf32>
  return
}
