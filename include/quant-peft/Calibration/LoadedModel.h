//===- LoadedModel.h - A model, ready to call -------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_CALIBRATION_LOADEDMODEL_H
#define QUANT_PEFT_CALIBRATION_LOADEDMODEL_H

#include "quant-peft/Pipelines/Pipelines.h"
#include "quant-peft/Runtime/qpf.h"

#include "mlir/IR/BuiltinOps.h"

namespace mlir::quant_peft {

/// A model of one function, compiled for this CPU and opened by the runtime.
class LoadedModel {
public:
  /// `model` is used up.
  static FailureOr<LoadedModel> compile(ModuleOp model,
                                        const CompileOptions &options = {});

  const qpf_function *getFunction() const {
    return qpf_module_function(module.get(), 0);
  }

  /// On failure, `qpf_last_error` says why.
  LogicalResult call(ArrayRef<qpf_tensor> inputs,
                     MutableArrayRef<qpf_tensor> results) {
    return failure(qpf_call(context.get(), getFunction(), inputs.data(),
                            results.data()) != 0);
  }

private:
  explicit LoadedModel(const std::string &path);

  std::unique_ptr<qpf_module, decltype(&qpf_module_close)> module;
  std::unique_ptr<qpf_context, decltype(&qpf_context_destroy)> context;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_CALIBRATION_LOADEDMODEL_H
