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

namespace {
struct ConvertQuantPeftToExec
    : quant_peft::impl::ConvertQuantPeftToExecPassBase<ConvertQuantPeftToExec> {
  void runOnOperation() override {
    RewritePatternSet patterns(&getContext());
    populateGroupMapPatterns(patterns);
    populateNarrowAffinePatterns(patterns);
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
