//===- RecurrenceGradient.h - The rule for a recurrence ---------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_TRANSFORMS_TRAINING_RECURRENCEGRADIENT_H
#define QUANT_PEFT_LIB_TRANSFORMS_TRAINING_RECURRENCEGRADIENT_H

#include "quant-peft/Transforms/Training/Tape.h"

namespace mlir::quant_peft {

LogicalResult differentiateRecurrence(Tape &tape, RecurrenceOp op, Value);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_TRANSFORMS_TRAINING_RECURRENCEGRADIENT_H
