//===- DecomposeForTiles.cpp - Linalg that grids can compute --------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "TiledLowerings.h"

#include "quant-peft/Analysis/LinalgMatchers.h"
#include "quant-peft/Conversion/Passes.h"
#include "quant-peft/Dialect/Tiled/Tiled.h"

#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Math/IR/Math.h"

namespace mlir::quant_peft {
#define GEN_PASS_DEF_DECOMPOSEFORTILESPASS
#include "quant-peft/Conversion/Passes.h.inc"
} // namespace mlir::quant_peft

using namespace mlir;
using namespace mlir::quant_peft;

/// Null unless `op` is a contraction that is not yet a dot.
static Value rewriteAsDot(TensorBuilder &b, linalg::LinalgOp op) {
  std::optional<MatchedContraction> matched = matchContraction(op);
  if (!matched || op->hasAttr(tiled::dotAttrName))
    return {};
  Value sum = buildDot(b, matched->contraction, matched->input, matched->kernel,
                       getSumType(op->getOperandTypes()));
  if (!sum)
    return {};
  Type type = op->getResult(0).getType();
  sum = b.castTo(b.convert(sum, getElementTypeOrSelf(type)), type);
  return matched->init ? b.map({matched->init, sum},
                               [](ArrayRef<Term> x) { return x[0] + x[1]; })
                       : sum;
}

namespace {
struct DecomposeForTiles
    : quant_peft::impl::DecomposeForTilesPassBase<DecomposeForTiles> {
  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>())
      if (function.isPublic())
        for (Operation &op : llvm::make_early_inc_range(function.getOps()))
          decompose(&op);
  }

  static void decompose(Operation *op) {
    TensorBuilder b(op->getLoc(), op);
    auto structured = dyn_cast<linalg::LinalgOp>(op);
    auto loop = dyn_cast<scf::ForOp>(op);
    if (Value simpler = structured ? rewriteAsDot(b, structured)
                        : loop     ? raiseUpdates(b, loop)
                                   : Value()) {
      op->getResult(0).replaceAllUsesWith(simpler);
      op->erase();
    } else if (structured) {
      extractLookups(structured);
    }
  }
};
} // namespace
