//===- Passes.td - Conversion passes -----------------------*- tablegen -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_CONVERSION_PASSES_TD
#define QUANT_PEFT_CONVERSION_PASSES_TD

include "mlir/Pass/PassBase.td"
include "quant-peft/Target/TargetOption.td"

defvar tensorDialects = [
  "::mlir::arith::ArithDialect", "::mlir::linalg::LinalgDialect",
  "::mlir::math::MathDialect", "::mlir::tensor::TensorDialect"];

defvar loopDialects = ["::mlir::cf::ControlFlowDialect", "::mlir::scf::SCFDialect"];

def RecognizeRandomPass : Pass<"quant-peft-recognize-random", "ModuleOp"> {
  let summary = "Find the hash behind jax.random";
  let description = [{
    JAX spells Threefry out in a function whose name starts with `threefry2x32`.
    If that function gives Threefry's known answer, each call of it becomes a
    `custom_call`, which `quant-peft-convert-stablehlo` turns into `bits` or
    `threefry2x32`. The `erf_inv` of `jax.random.normal` is marked, so that it
    becomes a fast approximation. The pass must run before calls are inlined.
  }];
  let dependentDialects = tensorDialects;
}

def ConvertStablehloPass : Pass<"convert-stablehlo-ops", "ModuleOp"> {
  let summary = "Convert StableHLO and CHLO to linalg on tensors";
  let description = [{
    Matches ops by name, so it works on the real dialects, on what the
    syntax-only reader gives, and on unregistered ops. Calls must already be
    inlined. Unsigned integers become signless, and signatures are marked with
    `quant_peft.unsigned`. Each kind of unsupported op is reported once.

    Arithmetic on small integer tensors is folded, or becomes scalar if it is on
    extents. A `while` whose steps follow from constants is unrolled, up to
    200,000 ops, or up to 1,024 steps if it goes through a stack of weights. Other
    loops, and branches, become `scf` ops on tensors.

    Weights are the arguments that `quant-peft-mark-weights` has marked. The
    pipeline `quant-peft-convert-stablehlo` runs that pass and then this one, and
    takes the options of both.
  }];
  let options = [
    Option<"keepLongLoops", "keep-long-loops", "bool", "false",
           "Unroll more than 32 steps only for a stack of weights">
  ];
  let dependentDialects = !listconcat(tensorDialects, loopDialects, ["QuantPeftDialect"]);
}

def ConvertQuantToQuantPeftPass : Pass<"convert-quant-to-quant-peft", "ModuleOp"> {
  let summary = "Turn upstream's quantized types into schemes and scales";
  let description = [{
    Types may be per tensor, per axis or in blocks, signed or unsigned, and with or
    without zero points. Each becomes its storage type, in signatures too.

    `quant.qcast` becomes `round(x / scale + zero)`, with ties to even and with
    saturation. `quant.dcast` becomes `dequantize` for signed codes of 4 or 8 bits
    around zero, and otherwise `(codes - zero) * scale`. `quant-peft-raise` finds
    layers behind both. A gradient passes straight through a pair of the casts.

    A StableHLO op on quantized types, matched by name, dequantizes its operands and
    quantizes its results, as the specification defines it.
  }];
  let dependentDialects = !listconcat(tensorDialects,
                                      ["QuantPeftDialect", "::mlir::quant::QuantDialect"]);
}

def ConvertQuantPeftToLinalgPass : Pass<"convert-quant-peft-to-linalg", "ModuleOp"> {
  let summary = "Decompose every quant_peft op into upstream dialects";
  let description = [{
    The plain lowering, which defines what the ops mean. A `weight` becomes a
    load of an external `ml_program.global` with its name. A key becomes an `i64`
    with its first word in the low half, in signatures too. Run-time errors
    become `cf.assert`.
  }];
  let options = [
    Option<"keepWeights", "keep-weights", "bool", "false",
           "Leave quant_peft.weight ops as they are">
  ];
  let dependentDialects = !listconcat(tensorDialects, loopDialects,
                                      ["::mlir::ml_program::MLProgramDialect"]);
}

def ConvertQuantPeftToExecPass : Pass<"convert-quant-peft-to-exec", "ModuleOp"> {
  let summary = "Choose tuned kernels for quantization, scatter, pruning and attention";
  let description = [{
    Ops without one are left for the plain lowering.
  }];
  let options = [TargetOption];
  let dependentDialects = !listconcat(tensorDialects, loopDialects, ["exec::ExecDialect"]);
}

def LowerLayersForTilesPass : Pass<"quant-peft-lower-layers-for-tiles", "ModuleOp"> {
  let summary = "Turn layers into dots that decode their weights as they go";
  let description = [{
    Each layer gets one contracted axis. A scale that is the same for a whole tile
    applies to that tile's sum, and any other to the codes. Constant codes in groups
    are laid out with the contraction before the outputs. A lookup in a quantized
    table reads the codes and the scales of its rows.
  }];
  let dependentDialects = !listconcat(tensorDialects, loopDialects, ["exec::ExecDialect"]);
}

