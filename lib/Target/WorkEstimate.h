//===- WorkEstimate.h - What a kernel has to do -----------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_TARGET_WORKESTIMATE_H
#define QUANT_PEFT_LIB_TARGET_WORKESTIMATE_H

#include "quant-peft/Support/Manifest.h"
#include "quant-peft/Target/CpuTarget.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace mlir::quant_peft {

/// The bytes and the products that no implementation of `kernel` could avoid.
/// What attention does depends on its mask, so only its queries count.
qpf::Manifest::Work estimateWork(func::FuncOp kernel, const CpuTarget &target);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_TARGET_WORKESTIMATE_H
