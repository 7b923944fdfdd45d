//===- Experts.h - Rows that pick their kernels -----------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_CODEGEN_BUILDERS_EXPERTS_H
#define QUANT_PEFT_CODEGEN_BUILDERS_EXPERTS_H

#include "quant-peft/Codegen/Builders/TensorBuilder.h"

namespace mlir::quant_peft {

/// Checks that the input of `layer` has the first axes of its `experts`.
void requireExpertsForRows(TensorBuilder &b, LayerOpInterface layer);

/// Those as `i32`, once they are checked to be in range.
Value checkExperts(TensorBuilder &b, LayerOpInterface layer);

/// Sorts rows into blocks of one height, each of which has a single expert. So
/// a product with experts becomes one with a batch axis.
class ExpertBlocks {
public:
  /// Each of `experts` is below `count`.
  ExpertBlocks(TensorBuilder &builder, Value experts, int64_t count);

  /// The expert of each block, as `i32`.
  Value getOwners() const { return owners; }
  /// From the input or the result of a layer to `[block, row, feature]`. The
  /// rows that fill a block up are zeros.
  Value gather(Value rows) const;
  /// From there back to a row for each of the experts.
  Value restore(Value blocks) const;
  /// For each expert, the sum of `outer(lhs, rhs)` over its rows, in `f32`.
  Value sumOuterProducts(Value lhs, Value rhs) const;

private:
  TensorBuilder &b;
  Value experts;
  int64_t count;
  OpFoldResult numBlocks, height;
  /// The place of each row among those of all blocks, and the reverse or -1.
  Value places, sources;
  Value owners;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_CODEGEN_BUILDERS_EXPERTS_H
