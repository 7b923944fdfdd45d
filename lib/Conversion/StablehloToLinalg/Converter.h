//===- Converter.h - Converting ops and regions -----------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_CONVERSION_STABLEHLOTOLINALG_CONVERTER_H
#define QUANT_PEFT_LIB_CONVERSION_STABLEHLOTOLINALG_CONVERTER_H

#include "SourceOp.h"

namespace mlir::quant_peft {

/// Builds linalg for StableHLO ops, which stay as they are. So a loop's body
/// can be converted once for each step.
class Converter {
public:
  /// `isWeight` is asked about the arguments of the function.
  Converter(bool keepsLongLoops, std::function<bool(BlockArgument)> isWeight)
      : keepsLongLoops(keepsLongLoops), isWeight(std::move(isWeight)) {}

  static bool hasRule(StringRef kind);

  /// Builds the replacement of `op` where `at` inserts.
  LogicalResult convertOp(OpBuilder &at, Operation *op);

  /// What each value has become, when its op was last converted.
  IRMapping converted;

private:
  /// Each of these returns nothing if something is not valid.
  std::optional<Values> applyRule(TensorBuilder &b, SourceOp &op);
  std::optional<Values> convertBlock(OpBuilder &at, Block &block,
                                     ValueRange arguments);

  // In ControlFlow.cpp.
  std::optional<Values> convertWhile(TensorBuilder &b, SourceOp &op);
  bool slicesWeight(SourceOp &loop, Operation *op) const;
  bool shouldUnroll(SourceOp &loop, int64_t steps) const;
  std::optional<Values> keepLoop(TensorBuilder &b, SourceOp &op,
                                 std::optional<int64_t> steps);
  std::optional<Values> convertCase(TensorBuilder &b, SourceOp &op);

  bool keepsLongLoops;
  std::function<bool(BlockArgument)> isWeight;
  /// The ops in regions, counted for each time that they were converted.
  int64_t numCopied = 0;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_CONVERSION_STABLEHLOTOLINALG_CONVERTER_H
