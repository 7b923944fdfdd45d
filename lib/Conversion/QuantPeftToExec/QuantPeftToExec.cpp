//===- QuantPeftToExec.cpp - Choosing tuned kernels -----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "../QuantPeftToLinalg/Affine.h"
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
#include "mlir/Transforms/WalkPatternRewriteDriver.h"

namespace mlir::quant_peft {
#define GEN_PASS_DEF_CONVERTQUANTPEFTTOEXECPASS
#include "quant-peft/Conversion/Passes.h.inc"
} // namespace mlir::quant_peft

using namespace mlir;
using namespace mlir::quant_peft;

SmallVector<Type> quant_peft::buildScalarRegion(TensorBuilder &b,
                                                Region &region,
                                                TypeRange arguments,
                                                TensorBuilder::MultiBody body) {
  OpBuilder::InsertionGuard guard(b);
  Block *block = b.createBlock(&region);
  SmallVector<Term> terms;
  for (Type type : arguments)
    terms.push_back(b.term(Value(block->addArgument(type, b.getLoc()))));
  return llvm::to_vector(
      exec::YieldOp::create(b, body(terms)).getOperandTypes());
}

static Value lowerToScatterKernel(TensorBuilder &b, ScatterOp op) {
  return lowerScatter(b, op, [&](Value data, Value targets, Value updates) {
    auto scatter = exec::ScatterOp::create(b, data.getType(), data, targets,
                                           updates, op.getPositiveAxis());
    Type element = getTensorType(data).getElementType();
    buildScalarRegion(b, scatter.getCombiner(), {element, element},
                      [&](ArrayRef<Term> x) -> SmallVector<Value> {
                        return {combine(op.getKind(), x[0], x[1])};
                      });
    return scatter;
  });
}

/// Conversions cost the most here, so the sum is rounded by arithmetic.
static LogicalResult lowerNarrowAffine(AffineQuantizeOp op,
                                       PatternRewriter &rewriter) {
  auto type = cast<FloatType>(getComputeType(op));
  if (type.isF32())
    return rewriter.notifyMatchFailure(op, "nothing is narrowed");
  TensorBuilder b(op.getLoc(), rewriter);
  Type f32 = b.getF32Type(), word = b.getI32Type();
  // Adding this to a number rounds it to an integer, which is in its low bits.
  constexpr double shifter = 0x1.8p23;
  rewriter.replaceOp(
      op, mapAffine(b, op, [&](Term x, Term scale, Term offset) {
        // Clamping first rules out overflow, and subnormals give 0 either way.
        Term sum = ((x * scale).to(f32) + offset.to(f32)).clamp(-128, 127);
        Term power = (sum.bitcast(word) & 0x7f800000).bitcast(f32);
        double step = std::ldexp(
            shifter, 1 - static_cast<int>(type.getFPMantissaWidth()));
        sum = power.fma(-step, power.fma(step, sum));
        // A NaN that came from 16 bits has a low byte of 0.
        return (sum + shifter).bitcast(word).to(b.getI8Type());
      }));
  return success();
}

namespace {
struct ConvertQuantPeftToExec
    : quant_peft::impl::ConvertQuantPeftToExecPassBase<ConvertQuantPeftToExec> {
  void runOnOperation() override {
    RewritePatternSet patterns(&getContext());
    populateGroupMapPatterns(patterns);
    patterns.add(lowerNarrowAffine);
    addLowering<ScatterOp>(patterns, [](TensorBuilder &b, ScatterOp op) {
      return lowerToScatterKernel(b, op);
    });
    auto prune = [](TensorBuilder &b, auto op) {
      return lowerPruning(b, op, selectByRadix);
    };
    addLowering<PruneOp>(patterns, prune);
    addLowering<ResetOptimizerOp>(patterns, prune);
    FrozenRewritePatternSet frozen(std::move(patterns));
    for (auto function : getOperation().getOps<func::FuncOp>())
      walkAndApplyPatterns(function, frozen);
  }
};
} // namespace
