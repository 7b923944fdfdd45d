//===- LoadedModel.cpp - A model, ready to call ---------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Calibration/LoadedModel.h"

#include "quant-peft/Pipelines/Compiler.h"
#include "quant-peft/Pipelines/ScratchFile.h"

using namespace mlir;
using namespace mlir::quant_peft;

LoadedModel::LoadedModel(const std::string &path)
    : module(qpf_module_open(path.c_str()), qpf_module_close),
      context(module ? qpf_context_create(module.get(), 0) : nullptr,
              qpf_context_destroy) {}

FailureOr<LoadedModel> LoadedModel::compile(ModuleOp model,
                                            const CompileOptions &options) {
  Location nowhere = UnknownLoc::get(model.getContext());
  ScratchFile scratch;
  if (failed(scratch.create("qpf", nowhere)))
    return failure();
  qpf::OutputFile file(scratch.getPath());
  llvm::sys::RemoveFileOnSignal(file.getTemporaryPath());
  if (failed(quant_peft::compile(model, options, file)))
    return failure();
  if (qpf::Status status = file.commit(); !status)
    return emitError(nowhere, status.getMessage());
  LoadedModel loaded(scratch.getPath());
  if (!loaded.context)
    return emitError(nowhere, qpf_last_error());
  return loaded;
}
