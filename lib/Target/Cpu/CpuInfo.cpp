//===- CpuInfo.cpp - Planning for a CPU -----------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "BuiltInTargets.h"
#include "quant-peft/Codegen/Builders/TensorBuilder.h"
#include "quant-peft/Target/TargetInfo.h"

using namespace mlir;
using namespace mlir::quant_peft;
using exec::PanelsAttr;

/// Rows per tile. 4 rows of i16 sums, or 6 of f32, fill 16 vector registers.
static int64_t getTileHeight(bool int8Activations) {
  return int8Activations ? 4 : 6;
}

/// Whether whole panels of `matmul` make up whole records of `packing`, which
/// may be null.
static bool canEndIn(exec::MatmulOp matmul, exec::TileRowsOp packing) {
  if (!packing ||
      (!matmul.getExperts() &&
       matmul.getType().getRank() != matmul.getRows().getType().getRank()) ||
      matmul.getType().getRank() != packing.getType().getRank())
    return false;
  exec::DepthAttr depth = packing.getTiles().getDepth();
  return depth.getNumSlots() == depth.getSize() &&
         depth.getSize() % exec::DepthAttr::block == 0;
}

namespace {
struct CpuInfo : TargetInfo {
  CpuInfo()
      : TargetInfo("cpu", {.looseTileHeights = {{getTileHeight(false),
                                                 getTileHeight(true)}},
                           .minColumnsToPack = 2 * PanelsAttr::width,
                           .sortsByRows = true,
                           .computesRowValues = true,
                           .groupsLaunches = true}) {}

  exec::PackedLayout chooseLayout(const MatrixShape &shape) const override {
    return PanelsAttr::get(shape.depth.getContext(), shape.batches,
                           shape.columns, shape.depth, shape.content);
  }

  bool canMultiply(exec::PackedLayout layout, bool transposed) const override {
    return !transposed || cast<PanelsAttr>(layout).canBeTransposed();
  }

  Value prepareRows(TensorBuilder &b, Value input, int64_t numLeading,
                    exec::PackedLayout layout,
                    ActivationRounding rounding) const override {
    auto tiles = exec::TilesAttr::fit(layout, getTileHeight(rounding.toInt8),
                                      rounding.toInt8 ? Type(b.getI8Type())
                                                      : b.getF32Type());
    SmallVector<int64_t> shape(
        getTensorType(input).getShape().take_front(numLeading));
    shape.push_back(tiles.getRowBytes());
    return exec::TileRowsOp::create(b,
                                    RankedTensorType::get(shape, b.getI8Type()),
                                    b.convert(input, b.getF32Type()), tiles);
  }

  bool canJoin(Operation *op, ArrayRef<Operation *> anchors) const override {
    auto matmul = dyn_cast<exec::MatmulOp>(op);
    if (!matmul)
      return anchors.empty();
    if (!anchors.empty() &&
        canEndIn(matmul, dyn_cast<exec::TileRowsOp>(anchors.front())))
      anchors = anchors.drop_front();
    return anchors.empty() ||
           (anchors.size() == 1 && matmul.isTwinOf(anchors.front()));
  }

  bool isOwnOp(Operation *op) const override {
    // Any target can unpack panels of codes.
    if (auto unpack = dyn_cast<exec::UnpackOp>(op))
      return !unpack.getPanels().getScheme();
    auto matmul = dyn_cast<exec::MatmulOp>(op);
    return matmul ? isa<PanelsAttr>(matmul.getPanels())
                  : isa<exec::SortOp, exec::TileRowsOp>(op);
  }
};
} // namespace

const TargetInfo &quant_peft::getCpuInfo() {
  static const CpuInfo info;
  return info;
}
