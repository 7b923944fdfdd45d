//===- Lowerings.h - The plain lowering of each op --------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_CONVERSION_QUANTPEFTTOLINALG_LOWERINGS_H
#define QUANT_PEFT_CONVERSION_QUANTPEFTTOLINALG_LOWERINGS_H

#include "quant-peft/Codegen/Builders/Attention.h"
#include "quant-peft/Codegen/Builders/Recurrence.h"
#include "quant-peft/Codegen/Builders/Sorting.h"
#include "quant-peft/Conversion/QuantPeftToLinalg/LoweringBuilder.h"
#include "quant-peft/Dialect/QuantPeft/QuantPeft.h"

#include "mlir/IR/PatternMatch.h"

namespace mlir::quant_peft {

Value lower(TensorBuilder &b, LayerOpInterface op);
inline Value lower(TensorBuilder &b, EmbedOp op) {
  return b.lookUp(op.getTable(), op.getIds());
}
inline SmallVector<Value> lower(TensorBuilder &b, RecurrenceOp op) {
  return decomposeRecurrence(b, op);
}
inline Value lower(TensorBuilder &b, AttentionOp op) {
  return decomposeAttention(b, op);
}
inline SmallVector<Value> lower(TensorBuilder &b, AttentionGradientOp op) {
  return decomposeAttention(b, op);
}
inline Value lower(TensorBuilder &b, SortOp op) { return decomposeSort(b, op); }

SmallVector<Value> lower(TensorBuilder &b, QuantizeOp op);
Value lower(TensorBuilder &b, DequantizeOp op);
Value lower(TensorBuilder &b, SimulateQuantOp op);
Value lower(TensorBuilder &b, PackQ4_0Op op);
SmallVector<Value> lower(TensorBuilder &b, UnpackQ4_0Op op);
Value lower(TensorBuilder &b, AffineQuantizeOp op);
Value lower(TensorBuilder &b, AffineDequantizeOp op);

Value lower(LoweringBuilder &b, KeyOp op);
Value lower(LoweringBuilder &b, WrapKeyOp op);
Value lower(LoweringBuilder &b, KeyDataOp op);
Value lower(LoweringBuilder &b, ToPallasKeyOp op);
Value lower(LoweringBuilder &b, SplitOp op);
Value lower(LoweringBuilder &b, FoldInOp op);
Value lower(LoweringBuilder &b, Threefry2x32Op op);
Value lower(LoweringBuilder &b, Philox4x32Op op);

/// For `bits`, `uniform`, `bernoulli` and `normal`.
Value lower(LoweringBuilder &b, SamplerOpInterface op);
Value lower(LoweringBuilder &b, DropoutOp op);
Value lower(LoweringBuilder &b, BlockedFoldInOp op);
Value lower(LoweringBuilder &b, SampleBlockOp op);

Value lower(TensorBuilder &b, ScatterOp op);
Value lower(TensorBuilder &b, ScheduleOp op);
SmallVector<Value> lower(LoweringBuilder &b, PruneOp op);
SmallVector<Value> lower(LoweringBuilder &b, ResetOptimizerOp op);

/// lowerStatefulSamplers() with a builder of the caller's.
LogicalResult lowerStatefulOps(LoweringBuilder &b, Block &block);

/// Checks that a dynamic `axis` holds whole blocks of ggml's Q4_0.
void requireWholeBlocks(TensorBuilder &b, Operation *op, Value tensor,
                        int64_t axis);

/// Adds a pattern that replaces each `Op` by what `build` returns for it.
template <typename Op, typename Build>
void addLowering(RewritePatternSet &patterns, Build) {
  patterns.add(+[](Op op, PatternRewriter &rewriter) {
    LoweringBuilder builder(getLoweredLoc(op), rewriter);
    rewriter.replaceOp(op, Build()(builder, op));
    return success();
  });
}

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_CONVERSION_QUANTPEFTTOLINALG_LOWERINGS_H
