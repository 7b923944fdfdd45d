//===- KernelAccess.h - How kernels use memory ------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_ANALYSIS_KERNELACCESS_H
#define QUANT_PEFT_ANALYSIS_KERNELACCESS_H

#include "mlir/IR/Block.h"
#include "llvm/ADT/DenseSet.h"

namespace mlir::quant_peft {

/// If the op behind `result` writes only some elements, the operand that gives
/// the others. Otherwise null.
OpOperand *getUpdatedOperand(Value result);

/// Whether a kernel's result may take the memory of `argument`: each element is
/// needed only until the same bytes of the result are written.
bool canOverwrite(BlockArgument argument);

/// The tensors of a kernel whose elements can be computed from their row-major
/// numbers alone, without their position on each axis.
DenseSet<Value> findFlatTensors(Block &kernel);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_ANALYSIS_KERNELACCESS_H
