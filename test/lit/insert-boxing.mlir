// RUN: placedc-opt --infer-sbp --insert-boxing %s | FileCheck %s

#p = #placed.placement<cpu, [0, 1]>
!t = tensor<4x6xf32, #p>

// CHECK-LABEL: @shared
// CHECK-NEXT: %[[B:.*]] = placed.boxing %arg0 : {{.*}}[P(sum)]>> to {{.*}}[B]>>
// CHECK-NEXT: elementwise exp %[[B]] :
// CHECK-NEXT: elementwise tanh %[[B]] :
// CHECK-NEXT: return
func.func @shared(%x: !t {placed.sbp = #placed.sbp<[P(sum)]>}) -> (!t, !t) {
  %0 = placed.elementwise exp %x : !t -> !t
  %1 = placed.elementwise tanh %x : !t -> !t
  return %0, %1 : !t, !t
}

// CHECK-LABEL: @chain
// CHECK-NEXT: placed.boxing %arg0 : {{.*}}[S(0)]>> to {{.*}}[S(1)]>>
// CHECK-NEXT: return
func.func @chain(%x: !t {placed.sbp = #placed.sbp<[S(0)]>}) -> !t {
  %0 = placed.to_global %x {sbp = #placed.sbp<[B]>} : !t to !t
  %1 = placed.to_global %0 {sbp = #placed.sbp<[S(1)]>} : !t to !t
  return %1 : !t
}

// CHECK-LABEL: @before_it_grows
// CHECK-NEXT: placed.boxing %arg0 : tensor<6xf32, {{.*}}[S(0)]>> to {{.*}}[B]>>
// CHECK-NEXT: placed.broadcast {{.*}} -> {{.*}}[S(0)]>>
// CHECK-NEXT: return
func.func @before_it_grows(%x: tensor<6xf32, #p> {placed.sbp = #placed.sbp<[S(0)]>}) -> !t {
  %0 = placed.broadcast %x [1] : tensor<6xf32, #p> -> !t
  %1 = placed.to_global %0 {sbp = #placed.sbp<[S(0)]>} : !t to !t
  return %1 : !t
}
