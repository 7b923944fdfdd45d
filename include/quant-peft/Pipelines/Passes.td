//===- Passes.td - Passes that run whole stages ------------*- tablegen -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_PIPELINES_PASSES_TD
#define QUANT_PEFT_PIPELINES_PASSES_TD

include "mlir/Pass/PassBase.td"

def ConvertQuantPeftToLLVMPass : Pass<"convert-quant-peft-to-llvm", "ModuleOp"> {
  let summary = "Replace our ops in a host's module by calls of tuned CPU code";
  let description = [{
    Each op becomes a call of a private function on memrefs, whose kernels are
    in the LLVM dialect. Constant weights are packed into a `memref.global`. The
    work items of all kernels run in one `scf.parallel`. An op with a run-time
    operand that is no tensor, and one of the stateful stream, gets the plain
    lowering. Ops of other dialects stay as they are.
  }];
  let options = [
    ListOption<"files", "files", "std::string", "Safetensors files with the weights">,
    Option<"cpu", "cpu", "std::string", [{"host"}], "host, or LLVM's name for a CPU">,
    Option<"threads", "threads", "int64_t", "1", "How many threads the work is cut up for">
  ];
  let dependentDialects = [
    "::mlir::bufferization::BufferizationDialect", "::mlir::memref::MemRefDialect"];
}

def ConvertQuantPeftToNVVMPass : Pass<"convert-quant-peft-to-nvvm", "ModuleOp"> {
  let summary = "Replace our ops in a host's module by launches of tuned GPU code";
  let description = [{
    Like `convert-quant-peft-to-llvm`, but the kernels are in a `gpu.module` and
    start by `gpu.launch_func`. They are those for `sm_80`, which every later
    chip runs too. The first call copies the packed weights to the GPU.
  }];
  let options = [
    ListOption<"files", "files", "std::string", "Safetensors files with the weights">,
    Option<"tiles", "tiles", "std::string", [{""}], "A file to use as the table of matmul tiles">,
    Option<"copyOperands", "copy-operands", "bool", "true",
           "Turn off if the GPU can reach all memrefs, and they are aligned to 64 bytes">
  ];
  let dependentDialects = [
    "::mlir::bufferization::BufferizationDialect", "::mlir::gpu::GPUDialect",
    "::mlir::memref::MemRefDialect"];
}

#endif // QUANT_PEFT_PIPELINES_PASSES_TD
