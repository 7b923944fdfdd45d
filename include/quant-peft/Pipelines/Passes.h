//===- Passes.h - Passes that run whole stages ------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_PIPELINES_PASSES_H
#define QUANT_PEFT_PIPELINES_PASSES_H

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"

namespace mlir::quant_peft {

#define GEN_PASS_DECL
#include "quant-peft/Pipelines/Passes.h.inc"

#define GEN_PASS_REGISTRATION
#include "quant-peft/Pipelines/Passes.h.inc"

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_PIPELINES_PASSES_H
