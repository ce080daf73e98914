// RUN: placedc-opt --fold-constants %s | FileCheck %s

!t = tensor<8xf32>

// CHECK-LABEL: func.func @scale.init()
// CHECK: %[[S:.*]] = placed.elementwise sqrt
// CHECK: return %[[S]]
// CHECK-LABEL: func.func @scale({{.*}}placed.init = @scale.init
// CHECK-DAG: %[[W:.*]] = placed.parameter "w"
// CHECK-DAG: %[[F:.*]] = placed.folded 0
// CHECK: placed.elementwise div %arg0, %[[F]]
// CHECK: placed.elementwise add {{.*}}, %[[W]]
func.func @scale(%x: !t) -> !t attributes {placed.device = "cpu", placed.workers = array<i64: 0>} {
  %w = placed.parameter "w" : !t
  %0 = placed.elementwise sqrt %w : !t -> !t
  %1 = placed.elementwise div %x, %0 : !t, !t -> !t
  %2 = placed.elementwise add %1, %w : !t, !t -> !t
  return %2 : !t
}

// CHECK-NOT: @grows.init
// CHECK-LABEL: func.func @grows
// CHECK-NOT: placed.folded
func.func @grows() -> tensor<3x8xf32> attributes {placed.device = "cpu", placed.workers = array<i64: 0>} {
  %w = placed.parameter "w" : !t
  %0 = placed.broadcast %w [1] : !t -> tensor<3x8xf32>
  %1 = placed.elementwise exp %0 : tensor<3x8xf32> -> tensor<3x8xf32>
  return %1 : tensor<3x8xf32>
}
