// RUN: placedc-opt --pad-matmuls %s | FileCheck %s

!logits = tensor<512x5001xbf16>
!w = tensor<5001x64xbf16>
!x = tensor<512x64xbf16>

// Both gradients of a layer read one padded copy.
// CHECK-LABEL: @gradients
// CHECK: placed.concat %arg0, {{.*}} -> tensor<512x5056xbf16>
// CHECK: placed.matmul {{.*}} : tensor<512x5056xbf16>, tensor<5056x64xbf16>
// CHECK-NOT: placed.concat
// CHECK: %[[PADDED:.*]] = placed.matmul {{.*}} -> tensor<5056x64xbf16>
// CHECK: placed.slice %[[PADDED]] dim 0 start 0 {{.*}} -> tensor<5001x64xbf16>
func.func @gradients(%dy: !logits, %w: !w, %x: !x) -> (!x, !w) attributes {placed.device = "cuda"} {
  %dx = placed.matmul %dy, %w : !logits, !w -> !x
  %0 = placed.transpose %dy [1, 0] : !logits -> tensor<5001x512xbf16>
  %dw = placed.matmul %0, %x : tensor<5001x512xbf16>, !x -> !w
  return %dx, %dw : !x, !w
}

// CHECK-LABEL: @three_channels
// CHECK: placed.concat %arg0, {{.*}} -> tensor<100002x8xbf16>
// CHECK: placed.windows
// CHECK: placed.matmul {{.*}} : tensor<100000x24xbf16>, tensor<24x128xbf16>
func.func @three_channels(%x: tensor<100002x3xbf16>, %w: tensor<9x128xbf16>) -> tensor<100000x128xbf16>
    attributes {placed.device = "cuda"} {
  %0 = placed.windows %x dim 0 stride 1 dilation 1 : tensor<100002x3xbf16> -> tensor<100000x3x3xbf16>
  %1 = placed.reshape %0 : tensor<100000x3x3xbf16> -> tensor<100000x9xbf16>
  %2 = placed.matmul %1, %w : tensor<100000x9xbf16>, tensor<9x128xbf16> -> tensor<100000x128xbf16>
  return %2 : tensor<100000x128xbf16>
}
