//===- TiledInfo.cpp - Planning for a TPU-like accelerator ----------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "BuiltInTargets.h"
#include "quant-peft/Dialect/Tiled/Tiled.h"
#include "quant-peft/Target/TargetInfo.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;
using namespace mlir::quant_peft;

static bool readsByGroups(Operation *op) {
  auto structured = dyn_cast<linalg::LinalgOp>(op);
  return structured &&
         llvm::any_of(structured.getIndexingMapsArray(), [](AffineMap map) {
           return llvm::any_of(map.getResults(),
                               llvm::IsaPred<AffineBinaryOpExpr>);
         });
}

static bool fitsOneTile(Operation *dot) {
  int64_t depth = cast<linalg::LinalgOp>(dot).getStaticLoopRanges().back();
  return depth > 0 && depth <= tiled::lanes;
}

namespace {
struct TiledInfo : TargetInfo {
  TiledInfo()
      : TargetInfo("tiled",
                   {.hasControlFlow = false, .hasDynamicOffsets = false}) {}

  /// A kernel copies blocks of whole arrays, and sees no other layout.
  bool needsStoredOperands(Operation *op) const override {
    return isa<exec::ScatterOp>(op) ||
           (isa_and_present<tensor::TensorDialect>(op->getDialect()) &&
            !isa<tensor::EmptyOp>(op));
  }

  bool needsOwnKernel(Operation *op) const override {
    return needsStoredOperands(op) || isa<exec::MapGroupsOp>(op);
  }

  /// Groups need not fit the tiles of a draw, so no kernel has both.
  std::optional<int> getPartition(Operation *op) const override {
    enum { ByDraw, ByGroups };
    if (isa<exec::DrawOp>(op))
      return ByDraw;
    if (readsByGroups(op))
      return ByGroups;
    return std::nullopt;
  }

  bool recomputes(Operation *op) const override {
    return op->hasAttr(tiled::decodesAttrName);
  }

  /// A second dot, such as an adapter's, runs once the first is done.
  bool canJoin(Operation *op, ArrayRef<Operation *> anchors) const override {
    if (anchors.size() != 1)
      return anchors.empty();
    Attribute axes = op->getAttr(tiled::dotAttrName);
    return axes && axes == anchors.front()->getAttr(tiled::dotAttrName) &&
           (fitsOneTile(op) || fitsOneTile(anchors.front()));
  }

  bool isOwnOp(Operation *op) const override {
    return isa<exec::DrawOp, exec::TakeOp, tiled::GridOp>(op);
  }
};
} // namespace

const TargetInfo &quant_peft::getTiledInfo() {
  static const TiledInfo info;
  return info;
}
