//===- GridCost.cpp - What a grid moves and computes ----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Dialect/Exec/Exec.h"
#include "quant-peft/Dialect/Tiled/Tiled.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

using namespace mlir;
using namespace mlir::quant_peft;
using namespace mlir::quant_peft::tiled;

double GridOp::countMovedBytes(ArrayRef<int64_t> block,
                               ArrayRef<int64_t> order) {
  ArrayRef<int64_t> extents = getStaticExtents();
  auto count = [&](RankedTensorType array, AffineMap map, bool picksRows) {
    Type element = array.getElementType();
    double bytes = element.isIndex()      ? 4
                   : element.isInteger(4) ? 0.5
                                          : exec::getElementBytes(element);
    for (auto [index, extent] : llvm::zip(map.getResults(), array.getShape()))
      if (auto axis = dyn_cast<AffineDimExpr>(index))
        bytes *= assume(picksRows && axis.getPosition() == 0 ? extents.front()
                                                             : extent);
    // An axis that the array lacks repeats what the faster ones go through.
    bool hasMoved = false;
    for (int64_t axis : llvm::reverse(order)) {
      int64_t steps =
          llvm::divideCeilSigned(assume(extents[axis]), block[axis]);
      if (map.isFunctionOfDim(axis))
        hasMoved |= steps > 1;
      else if (hasMoved)
        bytes *= steps;
    }
    return bytes;
  };
  double total = count(getType(), getCopyOut().getMap(), /*picksRows=*/false);
  for (auto copy : getOps<CopyInOp>())
    total += count(copy.getSource().getType(), copy.getMap(),
                   copy.getIds() != nullptr);
  return total;
}

/// How many elements an op in `tiles` sees in all, if it runs along `axes`.
static double countElements(TilesOp tiles, ArrayRef<int64_t> axes) {
  double count = 1;
  for (auto [axis, extent, tile] : llvm::enumerate(
           tiles.getParentOp().getStaticExtents(), tiles.getShape())) {
    int64_t length =
        tiles.skips(static_cast<int64_t>(axis)) ? tile : assume(extent);
    count *= llvm::is_contained(axes, axis)
                 ? length
                 : llvm::divideCeilSigned(length, tile);
  }
  return count;
}

double GridOp::countOperations() {
  auto countArithmetic = [](Block *body) {
    return llvm::count_if(*body, [](Operation &op) {
      return isa<KeepExtremeOp>(op) ||
             (exec::isScalarOp(&op) && !isa<arith::ConstantOp>(op));
    });
  };
  auto all = llvm::to_vector(llvm::seq(getRank()));
  double products = 0, others = 0;
  for (auto tiles : getOps<TilesOp>()) {
    for (auto dot : tiles.getOps<DotOp>())
      products += countElements(tiles, dot.getAxes());
    for (auto compute : tiles.getOps<ComputeOp>())
      others += countElements(tiles, compute.getAxes()) *
                countArithmetic(compute.getBody());
    others +=
        countElements(tiles, all) * llvm::range_size(tiles.getOps<ReduceOp>());
  }
  for (auto scatter : getOps<tiled::ScatterOp>())
    others +=
        assume(getStaticExtents().front()) * countArithmetic(scatter.getBody());
  return products > 0 ? 2 * products : others;
}
