// RUN: placedc-opt --expand-attention-gradient %s | FileCheck %s

!t = tensor<1x1500x2x4xf32>

// Each chunk of queries computes its weights once for both gradients, and is done before the next starts.
// CHECK-LABEL: @on_gpu
// CHECK-COUNT-2: placed.matmul {{.*}} -> tensor<1x2x1024x1500xf32>
// CHECK: placed.matmul {{.*}} -> tensor<1x2x1024x4xf32>
// CHECK: placed.matmul {{.*}} -> tensor<1x2x1500x4xf32>
// CHECK-COUNT-2: placed.matmul {{.*}} -> tensor<1x2x476x1500xf32>
// CHECK-NOT: placed.attention_gradient
func.func @on_gpu(%g: !t, %q: !t, %k: !t, %v: !t) -> (!t, !t) attributes {placed.device = "cuda"} {
  %dq = placed.attention_gradient query %g, %q, %k, %v {scale = 0.5} : !t, !t, !t, !t -> !t
  %dk = placed.attention_gradient key %g, %q, %k, %v {scale = 0.5} : !t, !t, !t, !t -> !t
  return %dq, %dk : !t, !t
}

// CHECK-LABEL: @on_cpu
// CHECK-NEXT: placed.attention_gradient value
func.func @on_cpu(%g: !t, %q: !t, %k: !t, %v: !t) -> !t attributes {placed.device = "cpu"} {
  %dv = placed.attention_gradient value %g, %q, %k, %v {scale = 0.5} : !t, !t, !t, !t -> !t
  return %dv : !t
}
