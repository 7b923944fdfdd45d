//===- QuantPeftToTiled.cpp - The ops of the tiled target -----------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "TiledLowerings.h"
#include "quant-peft/Conversion/QuantPeftToLinalg/Lowerings.h"

#include "quant-peft/Conversion/Passes.h"
#include "quant-peft/Dialect/Tiled/Tiled.h"

#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "llvm/ADT/TypeSwitch.h"

namespace mlir::quant_peft {
#define GEN_PASS_DEF_LOWERFORTILESPASS
#include "quant-peft/Conversion/Passes.h.inc"
} // namespace mlir::quant_peft

using namespace mlir;
using namespace mlir::quant_peft;

using Values = SmallVector<Value>;

/// Nothing for an op that is left to the plain lowering.
static FailureOr<Values> lowerOp(TiledBuilder &b, Operation *op) {
  return TypeSwitch<Operation *, FailureOr<Values>>(op)
      .Case<AffineQuantizeOp, QuantizeOp, DequantizeOp, SimulateQuantOp,
            ScatterOp, PruneOp, ResetOptimizerOp>(
          [&](auto known) { return Values{lowerForTiles(b, known)}; })
      .Case<KeyOp, ToPallasKeyOp, SplitOp, FoldInOp, Threefry2x32Op,
            Philox4x32Op, BitsOp, UniformOp, BernoulliOp, NormalOp, DropoutOp,
            BlockedFoldInOp, SampleBlockOp>(
          [&](auto known) { return Values{lower(b, known)}; })
      .Case([&](SortOp) {
        return emitError(op->getLoc())
               << "the tiled target lacks '" << op->getName()
               << "'; use --target cpu or cuda";
      })
      .Default([](Operation *) { return Values(); });
}

namespace {
struct LowerForTiles : quant_peft::impl::LowerForTilesPassBase<LowerForTiles> {
  void runOnOperation() override {
    TiledBuilder b(getOperation().getLoc(), &getContext());
    for (auto function : getOperation().getOps<func::FuncOp>())
      for (Block &block : function.getBody())
        if (failed(lowerStatefulOps(b, block)) || failed(lowerBlock(b, block)))
          return signalPassFailure();
  }

  static LogicalResult lowerBlock(TiledBuilder &b, Block &block) {
    for (Operation &op : llvm::make_early_inc_range(block)) {
      if (!isa_and_present<QuantPeftDialect>(op.getDialect()))
        continue;
      b.setLoc(getLoweredLoc(&op));
      b.setInsertionPoint(&op);
      FailureOr<Values> values = lowerOp(b, &op);
      if (failed(values))
        return failure();
      if (values->size() != op.getNumResults())
        continue;
      for (auto [result, value] : llvm::zip(op.getResults(), *values))
        result.replaceAllUsesWith(
            b.createOrFold<tensor::CastOp>(result.getType(), value));
      op.erase();
    }
    return success();
  }
};
} // namespace
