// RUN: placedc-opt --merge-writes %s | FileCheck %s

// x[0] = p;  x[1] = exp(x[0])
// CHECK-LABEL: @rows
// CHECK-DAG: %[[NEXT:.*]] = placed.elementwise exp %arg1
// CHECK-DAG: %[[REST:.*]] = placed.slice {{.*}} tensor<3xf32> -> tensor<2xf32>
// CHECK-NEXT: %[[ALL:.*]] = placed.concat %arg1, %[[NEXT]], %[[REST]] dim 0
// CHECK-NEXT: return %[[ALL]]
func.func @rows(%x: tensor<4xf32>, %p: tensor<1xf32>) -> tensor<4xf32> {
  %0 = placed.slice %x dim 0 start 1 step 1 : tensor<4xf32> -> tensor<3xf32>
  %a = placed.concat %p, %0 dim 0 : tensor<1xf32>, tensor<3xf32> -> tensor<4xf32>
  %first = placed.slice %a dim 0 start 0 step 1 : tensor<4xf32> -> tensor<1xf32>
  %q = placed.elementwise exp %first : tensor<1xf32> -> tensor<1xf32>
  %1 = placed.slice %a dim 0 start 2 step 1 : tensor<4xf32> -> tensor<2xf32>
  %b = placed.concat %first, %q, %1 dim 0 : tensor<1xf32>, tensor<1xf32>, tensor<2xf32> -> tensor<4xf32>
  return %b : tensor<4xf32>
}

// CHECK-LABEL: @gradient_of_a_row
// CHECK: placed.elementwise add {{.*}}, %arg1 {{.*}} -> tensor<1xf32>
// CHECK-NOT: placed.elementwise
func.func @gradient_of_a_row(%total: tensor<4xf32>, %row: tensor<1xf32>) -> tensor<4xf32> {
  %zero = placed.constant 0.0 -> tensor<f32>
  %zeros = placed.broadcast %zero [] : tensor<f32> -> tensor<3xf32>
  %term = placed.concat %row, %zeros dim 0 : tensor<1xf32>, tensor<3xf32> -> tensor<4xf32>
  %sum = placed.elementwise add %total, %term : tensor<4xf32>, tensor<4xf32> -> tensor<4xf32>
  return %sum : tensor<4xf32>
}
