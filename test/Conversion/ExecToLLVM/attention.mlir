// RUN: quant-peft-opt %s --quant-peft-plan-pipeline --quant-peft-generate-cpu-code=cpu=x86-64-v3 \
// RUN:   | FileCheck %s --implicit-check-not=exec.

// Each is one kernel, which looks at a word of the mask before it reads keys.
// CHECK-LABEL: llvm.func internal @qpf.kernel.0.body
// CHECK: llvm.bitcast {{.*}} : vector<32xi1> to i32
// CHECK: arith.extf {{.*}} : vector<8xf16> to vector<8xf32>
// CHECK-LABEL: llvm.func internal @qpf.kernel.1.body
// CHECK: llvm.bitcast {{.*}} : vector<32xi1> to i32
// CHECK-NOT: @qpf.kernel.2
!cache = tensor<256x64xf16>

func.func @few_rows(%q: tensor<2x64xf16>, %k: !cache, %v: !cache, %mask: tensor<2x256xi1>) -> tensor<2x64xf16> {
  %y = quant_peft.attention %q, %k, %v mask %mask scale 0.125
      : (tensor<2x64xf16>, !cache, !cache, tensor<2x256xi1>) -> tensor<2x64xf16>
  return %y : tensor<2x64xf16>
}

func.func @many_rows(%q: tensor<64x64xf16>, %k: !cache, %v: !cache, %mask: tensor<64x256xi1>) -> tensor<64x64xf16> {
  %y = quant_peft.attention %q, %k, %v mask %mask scale 0.125
      : (tensor<64x64xf16>, !cache, !cache, tensor<64x256xi1>) -> tensor<64x64xf16>
  return %y : tensor<64x64xf16>
}
