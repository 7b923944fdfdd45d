//===- ScatterGenerator.cpp - Scatter -------------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// A work item owns a region of the result. It fills that from the data, and
// then applies the updates that land there, in order. So duplicates need no
// atomics, and the result is the same on any number of threads.
//
// Regions are whole lines along the axis, or strips of such lines. Only if
// there are too few of those is the axis cut too, and then every part reads all
// of its line's indices.
//
//===----------------------------------------------------------------------===//

#include "KernelGenerator.h"
#include "quant-peft/Runtime/Format.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

using namespace mlir;
using namespace mlir::quant_peft;

namespace {
class ScatterGenerator : public KernelGenerator {
public:
  ScatterGenerator(KernelBuilder &builder, ElementEmitter &elements,
                   exec::ScatterOp op, const KernelArguments &arguments);

  Term countItems() override { return b.multiply(itemExtents); }
  int64_t getGrain() override;
  void emitItem(Term item) override;

private:
  /// A stretch of one axis.
  struct Range {
    LaneIndex first;
    Term count;
  };

  void forEachVector(Position position, const Range &along, const Range &strip,
                     function_ref<void(const Position &)> body);
  Term isAlreadyFilled();
  void applyUpdates(const Position &position, const Range *owned);

  KernelBuilder &b;
  ElementEmitter &elements;
  IndexAlgebra &indices;
  exec::ScatterOp op;
  Address output;
  /// `last` is the last axis that is longer than 1.
  int64_t axis, last;
  SmallVector<Term> extents, indexExtents;
  /// `extents`, with a count of parts on `axis` and of strips on `last`.
  SmallVector<Term> itemExtents;
};
} // namespace

ScatterGenerator::ScatterGenerator(KernelBuilder &builder,
                                   ElementEmitter &elements, exec::ScatterOp op,
                                   const KernelArguments &arguments)
    : b(builder), elements(elements), indices(elements.indices), op(op),
      output(arguments.output), axis(op.getAxis()),
      last(op.getType().getRank() - 1), extents(elements.getExtents(op)),
      indexExtents(elements.getExtents(op.getIndices())), itemExtents(extents) {
  const CpuTuning &tuning = b.target.getTuning();
  while (last > axis && extents[last].getConstant() == 1)
    --last;
  itemExtents[last] = extents[last].divideCeil(tuning.stripColumns);
  itemExtents[axis] = b.index(1);
  Term threads =
      b.load(b.getIndexType(), 1,
             arguments.frame + offsetof(qpf::format::Frame, threads));
  Term isLarge =
      b.multiply(extents) + b.multiply(indexExtents) > 2 * tuning.minTaskCost;
  itemExtents[axis] =
      isLarge.select((threads / b.multiply(itemExtents).max(1)).max(1), 1);
}

int64_t ScatterGenerator::getGrain() {
  auto estimate = [](const Term &extent) {
    return std::max<int64_t>(extent.getConstant().value_or(typicalExtent), 1);
  };
  const CpuTuning &tuning = b.target.getTuning();
  int64_t cost = estimate(extents[axis]) + 4 * estimate(indexExtents[axis]);
  if (axis != last)
    cost *= std::min(estimate(extents[last]), tuning.stripColumns);
  // A large scatter may have as few items as threads.
  if (!b.multiply(extents).getConstant() && axis == 0)
    return 1;
  return std::max<int64_t>(1, tuning.minTaskCost / cost);
}

/// Visits `along` on the scatter's axis, and `strip` on the last if that is
/// another.
void ScatterGenerator::forEachVector(
    Position position, const Range &along, const Range &strip,
    function_ref<void(const Position &)> body) {
  auto visitRow = [&](const Range &row) {
    elements.forEachVector(row.first, row.count, b.target.getTuning().lanes,
                           [&](const LaneIndex &index, Term) {
                             position[last] = index;
                             body(position);
                           });
  };
  if (axis == last)
    return visitRow(along);
  b.forEach(0, along.count, [&](Term step) {
    position[axis] = along.first + indices.uniform(step);
    visitRow(strip);
  });
}

Term ScatterGenerator::isAlreadyFilled() {
  Address data = elements.getAddress(getViewedTensor(op.getData()));
  if (!data)
    return b.constant(b.getI1Type(), 0);
  return b.term(
      Value(LLVM::ICmpOp::create(b, LLVM::ICmpPredicate::eq, data, output)));
}

/// Updates outside `owned` go to a dummy, since a branch on them would be
/// mispredicted. Null stands for the whole axis.
void ScatterGenerator::applyUpdates(const Position &position,
                                    const Range *owned) {
  Term targets = elements.emit(op.getIndices(), position),
       updates = elements.emit(op.getUpdates(), position);
  Type element = op.getType().getElementType();
  int64_t bytes = exec::getElementBytes(element), lanes = indices.lanes;
  Address dummy = b.allocateOnStack(bytes);
  for (int64_t lane : llvm::seq(lanes)) {
    Term target = b.getLanes(targets, lane, 1);
    Position place = position;
    place[last] = {place[last].base + lane * place[last].stride};
    place[axis] = indices.uniform(target);
    Address address =
        output + indices.getBase(*indices.linearize(place, extents) * bytes);
    if (owned) {
      Term offset = target - indices.getBase(owned->first);
      address = Address(
          b, LLVM::SelectOp::create(b, (offset >= 0) & (offset < owned->count),
                                    address, dummy));
    }
    Term old = b.load(element, 1, address);
    b.store(
        elements
            .emitRegion(op.getCombiner(), {old, b.getLanes(updates, lane, 1)})
            .front(),
        element, address);
  }
}

void ScatterGenerator::emitItem(Term item) {
  Position position = locateItem(indices, item, itemExtents);
  int64_t columns = b.target.getTuning().stripColumns;
  auto getStrip = [&](Term extent) -> Range {
    LaneIndex first = position[last] * columns;
    return {first, (extent - indices.getBase(first)).clamp(0, columns)};
  };
  Term parts = itemExtents[axis], share = (extents[axis] + parts - 1) / parts;
  Term begin = indices.getBase(position[axis]) * share;
  Range owned = {indices.uniform(begin),
                 (extents[axis] - begin).clamp(0, share)};

  b.ifElse(isAlreadyFilled() ^ 1, [&] {
    forEachVector(position, owned, getStrip(extents[last]),
                  [&](const Position &at) {
                    elements.store(elements.emit(op.getData(), at), at);
                  });
  });

  Term hasUpdates = b.constant(b.getI1Type(), 1);
  for (int64_t other : llvm::seq<int64_t>(std::ssize(position)))
    if (other != axis && other != last)
      hasUpdates =
          hasUpdates & (indices.getBase(position[other]) < indexExtents[other]);
  auto scan = [&](const Range *filter) {
    forEachVector(position, {indices.constant(0), indexExtents[axis]},
                  getStrip(indexExtents[last]),
                  [&](const Position &at) { applyUpdates(at, filter); });
  };
  b.ifElse(hasUpdates, [&] {
    b.ifElse(parts.equals(1), [&] { scan(nullptr); }, [&] { scan(&owned); });
  });
}

std::unique_ptr<KernelGenerator>
quant_peft::createScatterGenerator(KernelBuilder &builder,
                                   ElementEmitter &elements, exec::ScatterOp op,
                                   const KernelArguments &arguments) {
  return std::make_unique<ScatterGenerator>(builder, elements, op, arguments);
}
