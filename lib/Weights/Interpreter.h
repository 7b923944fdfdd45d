//===- Interpreter.h - Elementwise ops on the host --------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_WEIGHTS_INTERPRETER_H
#define QUANT_PEFT_LIB_WEIGHTS_INTERPRETER_H

#include "quant-peft/Weights/HostTensor.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"

namespace mlir::quant_peft {

/// Null unless `op` can be interpreted. Equal for ops that do the same to their
/// inputs.
Attribute describeMap(linalg::LinalgOp op);

/// Computes an op that describeMap() takes, with the bits that a kernel gives.
HostTensor interpretMap(linalg::LinalgOp op, ArrayRef<HostTensor> inputs);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_WEIGHTS_INTERPRETER_H
