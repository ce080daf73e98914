// RUN: placedc-opt --fuse --bufferize --abstract-shares %s | FileCheck %s

// CHECK: placed.size "((n[1:8] + 1) // 2)"
// CHECK: placed.set_size "placedc_share[0:4]"
// CHECK: placed.elementwise exp {{.*}}["placedc_share[0:4]"]
// CHECK: placed.size "(n[1:8] // 2)"
// CHECK: placed.set_size "placedc_share[0:4]"
// CHECK: placed.elementwise exp {{.*}}["placedc_share[0:4]"]
// This kernel names n too.
// CHECK-NOT: placed.set_size
// CHECK: placed.elementwise neg {{.*}}["(n[1:8] // 2)"]
!all = tensor<?xf32, #placed.extents<["n[1:8]"]>>
!first = tensor<?xf32, #placed.extents<["((n[1:8] + 1) // 2)"]>>
!second = tensor<?xf32, #placed.extents<["(n[1:8] // 2)"]>>
func.func @f(%a: !first, %b: !second, %x: !all) -> (!first, !second, !second) {
  %0 = placed.elementwise exp %a : !first -> !first
  %1 = placed.elementwise exp %b : !second -> !second
  %2 = placed.slice %x dim 0 start 0 step 2 : !all -> !second
  %3 = placed.elementwise neg %2 : !second -> !second
  return %0, %1, %3 : !first, !second, !second
}
