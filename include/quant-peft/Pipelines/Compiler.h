//===- Compiler.h - From model files to a .qpf ------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_PIPELINES_COMPILER_H
#define QUANT_PEFT_PIPELINES_COMPILER_H

#include "quant-peft/Pipelines/LayerReport.h"
#include "quant-peft/Pipelines/Pipelines.h"

#include "llvm/Support/SourceMgr.h"

namespace mlir::quant_peft {

/// Parses models into one module, so that their functions share weights. With
/// several files, each one's `main` takes the stem of its file's name, and
/// StableHLO is converted at once, as `options` say.
OwningOpRef<ModuleOp> loadModels(ArrayRef<std::string> paths,
                                 llvm::SourceMgr &sources, MLIRContext &context,
                                 const CompileOptions &options = {});

/// Reports bytecode that has our ops but no version of their dialect, which no
/// release wrote. Text, and bytecode that does not parse, pass.
LogicalResult checkBytecodeVersion(llvm::MemoryBufferRef source,
                                   MLIRContext &context);

/// Whether `module` is past the stages that know of layers.
bool isPlanned(ModuleOp module);

enum class OutputKind : uint8_t { Qpf, Assembly };

/// Runs every stage on `module`, which is used up, and writes to `file`, which
/// the caller then commits. Failures are reported as diagnostics.
FailureOr<LayerReport> compile(ModuleOp module, const CompileOptions &options,
                               qpf::OutputFile &file,
                               OutputKind kind = OutputKind::Qpf);

enum class Stage : uint8_t { Import, Raise, Rewrite, Plan, Generate };

/// Runs the stages up to and including `last` that `module` is not yet past.
LogicalResult compileTo(ModuleOp module, const CompileOptions &options,
                        Stage last);

/// A Python module of Pallas kernels. Unless `module` has its grids already,
/// the stages that make them run first.
FailureOr<std::string> compileToPallas(ModuleOp module,
                                       const TilingOptions &tiling);

/// Like compile(), but `file` gets a Python module of Pallas kernels, and
/// `packed`, unless it is null, the weights that its functions take.
FailureOr<LayerReport> compileToPallas(ModuleOp module,
                                       const CompileOptions &options,
                                       qpf::OutputFile &file,
                                       qpf::OutputFile *packed);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_PIPELINES_COMPILER_H
