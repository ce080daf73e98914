// RUN: placedc-opt --cut-stages --stage cpu:0 --stage cpu:1 %s | FileCheck %s --check-prefixes CHECK,EVEN
// RUN: placedc-opt --cut-stages --stage cpu:0 --stage cpu:1 --memory-limit 1100KiB %s | FileCheck %s --check-prefixes CHECK,TIGHT
// RUN: not placedc-opt --cut-stages --stage cpu:0 --stage cpu:1 --memory-limit 900KiB %s 2>&1 | FileCheck %s --check-prefix FULL

// The table is large and quick. Time alone puts half of the matmuls beside it, and the memory limit none.
// CHECK: placed.parameter "table" :
// CHECK: placed.gather {{.*}}placed.stage = 0
// EVEN-COUNT-2: placed.matmul {{.*}}placed.stage = 0
// EVEN-COUNT-2: placed.matmul {{.*}}placed.stage = 1
// TIGHT-COUNT-4: placed.matmul {{.*}}placed.stage = 1
// FULL: no cut into 2 stages keeps each rank within the memory limit of 900.0 KiB: the best needs about 1.0 MiB
!x = tensor<8x256xf32>
!w = tensor<256x256xf32>
func.func @lookup(%ids: tensor<8xi64>) -> !x {
  %table = placed.parameter "table" : tensor<1024x256xf32>
  %a = placed.parameter "a" : !w
  %b = placed.parameter "b" : !w
  %c = placed.parameter "c" : !w
  %d = placed.parameter "d" : !w
  %0 = placed.gather %table[%ids] batch 0 : tensor<1024x256xf32>, tensor<8xi64> -> !x
  %1 = placed.matmul %0, %a : !x, !w -> !x
  %2 = placed.matmul %1, %b : !x, !w -> !x
  %3 = placed.matmul %2, %c : !x, !w -> !x
  %4 = placed.matmul %3, %d : !x, !w -> !x
  return %4 : !x
}
