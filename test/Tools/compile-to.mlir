// RUN: quant-peft-compile %s --compile-to import | FileCheck %s --check-prefix=IMPORT
// RUN: quant-peft-compile %s --compile-to raise | FileCheck %s --check-prefix=RAISE
// RUN: quant-peft-compile %s --quantize int4 --compile-to rewrite | FileCheck %s --check-prefix=REWRITE
// RUN: quant-peft-compile %s --quantize int4 --compile-to plan -o %t.mlir
// RUN: FileCheck %s --check-prefix=PLAN < %t.mlir
// RUN: quant-peft-compile %s --compile-to generate | FileCheck %s --check-prefix=GENERATE

// Compiling goes on from a plan to the same file.
// RUN: quant-peft-compile %t.mlir -o %t.resumed.qpf
// RUN: quant-peft-compile %s --quantize int4 -o %t.qpf
// RUN: cmp %t.qpf %t.resumed.qpf

// RUN: not quant-peft-compile %s 2>&1 | FileCheck %s --check-prefix=OUTPUT
// RUN: not quant-peft-compile %s --compile-to plan -S 2>&1 | FileCheck %s --check-prefix=BOTH

// IMPORT: linalg.matmul
// RAISE: quant_peft.dense
// REWRITE: quant_peft.int_dense <int4>
// PLAN: exec.entry
// GENERATE: llvm.func
// OUTPUT: error: -o must name the file to write
// BOTH: error: --compile-to writes only IR

func.func @main(%x: tensor<1x2xf32>) -> tensor<1x2xf32> {
  %w = arith.constant dense<[[7.0, 1.4], [2.4, -14.0]]> : tensor<2x2xf32>
  %zero = arith.constant dense<0.0> : tensor<1x2xf32>
  %y = linalg.matmul ins(%x, %w : tensor<1x2xf32>, tensor<2x2xf32>) outs(%zero : tensor<1x2xf32>) -> tensor<1x2xf32>
  return %y : tensor<1x2xf32>
}
