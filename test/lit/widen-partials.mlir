// RUN: placedc-opt --widen-partials %s | FileCheck %s

#p = #placed.placement<cpu, [0, 1]>
!lhs = tensor<4x4xf16, #placed.layout<#p, [S(1)]>>
!rhs = tensor<4x4xf16, #placed.layout<#p, [S(0)]>>
!terms = tensor<4x4xf16, #placed.layout<#p, [P(sum)]>>
!whole = tensor<4x4xf16, #placed.layout<#p, [B]>>

// CHECK-LABEL: @split_contraction
// CHECK: %[[PRODUCT:.*]] = placed.matmul %arg0, %arg1 {{.*}} -> tensor<4x4xf32,
// CHECK-NEXT: %[[OTHER:.*]] = placed.elementwise cast %arg2
// CHECK-NEXT: %[[SUM:.*]] = placed.elementwise add %[[PRODUCT]], %[[OTHER]]
// CHECK-NEXT: %[[WHOLE:.*]] = placed.boxing %[[SUM]] {{.*}} to tensor<4x4xf32,
// CHECK-NEXT: placed.elementwise cast %[[WHOLE]] {{.*}} -> tensor<4x4xf16,
func.func @split_contraction(%x: !lhs, %w: !rhs, %other: !terms) -> !whole {
  %product = placed.matmul %x, %w : !lhs, !rhs -> !terms
  %sum = placed.elementwise add %product, %other : !terms, !terms -> !terms
  %y = placed.boxing %sum : !terms to !whole
  return %y : !whole
}

// CHECK-LABEL: @whole_contraction
// CHECK-NOT: f32
func.func @whole_contraction(%x: !whole) -> !whole {
  %y = placed.matmul %x, %x : !whole, !whole -> !whole
  return %y : !whole
}
