// RUN: placedc-opt %s | placedc-opt | FileCheck %s

// CHECK-DAG: #[[LINE:p[0-9]*]] = #placed.placement<cpu, [1, 0]>
// CHECK-DAG: #[[MESH:p[0-9]*]] = #placed.placement<cuda, {{\[}}[0, 1], [2, 3], [4, 5]]>
#line = #placed.placement<cpu, [1, 0]>
#mesh = #placed.placement<cuda, [[0, 1], [2, 3], [4, 5]]>
#rows = #placed.layout<#line, [S(0)]>
!terms = tensor<4xf32, #placed.layout<#line, [P(sum)]>>

// CHECK-LABEL: @layouts
// CHECK-SAME: tensor<4xf32, #[[LINE]]>
// CHECK-SAME: tensor<2x24xbf16, #placed.layout<#[[MESH]], [S(1, outer=3, unit=4), B]>>
// CHECK-SAME: tensor<4xui8, #placed.layout<#[[MESH]], [P(max), S(0)]>>
// CHECK-SAME: {placed.sbp = #placed.sbp<[P(min), P(min)]>}
func.func @layouts(%a: tensor<4xf32, #line>,
                   %b: tensor<2x24xbf16, #placed.layout<#mesh, [S(1, unit=4, outer=3), B]>>,
                   %c: tensor<4xui8, #placed.layout<#mesh, [P(max), S(0, outer=1, unit=1)]>>,
                   %d: tensor<i1> {placed.sbp = #placed.sbp<[P(min), P(min)]>}) {
  return
}

// CHECK-LABEL: @compute
func.func @compute(%x: tensor<2x3xf32>, %q: tensor<1x2x4x8xf32>, %k: tensor<1x5x2x8xf32>, %m: tensor<1x4x2x5xi1>) {
  // CHECK: placed.parameter "w" {sbp = #placed.sbp<[S(1)]>} : tensor<3x4xf32>
  %w = placed.parameter "w" {sbp = #placed.sbp<[S(1)]>} : tensor<3x4xf32>
  // CHECK: placed.constant 5.000000e-01 : f64 -> tensor<f16>
  %half = placed.constant 0.5 : f64 -> tensor<f16>
  // CHECK: placed.iota : tensor<5xi64>
  %i = placed.iota : tensor<5xi64>
  // CHECK: placed.elementwise lt %arg0, %arg0 : tensor<2x3xf32>, tensor<2x3xf32> -> tensor<2x3xi1>
  %less = placed.elementwise lt %x, %x : tensor<2x3xf32>, tensor<2x3xf32> -> tensor<2x3xi1>
  // CHECK: placed.reduce max %arg0 over [1] : tensor<2x3xf32> -> tensor<2xf32>
  %top = placed.reduce max %x over [1] : tensor<2x3xf32> -> tensor<2xf32>
  // CHECK: placed.scan prod %arg0
  %running = placed.scan prod %x : tensor<2x3xf32> -> tensor<2x3xf32>
  // CHECK: placed.sort %arg0 {descending}
  %order = placed.sort %x {descending} : tensor<2x3xf32> -> tensor<2x3xi64>
  // CHECK: placed.matmul %arg0, %0
  %y = placed.matmul %x, %w : tensor<2x3xf32>, tensor<3x4xf32> -> tensor<2x4xf32>
  // CHECK: placed.attention %arg1, %arg2, %arg2, %arg3 {scale = 2.500000e-01 : f64}
  %a = placed.attention %q, %k, %k, %m {scale = 0.25}
    : tensor<1x2x4x8xf32>, tensor<1x5x2x8xf32>, tensor<1x5x2x8xf32>, tensor<1x4x2x5xi1> -> tensor<1x2x4x8xf32>
  // CHECK: %[[G:.*]] = placed.gather %arg0[%2] batch 0
  %g = placed.gather %x[%i] batch 0 : tensor<2x3xf32>, tensor<5xi64> -> tensor<5x3xf32>
  // CHECK: placed.scatter set %arg0[%2], %[[G]] batch 0
  %s = placed.scatter set %x[%i], %g batch 0 : tensor<2x3xf32>, tensor<5x3xf32>, tensor<5xi64> -> tensor<2x3xf32>
  // CHECK: placed.check %3, "too large"
  placed.check %less, "too large" : tensor<2x3xi1>
  return
}

// CHECK-LABEL: @sizes
// CHECK-SAME: tensor<?x3xf32, #placed.extents<["b[1:8]*t[1:64]"], #placed.layout<#[[LINE]], [S(0, unit="t[1:64]")]>>>
!tokens = tensor<?x3xf32, #placed.extents<["b[1:8]*t[1:64]"], #placed.layout<#line, [S(0, unit="t[1:64]")]>>>
!vector = tensor<?xf32, #placed.extents<["t[1:64]"]>>
func.func @sizes(%tokens: !tokens, %x: !vector, %count: tensor<i64>) {
  // CHECK: placed.size "2*t[1:64] + 1" : tensor<i64>
  %n = placed.size "2*t[1:64] + 1" : tensor<i64>
  // CHECK: placed.set_size "found[0:64]" = %arg2
  placed.set_size "found[0:64]" = %count : tensor<i64>
  // CHECK: placed.slice %arg1 dim 0 start "t[1:64] - 1" step 1
  %last = placed.slice %x dim 0 start "t[1:64] - 1" step 1 : !vector -> tensor<1xf32>
  return
}

// CHECK-LABEL: @loops
func.func @loops(%go: tensor<i1>) {
  // CHECK: placed.carry "0" slot 0 %arg0
  %0 = placed.carry "0" slot 0 %go : (tensor<i1>) -> tensor<i1>
  // CHECK: placed.carry_next "0" slot 0 %arg0, %0
  %1 = placed.carry_next "0" slot 0 %go, %0 : (tensor<i1>, tensor<i1>) -> tensor<i1>
  // CHECK: placed.carried "0" slot 0 %0, %1
  %2 = placed.carried "0" slot 0 %0, %1 : (tensor<i1>, tensor<i1>) -> tensor<i1>
  return
}

// CHECK-LABEL: @gradients
func.func @gradients(%g: tensor<1x2x4x8xf32>, %q: tensor<1x2x4x8xf32>, %k: tensor<1x5x4x8xf32>) {
  // CHECK: placed.attention_gradient key %arg0, %arg1, %arg2, %arg2 {scale = 2.500000e-01 : f64}
  %0 = placed.attention_gradient key %g, %q, %k, %k {scale = 0.25}
    : tensor<1x2x4x8xf32>, tensor<1x2x4x8xf32>, tensor<1x5x4x8xf32>, tensor<1x5x4x8xf32> -> tensor<1x5x4x8xf32>
  // CHECK: placed.attention_statistics %arg1, %arg2, %arg2
  %1 = placed.attention_statistics %q, %k, %k {scale = 0.25}
    : tensor<1x2x4x8xf32>, tensor<1x5x4x8xf32>, tensor<1x5x4x8xf32> -> tensor<1x2x4x2xf32>
  return
}

// CHECK-LABEL: @views
func.func @views(%x: tensor<2x6xf32>) {
  // CHECK: placed.reshape %arg0 : tensor<2x6xf32> -> tensor<12xf32>
  %0 = placed.reshape %x : tensor<2x6xf32> -> tensor<12xf32>
  // CHECK: placed.transpose %arg0 [1, 0]
  %1 = placed.transpose %x [1, 0] : tensor<2x6xf32> -> tensor<6x2xf32>
  // CHECK: placed.broadcast %arg0 [0, 2]
  %2 = placed.broadcast %x [0, 2] : tensor<2x6xf32> -> tensor<2x5x6xf32>
  // CHECK: placed.slice %arg0 dim 1 start 5 step -2
  %3 = placed.slice %x dim 1 start 5 step -2 : tensor<2x6xf32> -> tensor<2x3xf32>
  // CHECK: placed.barrier %arg0 id 2
  %again = placed.barrier %x id 2 : tensor<2x6xf32> -> tensor<2x6xf32>
  // CHECK: placed.pin %arg0
  %stored = placed.pin %x : tensor<2x6xf32> -> tensor<2x6xf32>
  // CHECK: placed.windows %arg0 dim 1 stride 2 dilation 3
  %4 = placed.windows %x dim 1 stride 2 dilation 3 : tensor<2x6xf32> -> tensor<2x2x2xf32>
  // CHECK: placed.concat %arg0, %3 dim 1
  %5 = placed.concat %x, %3 dim 1 : tensor<2x6xf32>, tensor<2x3xf32> -> tensor<2x9xf32>
  return
}

// CHECK-LABEL: @layout_ops
func.func @layout_ops(%x: tensor<4xf32>, %y: tensor<4xf32, #rows>) {
  // CHECK: placed.to_global %arg0 {placement = #[[LINE]], sbp = #placed.sbp<[B]>}
  %0 = placed.to_global %x {placement = #line, sbp = #placed.sbp<[B]>} : tensor<4xf32> to tensor<4xf32>
  // CHECK: placed.boxing %arg1 : {{.*}}[S(0)]>> to {{.*}}[P(sum)]>>
  %1 = placed.boxing %y : tensor<4xf32, #rows> to tensor<4xf32, #placed.layout<#line, [P(sum)]>>
  // CHECK: placed.to_local %arg0 of <#[[LINE]], [S(0)]> on 1
  %2 = placed.to_local %x of #rows on 1 : tensor<4xf32> -> tensor<2xf32>
  // CHECK: placed.from_local %2, %2 as <#[[LINE]], [S(0)]>
  %3 = placed.from_local %2, %2 as #rows : tensor<2xf32>, tensor<2xf32> -> tensor<4xf32>
  return
}

// CHECK-LABEL: @local_ops
func.func @local_ops(%x: tensor<2x6xf32>) {
  // CHECK: placed.per_worker [0, 3]
  %0 = placed.per_worker [0, 3] : tensor<i64>
  // CHECK: placed.dynamic_slice %arg0 dim 1 start %0
  %1 = placed.dynamic_slice %x dim 1 start %0 : tensor<2x6xf32>, tensor<i64> -> tensor<2x3xf32>
  // CHECK: placed.exchange 4(%1) to [array<i64: 1, 0>] from [array<i64: 1, 0>]
  %2 = placed.exchange 4(%1) to [array<i64: 1, 0>] from [array<i64: 1, 0>] : (tensor<2x3xf32>) -> tensor<2x3xf32>
  // CHECK: placed.folded 0
  %3 = placed.folded 0 : tensor<2x3x8xf32>
  // CHECK: placed.packed_matmul %2, %3
  %4 = placed.packed_matmul %2, %3 : tensor<2x3xf32>, tensor<2x3x8xf32> -> tensor<2x9xf32>
  // CHECK: placed.kernel rows(%arg0) : (tensor<2x6xf32>) -> tensor<2x6xf32> {
  // CHECK: placed.yield
  %5 = placed.kernel rows(%x) : (tensor<2x6xf32>) -> tensor<2x6xf32> {
  ^bb0(%a: tensor<2x6xf32>):
    placed.yield %a : tensor<2x6xf32>
  }
  // CHECK: placed.alias %5 start 6
  %6 = placed.alias %5 start 6 : tensor<2x6xf32> -> tensor<6xf32>
  return
}

// CHECK-LABEL: @blocks
func.func @blocks(%words: tensor<3x18xi32>, %x: tensor<2x128xf32>) {
  // CHECK: placed.dequantize %arg0 dim 1 as [4, 64, 32, 0, 0, 0]
  %0 = placed.dequantize %words dim 1 as [4, 64, 32, 0, 0, 0] : tensor<3x18xi32> -> tensor<3x128xf32>
  // CHECK: placed.quantize %arg1 group 64 span 32
  %1 = placed.quantize %x group 64 span 32 : tensor<2x128xf32> -> tensor<2x38xi32>
  return
}

// CHECK-LABEL: @masked_sum
func.func @masked_sum(%mask: tensor<2x3xi1>, %x: tensor<3x5xf32>, %enabled: tensor<i1>) {
  // CHECK: placed.masked_sum %arg0, %arg1 if %arg2
  %0 = placed.masked_sum %mask, %x if %enabled : tensor<2x3xi1>, tensor<3x5xf32>, tensor<i1> -> tensor<2x5xf32>
  return
}

// CHECK-LABEL: @repair
func.func @repair(%y: tensor<2x4xf32>, %x: tensor<2x6xf32>, %w: tensor<6x4xf32>, %padding: tensor<2x6xi1>) {
  // CHECK: placed.repair_product %arg0 from %arg1, %arg2 without %arg3
  %0 = placed.repair_product %y from %x, %w without %padding : tensor<2x6xf32>, tensor<6x4xf32>, tensor<2x6xi1> -> tensor<2x4xf32>
  return
}

// CHECK-LABEL: @commands
func.func @commands(%x: tensor<3xf32>) {
  // CHECK: placed.send 4(%arg0) to [array<i64: 1, 0>] : tensor<3xf32>
  placed.send 4(%x) to [array<i64: 1, 0>] : tensor<3xf32>
  // CHECK: placed.receive 4 from [array<i64: 1, 0>] at [64] in_arena : tensor<3xf32>
  %0 = placed.receive 4 from [array<i64: 1, 0>] at [64] in_arena : tensor<3xf32>
  // CHECK: placed.await receive 4
  placed.await receive 4
  // CHECK: placed.release 4
  placed.release 4
  return
}

// CHECK-LABEL: @experts
func.func @experts(%x: tensor<5x3xf32>, %e: tensor<5xi64>, %w: tensor<4x3x3xf32>, %y: tensor<4xf32, #rows>) {
  // CHECK: placed.grouped_outer %arg0, %arg0 by %arg1 like %arg2
  %0 = placed.grouped_outer %x, %x by %e like %w {group_count = 4}
      : tensor<5x3xf32>, tensor<5x3xf32>, tensor<5xi64>, tensor<4x3x3xf32> -> tensor<4x3x3xf32>
  %1 = placed.boxing %y : tensor<4xf32, #rows> to !terms
  // CHECK: placed.relabel {{.*}}[P(sum)]>> to {{.*}}[B]>>
  %2 = placed.relabel %1 : !terms to tensor<4xf32, #placed.layout<#line, [B]>>
  return
}
