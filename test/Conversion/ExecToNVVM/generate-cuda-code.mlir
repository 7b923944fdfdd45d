// RUN: quant-peft-opt %s --quant-peft-plan-pipeline=target=cuda -o %t.plan
// RUN: quant-peft-opt %t.plan --quant-peft-generate-cuda-code \
// RUN:   | FileCheck %s --implicit-check-not=exec. --implicit-check-not=tensor --implicit-check-not=griddepcontrol
// RUN: quant-peft-opt %t.plan --quant-peft-generate-cuda-code=gpu=sm_90a | FileCheck %s --check-prefix=HOPPER

// CHECK: llvm.func internal @qpf.launch.0
// CHECK: llvm.mlir.addressof @elements_0_0.name
// CHECK: llvm.func @qpf.sizes.0
// CHECK: llvm.func @qpf.run.0
// CHECK: llvm.call @qpf.launch.0
// CHECK: module @device

// CHECK-LABEL: llvm.func @elements_0_0
// CHECK-SAME: nvvm.kernel, nvvm.maxntid = array<i32: 256>
// CHECK: nvvm.read.ptx.sreg.ctaid.x range <i32, 0, 256>
// CHECK: llvm.load {{.*}} {alignment = 16 : i64} : !llvm.ptr<1> -> vector<4xf32>
// CHECK: llvm.store {{.*}} {alignment = 16 : i64} : vector<4xf32>

// Nothing is read before the launch before is done.
// HOPPER-LABEL: llvm.func @elements_0_0
// HOPPER-NOT: llvm.load
// HOPPER: nvvm.griddepcontrol launch_dependents
// HOPPER-NEXT: nvvm.griddepcontrol wait
func.func @elements(%x: tensor<512x512xf32>) -> tensor<512x512xf32> {
  %y = arith.addf %x, %x : tensor<512x512xf32>
  return %y : tensor<512x512xf32>
}

// Within a warp, within a block, and then between blocks.
// CHECK-LABEL: llvm.func @reduce_1_0
// CHECK-COUNT-5: nvvm.shfl.sync bfly
// CHECK: nvvm.barrier0
// CHECK: atom.acq_rel.gpu.global.add.u32
// CHECK: llvm.load volatile
func.func @sum(%x: tensor<1048576xf32>) -> tensor<f32> {
  %zero = arith.constant dense<0.0> : tensor<f32>
  %y = linalg.reduce {arith.addf} ins(%x : tensor<1048576xf32>) outs(%zero : tensor<f32>) dimensions = [0]
  return %y : tensor<f32>
}

// Each f32 is three bf16, and the six products that matter are taken.
// CHECK-LABEL: llvm.func @contract_2_0
// CHECK: llvm.mlir.addressof @shared
// CHECK-COUNT-6: nvvm.mma.sync {{.*}}bf16
func.func @product(%x: tensor<64x64xf32>) -> tensor<64x64xf32> {
  %y = quant_peft.dense %x, %x : (tensor<64x64xf32>, tensor<64x64xf32>) -> tensor<64x64xf32>
  return %y : tensor<64x64xf32>
}

// CHECK-LABEL: llvm.func @groups_3_0
// CHECK: nvvm.shfl.sync bfly
// CHECK: llvm.store {{.*}} : vector<4xf32>
func.func @fake(%x: tensor<64x64xf32>) -> tensor<64x64xf32> {
  %y = quant_peft.simulate_quant q4_0 %x : tensor<64x64xf32>
  return %y : tensor<64x64xf32>
}

// CHECK-LABEL: llvm.func @attention_4_0
// CHECK: nvvm.redux.sync or
// CHECK: nvvm.ldmatrix
// CHECK: nvvm.mma.sync
// CHECK: ex2.approx.f32
func.func @prefill(%x: tensor<64x32xbf16>, %mask: tensor<64x64xi1>) -> tensor<64x32xbf16> {
  %y = quant_peft.attention %x, %x, %x mask %mask scale 1.0
      : (tensor<64x32xbf16>, tensor<64x32xbf16>, tensor<64x32xbf16>, tensor<64x64xi1>) -> tensor<64x32xbf16>
  return %y : tensor<64x32xbf16>
}

// RUN: not quant-peft-opt %t.plan --quant-peft-generate-cuda-code=gpu=sm_75 2>&1 | FileCheck %s --check-prefix=OLD
// OLD: unknown GPU 'sm_75'
// RUN: not quant-peft-opt %s --quant-peft-plan-pipeline --quant-peft-generate-cuda-code 2>&1 \
// RUN:   | FileCheck %s --check-prefix=NOT-CUDA
// NOT-CUDA: 'exec.tile_rows' was planned for the cpu target
