// RUN: placedc-opt --assign-placements --spread-sizes %s | FileCheck %s

// The second placement learns the size once, ahead of the first value that has it.
// CHECK: placed.set_size "u[0:8]" = %arg0
// CHECK: placed.iota
// CHECK: %[[MOVED:.*]] = placed.to_global %arg0
// CHECK-NEXT: placed.set_size "u[0:8]" = %[[MOVED]]
// CHECK-NEXT: placed.to_global
// CHECK-NOT: placed.set_size
!some = tensor<?xi64, #placed.extents<["u[0:8]"]>>
func.func @f(%count: tensor<i64>) -> !some {
  placed.set_size "u[0:8]" = %count : tensor<i64>
  %0 = placed.iota : !some
  %1 = placed.broadcast %count [] : tensor<i64> -> !some
  %2 = placed.elementwise add %0, %1 : !some, !some -> !some
  %3 = placed.to_global %2 {placement = #placed.placement<cpu, [1]>} : !some to !some
  %4 = placed.elementwise neg %3 : !some -> !some
  return %4 : !some
}
