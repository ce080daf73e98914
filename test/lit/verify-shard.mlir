// RUN: placedc-opt --verify-shard --split-input-file --verify-diagnostics %s
// Whoever starts with the next phase gets the same errors.
// RUN: placedc-opt --outline-loops --split-input-file --verify-diagnostics %s

#p = #placed.placement<cpu, [0, 1]>
!partial = tensor<4x4xf32, #placed.layout<#p, [P(sum)]>>
!whole = tensor<4x4xf32, #placed.layout<#p, [B]>>
func.func @f(%x: !partial) {
  // expected-error@below {{exp cannot have the layouts [P(sum)] -> [B]: on each mesh axis it takes one of 'B -> B', 'S(0) -> S(0)', 'S(1) -> S(1)'}}
  %0 = placed.elementwise exp %x : !partial -> !whole
  return
}

// -----

#p = #placed.placement<cpu, [0, 1]>
!partial = tensor<4x4xf32, #placed.layout<#p, [P(sum)]>>
func.func @f(%x: !partial) {
  %0 = placed.elementwise neg %x : !partial -> !partial
  // expected-error@below {{exp cannot have the layouts [P(sum)] -> [P(sum)]}}
  %1 = placed.elementwise exp %x : !partial -> !partial
  return
}

// -----

#p = #placed.placement<cpu, [[0, 1], [2, 3]]>
!lhs = tensor<4x4xf32, #placed.layout<#p, [S(0), S(1)]>>
!rhs = tensor<4x4xf32, #placed.layout<#p, [B, S(0)]>>
!terms = tensor<4x4xf32, #placed.layout<#p, [S(0), P(sum)]>>
!rows = tensor<4x4xf32, #placed.layout<#p, [S(0), B]>>
func.func @f(%x: !lhs, %w: !rhs) {
  %0 = placed.matmul %x, %w : !lhs, !rhs -> !terms
  // expected-error@below {{matmul cannot have the layouts [S(0), S(1)]; [B, S(0)] -> [S(0), B]}}
  %1 = placed.matmul %x, %w : !lhs, !rhs -> !rows
  return
}

// -----

// The ranks have two rows and one, which are four elements and two, not three each.
#p = #placed.placement<cpu, [0, 1]>
!rows = tensor<3x2xf32, #placed.layout<#p, [S(0)]>>
!units = tensor<6xf32, #placed.layout<#p, [S(0, unit=2)]>>
!flat = tensor<6xf32, #placed.layout<#p, [S(0)]>>
func.func @f(%x: !rows) {
  %0 = placed.reshape %x : !rows -> !units
  // expected-error@below {{reshape cannot have the layouts [S(0)] -> [S(0)]}}
  %1 = placed.reshape %x : !rows -> !flat
  return
}

// -----

#p = #placed.placement<cpu, [0, 1]>
!here = tensor<4x4xf32, #placed.layout<#p, [B]>>
!there = tensor<4x4xf32, #placed.layout<#placed.placement<cpu, [2]>, [B]>>
func.func @f(%x: !here) {
  // expected-error@below {{only a boxing can move one}}
  %0 = placed.elementwise exp %x : !here -> !there
  return
}

// -----

#p = #placed.placement<cpu, [0, 1]>
!rows = tensor<4x4xf32, #placed.layout<#p, [S(0)]>>
!whole = tensor<4x4xf32, #placed.layout<#p, [B]>>
func.func @f(%x: !rows {placed.state = "x"}) -> (!whole {placed.state = "x"}) {
  // expected-error@below {{`x` starts as}}
  %0 = placed.boxing %x : !rows to !whole
  return %0 : !whole
}

// -----

func.func @f() {
  // expected-error@below {{every value must have a layout}}
  %0 = placed.iota : tensor<4xi64>
  return
}

// -----

#p = #placed.placement<cpu, [0, 1]>
!whole = tensor<4x4xf32, #placed.layout<#p, [B]>>
func.func @f(%x: !whole) {
  // expected-error@below {{placed.to_global cannot exist after the shard phase}}
  %0 = placed.to_global %x : !whole to !whole
  return
}

// -----

#p = #placed.placement<cpu, [0, 1]>
!pairs = tensor<?xf32, #placed.extents<["n[1:8]"], #placed.layout<#p, [S(0, unit=2)]>>>
func.func @f(%x: !pairs) {
  // expected-error@below {{[S(0, unit=2)] cannot split a float32[n] in every call}}
  %0 = placed.elementwise neg %x : !pairs -> !pairs
  return
}
