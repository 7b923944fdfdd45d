//===- IndexRanges.cpp - Which indices fit in 32 bits ---------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "IndexRanges.h"

#include "quant-peft/Dialect/Tiled/Tiled.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

#include <cmath>

using namespace mlir;
using namespace mlir::quant_peft;
using namespace mlir::quant_peft::pallas;

/// The dynamic extents share what the static ones leave of 2^30 elements.
static int64_t findLongestDynamic(Region *region) {
  double elements = 1 << 30;
  int dynamic = 0;
  while (region->getParentRegion() &&
         !region->getParentOp()->hasTrait<OpTrait::IsIsolatedFromAbove>())
    region = region->getParentRegion();
  for (auto grid : region->getOps<tiled::GridOp>()) {
    // No array has all the axes of a dot.
    bool hasDot =
        grid.walk([](tiled::DotOp) { return WalkResult::interrupt(); })
            .wasInterrupted();
    for (int64_t extent :
         hasDot ? grid.getType().getShape() : grid.getStaticExtents()) {
      if (ShapedType::isDynamic(extent))
        ++dynamic;
      else
        elements /= static_cast<double>(std::max<int64_t>(extent, 1));
    }
  }
  return static_cast<int64_t>(
      std::ceil(std::pow(elements, 1.0 / std::max(dynamic, 1))));
}

/// Nothing unless `value` is an extent or a coordinate.
static std::optional<int64_t> findLargest(Value value) {
  auto argument = dyn_cast<BlockArgument>(value);
  if (!value.getType().isIndex() ||
      !(argument || value.getDefiningOp<tensor::DimOp>()))
    return std::nullopt;
  if (auto grid = value.getParentRegion()->getParentOfType<tiled::GridOp>();
      grid && argument &&
      !isa<tiled::ScatterOp>(argument.getOwner()->getParentOp()))
    if (int64_t extent = grid.getStaticExtents()[argument.getArgNumber()];
        ShapedType::isStatic(extent))
      return std::max<int64_t>(extent - 1, 0);
  return findLongestDynamic(value.getParentRegion());
}

/// That of an index that is stored, or has saturated.
static ConstantIntRanges getWordRange() {
  return ConstantIntRanges::fromSigned(APInt(64, INT32_MIN, /*isSigned=*/true),
                                       APInt(64, INT32_MAX));
}

ConstantIntRanges IndexRanges::infer(Value value) {
  unsigned width = ConstantIntRanges::getStorageBitwidth(value.getType());
  if (std::optional<int64_t> largest = findLargest(value))
    return ConstantIntRanges::fromSigned(APInt(width, 0),
                                         APInt(width, *largest));
  ConstantIntRanges range = ConstantIntRanges::maxRange(width);
  if (value.getType().isIndex() &&
      isa_and_present<tiled::LoadOp, tensor::ExtractOp>(value.getDefiningOp()))
    return getWordRange();
  auto op = value.getDefiningOp<InferIntRangeInterface>();
  if (op && llvm::all_of(op->getOperandTypes(),
                         [](Type type) { return type.isIntOrIndex(); }))
    op.inferResultRangesFromOptional(
        llvm::map_to_vector(op->getOperands(),
                            [&](Value operand) {
                              return IntegerValueRange(isOnlyClamped(operand) &&
                                                               !fits(operand)
                                                           ? getWordRange()
                                                           : get(operand));
                            }),
        [&](Value result, const IntegerValueRange &inferred) {
          if (result == value && !inferred.isUninitialized())
            range = inferred.getValue();
        });
  return range;
}

ConstantIntRanges IndexRanges::get(Value value) {
  if (!known.contains(value))
    known.try_emplace(value, infer(value));
  return known.at(value);
}

bool IndexRanges::fits(Value value) {
  return !value.getType().isIndex() || (get(value).smin().isSignedIntN(32) &&
                                        get(value).smax().isSignedIntN(32));
}

bool IndexRanges::isOnlyClamped(Value value) {
  return value.getType().isIndex() && value.getDefiningOp<CastOpInterface>() &&
         llvm::all_of(value.getUsers(),
                      llvm::IsaPred<arith::MinSIOp, arith::MaxSIOp>);
}
