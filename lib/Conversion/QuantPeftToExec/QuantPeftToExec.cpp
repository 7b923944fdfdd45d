//===- QuantPeftToExec.cpp - Choosing tuned kernels -----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "TunedLowerings.h"
#include "quant-peft/Analysis/Remarks.h"
#include "quant-peft/Codegen/Builders/Sorting.h"
#include "quant-peft/Conversion/Passes.h"
#include "quant-peft/Conversion/QuantPeftToLinalg/Lowerings.h"
#include "quant-peft/Conversion/QuantPeftToLinalg/Scatter.h"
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

static Value lowerToSortKernel(TensorBuilder &b, SortOp op) {
  if (llvm::is_contained(op.getType().getShape(), 0))
    return decomposeSort(b, op);
  TensorBuilder::Shape kept = requireSortedShape(b, op);
  SmallVector<int64_t> shape(op.getInput().getType().getShape());
  int64_t count = op.getType().getShape().back();
  IntegerAttr wanted;
  if (ShapedType::isStatic(count)) {
    wanted = b.getI64IntegerAttr(count);
    // Each sort of what has collected should drop about half.
    int64_t room = 2 * count + exec::SortOp::slack;
    shape.back() = ShapedType::isDynamic(shape.back())
                       ? room
                       : std::min(room, shape.back());
  }
  shape.insert(shape.end() - 1, 2);
  Value halves =
      exec::SortOp::create(b, op.getType().clone(shape), op.getInput(), wanted);
  kept.insert(kept.end() - 1, b.getIndexAttr(1));
  return tensor::ExtractSliceOp::create(
      b, op.getType(), halves,
      TensorBuilder::Shape(kept.size(), b.getIndexAttr(0)), kept,
      TensorBuilder::Shape(kept.size(), b.getIndexAttr(1)));
}

static LogicalResult checkHeadsFit(AttentionOpInterface op,
                                   PatternRewriter &rewriter) {
  for (Value tensor : {op.getKey(), op.getValue()})
    if (int64_t size = getTensorType(tensor).getShape().back();
        size == 0 || size > exec::AttentionOp::maxHeadSize)
      return rewriter.notifyMatchFailure(op, "a tile of heads would not fit");
  return success();
}

