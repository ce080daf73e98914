// RUN: placedc-opt --split-input-file --verify-diagnostics %s

func.func @f() {
  // expected-error@below {{must be statically shaped or bounded tensor}}
  %0 = placed.parameter "w" : tensor<?xf32>
  return
}

// -----

func.func @f() {
  // expected-error@below {{must be statically shaped or bounded tensor}}
  %0 = placed.parameter "w" : tensor<4xcomplex<f32>>
  return
}

// -----

func.func @f() {
  // expected-error@below {{must give a scalar}}
  %0 = placed.constant 1.0 : f64 -> tensor<1xf32>
  return
}

// -----

func.func @f() {
  // expected-error@below {{from an f64 for floats}}
  %0 = placed.constant 1 : i64 -> tensor<f32>
  return
}

// -----

func.func @f() {
  // expected-error@below {{must give a vector}}
  %0 = placed.iota : tensor<2x2xi64>
  return
}

// -----

func.func @f(%a: tensor<4xf32>) {
  // expected-error@below {{attribute 'fn' failed to satisfy constraint}}
  %0 = placed.elementwise relu %a : tensor<4xf32> -> tensor<4xf32>
  return
}

// -----

func.func @f(%a: tensor<4xf32>) {
  // expected-error@below {{add takes 2 operands}}
  %0 = placed.elementwise add %a : tensor<4xf32> -> tensor<4xf32>
  return
}

// -----

func.func @f(%a: tensor<4xf32>, %b: tensor<1xf32>) {
  // expected-error@below {{needs operands of shape [4]}}
  %0 = placed.elementwise add %a, %b : tensor<4xf32>, tensor<1xf32> -> tensor<4xf32>
  return
}

// -----

func.func @f(%a: tensor<4xf32>, %b: tensor<4xf32>, %c: tensor<4xf32>) {
  // expected-error@below {{and type 'i1'}}
  %0 = placed.elementwise select %a, %b, %c : tensor<4xf32>, tensor<4xf32>, tensor<4xf32> -> tensor<4xf32>
  return
}

// -----

func.func @f(%a: tensor<4xi64>) {
  // expected-error@below {{exp is not defined on 'i64'}}
  %0 = placed.elementwise exp %a : tensor<4xi64> -> tensor<4xi64>
  return
}

// -----

func.func @f(%a: tensor<4xf32>, %b: tensor<4xf32>) {
  // expected-error@below {{xor is not defined on 'f32'}}
  %0 = placed.elementwise xor %a, %b : tensor<4xf32>, tensor<4xf32> -> tensor<4xf32>
  return
}

// -----

func.func @f(%a: tensor<i32>, %b: tensor<i32>) {
  // expected-error@below {{random is not defined on 'i32'}}
  %0 = placed.elementwise random %a, %b : tensor<i32>, tensor<i32> -> tensor<i32>
  return
}

// -----

func.func @f(%a: tensor<4xf32>) {
  // expected-error@below {{bitcast must keep the width}}
  %0 = placed.elementwise bitcast %a : tensor<4xf32> -> tensor<4xi64>
  return
}

// -----

func.func @f(%a: tensor<4xf32>, %b: tensor<4xf32>) {
  // expected-error@below {{needs a result of shape [4] and type 'i1'}}
  %0 = placed.elementwise lt %a, %b : tensor<4xf32>, tensor<4xf32> -> tensor<4xf32>
  return
}

// -----

func.func @f(%a: tensor<2x3xf32>) {
  // expected-error@below {{needs distinct, ascending dimensions below 2}}
  %0 = placed.reduce sum %a over [1, 0] : tensor<2x3xf32> -> tensor<f32>
  return
}

// -----

func.func @f(%a: tensor<2x3xf32>) {
  // expected-error@below {{needs distinct, ascending dimensions below 2}}
  %0 = placed.reduce sum %a over [-1] : tensor<2x3xf32> -> tensor<2xf32>
  return
}

// -----

func.func @f(%a: tensor<2x3xf32>) {
  // expected-error@below {{needs a result of shape [3]}}
  %0 = placed.reduce sum %a over [0] : tensor<2x3xf32> -> tensor<2xf32>
  return
}

// -----

