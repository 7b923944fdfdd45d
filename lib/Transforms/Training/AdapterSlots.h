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

/// Whether it multiplies one axis of its input by one matrix, and has as many
/// rows as any other such layer may be expected to.
bool canHaveSlots(WeightUse use);

/// Each row's place on the first axis of every factor in a function.
class AdapterSlots {
public:
  /// `slots` is the argument that has them.
  explicit AdapterSlots(Value slots) : slots(slots) {}

  /// The result of `use` with each row's update.
  Value adapt(TensorBuilder &b, WeightUse use, Value down, Value up,
              double scale);

private:
  void check(TensorBuilder &b, Operation *layer, Value factor);

  Value slots, firstFactor;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_TRANSFORMS_TRAINING_ADAPTERSLOTS_H
