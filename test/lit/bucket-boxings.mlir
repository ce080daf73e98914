// RUN: placedc-opt --bucket-boxings %s | FileCheck %s

// The first two travel together. The third comes after the first has been read, and so goes alone.
// CHECK-LABEL: @step
// CHECK: placed.concat
// CHECK-NEXT: placed.boxing {{.*}} to tensor<8xf32
// CHECK-NOT: placed.boxing
// CHECK: elementwise exp
// CHECK-NEXT: placed.boxing %arg2
#p = #placed.placement<cpu, [0, 1]>
!p = tensor<4xf32, #placed.layout<#p, [P(sum)]>>
!b = tensor<4xf32, #placed.layout<#p, [B]>>
func.func @step(%x: !p, %y: !p, %z: !p) -> (!b, !b, !b) attributes {placed.schedule = "1f1b"} {
  %a = placed.boxing %x : !p to !b
  %b = placed.boxing %y : !p to !b
  %e = placed.elementwise exp %a : !b -> !b
  %c = placed.boxing %z : !p to !b
  return %e, %b, %c : !b, !b, !b
}
