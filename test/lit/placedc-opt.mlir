// Stopping after a pass and resuming from its output gives what the whole pipeline does.
// RUN: placedc-opt --placement cpu:0,1 --pipeline %s > %t.whole
// RUN: placedc-opt --placement cpu:0,1 --assign-placements --infer-sbp --locations %s \
// RUN:   | placedc-opt --resume-after infer-sbp | diff - %t.whole
// RUN: FileCheck %s < %t.whole
// RUN: placedc-opt --placement cpu:0,1 --phase prepare --phase place --phase pipeline --phase shard %s \
// RUN:   | placedc-opt --phase local --phase link | diff - %t.whole
// CHECK: placed.send

// RUN: not placedc-opt --pack-weights %s 2>&1 | FileCheck %s --check-prefix=ORDER
// ORDER: placedc-opt.mlir: error: pack-weights failed {{.*}} --help lists them in order

// RUN: not placedc-opt %t.missing 2>&1 | FileCheck %s --check-prefix=MISSING
// MISSING: placedc-opt: error: {{.*}}No such file

// RUN: echo 'func.func private @f()' | not placedc-opt --fuse 2>&1 | FileCheck %s --check-prefix=BODY
// BODY: -:1: error: fuse takes only functions, of one block each

// RUN: printf 'nonsense\n// -----\n// expected-%%s {{absent}}' error \
// RUN:   | not placedc-opt --split-input-file --verify-diagnostics 2>&1 | FileCheck %s --check-prefix=VERIFY
// VERIFY: -:1: error: unexpected error: custom op 'nonsense' is unknown
// VERIFY: -:3: error: the expected error "absent" did not occur

func.func @total(%x: tensor<8xf32> {placed.sbp = #placed.sbp<[S(0)]>}) -> tensor<f32> {
  %0 = placed.reduce sum %x over [0] : tensor<8xf32> -> tensor<f32>
  return %0 : tensor<f32>
}
