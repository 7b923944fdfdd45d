//===- KernelOps.h - The ops that kernels are made of -----------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_TRANSFORMS_PLAN_KERNELOPS_H
#define QUANT_PEFT_LIB_TRANSFORMS_PLAN_KERNELOPS_H

#include "mlir/IR/Operation.h"

namespace mlir::quant_peft {

/// Reports the first op in `function` that the kernel generators cannot handle.
LogicalResult checkKernelOps(Operation *function);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_TRANSFORMS_PLAN_KERNELOPS_H
