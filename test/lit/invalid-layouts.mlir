// RUN: placedc-opt --split-input-file --verify-diagnostics %s

func.func @f(%a: tensor<4xf32>) {
  // expected-error@below {{needs a result of shape [4]}}
  %0 = placed.to_global %a : tensor<4xf32> to tensor<2xf32>
  return
}

// -----

func.func @f(%a: tensor<4xf32>) {
  // expected-error@below {{one of cpu, cuda}}
  %0 = placed.to_global %a {device = "tpu"} : tensor<4xf32> to tensor<4xf32>
  return
}

// -----

func.func @f(%a: tensor<4xf32>) {
  // expected-error@below {{needs a layout on both sides}}
  %0 = placed.boxing %a : tensor<4xf32> to tensor<4xf32>
  return
}

// -----

func.func @f(%a: tensor<4xf32, #placed.layout<#placed.placement<cpu, [0, 1]>, [B]>>) {
  // expected-error@below {{needs a result of shape [4]}}
  %0 = placed.boxing %a
    : tensor<4xf32, #placed.layout<#placed.placement<cpu, [0, 1]>, [B]>> to tensor<2xf32, #placed.layout<#placed.placement<cpu, [0, 1]>, [B]>>
  return
}

// -----

func.func @f(%a: tensor<4xf32>) {
  // expected-error@below {{needs a rank of its layout}}
  %0 = placed.to_local %a of #placed.layout<#placed.placement<cpu, [0, 1]>, [B]> on 2 : tensor<4xf32> -> tensor<4xf32>
  return
}

// -----

func.func @f(%a: tensor<4xf32>) {
  // expected-error@below {{cannot split dimension 1}}
  %0 = placed.to_local %a of #placed.layout<#placed.placement<cpu, [0, 1]>, [S(1)]> on 0
    : tensor<4xf32> -> tensor<4xf32>
  return
}

// -----

func.func @f(%a: tensor<4xf32>) {
  // expected-error@below {{needs shards with the dimensions}}
  %0 = placed.to_local %a of #placed.layout<#placed.placement<cpu, [0, 1]>, [S(0)]> on 1
    : tensor<4xf32> -> tensor<2x1xf32>
  return
}

// -----

func.func @f(%a: tensor<4xf32>) {
  // expected-error@below {{needs one shard for each rank}}
  %0 = placed.from_local %a as <#placed.placement<cpu, [0, 1]>, [B]> : tensor<4xf32> -> tensor<4xf32>
  return
}

// -----

func.func @f(%a: tensor<4xf32>) {
  // expected-error@below {{cannot split dimension 1}}
  %0 = placed.from_local %a, %a as <#placed.placement<cpu, [0, 1]>, [S(1)]>
    : tensor<4xf32>, tensor<4xf32> -> tensor<4xf32>
  return
}

// -----

func.func @f(%a: tensor<4xf32>) {
  // expected-error@below {{and the element type of the whole}}
  %0 = placed.from_local %a, %a as <#placed.placement<cpu, [0, 1]>, [S(0)]>
    : tensor<4xf32>, tensor<4xf32> -> tensor<8xi32>
  return
}
