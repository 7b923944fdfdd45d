//===- Outliers.h - Inputs that int8 would blur -----------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_TRANSFORMS_REWRITE_OUTLIERS_H
#define QUANT_PEFT_LIB_TRANSFORMS_REWRITE_OUTLIERS_H

#include "quant-peft/Weights/WeightStore.h"

namespace mlir::quant_peft {

/// Whether `input` comes from a norm that makes a few features far larger than
/// the rest. In int8, each of those sets the step of its whole block.
bool hasOutliers(Value input, const WeightStore &store);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_TRANSFORMS_REWRITE_OUTLIERS_H
