//===- FoldWeights.cpp - Weights as constants, for a host -----------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Transforms/Passes.h"
#include "quant-peft/Weights/Evaluator.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/Iterators.h"

namespace mlir::quant_peft {
#define GEN_PASS_DEF_FOLDWEIGHTSPASS
#include "quant-peft/Transforms/Passes.h.inc"
} // namespace mlir::quant_peft

using namespace mlir;
using namespace mlir::quant_peft;

static LogicalResult fold(Operation *op, const WeightStore &store) {
  QuantizationErrors errors;
  Evaluator evaluator(store, errors);
  OpBuilder builder(op);
  for (Value result : op->getResults()) {
    if (result.use_empty() || !getConstantKey(result))
      continue;
    FailureOr<HostTensor> data = evaluator.evaluate(result);
    if (failed(data))
      return failure();
    result.replaceAllUsesWith(
        arith::ConstantOp::create(builder, op->getLoc(), data->toAttribute()));
  }
  return success();
}

namespace {
struct FoldWeights : quant_peft::impl::FoldWeightsPassBase<FoldWeights> {
  using Base::Base;

  void runOnOperation() override {
    FailureOr<WeightStore> store =
        WeightStore::open(*files, getOperation().getLoc());
    if (failed(store))
      return signalPassFailure();
    // Backwards, so that the floats behind codes are dead before they are read.
    WalkResult walked =
        getOperation().walk<WalkOrder::PostOrder, ReverseIterator>(
            [&](Operation *op) {
              if ((isa<WeightOp, QuantizeOp, SimulateQuantOp>(op) ||
                   op->hasAttr(precomputedAttrName)) &&
                  failed(fold(op, *store)))
                return WalkResult::interrupt();
              if (op->getNumResults() && isOpTriviallyDead(op))
                op->erase();
              return WalkResult::advance();
            });
    if (walked.wasInterrupted())
      signalPassFailure();
  }
};
} // namespace
