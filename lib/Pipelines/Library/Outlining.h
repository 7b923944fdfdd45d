//===- Outlining.h - A host's ops as functions to compile -------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_PIPELINES_LIBRARY_OUTLINING_H
#define QUANT_PEFT_LIB_PIPELINES_LIBRARY_OUTLINING_H

#include "quant-peft/Weights/WeightStore.h"

#include "mlir/IR/BuiltinOps.h"

namespace mlir::quant_peft {

/// Moves each of our ops from `host` to a function of `model`,
/// along with the constants that it reads. In its place is a call to a function
/// on memrefs, of the same name, that `host` only declares.
///
/// Ops stay if they are not worth a kernel, or take more than tensors.
void outlineOps(ModuleOp host, ModuleOp model, const WeightStore &store);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_PIPELINES_LIBRARY_OUTLINING_H
