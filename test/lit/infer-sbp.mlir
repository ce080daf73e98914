// RUN: placedc-opt --infer-sbp --split-input-file --verify-diagnostics %s | FileCheck %s

// The bias is split to match the columns, the second weight to match its input, and the output is combined.
// CHECK-LABEL: @two_layers(%arg0: tensor<4x4xf32, #placed.layout<#p, [B]>>)
// CHECK: parameter "bias" : {{.*}}[S(0)]
// CHECK: parameter "down" : {{.*}}[S(0)]
// CHECK: elementwise add {{.*}} -> {{.*}}[S(1)]
// CHECK: placed.matmul {{.*}} -> {{.*}}[P(sum)]
// CHECK: return {placed.needs = [#placed.layout<#p, [B]>]}
#p = #placed.placement<cpu, [0, 1]>
!m = tensor<4x4xf32, #p>
func.func @two_layers(%x: !m) -> !m {
  %up = placed.parameter "up" {sbp = #placed.sbp<[S(1)]>} : !m
  %bias = placed.parameter "bias" : tensor<4xf32, #p>
  %down = placed.parameter "down" : !m
  %0 = placed.matmul %x, %up : !m, !m -> !m
  %1 = placed.broadcast %bias [1] : tensor<4xf32, #p> -> !m
  %2 = placed.elementwise add %0, %1 : !m, !m -> !m
  %3 = placed.matmul %2, %down : !m, !m -> !m
  return %3 : !m
}

// A partial sum passes a finite constant factor, but not an added constant.
// CHECK-LABEL: @partials
// CHECK: elementwise mul {{.*}} -> {{.*}}[P(sum)]
// CHECK: elementwise add {{.*}} {placed.needs = [#placed.layout<#p, [B]>, #placed.layout<#p, [B]>]}
!s = tensor<f32, #p>
func.func @partials(%x: tensor<7xf32, #p> {placed.sbp = #placed.sbp<[S(0)]>}) -> !s {
  %five = placed.constant 5.0 : f64 -> !s
  %0 = placed.reduce sum %x over [0] : tensor<7xf32, #p> -> !s
  %1 = placed.elementwise mul %0, %five : !s, !s -> !s
  %2 = placed.elementwise add %1, %five : !s, !s -> !s
  return %2 : !s
}

// -----

#p = #placed.placement<cpu, [[0, 1], [2, 3]]>
// expected-error@below {{needs one SBP for each of its 2 mesh axes}}
func.func @too_few_axes(%x: tensor<4xf32, #p> {placed.sbp = #placed.sbp<[S(0)]>}) {
  return
}

// -----

// expected-error@below {{needs values that have a placement}}
func.func @unplaced(%x: tensor<4xf32>) {
  return
}
