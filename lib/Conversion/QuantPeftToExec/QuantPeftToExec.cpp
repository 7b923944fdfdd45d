//===- QuantPeftToExec.cpp - Choosing tuned kernels -----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "../QuantPeftToLinalg/Lowerings.h"
#include "../QuantPeftToLinalg/Scatter.h"
#include "TunedLowerings.h"
#include "quant-peft/Conversion/Passes.h"
#include "quant-peft/Dialect/Exec/Exec.h"

#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Transforms/WalkPatternRewriteDriver.h"

namespace mlir::quant_peft {
#define GEN_PASS_DEF_CONVERTQUANTPEFTTOEXECPASS
#include "quant-peft/Conversion/Passes.h.inc"
} // namespace mlir::quant_peft

using namespace mlir;
using namespace mlir::quant_peft;

static Value lowerToScatterKernel(TensorBuilder &b, ScatterOp op) {
  return lowerScatter(b, op, [&](Value data, Value targets, Value updates) {
    auto scatter =
        exec::ScatterOp::create(b, data.getType(), data, targets, updates,
                                op.getPositiveAxis(), op.getUnique());
    Type element = getTensorType(data).getElementType();
    b.buildScalarRegion(scatter.getCombiner(), {element, element},
                        [&](ArrayRef<Term> x) -> SmallVector<Value> {
                          return {combine(op.getKind(), x[0], x[1])};
                        });
    return scatter;
  });
}

static LogicalResult lowerToAttentionKernel(AttentionOp op,
                                            PatternRewriter &rewriter) {
  for (Value tensor : {op.getKey(), op.getValue()})
    if (int64_t size = getTensorType(tensor).getShape().back();
        size == 0 || size > exec::AttentionOp::maxHeadSize)
      return rewriter.notifyMatchFailure(op, "a tile of heads would not fit");
  TensorBuilder b(getLoweredLoc(op), rewriter);
  requireAttentionExtents(b, op);
  SmallVector<int64_t> shape(op.getQuery().getType().getShape());
  shape.back() = op.getType().getShape().back();
  Value mixed = exec::AttentionOp::create(
      b, op.getType().clone(shape), op.getQuery(), op.getKey(), op.getValue(),
      op.getMask(), op.getBias(), op.getScaleAttr(), op.getSoftCapAttr(),
      op.getHiddenScoreAttr());
  rewriter.replaceOp(op, b.createOrFold<tensor::CastOp>(op.getType(), mixed));
  return success();
}

template <int64_t pieceSize>
static void populatePruningPatterns(RewritePatternSet &patterns) {
  auto prune = [](LoweringBuilder &b, auto op) {
    return lowerPruning(b, op,
                        [](TensorBuilder &b, const PrunedTensor &tensor,
                           std::array<Term, 2> positions) {
                          return selectByRadix(b, tensor, positions, pieceSize);
                        });
  };
  addLowering<PruneOp>(patterns, prune);
  addLowering<ResetOptimizerOp>(patterns, prune);
}

/// The elements that share counters: enough that clearing and adding those up
/// does not matter, and few enough to keep all threads or blocks busy.
static constexpr int64_t cpuPieceSize = 1 << 18, cudaPieceSize = 1 << 15;

namespace {
struct ConvertQuantPeftToExec
    : quant_peft::impl::ConvertQuantPeftToExecPassBase<ConvertQuantPeftToExec> {
  using Base::Base;

  void runOnOperation() override {
    RewritePatternSet patterns(&getContext());
    populateGroupMapPatterns(patterns);

    addLowering<ScatterOp>(patterns, [](TensorBuilder &b, ScatterOp op) {
      return lowerToScatterKernel(b, op);
    });
    patterns.add(lowerToAttentionKernel);
    if (target == TargetKind::Cuda) {
      populatePruningPatterns<cudaPieceSize>(patterns);
    } else {
      populateNarrowAffinePatterns(patterns);
      populatePruningPatterns<cpuPieceSize>(patterns);
    }
    FrozenRewritePatternSet frozen(std::move(patterns));
    for (auto function : getOperation().getOps<func::FuncOp>())
      walkAndApplyPatterns(function, frozen);
  }
};
} // namespace
