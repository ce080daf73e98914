// RUN: placedc-opt --save-softmax %s | FileCheck %s

!t = tensor<1x50x2x4xf32>

// The forward pass's result is used again, and both gradients share what is saved.
// CHECK-LABEL: @on_gpu
// CHECK-NEXT: %[[Y:.*]] = placed.attention %
// CHECK-NEXT: %[[S:.*]] = placed.attention_statistics {{.*}} -> tensor<1x50x2x2xf32>
// CHECK-NEXT: placed.elementwise mul %arg0, %[[Y]]
// CHECK: placed.attention_gradient query {{.*}} saved(%[[S]], %[[P:[0-9]+]])
// CHECK-NEXT: placed.attention_gradient key {{.*}} saved(%[[S]], %[[P]])
func.func @on_gpu(%g: !t, %q: !t, %k: !t, %v: !t) -> (!t, !t, !t) attributes {placed.device = "cuda"} {
  %y = placed.attention %q, %k, %v {scale = 0.5} : !t, !t, !t -> !t
  %dq = placed.attention_gradient query %g, %q, %k, %v {scale = 0.5} : !t, !t, !t, !t -> !t
  %dk = placed.attention_gradient key %g, %q, %k, %v {scale = 0.5} : !t, !t, !t, !t -> !t
  return %y, %dq, %dk : !t, !t, !t
}

// CHECK-LABEL: @on_cpu
// CHECK-NOT: saved
func.func @on_cpu(%g: !t, %q: !t, %k: !t, %v: !t) -> !t attributes {placed.device = "cpu"} {
  %dv = placed.attention_gradient value %g, %q, %k, %v {scale = 0.5} : !t, !t, !t, !t -> !t
  return %dv : !t
}
