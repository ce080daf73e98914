// RUN: placedc-opt --placement cpu:0,1 --auto --assign-placements --search-sbp %s | FileCheck %s
// RUN: placedc-opt --placement cpu:0,1 --auto --assign-placements --search-sbp %s \
// RUN:   | placedc-opt --infer-sbp --insert-boxing | FileCheck %s --check-prefix=BOXED

// One row cannot be shared out, so the weights are: by columns, and then by rows.
// CHECK: placed.chosen_ops = {matmul_0 = "B; S(1) -> S(1)", matmul_1 = "S(1); S(0) -> P(sum)"}
// CHECK-SAME: placed.chosen_tensors = {v = "S(1)", w = "S(0)", x = "B"}

// Propagation finds the same from the weights, so no op's layout needs to be kept.
// BOXED: placed.chosen_ops = {}
// BOXED-COUNT-2: placed.matmul
// BOXED-NEXT: placed.boxing
// BOXED-NEXT: return
func.func @mlp(%x: tensor<1x256xf32> {placed.input = "x"}) -> tensor<1x256xf32> {
  %v = placed.parameter "v" : tensor<256x65536xf32>
  %w = placed.parameter "w" : tensor<65536x256xf32>
  %0 = placed.matmul %x, %v : tensor<1x256xf32>, tensor<256x65536xf32> -> tensor<1x65536xf32>
  %1 = placed.matmul %0, %w : tensor<1x65536xf32>, tensor<65536x256xf32> -> tensor<1x256xf32>
  return %1 : tensor<1x256xf32>
}
