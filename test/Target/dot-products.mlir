// RUN: quant-peft-compile %s --cpu=znver4 -S -o %t && FileCheck %s --check-prefix=AVX512 < %t
// RUN: quant-peft-compile %s --cpu=alderlake -S -o %t && FileCheck %s --check-prefix=AVXVNNI < %t
// RUN: quant-peft-compile %s --cpu=neoverse-n1 -S -o %t && FileCheck %s --check-prefix=DOTPROD < %t
// RUN: quant-peft-compile %s --cpu=neoverse-v1 -S -o %t && FileCheck %s --check-prefix=I8MM < %t

// A block of 32 takes 8 instructions for each register of sums, or 4 with i8mm.
// AVX512-COUNT-64:   vpdpbusd {{.*}}%zmm
// AVX512-NOT:        vpdpbusd
// AVXVNNI-COUNT-64:  {vex} vpdpbusd {{.*}}%ymm
// AVXVNNI-NOT:       vpdpbusd
// DOTPROD-COUNT-128: sdot v
// DOTPROD-NOT:       sdot
// I8MM-COUNT-64:     smmla v
// I8MM-NOT:          {{smmla|sdot}}
func.func @main(%x: tensor<4x256xf32>) -> tensor<4x64xf32> {
  %w = arith.constant dense<1.0> : tensor<256x64xf32>
  %codes, %scale = quant_peft.quantize <q4_0> %w along [0]
      : (tensor<256x64xf32>) -> (tensor<256x64xi4>, tensor<8x64xf16>)
  %y = quant_peft.int_dense <q4_0> %x, %codes scale %scale int8_activations
      : (tensor<4x256xf32>, tensor<256x64xi4>, tensor<8x64xf16>) -> tensor<4x64xf32>
  return %y : tensor<4x64xf32>
}
