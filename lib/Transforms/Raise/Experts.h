//===- Experts.h - Finds layers that pick their kernels ---------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_TRANSFORMS_RAISE_EXPERTS_H
#define QUANT_PEFT_LIB_TRANSFORMS_RAISE_EXPERTS_H

#include "mlir/IR/BuiltinOps.h"

namespace mlir::quant_peft {

/// Turns each contraction with matrices that data picks from a stack into an
/// `experts`. Lookups must have been raised.
void raiseExperts(ModuleOp module);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_TRANSFORMS_RAISE_EXPERTS_H
