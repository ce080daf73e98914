// RUN: placedc-opt --split-input-file --verify-diagnostics %s

func.func @f(%a: tensor<2x3xf32>) {
  // expected-error@below {{must keep the number of elements}}
  %0 = placed.reshape %a : tensor<2x3xf32> -> tensor<5xf32>
  return
}

// -----

func.func @f(%a: tensor<2x3xf32>) {
  // expected-error@below {{and type 'f32'}}
  %0 = placed.reshape %a : tensor<2x3xf32> -> tensor<6xi32>
  return
}

// -----

func.func @f(%a: tensor<2x3xf32>) {
  // expected-error@below {{needs a permutation}}
  %0 = placed.transpose %a [1, 1] : tensor<2x3xf32> -> tensor<3x3xf32>
  return
}

// -----

func.func @f(%a: tensor<2x3xf32>) {
  // expected-error@below {{needs a permutation}}
  %0 = placed.transpose %a [-1, 0] : tensor<2x3xf32> -> tensor<3x2xf32>
  return
}

// -----

func.func @f(%a: tensor<2x3xf32>) {
  // expected-error@below {{needs a result of shape [3, 2]}}
  %0 = placed.transpose %a [1, 0] : tensor<2x3xf32> -> tensor<2x3xf32>
  return
}

// -----

func.func @f(%a: tensor<2x3xf32>) {
  // expected-error@below {{needs distinct, ascending dimensions}}
  %0 = placed.broadcast %a [1, 0] : tensor<2x3xf32> -> tensor<3x2xf32>
  return
}

// -----

func.func @f(%a: tensor<1xf32>) {
  // expected-error@below {{needs an input of shape [3]}}
  %0 = placed.broadcast %a [1] : tensor<1xf32> -> tensor<2x3xf32>
  return
}

// -----

func.func @f(%a: tensor<4xf32>) {
  // expected-error@below {{dimensions below 1}}
  %0 = placed.slice %a dim 1 start 0 step 1 : tensor<4xf32> -> tensor<4xf32>
  return
}

// -----

func.func @f(%a: tensor<2x3xf32>) {
  // expected-error@below {{needs a result of shape [2, 2]}}
  %0 = placed.slice %a dim 1 start 0 step 1 : tensor<2x3xf32> -> tensor<1x2xf32>
  return
}

// -----

func.func @f(%a: tensor<4xf32>) {
  // expected-error@below {{reads outside its input}}
  %0 = placed.slice %a dim 0 start 1 step 3 : tensor<4xf32> -> tensor<2xf32>
  return
}

// -----

func.func @f(%a: tensor<4xf32>) {
  // expected-error@below {{reads outside its input}}
  %0 = placed.slice %a dim 0 start 1 step -1 : tensor<4xf32> -> tensor<3xf32>
  return
}

// -----

func.func @f(%a: tensor<4xf32>) {
  // expected-error@below {{dimensions below 0}}
  %0 = placed.windows %a dim 0 stride 1 dilation 1 : tensor<4xf32> -> tensor<4xf32>
  return
}

// -----

func.func @f(%a: tensor<4xf32>) {
  // expected-error@below {{reads outside its input}}
  %0 = placed.windows %a dim 0 stride 2 dilation 2 : tensor<4xf32> -> tensor<2x2xf32>
  return
}

// -----

func.func @f(%a: tensor<4xf32>) {
  // expected-error@below {{reads outside its input}}
  %0 = placed.windows %a dim 0 stride 0 dilation 1 : tensor<4xf32> -> tensor<2x2xf32>
  return
}

// -----

func.func @f(%a: tensor<2x3xf32>) {
  // expected-error@below {{needs a result of shape [4, 3]}}
  %0 = placed.concat %a, %a dim 0 : tensor<2x3xf32>, tensor<2x3xf32> -> tensor<4x4xf32>
  return
}

// -----

func.func @f(%a: tensor<4xf32>) {
  // expected-error@below {{sizes add up to the result's}}
  %0 = placed.concat %a, %a dim 0 : tensor<4xf32>, tensor<4xf32> -> tensor<7xf32>
  return
}
