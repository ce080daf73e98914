// RUN: placedc-opt --narrow-matmuls %s | FileCheck %s

// CHECK-LABEL: @asked
// CHECK: %[[PRODUCT:.*]] = placed.matmul {{.*}} -> tensor<4x4xbf16>
// CHECK-NEXT: placed.elementwise cast %[[PRODUCT]] {{.*}} -> tensor<4x4xf32>
!t = tensor<4x4xf32>
func.func @asked(%x: !t, %w: !t) -> !t attributes {placed.schedule = "1f1b", placed.matmuls = "bf16"} {
  %y = placed.matmul %x, %w : !t, !t -> !t
  return %y : !t
}

// CHECK-LABEL: @not_asked
// CHECK-NOT: bf16
func.func @not_asked(%x: !t, %w: !t) -> !t attributes {placed.schedule = "1f1b"} {
  %y = placed.matmul %x, %w : !t, !t -> !t
  return %y : !t
}
