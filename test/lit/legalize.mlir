// RUN: placedc-opt --legalize %s | FileCheck %s

// The maximum of nothing is minus infinity, and a check of nothing passes.
// CHECK-LABEL: @empty
// CHECK-NEXT: placed.constant 0xFFF0000000000000
// CHECK-NEXT: placed.broadcast {{.*}} -> tensor<3xf32>
// CHECK-NEXT: return
func.func @empty(%x: tensor<0x3xf32>, %ok: tensor<0xi1>) -> tensor<3xf32> {
  placed.check %ok, "never" : tensor<0xi1>
  %0 = placed.reduce max %x over [0] : tensor<0x3xf32> -> tensor<3xf32>
  return %0 : tensor<3xf32>
}

// CHECK-LABEL: @check
// CHECK-NEXT: %[[ALL:.*]] = placed.reduce min %arg0 over [0, 1]
// CHECK-NEXT: placed.check %[[ALL]]
func.func @check(%x: tensor<3x4xi1>) {
  placed.check %x, "in range" : tensor<3x4xi1>
  return
}
