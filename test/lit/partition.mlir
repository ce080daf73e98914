// RUN: placedc-opt --partition --split-input-file %s | FileCheck %s

// Ranks with equal shapes share a function, and find their own rows through a table.
// CHECK: placed.workers = ["cpu:0", "cpu:1", "cpu:2"]
// CHECK-LABEL: @slice.0({{.*}}) -> (tensor<3xf32> {{.*}}placed.workers = array<i64: 0>
// CHECK-LABEL: @slice.1({{.*}}) -> (tensor<2xf32> {{.*}}placed.workers = array<i64: 1, 2>
// CHECK: %[[START:.*]] = placed.per_worker [3, 5]
// CHECK: placed.dynamic_slice {{.*}} start %[[START]]
#p = #placed.placement<cpu, [0, 1, 2]>
!whole = tensor<7xf32, #placed.layout<#p, [B]>>
!split = tensor<7xf32, #placed.layout<#p, [S(0)]>>
func.func @slice(%x: !whole) -> !split {
  %0 = placed.boxing %x : !whole to !split
  return %0 : !split
}

// -----

// Both ranks combine the pieces in the order of the mesh.
// CHECK-LABEL: @reduce_scatter.0
// CHECK: %[[R:.*]]:2 = placed.exchange 0({{.*}}) to [array<i64: 1, 1>, array<i64: 0, 0>] from [array<i64: 1, 1>, array<i64: 0, 0>]
// CHECK: placed.elementwise max %[[R]]#0, %[[R]]#1 : tensor<2xf32>
#p = #placed.placement<cpu, [1, 0]>
!partial = tensor<4xf32, #placed.layout<#p, [P(max)]>>
!split = tensor<4xf32, #placed.layout<#p, [S(0)]>>
func.func @reduce_scatter(%x: !partial) -> !split {
  %0 = placed.boxing %x : !partial to !split
  return %0 : !split
}

// -----

// Indices count from the rank's first row.
// CHECK-LABEL: @embedding.0
// CHECK: placed.per_worker [0, 5]
// CHECK: %[[I:.*]] = placed.elementwise sub %arg1
// CHECK: placed.gather %arg0[%[[I]]] batch 0 : tensor<5xf32>
#p = #placed.placement<cpu, [0, 1]>
!table = tensor<10xf32, #placed.layout<#p, [S(0)]>>
!ids = tensor<3xi64, #placed.layout<#p, [B]>>
!rows = tensor<3xf32, #placed.layout<#p, [P(sum)]>>
func.func @embedding(%table: !table, %ids: !ids) -> !rows {
  %0 = placed.gather %table[%ids] batch 0 : !table, !ids -> !rows
  return %0 : !rows
}

// -----

// Ranks share a function even though their shares of n rows differ. Each sets a symbol to the number of ranks after it.
// CHECK-LABEL: @varying.0(%arg0: tensor<?xf32, #placed.extents<["((placedc_after0[0:2] + n[1:9]) // 3)"]>>
// CHECK-SAME: placed.workers = array<i64: 0, 1, 2>
// CHECK: %[[AFTER:.*]] = placed.per_worker [2, 1, 0]
// CHECK: placed.set_size "placedc_after0[0:2]" = %[[AFTER]]
// CHECK: placed.exchange 0(%arg0, %arg0, %arg0)
// CHECK-SAME: "((n[1:9] + 2) // 3)"{{.*}}"((n[1:9] + 1) // 3)"{{.*}}"(n[1:9] // 3)"
#p = #placed.placement<cpu, [0, 1, 2]>
!split = tensor<?xf32, #placed.extents<["n[1:9]"], #placed.layout<#p, [S(0)]>>>
!whole = tensor<?xf32, #placed.extents<["n[1:9]"], #placed.layout<#p, [B]>>>
func.func @varying(%x: !split) -> !whole {
  %0 = placed.boxing %x : !split to !whole
  return %0 : !whole
}
