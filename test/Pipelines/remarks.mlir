// RUN: quant-peft-compile %s --quantize q4_0 --explain -o %t 2>&1 | FileCheck %s --check-prefixes=CHECK,CPU
// RUN: quant-peft-compile %s --quantize q4_0 --explain --target cuda -S -o %t 2>&1 | FileCheck %s --check-prefixes=CHECK,GPU
// RUN: quant-peft-compile %s --quantize q4_0 --explain=pack -o %t 2>&1 \
// RUN:   | FileCheck %s --check-prefix=PACK --implicit-check-not=[fuse]
// RUN: quant-peft-opt %s --quant-peft-pack-layers --remarks-filter=pack -o %t 2>&1 | FileCheck %s --check-prefix=PACK
// RUN: not quant-peft-compile %s --explain=all -o %t 2>&1 | FileCheck %s --check-prefix=BAD

// CHECK: [quantize] {{.*}}the layer gets q4_0 from the default scheme
// CHECK: [pack] {{.*}}the product is a matmul of packed weights
// CHECK: [lower] {{.*}}the op gets no tuned kernel: it needs two extremes
// CHECK: [fuse] {{.*}}'exec.matmul' ends a kernel: its elements would be computed more than once
// CPU:   [generate] {{.*}}a work item takes 6 rows and 1 panels, and decodes weights in registers
// GPU:   [generate] {{.*}}a tile has 8 rows and 16 columns, uses direct
// PACK:  the product is a matmul of packed weights
// BAD:   --explain takes quantize, pack, fuse, lower or generate
func.func @main(%x: tensor<2x32xf32>) -> tensor<2x16xf32> {
  %w = arith.constant dense<1.0> : tensor<32x16xf32>
  %y = quant_peft.dense %x, %w : (tensor<2x32xf32>, tensor<32x16xf32>) -> tensor<2x16xf32>
  %z = quant_peft.simulate_quant <q4_1> %y along [1] : tensor<2x16xf32>
  return %z : tensor<2x16xf32>
}
