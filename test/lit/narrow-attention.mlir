// RUN: placedc-opt --precision bf16 --narrow-attention %s | FileCheck %s
// RUN: placedc-opt --precision int4 --narrow-attention %s | FileCheck %s --check-prefix INT4

!qkv = tensor<1x16x6x4xf32>
!t = tensor<1x16x2x4xf32>
!one = tensor<1x1x2x4xf32>

// One cast serves the three parts of a fused product.
// CHECK-LABEL: @many_queries
// CHECK-NEXT: placed.elementwise cast {{.*}} -> tensor<1x16x6x4xbf16>
// CHECK-NOT: cast
// CHECK: placed.attention {{.*}} -> tensor<1x16x2x4xbf16>
// CHECK-NEXT: placed.elementwise cast {{.*}} -> tensor<1x16x2x4xf32>
func.func @many_queries(%x: !qkv) -> !t attributes {placed.device = "cuda"} {
  %q = placed.slice %x dim 2 start 0 step 1 : !qkv -> !t
  %k = placed.slice %x dim 2 start 2 step 1 : !qkv -> !t
  %v = placed.slice %x dim 2 start 4 step 1 : !qkv -> !t
  %y = placed.attention %q, %k, %v {scale = 0.5} : !t, !t, !t -> !t
  return %y : !t
}

// CHECK-LABEL: @one_query
// CHECK-NOT: bf16
func.func @one_query(%q: !one, %k: !t) -> !one attributes {placed.device = "cuda"} {
  %y = placed.attention %q, %k, %k {scale = 0.5} : !one, !t, !t -> !one
  return %y : !one
}

// CHECK-LABEL: @on_cpu
// CHECK-NOT: bf16
// CHECK: return
func.func @on_cpu(%x: !t) -> !t attributes {placed.device = "cpu"} {
  %y = placed.attention %x, %x, %x {scale = 0.5} : !t, !t, !t -> !t
  return %y : !t
}

// INT4-LABEL: @from_a_cache
// INT4-NEXT: %[[Q:.*]] = placed.elementwise cast %arg0
// INT4-NEXT: placed.attention %[[Q]], %arg1, %arg1
func.func @from_a_cache(%q: !one, %cache: tensor<1x16x2x4xbf16>) -> !one attributes {placed.device = "cpu"} {
  %k = placed.elementwise cast %cache : tensor<1x16x2x4xbf16> -> !t
  %y = placed.attention %q, %k, %k {scale = 0.5} : !one, !t, !t -> !one
  return %y : !one
}
