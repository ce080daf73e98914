// RUN: placedc-opt --split-input-file --verify-diagnostics %s

// expected-error@below {{the device must be cpu or cuda, not tpu}}
#a = #placed.placement<tpu, [0]>

// -----

// expected-error@below {{the ranks must be a list}}
#a = #placed.placement<cpu, 0>

// -----

// expected-error@below {{rank 1 is negative or given twice}}
#a = #placed.placement<cpu, [[0, 1], [1, 2]]>

// -----

// expected-error@below {{rank -1 is negative or given twice}}
#a = #placed.placement<cpu, [-1]>

// -----

// expected-error@below {{the rows of a mesh must have one shape}}
#a = #placed.placement<cpu, [[0, 1], [2]]>

// -----

// expected-error@below {{a mesh has at most 8 axes}}
#a = #placed.placement<cpu, [[[[[[[[[0]]]]]]]]]>

// -----

// expected-error@below {{a split needs a dimension of 0 or more}}
#a = #placed.sbp<[S(-1)]>

// -----

// expected-error@below {{an outer and a unit of 1 or more}}
#a = #placed.sbp<[S(0, unit=0)]>

// -----

// expected-error@below {{expected 'unit' or 'outer'}}
#a = #placed.sbp<[S(0, inner=2)]>

// -----

// expected-error@below {{expected 'P', 'S' or 'B'}}
#a = #placed.sbp<[R]>

// -----

// expected-error@below {{a partial is sum, max or min}}
#a = #placed.sbp<[P(prod)]>

// -----

// expected-error@below {{the partials of one layout must be of one kind}}
#a = #placed.sbp<[P(sum), P(max)]>

// -----

// expected-error@below {{a mesh of 1 axes needs as many SBPs, not 2}}
#a = #placed.layout<#placed.placement<cpu, [0, 1]>, [B, B]>

// -----

// expected-error@below {{cannot split dimension 1 of a tensor of rank 1}}
!t = tensor<4xf32, #placed.layout<#placed.placement<cpu, [0, 1]>, [S(1)]>>

// -----

// expected-error@below {{outer x unit must divide the split dimension, which is 6}}
!t = tensor<6xf32, #placed.layout<#placed.placement<cpu, [0, 1]>, [S(0, outer=2, unit=2)]>>
