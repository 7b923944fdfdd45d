// RUN: quant-peft-opt %s --quant-peft-quantize=scheme=int4:group=128 --quant-peft-plan-pipeline=target=cuda -o %t.plan
// RUN: quant-peft-opt %t.plan --quant-peft-generate-cuda-code | FileCheck %s --check-prefixes=CHECK,AMPERE
// RUN: quant-peft-opt %t.plan --quant-peft-generate-cuda-code=gpu=sm_90a | FileCheck %s --check-prefixes=CHECK,HOPPER

// The activations are read where they are, and the epilogue is fused.
// CHECK-NOT: llvm.func @elements
// CHECK-LABEL: llvm.func @matmul_{{(wg)?}}mma_0_0
// HOPPER-SAME: nvvm.cluster_dim
// Weights are on their way before the launch before has ended.
// HOPPER: cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes
// HOPPER: nvvm.griddepcontrol wait
// AMPERE: nvvm.cp.async.shared.global {{.*}}, 16, cache = cg
// AMPERE: nvvm.cp.async.wait.group
// CHECK: lop3.b32
// CHECK: fma.rn.f16x2
// AMPERE: nvvm.ldmatrix
// AMPERE-COUNT-16: nvvm.mma.sync {{.*}}shape = #nvvm.shape<m = 16, n = 8, k = 16>
// AMPERE-NOT: nvvm.mma.sync
// HOPPER: wgmma.mma_async.sync.aligned.m64n16k16
// The splits of the depth are added in order, not by atomics on the result.
// AMPERE: atom.acq_rel.gpu.global.add.u32
// AMPERE: llvm.load volatile
// HOPPER: nvvm.cluster.wait
// HOPPER: nvvm.mapa
// CHECK: math.absf
func.func @few_rows(%x: tensor<16x4096xf16>) -> tensor<16x4096xf16> {
  %w = quant_peft.weight "w" : tensor<4096x4096xf16>
  %y = quant_peft.dense %x, %w : (tensor<16x4096xf16>, tensor<4096x4096xf16>) -> tensor<16x4096xf16>
  %z = math.absf %y : tensor<16x4096xf16>
  return %z : tensor<16x4096xf16>
}

// AMPERE-LABEL: llvm.func @matmul_mma_1_0
// AMPERE-NOT: wgmma
// HOPPER-LABEL: llvm.func @matmul_wgmma_1_0
// HOPPER: nvvm.mbarrier.init
// HOPPER: nvvm.setmaxregister increase 208
// HOPPER: mbarrier.try_wait.parity
// HOPPER: wgmma.fence{{.*}}wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16{{.*}}wgmma.wait_group.sync.aligned 0
// HOPPER: nvvm.setmaxregister decrease 88
// HOPPER: cp.async.bulk.tensor.3d
// HOPPER: nvvm.griddepcontrol launch_dependents
// CHECK-NOT: atom.
func.func @many_rows(%x: tensor<2048x4096xf16>) -> tensor<2048x4096xf16> {
  %w = quant_peft.weight "w" : tensor<4096x4096xf16>
  %y = quant_peft.dense %x, %w : (tensor<2048x4096xf16>, tensor<4096x4096xf16>) -> tensor<2048x4096xf16>
  return %y : tensor<2048x4096xf16>
}

// A block takes the whole depth, so it needs no other block.
// CHECK-LABEL: llvm.func @matmul_direct_2_0
// CHECK: nvvm.cp.async.shared.global
// HOPPER: nvvm.griddepcontrol wait
// CHECK: nvvm.mma.sync
// CHECK-NOT: atom.
// CHECK-NOT: nvvm.cluster
func.func @one_row(%x: tensor<1x4096xf16>) -> tensor<1x4096xf16> {
  %w = quant_peft.weight "w" : tensor<4096x4096xf16>
  %y = quant_peft.dense %x, %w : (tensor<1x4096xf16>, tensor<4096x4096xf16>) -> tensor<1x4096xf16>
  return %y : tensor<1x4096xf16>
}

// RUN: not quant-peft-opt %t.plan --quant-peft-generate-cpu-code 2>&1 | FileCheck %s --check-prefix=NOT-CPU
// NOT-CPU: was planned for the cuda target
