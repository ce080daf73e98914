// RUN: placedc-opt --infer-sbp --keep-at-experts --insert-boxing --verify-shard %s | FileCheck %s

#p = #placed.placement<cpu, [0, 1]>
!x = tensor<5x8xf32, #p>
!w = tensor<4x8x8xf32, #p>
!e = tensor<5xi64, #p>

// CHECK-LABEL: @one_sum
// CHECK-NEXT: placed.matmul
// CHECK-NEXT: placed.relabel {{.*}}[P(sum)]>> to {{.*}}[B]>>
// CHECK-NEXT: elementwise exp
// CHECK-NEXT: placed.matmul
// CHECK-NEXT: placed.boxing {{.*}}[P(sum)]>> to {{.*}}[B]>>
// CHECK-NEXT: return
func.func @one_sum(%x: !x, %w: !w {placed.sbp = #placed.sbp<[S(0)]>}, %e: !e) -> !x {
  %0 = placed.matmul %x, %w by (%e : !e) {group_count = 4} : !x, !w -> !x
  %1 = placed.elementwise exp %0 : !x -> !x
  %2 = placed.matmul %1, %w by (%e : !e) {group_count = 4} : !x, !w -> !x
  return %2 : !x
}

// The exponential of another rank's row is 1, which must not be added.
// CHECK-LABEL: @zeroed_first
// CHECK: elementwise exp
// CHECK: elementwise select
// CHECK-NEXT: placed.relabel {{.*}}[B]>> to {{.*}}[P(sum)]>>
// CHECK-NEXT: placed.boxing
func.func @zeroed_first(%x: !x, %w: !w {placed.sbp = #placed.sbp<[S(0)]>}, %e: !e) -> !x {
  %0 = placed.matmul %x, %w by (%e : !e) {group_count = 4} : !x, !w -> !x
  %1 = placed.elementwise exp %0 : !x -> !x
  return %1 : !x
}
