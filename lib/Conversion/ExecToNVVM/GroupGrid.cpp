//===- GroupGrid.cpp - A team for each group ------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// A team finds the extreme of its group, and reads the group again from the
// caches to map it. Vectors run along the last axis that is longer than 1:
// within a group if that axis is grouped, and otherwise across groups.
//
//===----------------------------------------------------------------------===//

#include "Team.h"

#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;
using namespace mlir::quant_peft;
using Terms = KernelBuilder::Terms;

namespace {
class Groups {
public:
  Groups(GridContext context, exec::MapGroupsOp op);
  Grid createGrid() {
    return teams->createGrid("groups", [*this]() mutable { emit(); });
  }

private:
  using StepBody =
      function_ref<Term(const Position &, Term element, Term state)>;

  void emit();
  Term forEachStep(const Position &group, Term member, Term state,
                   StepBody body);
  Term getRank(const Position &position, Term element);
  Term getExtreme(Term rank);

  CudaBuilder &b;
  CudaEmitter &elements;
  exec::MapGroupsOp op;
  int64_t groupSize, last, lanes;
  bool lanesShareGroup;
  /// In vectors. A step has an index for each of the op's axes.
  SmallVector<Term> extents, jobExtents, stepExtents;
  std::optional<Teams> teams;
};
} // namespace

Groups::Groups(GridContext context, exec::MapGroupsOp op)
    : b(context.b), elements(context.elements), op(op),
      groupSize(static_cast<int64_t>(op.getGroupSize().value_or(0))),
      extents(elements.getExtents(op.getInput())), jobExtents(extents) {
  last = findLastLongAxis(extents);
  lanesShareGroup = llvm::is_contained(op.getAxes(), last);
  lanes = elements.chooseLanes(op.getInput(), extents[last]);
  if (lanesShareGroup)
    lanes = std::gcd(lanes, groupSize);
  else
    jobExtents[last] = extents[last] / lanes;
  for (int64_t axis : op.getAxes()) {
    jobExtents[axis] =
        groupSize ? extents[axis].divideCeil(groupSize) : b.index(1);
    stepExtents.push_back(
        (groupSize ? extents[axis].min(groupSize) : extents[axis]) /
        (axis == last ? lanes : 1));
  }

  teams.emplace(context, b.multiply(jobExtents), b.multiply(stepExtents),
                lanesShareGroup,
                (op.getIsSigned() ? 8 : 4) * (lanesShareGroup ? 1 : lanes),
                /*readsTwice=*/!op.getApply().empty());
}

/// Threads `state` through a member's share of the group at `group`.
Term Groups::forEachStep(const Position &group, Term member, Term state,
                         StepBody body) {
  IndexAlgebra &indices = elements.indices;
  Term steps = b.multiply(stepExtents);
  int64_t size = teams->getSize(), firstAxis = op.getAxes().front();
  if (groupSize && (extents[firstAxis] % groupSize).getConstant() != 0)
    steps = (extents[firstAxis] - indices.getBase(group[firstAxis]) * groupSize)
                .min(groupSize) /
            (firstAxis == last ? lanes : 1);
  Term turns = (steps % size).getConstant() == 0
                   ? steps / size
                   : (steps - member).divideCeil(size);
  // A few loads are under way at once, since none may pass a store.
  int64_t batch = std::gcd<int64_t>(turns.getConstant().value_or(1), 4);
  auto takeBatch = [&](Term number, Term running) {
    SmallVector<std::pair<Position, Term>, 4> loaded;
    for (int64_t turn : llvm::seq(batch)) {
      Position position = group;
      for (auto [axis, index] : llvm::zip(
               op.getAxes(),
               locateItem(indices, (number * batch + turn) * size + member,
                          stepExtents)))
        position[axis] =
            group[axis] * groupSize +
            (axis == last ? LaneIndex{index.base * lanes, lanes > 1} : index);
      loaded.emplace_back(
          position, b.splat(elements.emit(op.getInput(), position), lanes));
    }
    for (const auto &[position, element] : loaded)
      running = body(position, element, running);
    return running;
  };
  return b
      .loop(0, turns / batch, state,
            [&](Term number, ArrayRef<Term> running) -> Terms {
              return {elements.withLanes(
                  lanes, [&] { return takeBatch(number, running[0]); })};
            })
      .front();
}

/// An integer that is largest for the extreme, and for NaN above all. A signed
/// one has below the magnitude how early the element is, and then its sign.
Term Groups::getRank(const Position &position, Term element) {
  Term bits = element.bitcast(b.getI32Type()), magnitude = bits & INT32_MAX;
  if (!op.getIsSigned())
    return magnitude;
  Type wide = b.getI64Type();
  Term index = elements.indices.materialize(position[op.getAxes().front()]);
  Term earliness =
      (-(groupSize ? index % groupSize : index) + INT32_MAX).to(wide);
  return magnitude.to(wide) << 32 | earliness << 1 |
         bits.shiftRightLogical(31).to(wide);
}

Term Groups::getExtreme(Term rank) {
  if (op.getIsSigned())
    rank = ((rank >> 32) | (rank << 31)).to(b.getI32Type());
  return rank.bitcast(b.getF32Type());
}

void Groups::emit() {
  Teams::Seat seat = teams->getSeat();
  Position group = locateItem(elements.indices, seat.job, jobExtents);
  if (!lanesShareGroup)
    group[last] = {group[last].base * lanes, lanes > 1};
  // A spare team must not read what the real one may be overwriting.
  Term none = b.zeros(b.getIntegerType(op.getIsSigned() ? 64 : 32), lanes);
  Term rank = b.choose(
      seat.isReal, none.getType(),
      [&] {
        return forEachStep(
            group, seat.member, none,
            [&](const Position &position, Term element, Term best) {
              return best.max(getRank(position, element));
            });
      },
      [&] { return none; });
  if (lanesShareGroup)
    rank = b.reduceLanes(vector::CombiningKind::MAXSI, rank);

  auto map = [&](ArrayRef<Term> best) {
    Terms parameters = elements.withLanes(lanesShareGroup ? 1 : lanes, [&] {
      Terms prepared =
          elements.emitRegion(op.getPrepare(), getExtreme(best[0]));
      if (op.getApply().empty())
        b.ifElse(teams->leadsBlock(),
                 [&] { elements.finish(op, prepared.front(), group); });
      return prepared;
    });
    if (op.getApply().empty())
      return;
    parameters.insert(parameters.begin(), Term());
    forEachStep(group, seat.member, none,
                [&](const Position &position, Term element, Term unused) {
                  parameters.front() = element;
                  elements.finish(
                      op,
                      elements.emitRegion(op.getApply(), parameters).front(),
                      position);
                  return unused;
                });
  };
  teams->combine(
      {rank},
      [](ArrayRef<Term> lhs, ArrayRef<Term> rhs) -> Terms {
        return {lhs[0].max(rhs[0])};
      },
      [&](ArrayRef<Term> best) { b.ifElse(seat.isReal, [&] { map(best); }); });
}

Grids quant_peft::planGroups(GridContext context, exec::MapGroupsOp op) {
  return {Groups(context, op).createGrid()};
}