func.func @f(%a: tensor<f32>) {
  // expected-error@below {{dimensions below 0}}
  %0 = placed.scan sum %a : tensor<f32> -> tensor<f32>
  return
}

// -----

func.func @f(%a: tensor<4xf32>) {
  // expected-error@below {{needs a result of shape [4]}}
  %0 = placed.scan sum %a : tensor<4xf32> -> tensor<3xf32>
  return
}

// -----

func.func @f(%a: tensor<f32>) {
  // expected-error@below {{dimensions below 0}}
  %0 = placed.sort %a : tensor<f32> -> tensor<i64>
  return
}

// -----

func.func @f(%a: tensor<4xf32>) {
  // expected-error@below {{needs a result of shape [4]}}
  %0 = placed.sort %a : tensor<4xf32> -> tensor<3xi64>
  return
}

// -----

func.func @f(%a: tensor<4xf32>) {
  // expected-error@below {{needs a right operand of rank 2 or more}}
  %0 = placed.matmul %a, %a : tensor<4xf32>, tensor<4xf32> -> tensor<f32>
  return
}

// -----

func.func @f(%a: tensor<2x3xf32>) {
  // expected-error@below {{needs a right operand of shape [3, 3]}}
  %0 = placed.matmul %a, %a : tensor<2x3xf32>, tensor<2x3xf32> -> tensor<2x3xf32>
  return
}

// -----

func.func @f(%a: tensor<2x3xf32>, %b: tensor<3x5xf32>) {
  // expected-error@below {{needs a result of shape [2, 5]}}
  %0 = placed.matmul %a, %b : tensor<2x3xf32>, tensor<3x5xf32> -> tensor<2x3xf32>
  return
}

// -----

func.func @f(%a: tensor<4xf32>) {
  // expected-error@below {{needs float operands of rank 4}}
  %0 = placed.attention %a, %a, %a {scale = 1.0} : tensor<4xf32>, tensor<4xf32>, tensor<4xf32> -> tensor<4xf32>
  return
}

// -----

func.func @f(%a: tensor<1x2x4x8xf32>, %b: tensor<1x5x3x8xf32>, %c: tensor<1x5x3x8xf32>) {
  // expected-error@below {{key heads that divides the number of query heads}}
  %0 = placed.attention %a, %b, %c {scale = 1.0}
    : tensor<1x2x4x8xf32>, tensor<1x5x3x8xf32>, tensor<1x5x3x8xf32> -> tensor<1x2x4x8xf32>
  return
}

// -----

func.func @f(%a: tensor<1x2x4x8xf32>, %b: tensor<1x5x2x7xf32>, %c: tensor<1x5x2x8xf32>) {
  // expected-error@below {{needs a key of shape [1, 5, 2, 8]}}
  %0 = placed.attention %a, %b, %c {scale = 1.0}
    : tensor<1x2x4x8xf32>, tensor<1x5x2x7xf32>, tensor<1x5x2x8xf32> -> tensor<1x2x4x8xf32>
  return
}

// -----

func.func @f(%a: tensor<1x2x4x8xf32>, %b: tensor<1x5x2x8xf32>, %c: tensor<3x5x2x8xf32>) {
  // expected-error@below {{needs a value of shape [1, 5, 2, 8]}}
  %0 = placed.attention %a, %b, %c {scale = 1.0}
    : tensor<1x2x4x8xf32>, tensor<1x5x2x8xf32>, tensor<3x5x2x8xf32> -> tensor<1x2x4x8xf32>
  return
}

// -----

func.func @f(%a: tensor<1x2x4x8xf32>, %b: tensor<1x5x2x8xf32>, %c: tensor<1x5x2x8xf32>, %d: tensor<1x2x2x5xi1>) {
  // expected-error@below {{needs terms that broadcast to [1, 4, 2, 5]}}
  %0 = placed.attention %a, %b, %c, %d {scale = 1.0}
    : tensor<1x2x4x8xf32>, tensor<1x5x2x8xf32>, tensor<1x5x2x8xf32>, tensor<1x2x2x5xi1> -> tensor<1x2x4x8xf32>
  return
}

// -----

!t = tensor<1x1x1x1xf32>
func.func @f(%a: !t) {
  // expected-error@below {{needs one mask, of floats or of i1}}
  %0 = placed.attention %a, %a, %a, %a, %a {scale = 1.0} : !t, !t, !t, !t, !t -> !t
  return
}

