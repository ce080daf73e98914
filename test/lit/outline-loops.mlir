// RUN: placedc-opt --outline-loops %s | FileCheck %s

#p = #placed.placement<cpu, [0]>
!flag = tensor<i1, #placed.layout<#p, [B]>>
!vector = tensor<4xf32, #placed.layout<#p, [B]>>

// CHECK: placed.control = {f = [1, ["placedc.variable.0", 2], 0]}

// The last block has the entry's name.
// CHECK-LABEL: func.func @f(
// CHECK-SAME: {placed.state = "placedc.variable.1"}
// CHECK-NEXT: placed.elementwise neg

// What no iteration changes is computed before the loop, even though it was written inside.
// CHECK-LABEL: func.func @"f/1"
// CHECK: placed.elementwise exp

// The weight is read where it is needed, so that it can be packed there.
// CHECK-LABEL: func.func @"f/2"
// CHECK-NOT: exp
// CHECK: placed.elementwise add
// CHECK: placed.parameter "w"
// CHECK: placed.elementwise mul
func.func @f(%go: !flag {placed.input = "go"}, %x: !vector {placed.input = "x"}) -> (!vector {placed.output = "y"}) {
  %w = placed.parameter "w" : !vector
  %running = placed.carry "0" slot 0 %go : (!flag) -> !flag
  %total = placed.carry "0" slot 1 %x : (!vector) -> !vector
  %step = placed.elementwise exp %x : !vector -> !vector
  %sum = placed.elementwise add %total, %step : !vector, !vector -> !vector
  %next = placed.elementwise mul %sum, %w : !vector, !vector -> !vector
  %stop = placed.constant 0 : i64 -> !flag
  %0 = placed.carry_next "0" slot 0 %stop, %running : (!flag, !flag) -> !flag
  %1 = placed.carry_next "0" slot 1 %next, %0 : (!vector, !flag) -> !flag
  %last = placed.carried "0" slot 1 %total, %1 : (!vector, !flag) -> !vector
  %y = placed.elementwise neg %last : !vector -> !vector
  return %y : !vector
}
