// RUN: placedc-opt --fuse --split-keys %s | FileCheck %s

// Four query heads share each of the 8 key heads, so 16 runs of the keys make 128 blocks.
// CHECK-LABEL: func.func @many_keys
// CHECK: %[[parts:.*]] = placed.kernel attention
// CHECK: splits = 16
// CHECK-SAME: -> tensor<1x1x32x66x16xf32>
// CHECK: placed.kernel rows(%[[parts]])
!q = tensor<1x1x32x64xbf16>
!many = tensor<1x4096x8x64xbf16>
func.func @many_keys(%q: !q, %k: !many, %v: !many) -> !q attributes {placed.device = "cuda"} {
  %0 = placed.attention %q, %k, %v {scale = 1.0} : !q, !many, !many -> !q
  return %0 : !q
}

// CHECK-LABEL: func.func @few_keys
// CHECK-NOT: splits
!few = tensor<1x256x8x64xbf16>
func.func @few_keys(%q: !q, %k: !few, %v: !few) -> !q attributes {placed.device = "cuda"} {
  %0 = placed.attention %q, %k, %v {scale = 1.0} : !q, !few, !few -> !q
  return %0 : !q
}
