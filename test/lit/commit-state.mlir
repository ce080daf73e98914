// RUN: placedc-opt --commit-state %s | FileCheck %s

#p = #placed.placement<cpu, [0, 1]>
#q = #placed.placement<cpu, [2]>
!x = tensor<4xf32, #placed.layout<#p, [S(0)]>>
!fits = tensor<4xi1, #placed.layout<#p, [S(0)]>>
!w = tensor<3xf32, #placed.layout<#q, [B]>>

// The state is on another placement than the check, and is sent the verdict of both ranks.
// CHECK-LABEL: @elsewhere
// CHECK: placed.reduce min {{.*}} -> tensor<i1, {{.*}}[P(min)]>>
// CHECK-NEXT: placed.check
// CHECK: %[[OK:.*]] = placed.boxing {{.*}}[P(min)]>> to tensor<i1, {{.*}}[B]>>
// CHECK-NEXT: %[[NEW:.*]] = placed.elementwise exp %arg1
// CHECK-NEXT: %[[ALL:.*]] = placed.broadcast %[[OK]]
// CHECK-NEXT: %[[KEPT:.*]] = placed.elementwise select %[[ALL]], %[[NEW]], %arg1
// CHECK-NEXT: return %[[KEPT]]
func.func @elsewhere(%x: !x, %w: !w {placed.state = "w"}) -> (!w {placed.state = "w"}) {
  %fits = placed.elementwise eq %x, %x : !x, !x -> !fits
  placed.check %fits, "NaN" : !fits
  %new = placed.elementwise exp %w : !w -> !w
  return %new : !w
}

// CHECK-LABEL: @guarded
// CHECK-NEXT: placed.check %arg0, "no" :
// CHECK-NEXT: placed.elementwise exp
// CHECK-NEXT: return
func.func @guarded(%fits: !fits, %w: !w {placed.state = "w"}) -> (!w {placed.state = "w"}) {
  placed.check %fits, "no" {placed.guard} : !fits
  %new = placed.elementwise exp %w : !w -> !w
  return %new : !w
}
