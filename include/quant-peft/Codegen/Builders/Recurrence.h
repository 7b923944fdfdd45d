//===- Recurrence.h - Recurrences from tensor ops ---------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_CODEGEN_BUILDERS_RECURRENCE_H
#define QUANT_PEFT_CODEGEN_BUILDERS_RECURRENCE_H

#include "quant-peft/Codegen/Builders/TensorBuilder.h"

namespace mlir::quant_peft {

/// Checks that the operands agree on the sequences and the tokens.
void requireRecurrenceExtents(TensorBuilder &b, RecurrenceOp op);

/// The plain lowering: a loop over the tokens.
SmallVector<Value> decomposeRecurrence(TensorBuilder &b, RecurrenceOp op);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_CODEGEN_BUILDERS_RECURRENCE_H
