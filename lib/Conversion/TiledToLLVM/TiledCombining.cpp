//===- TiledCombining.cpp - Dots, reductions and scatters -----------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "BlockEmitter.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;
using namespace mlir::quant_peft;
using Terms = KernelBuilder::Terms;

namespace {
/// A buffer, indexed by offsets from one of its elements.
struct Elements {
  Elements(BlockEmitter &current, Value buffer)
      : b(current.b), first(current.getBuffer(buffer)),
        type(cast<tiled::BufferType>(buffer.getType())),
        strides(computeStrides(type.getShape())) {
    for (int64_t &stride : strides)
      stride *= exec::getElementBytes(type.getElementType());
  }

  Elements move(int64_t axis, Term offset) const {
    Elements moved = *this;
    moved.first = first + offset * strides[axis];
    return moved;
  }
  Term load(int64_t lanes = 1) const {
    return b.load(type.getElementType(), lanes, first);
  }
  void store(Term value) const { b.store(value, type.getElementType(), first); }

  CpuBuilder &b;
  Address first;
  tiled::BufferType type;
  SmallVector<int64_t> strides;
};
} // namespace

void BlockEmitter::emitDot(tiled::DotOp op) {
  int64_t row = op.getAxes()[0], depth = op.getAxes()[1],
          column = op.getAxes()[2];
  SmallVector<Term> counts = countInTile(op.getParentOp());
  Elements lhs(*this, op.getLhs()), rhs(*this, op.getRhs()),
      product(*this, op.getProduct());
  Type sumType = product.type.getElementType();
  const CpuTuning &tuning = b.chip.getTuning();
  SmallVector<int64_t> widths = {1};
  if (column > std::max(row, depth))
    widths = {2 * tuning.wideLanes, tuning.lanes};
  b.forEach(0, counts[row], [&](Term i) {
    elements.forEachVector(
        elements.indices.constant(0), counts[column], widths,
        [&](const LaneIndex &, Term j) {
          int64_t lanes = elements.indices.lanes;
          auto add = [&](Term k, ArrayRef<Term> sum) -> Terms {
            return {b.multiplyAdd(
                lhs.move(row, i).move(depth, k).load(),
                rhs.move(depth, k).move(column, j).load(lanes), sum[0])};
          };
          product.move(row, i).move(column, j).store(
              b.loop(0, counts[depth], b.zeros(sumType, lanes), add).front());
        });
  });
}

static Term combine(ScatterKind kind, Term lhs, Term rhs) {
  if (kind == ScatterKind::Add)
    return lhs + rhs;
  if (lhs.getType().isInteger(1))
    return kind == ScatterKind::Min ? lhs & rhs : lhs | rhs;
  return kind == ScatterKind::Min ? lhs.min(rhs) : lhs.max(rhs);
}

void BlockEmitter::emitReduce(tiled::ReduceOp op) {
  tiled::TilesOp tiles = op.getParentOp();
  SmallVector<Term> counts = countInTile(tiles), kept = counts;
  Elements values(*this, op.getValues()), sums(*this, op.getAccumulator());
  for (auto [axis, extent] : llvm::enumerate(sums.type.getShape())) {
    if (extent == 1)
      kept[axis] = b.index(1);
    else
      sums.first = sums.first + lookUp(tiles.getBody()->getArgument(axis)) %
                                    extent * sums.strides[axis];
  }
  // A device adds in a tree. One long chain needs f64 to be as accurate.
  Type held = b.getRegisterType(sums.type.getElementType()),
       wide = held.isFloat() ? b.getF64Type() : held;
  auto fold = [&](auto &self, const Elements &from, int64_t axis,
                  Term running) -> Term {
    if (axis == std::ssize(counts))
      return combine(op.getKind(), running, from.load().to(wide));
    if (!op.reduces(axis))
      return self(self, from, axis + 1, running);
    return b
        .loop(0, counts[axis], running,
              [&](Term offset, ArrayRef<Term> state) -> Terms {
                return {
                    self(self, from.move(axis, offset), axis + 1, state[0])};
              })
        .front();
  };
  forEachPosition(kept, [&](ArrayRef<Term> position) {
    Elements from = values, to = sums;
    for (auto [axis, offset] : llvm::enumerate(position)) {
      from.first = from.first + offset * from.strides[axis];
      to.first = to.first + offset * to.strides[axis];
    }
    to.store(fold(fold, from, 0, to.load().to(wide)).to(held));
  });
}

void BlockEmitter::emitScatter(tiled::ScatterOp op) {
  ArrayRef<int64_t> block = grid.getBlock();
  Elements updates(*this, op.getUpdates()), targets(*this, op.getTargets()),
      line(*this, op.getLine());
  Term count =
      (extents.front() - blockIndex.front() * block.front()).min(block.front());
  b.forEach(0, count, [&](Term number) {
    Term place =
        targets.move(0, number).load() - blockIndex.back() * block.back();
    b.ifElse((place >= 0) & (place < block.back()), [&] {
      Elements element = line.move(grid.getRank() - 1, place);
      Block *body = op.getBody();
      values[body->getArgument(0)] = element.load();
      values[body->getArgument(1)] = updates.move(0, number).load();
      for (Operation &inner : body->without_terminator())
        emitScalarOp(&inner);
      element.store(lookUp(body->back().getOperand(0)));
    });
  });
}
