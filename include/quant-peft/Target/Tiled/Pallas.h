//===- Pallas.h - Tiled kernels as a Python module --------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_TARGET_TILED_PALLAS_H
#define QUANT_PEFT_TARGET_TILED_PALLAS_H

#include "quant-peft/Weights/Evaluator.h"

#include "mlir/IR/BuiltinOps.h"

namespace mlir::quant_peft {

/// Where the weights of a Pallas module come from, and the safetensors file
/// that they are packed into.
struct PallasWeights {
  const WeightStore &store;
  qpf::OutputFile &file;
  /// Both are filled in.
  QuantizationErrors errors = QuantizationErrors();
  uint64_t bytes = 0;
};

/// Writes a module after `quant-peft-kernels-pipeline` for the tiled target as
/// JAX functions that call Pallas kernels. Warns of each kernel that breaks a
/// rule of Pallas for TPUs. Without `weights`, the module holds its constants.
FailureOr<std::string> translateToPallas(ModuleOp module,
                                         PallasWeights *weights = nullptr);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_TARGET_TILED_PALLAS_H
