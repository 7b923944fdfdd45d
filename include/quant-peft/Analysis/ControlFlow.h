//===- ControlFlow.h - Loops and branches on tensors ------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_ANALYSIS_CONTROLFLOW_H
#define QUANT_PEFT_ANALYSIS_CONTROLFLOW_H

#include "mlir/IR/Operation.h"

namespace mlir::quant_peft {

/// Whether `op` is an `scf` loop or branch that the plan runs, launching
/// kernels from its regions. Those inside another kind of op are part of a
/// kernel, and so is a loop that inserts one element at each step.
bool isPlanControl(Operation *op);

/// Whether only such ops lie between `op` and its function.
bool isInPlan(Operation *op);

/// The ops in `block` and in the regions of its plan control, parents first.
SmallVector<Operation *> getPlanOps(Block &block);

/// The op in the function's own block that is or holds `op`.
Operation *getOutermostOp(Operation *op);

/// What the loop `op` starts with; nothing for a branch.
ValueRange getInitialState(Operation *op);

/// The arguments that hold the state in a `region` of such an op.
ValueRange getState(Region &region);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_ANALYSIS_CONTROLFLOW_H
