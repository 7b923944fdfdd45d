//===- DynamicExtents.h - Resolves and checks extents -----------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_TRANSFORMS_PLAN_DYNAMICEXTENTS_H
#define QUANT_PEFT_LIB_TRANSFORMS_PLAN_DYNAMICEXTENTS_H

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace mlir::quant_peft {

/// Computes each `tensor.dim` from the extents of the function's arguments, and
/// asserts what the ops assume of them.
LogicalResult resolveExtents(func::FuncOp function);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_TRANSFORMS_PLAN_DYNAMICEXTENTS_H
