//===- LoopGenerator.cpp - The generic path -------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// A work item is a stretch of one axis of the result, computed a vector at a
// time.
//
//===----------------------------------------------------------------------===//

#include "KernelGenerator.h"

#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;
using namespace mlir::quant_peft;

/// Stands in for a dynamic extent when estimating costs.
static constexpr int64_t typicalExtent = 256;

static linalg::LinalgOp findReduction(Block &kernel) {
  for (auto op : kernel.getOps<linalg::LinalgOp>())
    if (!op.isAllParallelLoops())
      return op;
  return {};
}

/// Roughly the scalar operations behind one element of the result.
static int64_t estimateCost(Block &kernel, linalg::LinalgOp reduction) {
  int64_t cost = 2;
  for (auto op : kernel.getOps<linalg::LinalgOp>())
    for (Operation &inner : *op.getBlock())
      cost += isa<math::MathDialect>(inner.getDialect()) ? 16 : 1;
  if (reduction)
    for (auto [extent, kind] : llvm::zip(reduction.getStaticLoopRanges(),
                                         reduction.getIteratorTypesArray()))
      if (kind == utils::IteratorType::reduction)
        cost *= ShapedType::isDynamic(extent) ? typicalExtent
                                              : std::max<int64_t>(extent, 1);
  return cost;
}

namespace {
class LoopGenerator : public KernelGenerator {
public:
  LoopGenerator(KernelBuilder &builder, ElementEmitter &elements, Value result);

  Term countItems() override {
    Term count = b.index(1);
    for (const Term &extent : itemExtents)
      count = count * extent;
    return count;
  }
  int64_t getGrain() override { return grain; }
  void emitItem(Term item) override;

private:
  void chooseVectorAxis(linalg::LinalgOp reduction);
  void emitLanes(Position position, const LaneIndex &first, int64_t count);

  KernelBuilder &b;
  ElementEmitter &elements;
  /// Set if the kernel writes only a slice of its result.
  tensor::InsertSliceOp update;
  Value computed;
  /// Empty for a scalar.
  std::optional<int64_t> axis;
  int64_t lanes = 1, vectorsPerItem = 1, grain = 1;
  /// The extents of `computed`, with a count of stretches on `axis`.
  SmallVector<Term> itemExtents;
};
} // namespace

LoopGenerator::LoopGenerator(KernelBuilder &builder, ElementEmitter &elements,
                             Value result)
    : b(builder), elements(elements),
      update(result.getDefiningOp<tensor::InsertSliceOp>()),
      computed(update ? update.getSource() : result),
      itemExtents(elements.getExtents(computed)) {
  linalg::LinalgOp reduction = findReduction(*result.getParentBlock());
  chooseVectorAxis(reduction);
  if (!axis)
    return;
  int64_t taskCost = b.target.getTuning().minTaskCost;
  int64_t cost = estimateCost(*result.getParentBlock(), reduction);
  vectorsPerItem = std::max<int64_t>(1, taskCost / cost / lanes);
  int64_t length =
      std::min(vectorsPerItem * lanes,
               itemExtents[*axis].getConstant().value_or(typicalExtent));
  grain = std::max<int64_t>(1, taskCost / cost / std::max<int64_t>(length, 1));
  itemExtents[*axis] = itemExtents[*axis].divideCeil(vectorsPerItem * lanes);
}

void LoopGenerator::chooseVectorAxis(linalg::LinalgOp reduction) {
  for (auto [index, extent] :
       llvm::enumerate(getTensorType(computed).getShape()))
    if (extent != 1)
      axis = index;
  const CpuTuning &tuning = b.target.getTuning();
  lanes = tuning.lanes;
  if (!reduction)
    return;
  if (reducesAcrossLanes(reduction)) {
    lanes = 1;
    return;
  }
  // A reduction reads far more than it writes, so its input sets the axis.
  std::optional<unsigned> loop = findContiguousLoop(reduction);
  auto result = dyn_cast<OpResult>(computed);
  AffineMap written =
      reduction.getMatchingIndexingMap(reduction.getDpsInitOperand(
          result.getOwner() == reduction ? result.getResultNumber() : 0));
  if (std::optional<unsigned> position =
          loop ? written.getResultPosition(b.getAffineDimExpr(*loop))
               : std::nullopt) {
    axis = *position;
    lanes = tuning.reductionLanes;
  }
}

void LoopGenerator::emitLanes(Position position, const LaneIndex &first,
                              int64_t count) {
  elements.withLanes(count, [&] {
    if (axis)
      position[*axis] = elements.indices.consecutive(first);
    std::optional<Position> target =
        update
            ? elements.locateInSlice(update, update.getDroppedDims(), position)
            : position;
    if (target)
      return elements.store(elements.emit(computed, position), *target);
    b.forEach(0, count, [&](Term lane) {
      emitLanes(position, first + elements.indices.uniform(lane), 1);
    });
  });
}

void LoopGenerator::emitItem(Term item) {
  IndexAlgebra &indices = elements.indices;
  Position position = indices.delinearize(indices.uniform(item), itemExtents)
                          .value_or(Position());
  if (!axis)
    return emitLanes(position, {}, 1);
  // Plain symbols keep the later index expressions small.
  for (LaneIndex &index : position)
    index = indices.uniform(indices.getBase(index));

  Term extent = elements.getExtent(computed, *axis), vectors = extent / lanes;
  Term stretch = indices.getBase(position[*axis]),
       begin = stretch * vectorsPerItem;
  b.forEach(begin, (begin + vectorsPerItem).min(vectors), [&](Term vector) {
    emitLanes(position, indices.uniform(vector) * lanes, lanes);
  });

  std::optional<int64_t> rest = (extent % lanes).getConstant();
  if (rest == 0)
    return;
  b.ifElse(stretch.equals(itemExtents[*axis] - 1), [&] {
    if (rest)
      return emitLanes(position, indices.uniform(vectors) * lanes, *rest);
    b.forEach(vectors * lanes, extent, [&](Term index) {
      emitLanes(position, indices.uniform(index), 1);
    });
  });
}

std::unique_ptr<KernelGenerator>
quant_peft::createLoopGenerator(KernelBuilder &builder,
                                ElementEmitter &elements, Value result) {
  return std::make_unique<LoopGenerator>(builder, elements, result);
}
