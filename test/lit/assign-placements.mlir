// RUN: placedc-opt --assign-placements --placement cpu:0,1 --split-input-file --verify-diagnostics %s | FileCheck %s

// An op follows a to_global rather than the default, and a weight is made wherever it is used.
// CHECK-DAG: #[[HOME:p[0-9]*]] = #placed.placement<cpu, [0, 1]>
// CHECK-DAG: #[[FAR:p[0-9]*]] = #placed.placement<cpu, [2]>
// CHECK: @moves(%arg0: tensor<4xf32, #[[HOME]]>)
// CHECK-DAG: placed.parameter "w" : tensor<4xf32, #[[HOME]]>
// CHECK-DAG: placed.parameter "w" : tensor<4xf32, #[[FAR]]>
// CHECK: elementwise add {{.*}} -> tensor<4xf32, #[[HOME]]>
// CHECK: elementwise mul {{.*}} -> tensor<4xf32, #[[FAR]]>
// CHECK: %[[X:.*]] = placed.to_global %arg0 {placement = #[[FAR]]}
// CHECK: elementwise sub %[[X]]
!t = tensor<4xf32>
func.func @moves(%x: !t) -> !t {
  %w = placed.parameter "w" : !t
  %0 = placed.elementwise add %x, %w : !t, !t -> !t
  %1 = placed.to_global %0 {placement = #placed.placement<cpu, [2]>} : !t to !t
  %2 = placed.elementwise mul %1, %w : !t, !t -> !t
  %3 = placed.elementwise sub %x, %2 : !t, !t -> !t
  return %3 : !t
}

// -----

// CHECK: #[[GPUS:p[0-9]*]] = #placed.placement<cuda, [0, 1]>
// CHECK: to tensor<4xf32, #[[GPUS]]>
!t = tensor<4xf32>
func.func @device_alone(%x: !t) -> !t {
  %0 = placed.to_global %x {device = "cuda"} : !t to !t
  return %0 : !t
}

// -----

!t = tensor<4xf32>
func.func @conflict(%x: !t) -> !t {
  %0 = placed.to_global %x {placement = #placed.placement<cpu, [0]>} : !t to !t
  %1 = placed.to_global %x {placement = #placed.placement<cpu, [1]>} : !t to !t
  // expected-error@below {{different placements: cpu:0 and cpu:1}}
  %2 = placed.elementwise add %0, %1 : !t, !t -> !t
  return %2 : !t
}

// -----

!t = tensor<4xf32>
func.func @shard_meets_global(%x: !t) -> !t {
  %0 = placed.to_local %x of <#placed.placement<cpu, [0, 1]>, [B]> on 1 : !t -> !t
  // expected-error@below {{mixes a global value on cpu:0,1 with a shard on cpu:1}}
  %1 = placed.elementwise add %0, %x : !t, !t -> !t
  return %1 : !t
}

// -----

// An input with a placement of its own stays there, and is moved to the default one.
// CHECK-DAG: #[[HOME:p[0-9]*]] = #placed.placement<cpu, [0, 1]>
// CHECK-DAG: #[[FAR:p[0-9]*]] = #placed.placement<cpu, [2]>
// CHECK: @arrives(%arg0: tensor<4xf32, #[[FAR]]>
// CHECK: %[[X:.*]] = placed.to_global %arg0 {placement = #[[HOME]]}
// CHECK: elementwise exp %[[X]]
!t = tensor<4xf32>
func.func @arrives(%x: !t {placed.input = "x", placed.placement = #placed.placement<cpu, [2]>}) -> !t {
  %0 = placed.elementwise exp %x : !t -> !t
  return %0 : !t
}
