// REQUIRES: x86_64
// DEFINE: %{generate} = quant-peft-opt %s --quant-peft-plan-pipeline --quant-peft-generate-pipeline

// RUN: %{generate}=cpu=x86-64-v3 | FileCheck %s --check-prefix=AVX2
// AVX2: llvm.x86.avx2.pmadd.ub.sw
// AVX2: llvm.x86.avx2.pmadd.wd

// RUN: %{generate}=cpu=x86-64 | FileCheck %s --check-prefix=BASELINE --implicit-check-not=pmadd
// BASELINE: tune_cpu = "x86-64"

func.func @main(%x: tensor<?x64xf32>) -> tensor<?x16xf32> {
  %c = quant_peft.weight "codes" : tensor<64x16xi4>
  %s = quant_peft.weight "scale" : tensor<2x16xf16>
  %y = quant_peft.int_dense <q4_0> %x, %c scale %s int8_activations
      : (tensor<?x64xf32>, tensor<64x16xi4>, tensor<2x16xf16>) -> tensor<?x16xf32>
  return %y : tensor<?x16xf32>
}
