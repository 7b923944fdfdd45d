//===- AdapterSlots.h - An adapter for each row -----------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_TRANSFORMS_TRAINING_ADAPTERSLOTS_H
#define QUANT_PEFT_LIB_TRANSFORMS_TRAINING_ADAPTERSLOTS_H

#include "AdapterSites.h"

#include "quant-peft/Codegen/Builders/TensorBuilder.h"

namespace mlir::quant_peft {

/// Whether it multiplies the last axis of its input by one matrix.
bool canHaveSlots(WeightUse use);

/// The result of `use` with each row's update, from the factors at the row's
/// place in `slots`.
Value adaptRows(TensorBuilder &b, WeightUse use, Value down, Value up,
                Value slots, double scale);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_TRANSFORMS_TRAINING_ADAPTERSLOTS_H