def DecomposeForTilesPass : Pass<"quant-peft-decompose-for-tiles", "ModuleOp"> {
  let summary = "Leave only linalg ops whose operands can be copied by blocks";
  let description = [{
    Runs after `quant-peft-normalize`. A contraction of floats becomes a dot along one
    axis. A gather, a window, a reversal or a diagonal becomes an `exec.take` of rows,
    and a loop of updates an `exec.scatter`.
  }];
  let dependentDialects = !listconcat(tensorDialects, loopDialects,
                                      ["::mlir::affine::AffineDialect", "exec::ExecDialect"]);
}

def LowerForTilesPass : Pass<"quant-peft-lower-for-tiles", "ModuleOp"> {
  let summary = "Decompose the ops of the tiled target into what its kernels can fuse";
  let description = [{
    Like the plain lowering, to which it leaves a few ops, but without reshapes.
    Draws from a seeded generator become `exec.draw`, and the extremes of groups
    `exec.map_groups`. A scatter works on one line, and pruning finds its threshold by
    counting. The target cannot sort.
  }];
  let dependentDialects = !listconcat(tensorDialects, loopDialects,
                                      ["exec::ExecDialect", "tiled::TiledDialect"]);
}

def ConvertKernelsToTiledPass : Pass<"convert-kernels-to-tiled", "ModuleOp"> {
  let summary = "Turn each kernel into a grid of blocks, and plan its local memory";
  let description = [{
    Runs after `quant-peft-form-kernels`. A kernel that only slices or joins arrays
    needs no local memory, and stays as it is. Shapes and the order apply to the
    last axes of each kernel.
  }];
  let options = [
    ListOption<"tile", "tile", "int64_t", "The shape of a tile; by default 8,128">,
    ListOption<"block", "block", "int64_t", "The shape of a block; by default the one that moves least">,
    ListOption<"gridOrder", "grid-order", "int64_t", "The axes from the slowest to the fastest">,
    Option<"localMemory", "local-memory", "int64_t", "TilingOptions().localMemory",
           "The bytes of local memory">,
    Option<"alignment", "alignment", "int64_t", "TilingOptions().alignment",
           "What each buffer's offset is a multiple of">,
    Option<"scratch", "scratch", "int64_t", "0",
           "The bytes for intermediate values; by default what is left">
  ];
  let dependentDialects = ["::mlir::arith::ArithDialect", "::mlir::tensor::TensorDialect",
                           "tiled::TiledDialect"];
}

def GenerateCpuCodePass : Pass<"quant-peft-generate-cpu-code", "ModuleOp"> {
  let summary = "Turn kernels and plans into vector loops and calls";
  let description = [{
    Each kernel becomes a function over a range of work items, and each entry
    the two functions that the runtime calls. Globals are erased; only their
    offsets remain.
  }];
  let options = [
    Option<"cpu", "cpu", "std::string", [{"host"}], "host, or LLVM's name for a CPU">
  ];
  let dependentDialects = [
    "::mlir::arith::ArithDialect", "::mlir::cf::ControlFlowDialect",
    "::mlir::LLVM::LLVMDialect", "::mlir::math::MathDialect",
    "::mlir::scf::SCFDialect",
    "::mlir::vector::VectorDialect"];
}

def GenerateCudaCodePass : Pass<"quant-peft-generate-cuda-code", "ModuleOp"> {
  let summary = "Turn kernels into NVVM, and plans into lists of launches";
  let description = [{
    The kernels go into a nested module called `device`. Each entry becomes the
    two host functions that the runtime calls.
  }];
  let options = [
    Option<"gpu", "gpu", "std::string", [{"sm_80"}], "A chip, such as sm_80 or sm_90a">,
    Option<"tiles", "tiles", "std::string", [{""}], "A file to use as the table of matmul tiles">
  ];
  let dependentDialects = !listconcat(loopDialects, [
    "::mlir::arith::ArithDialect", "::mlir::func::FuncDialect", "::mlir::LLVM::LLVMDialect",
    "::mlir::math::MathDialect", "::mlir::NVVM::NVVMDialect",
    "::mlir::vector::VectorDialect"]);
}

def AssertToReturnPass : Pass<"quant-peft-assert-to-return", "ModuleOp"> {
  let summary = "Make a failed assertion leave its function";
  let description = [{
    For generated code, which has already recorded the failure for the runtime.
    Structured control flow must be gone.
  }];
}

def ExpandMathPass : Pass<"quant-peft-expand-math", "ModuleOp"> {
  let summary = "Turn math functions into polynomials, or into calls to libm";
  let description = [{
    All targets get the same polynomials, and so the same bits. For CUDA the
    calls are later bound to libdevice.
  }];
  let options = [TargetOption];
  let dependentDialects = [
    "::mlir::arith::ArithDialect", "::mlir::func::FuncDialect",
    "::mlir::LLVM::LLVMDialect", "::mlir::vector::VectorDialect"];
}

#endif // QUANT_PEFT_CONVERSION_PASSES_TD