static LogicalResult lowerToAttentionKernel(AttentionOp op,
                                            PatternRewriter &rewriter) {
  if (failed(checkHeadsFit(op, rewriter)))
    return failure();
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

static LogicalResult lowerToGradientKernels(AttentionGradientOp op,
                                            PatternRewriter &rewriter) {
  if (failed(checkHeadsFit(op, rewriter)))
    return failure();
  TensorBuilder b(getLoweredLoc(op), rewriter);
  requireAttentionExtents(b, op);
  int64_t depth = op.getKey().getType().getShape().back(),
          features = op.getValue().getType().getShape().back(),
          statistics = exec::QueryGradientOp::numStatistics;
  auto create = [&]<typename Op>(Op *, Value model, int64_t width,
                                 Value earlier) -> Value {
    SmallVector<int64_t> shape(getTensorType(model).getShape());
    shape.back() = width;
    return Op::create(b, RankedTensorType::get(shape, b.getF32Type()),
                      op.getQuery(), op.getKey(), op.getValue(), op.getMask(),
                      op.getBias(), op.getScaleAttr(), op.getSoftCapAttr(),
                      op.getHiddenScoreAttr(), earlier, op.getCotangent());
  };
  Value ofRows = create(static_cast<exec::QueryGradientOp *>(nullptr),
                        op.getQuery(), depth + statistics, op.getMixed()),
        ofKeys = create(
            static_cast<exec::KeyGradientOp *>(nullptr), op.getKey(),
            depth + features,
            b.slice(ofRows, -1, b.index(depth), b.getIndexAttr(statistics)));
  auto take = [&](unsigned result, Value whole, int64_t first, int64_t count) {
    return b.castTo(b.slice(whole, -1, b.index(first), b.getIndexAttr(count)),
                    op.getType(result));
  };
  rewriter.replaceOp(op, {take(0, ofRows, 0, depth), take(1, ofKeys, 0, depth),
                          take(2, ofKeys, depth, features)});
  return success();
}

static LogicalResult lowerToRecurrenceKernel(RecurrenceOp op,
                                             PatternRewriter &rewriter) {
  int64_t depth = op.getKey().getType().getDimSize(3);
  if (depth > exec::RecurrenceOp::maxDepth)
    return rewriter.notifyMatchFailure(op, "its state would not stay at hand");
  TensorBuilder b(getLoweredLoc(op), rewriter);
  requireRecurrenceExtents(b, op);
  OpFoldResult tokens = b.getShape(op.getQuery())[1];
  Term length = b.term(tokens) + depth;
  SmallVector<int64_t> shape(op.getState().getType().getShape());
  shape[2] = isa<Value>(tokens) ? ShapedType::kDynamic
                                : length.getConstant().value_or(0);
  Value decay = b.map(op.getLogDecay(), [](ArrayRef<Term> x) {
    return x[0].apply<math::ExpOp>();
  });
  Value both = exec::RecurrenceOp::create(
      b, op.getState().getType().clone(shape), length, op.getQuery(),
      op.getKey(), op.getValue(), decay, op.getState(), op.getErasure());
  Value mixed =
      b.transpose(b.slice(both, 2, b.index(depth), tokens), {0, 2, 1, 3});
  rewriter.replaceOp(op, {b.castTo(mixed, op.getMixed().getType()),
                          b.slice(both, 2, b.index(0), b.getIndexAttr(depth))});
  return success();
}

namespace {
template <typename Op>
struct PruneByRadix : OpRewritePattern<Op> {
  PruneByRadix(MLIRContext *context, int64_t pieceSize)
      : OpRewritePattern<Op>(context), pieceSize(pieceSize) {}

  LogicalResult matchAndRewrite(Op op,
                                PatternRewriter &rewriter) const override {
    LoweringBuilder builder(getLoweredLoc(op), rewriter);
    auto select = [&](TensorBuilder &b, const PrunedTensor &tensor,
                      std::array<Term, 2> positions) {
      return selectByRadix(b, tensor, positions, pieceSize);
    };
    rewriter.replaceOp(op, lowerPruning(builder, op, select));
    return success();
  }

  int64_t pieceSize;
};

/// Turns the reasons of patterns that decline into remarks.
struct Explainer : RewriterBase::Listener {
  void notifyMatchFailure(Location location,
                          function_ref<void(Diagnostic &)> describe) override {
    Diagnostic reason(location, DiagnosticSeverity::Remark);
    describe(reason);
    explain(location, Choice::Lower, "the op gets no tuned kernel: {0}",
            reason.str());
  }
};
struct ConvertQuantPeftToExec
    : quant_peft::impl::ConvertQuantPeftToExecPassBase<ConvertQuantPeftToExec> {
  using Base::Base;

  void runOnOperation() override {
    const TargetInfo *info = findTarget(target, &getContext());
    if (!info)
      return signalPassFailure();
    RewritePatternSet patterns(&getContext());
    populateGroupMapPatterns(patterns);

    addLowering<ScatterOp>(patterns, [](TensorBuilder &b, ScatterOp op) {
      return lowerToScatterKernel(b, op);
    });
    patterns.add(lowerToAttentionKernel);
    patterns.add(lowerToGradientKernels);
    patterns.add(lowerToRecurrenceKernel);
    if (info->traits.sortsByRows)
      addLowering<SortOp>(patterns, [](TensorBuilder &b, SortOp op) {
        return lowerToSortKernel(b, op);
      });
    if (info->traits.emulatesHalves)
      populateNarrowAffinePatterns(patterns);
    patterns.add<PruneByRadix<PruneOp>, PruneByRadix<ResetOptimizerOp>>(
        &getContext(), info->traits.histogramPieceSize);
    FrozenRewritePatternSet frozen(std::move(patterns));
    Explainer explainer;
    for (auto function : getOperation().getOps<func::FuncOp>())
      walkAndApplyPatterns(function, frozen, &explainer);
  }
};
} // namespace
