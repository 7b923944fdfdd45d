//===- Softmax.h - Softmax, however it is spelled ---------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_ANALYSIS_SOFTMAX_H
#define QUANT_PEFT_ANALYSIS_SOFTMAX_H

#include "mlir/IR/Value.h"

#include <optional>

namespace mlir::quant_peft {

/// The one value of a float scalar or tensor, if it is computed from constants.
std::optional<double> matchUniformConstant(Value value);

/// The same for a scalar that may be an element of a linalg op's operand.
std::optional<double> matchUniformElement(Value scalar);

/// `value` before any conversions between f16, bf16 and f32.
Value skipFloatConversions(Value value);

struct MatchedSoftmax {
  /// Has the result's shape.
  Value input;
  int64_t axis;
};

/// `linalg.softmax`, or `exp(x - max(x)) / sum(exp(x - max(x)))` along one
/// axis.
std::optional<MatchedSoftmax> matchSoftmax(Value value);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_ANALYSIS_SOFTMAX_H
