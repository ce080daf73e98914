// RUN: placedc-opt --expand-attention --placement cpu:0,1 %s | FileCheck %s

!query = tensor<1x1x2x4xf32>
!cache = tensor<1x6x2x4xf32>

// CHECK-LABEL: @by_position
// CHECK-NOT: placed.attention
// CHECK: placed.reduce max {{.*}} over [3] : tensor<1x2x1x6xf32>
func.func @by_position(%q: !query {placed.input = "q"}, %k: !cache {placed.state = "k", placed.sbp = #placed.sbp<[S(1)]>})
    -> (!query {placed.output = "y"}) {
  %y = placed.attention %q, %k, %k {scale = 0.5} : !query, !cache, !cache -> !query
  return %y : !query
}

// CHECK-LABEL: @by_head
// CHECK-NEXT: placed.attention
func.func @by_head(%q: !query {placed.input = "q"}, %k: !cache {placed.state = "k", placed.sbp = #placed.sbp<[S(2)]>})
    -> (!query {placed.output = "y"}) {
  %y = placed.attention %q, %k, %k {scale = 0.5} : !query, !cache, !cache -> !query
  return %y : !query
}
