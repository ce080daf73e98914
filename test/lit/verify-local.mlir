// RUN: placedc-opt --verify-local --split-input-file --verify-diagnostics %s

func.func @f(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error@below {{exp must be in a kernel}}
  %0 = placed.elementwise exp %x : tensor<4xf32> -> tensor<4xf32>
  return %0 : tensor<4xf32>
}

// -----

func.func @f(%x: tensor<4xf32>) {
  // expected-error@below {{a scan kernel has the body of rows}}
  %0 = placed.kernel scan(%x) : (tensor<4xf32>) -> tensor<4xf32> {
  ^bb0(%a: tensor<4xf32>):
    %b = placed.elementwise exp %a : tensor<4xf32> -> tensor<4xf32>
    placed.yield %b : tensor<4xf32>
  }
  return
}

// -----

!t = tensor<4x4xf32>
func.func @f(%x: !t) attributes {placed.device = "cpu"} {
  %0 = placed.kernel matmul(%x) : (!t) -> !t {
  ^bb0(%a: !t):
    // expected-error@below {{this device has no kernel that can hold a matmul}}
    %b = placed.matmul %a, %a : !t, !t -> !t
    placed.yield %b : !t
  }
  return
}

// -----

func.func @f(%x: tensor<0xf32>) {
  // expected-error@below {{a kernel cannot read an empty tensor}}
  %0 = placed.kernel rows(%x) : (tensor<0xf32>) -> tensor<0xf32> {
  ^bb0(%a: tensor<0xf32>):
    %b = placed.elementwise exp %a : tensor<0xf32> -> tensor<0xf32>
    placed.yield %b : tensor<0xf32>
  }
  return
}

// -----

func.func @f(%x: tensor<4xi1>) {
  // expected-error@below {{a check must be of a scalar}}
  placed.check %x, "no" : tensor<4xi1>
  return
}

// -----

module attributes {placed.workers = ["cpu:0", "cuda:0"]} {
  // expected-error@below {{its workers must be cpu workers of the module}}
  func.func @f() attributes {placed.device = "cpu", placed.workers = array<i64: 0, 1>} {
    return
  }
}