// -----

!t = tensor<1x1x1x1xf32>
func.func @f(%a: !t) {
  // expected-error@below {{needs a mask region that takes an element of each term}}
  %0 = placed.attention %a, %a, %a, %a {scale = 1.0} : !t, !t, !t, !t -> !t mask {
  ^bb0(%x: tensor<i1>):
    placed.yield %x : tensor<i1>
  }
  return
}

// -----

!t = tensor<1x1x1x1xf32>
func.func @f(%a: !t, %ranges: tensor<1x1x2x2xi64>) {
  // expected-error@below {{needs key ranges that broadcast to [1, 1, 1, 2]}}
  %0 = placed.attention %a, %a, %a, %a within %ranges {scale = 1.0} : !t, !t, !t, !t, tensor<1x1x2x2xi64> -> !t
  return
}

// -----

func.func @f(%a: tensor<1x2x4x8xf32>, %b: tensor<1x5x2x8xf32>, %c: tensor<1x5x2x8xf32>) {
  // expected-error@below {{needs a result of shape [1, 2, 4, 8]}}
  %0 = placed.attention %a, %b, %c {scale = 1.0}
    : tensor<1x2x4x8xf32>, tensor<1x5x2x8xf32>, tensor<1x5x2x8xf32> -> tensor<1x5x2x8xf32>
  return
}

// -----

func.func @f(%a: tensor<4xf32>, %b: tensor<4xi64>) {
  // expected-error@below {{a dimension for each after the batch}}
  %0 = placed.gather %a[%b] batch 1 : tensor<4xf32>, tensor<4xi64> -> tensor<4xf32>
  return
}

// -----

func.func @f(%a: tensor<2x3xf32>, %b: tensor<4xi64>) {
  // expected-error@below {{needs indices of one shape that starts with the batch}}
  %0 = placed.gather %a[%b] batch 1 : tensor<2x3xf32>, tensor<4xi64> -> tensor<4xf32>
  return
}

// -----

func.func @f(%a: tensor<2x3xf32>, %b: tensor<4xi64>) {
  // expected-error@below {{needs a result of shape [4, 3]}}
  %0 = placed.gather %a[%b] batch 0 : tensor<2x3xf32>, tensor<4xi64> -> tensor<4xf32>
  return
}

// -----

func.func @f(%a: tensor<2x3xf32>, %b: tensor<4xi64>) {
  // expected-error@below {{needs updates of shape [4, 3]}}
  %0 = placed.scatter set %a[%b], %a batch 0 : tensor<2x3xf32>, tensor<2x3xf32>, tensor<4xi64> -> tensor<2x3xf32>
  return
}

// -----

func.func @f(%a: tensor<4xf32>, %b: tensor<4xi64>) {
  // expected-error@below {{needs a result of shape [4] and type 'f32'}}
  %0 = placed.scatter sum %a[%b], %a batch 0 : tensor<4xf32>, tensor<4xf32>, tensor<4xi64> -> tensor<4xi64>
  return
}

// -----

func.func @f(%a: tensor<4xf32>) {
  // expected-error@below {{1-bit signless integer}}
  placed.check %a, "no" : tensor<4xf32>
  return
}

// -----

func.func @f(%mask: tensor<2x3xi1>, %x: tensor<4x5xf32>, %enabled: tensor<i1>) {
  // expected-error@below {{needs an input of shape [3, 5]}}
  %0 = placed.masked_sum %mask, %x if %enabled : tensor<2x3xi1>, tensor<4x5xf32>, tensor<i1> -> tensor<2x5xf32>
  return
}

// -----

!t = tensor<1x1x1x1xf32>
func.func @f(%a: !t) {
  // expected-error@below {{needs a result of shape [1, 1, 1, 2]}}
  %0 = placed.attention_statistics %a, %a, %a {scale = 1.0} : !t, !t, !t -> !t
  return
}

// -----

!t = tensor<1x1x1x1xf32>
func.func @f(%a: !t) {
  // expected-error@below {{needs two saved values, or none}}
  %0 = placed.attention_gradient key %a, %a, %a, %a saved(%a) {scale = 1.0} : !t, !t, !t, !t, !t -> !t
  return
}
