// RUN: quant-peft-opt %s --quant-peft-plan-pipeline --quant-peft-generate-cpu-code \
// RUN:   | FileCheck %s --implicit-check-not=exec. --implicit-check-not=tensor --implicit-check-not=@expf

// CHECK: llvm.func internal @qpf.kernel.0(
// CHECK: llvm.call @qpf.kernel.0.body
// CHECK: llvm.func internal @qpf.kernel.0.body({{.*}}llvm.noalias
// CHECK: arith.addf {{.*}} : vector<
// CHECK: llvm.func internal @qpf.kernel.0.launch
// CHECK: llvm.mlir.addressof @qpf.kernel.0
// CHECK: llvm.func @qpf.sizes.0
// CHECK: llvm.func @qpf.run.0
// CHECK: llvm.call @qpf.kernel.0.launch
// CHECK: llvm.intr.memcpy

// RUN: not quant-peft-opt %s --quant-peft-plan-pipeline --quant-peft-generate-cpu-code=cpu=abacus 2>&1 \
// RUN:   | FileCheck %s --check-prefix=UNKNOWN
// UNKNOWN: unknown CPU 'abacus'

// This name must not reach the code, where it would hide libm's.
func.func @expf(%x: tensor<64xf32>) -> (tensor<64xf32>, tensor<64xf32>) {
  %b = quant_peft.weight "b" : tensor<64xf32>
  %y = arith.addf %x, %b : tensor<64xf32>
  return %y, %x : tensor<64xf32>, tensor<64xf32>
}
