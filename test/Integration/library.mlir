// DEFINE: %{pass} = convert-quant-peft-to-llvm
// DEFINE: %{convert} = %host_opt %s --pass-pipeline='builtin.module(quant-peft-quantize{scheme=int4},%{pass})'
// RUN: %{convert} | FileCheck %s --check-prefixes=HOST,CPU
// RUN: %{convert} | %bufferize --buffer-deallocation-pipeline | %run_buffers | FileCheck %s

// A second run finds nothing to do, and a module may have the names that we would take.
// REDEFINE: %{pass} = convert-quant-peft-to-llvm,convert-quant-peft-to-llvm
// RUN: %{convert} | %bufferize | %run_buffers | FileCheck %s

// REDEFINE: %{pass} = convert-quant-peft-to-nvvm
// RUN: %{convert} | FileCheck %s --check-prefixes=HOST,GPU
// REDEFINE: %{pass} = convert-quant-peft-to-nvvm{copy-operands=false}
// RUN: %{convert} | FileCheck %s --check-prefix=DEVICE

// REDEFINE: %{pass} = convert-quant-peft-to-llvm{threads=0}
// RUN: not %{convert} 2>&1 | FileCheck %s --check-prefix=THREADS
// THREADS: error: threads must be at least 1

// HOST-LABEL: func.func @layer(
// HOST-NOT: arith.constant dense
// HOST: %[[NEGATED:.*]] = linalg.negf
// HOST: %[[INPUT:.*]] = bufferization.to_buffer %[[NEGATED]] read_only
// HOST: %[[RESULT:.*]] = call @quant_peft.int_dense(%[[INPUT]]) : (memref<?x2xf32>) -> memref<?x3xf32>
// HOST: bufferization.to_tensor %[[RESULT]] restrict writable
// HOST: memref.global "private" constant @qpf.weights_{{.*}} = dense_resource<
// CPU: llvm.func internal @qpf.launch(
// CPU: scf.parallel
// GPU: gpu.module @qpf_kernels [#nvvm.target<chip = "sm_80"
// GPU: gpu.launch_func @qpf_kernels::@
// GPU: func.func private @quant_peft.int_dense(
// GPU-COUNT-3: gpu.memcpy

// Only the weights are copied.
// DEVICE: gpu.memcpy
// DEVICE-NOT: gpu.memcpy

memref.global "private" constant @qpf.weights : memref<f32> = dense<0.0>
func.func private @printMemrefF32(tensor<*xf32>)

func.func @layer(%x: tensor<?x2xf32>) -> tensor<?x3xf32> {
  %w = arith.constant dense<[[7.0, 1.4, 0.5], [2.4, -14.0, 3.5]]> : tensor<2x3xf32>
  %negated = linalg.negf ins(%x : tensor<?x2xf32>) outs(%x : tensor<?x2xf32>) -> tensor<?x2xf32>
  %y = quant_peft.dense %negated, %w : (tensor<?x2xf32>, tensor<2x3xf32>) -> tensor<?x3xf32>
  return %y : tensor<?x3xf32>
}

// The steps are 1, 2 and 0.5, so the weights become [[7, 2, 0.5], [2, -14, 3.5]].
// CHECK: [-11, 26, -7.5]
// CHECK-NEXT: [7, 2, 0.5]
func.func @main() {
  %rows = arith.constant dense<[[1.0, 2.0], [-1.0, 0.0]]> : tensor<2x2xf32>
  %x = tensor.cast %rows : tensor<2x2xf32> to tensor<?x2xf32>
  %y = call @layer(%x) : (tensor<?x2xf32>) -> tensor<?x3xf32>
  %any = tensor.cast %y : tensor<?x3xf32> to tensor<*xf32>
  call @printMemrefF32(%any) : (tensor<*xf32>) -> ()
  return
}
