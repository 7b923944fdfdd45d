//===- ReductionGrid.cpp - A team for each result -------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// The loops that reduce count as one, whose steps a team shares out. Vectors
// run along the axis that is contiguous in the input, whether it is reduced or
// not.
//
//===----------------------------------------------------------------------===//

#include "Team.h"

using namespace mlir;
using namespace mlir::quant_peft;
using Terms = KernelBuilder::Terms;

namespace {
class Reduction {
public:
  Reduction(GridContext context, linalg::LinalgOp op);
  bool isWorthSharing() const { return teams->getSize() > 1; }
  Grid createGrid() {
    return teams->createGrid("reduce", [*this]() mutable { emit(); });
  }

private:
  void emit();
  Position locateStep(Position loops, Term step);
  Terms foldInterleaved(const Position &loops, Term member);
  Terms foldInOrder(const Position &loops, Term member);
  Terms combine(ArrayRef<Term> earlier, ArrayRef<Term> later);

  CudaBuilder &b;
  CudaEmitter &elements;
  linalg::LinalgOp op;
  /// Null if the body itself combines, which may not commute.
  Operation *combiner;
  /// The result of `op` from which the kernel's comes.
  OpResult anchor;
  SmallVector<unsigned> reduced;
  /// Those of the reduced loops and of the result, in vectors.
  SmallVector<Term> stepExtents, jobExtents;
  int64_t lanes = 1;
  /// The axis of the result that the lanes run along, if any.
  std::optional<int64_t> laneAxis;
  std::optional<Teams> teams;
};
} // namespace

Reduction::Reduction(GridContext context, linalg::LinalgOp op)
    : b(context.b), elements(context.elements), op(op),
      combiner(findCombiner(op)), anchor(context.result.getDefiningOp() == op
                                             ? cast<OpResult>(context.result)
                                             : op->getOpResult(0)),
      jobExtents(elements.getExtents(anchor)) {
  op.getReductionDims(reduced);
  std::optional<unsigned> contiguous = findContiguousLoop(op);
  unsigned *found = llvm::find(reduced, contiguous);
  bool stepsAreAdjacent = found != reduced.end() || !contiguous;
  if (combiner && found != reduced.end())
    std::rotate(found, found + 1, reduced.end());
  for (unsigned loop : reduced)
    stepExtents.push_back(elements.getLoopExtent(op, loop));

  if (combiner && contiguous) {
    if (!stepsAreAdjacent)
      laneAxis = op.getIndexingMapMatchingResult(anchor).getResultPosition(
          b.getAffineDimExpr(*contiguous));
    Term &extent = laneAxis ? jobExtents[*laneAxis] : stepExtents.back();
    lanes = elements.chooseLanes(anchor, extent, /*limit=*/4);
    extent = extent / lanes;
  }
  constexpr int64_t widestElement = 8;
  teams.emplace(context, b.multiply(jobExtents), b.multiply(stepExtents),
                stepsAreAdjacent,
                op->getNumResults() * widestElement * (laneAxis ? lanes : 1),
                /*readsTwice=*/false);
}

Position Reduction::locateStep(Position loops, Term step) {
  for (auto [loop, index] :
       llvm::zip(reduced, locateItem(elements.indices, step, stepExtents)))
    loops[loop] = index;
  if (!laneAxis)
    loops[reduced.back()] =
        elements.indices.consecutive(loops[reduced.back()] * lanes);
  return loops;
}

Terms Reduction::combine(ArrayRef<Term> earlier, ArrayRef<Term> later) {
  if (combiner)
    return {repeatOp(b, combiner, {earlier[0], later[0]})};
  return elements.emitRegion(
      op->getRegion(0),
      llvm::to_vector_of<Term>(llvm::concat<const Term>(later, earlier)));
}

/// Neighbouring members take neighbouring steps.
Terms Reduction::foldInterleaved(const Position &loops, Term member) {
  Term steps = b.multiply(stepExtents);
  int64_t size = teams->getSize();
  Term neutral =
      b.splat(b.scalarConstant(*arith::getNeutralElement(combiner)), lanes);
  bool isEven = (steps % size).getConstant() == 0;
  Term value =
      loopOverSteps(b, op, steps.divideCeil(size), neutral,
                    [&](Term turn, ArrayRef<Term> running) -> Terms {
                      Term step = turn * size + member;
                      return {b.choose(
                          isEven ? b.constant(b.getI1Type(), 1) : step < steps,
                          neutral.getType(),
                          [&] {
                            return elements
                                .emitBody(op, locateStep(loops, step), running)
                                .front();
                          },
                          [&] { return running[0]; })};
                    })
          .front();
  for (int64_t left = laneAxis ? 1 : lanes; left > 1; left /= 2)
    value = repeatOp(b, combiner,
                     {b.getLanes(value, 0, left / 2),
                      b.getLanes(value, left / 2, left / 2)});
  return {value};
}

/// Each member takes a stretch of steps, which is never empty.
Terms Reduction::foldInOrder(const Position &loops, Term member) {
  Term steps = b.multiply(stepExtents),
       first = member * steps / teams->getSize(),
       end = (member + 1) * steps / teams->getSize();
  auto read = [&](Term step) {
    Position at = locateStep(loops, step);
    return llvm::map_to_vector(op.getDpsInputOperands(), [&](OpOperand *input) {
      return elements.emitOperand(input->get(),
                                  op.getMatchingIndexingMap(input), at);
    });
  };
  return b.loop(first + 1, end, read(first),
                [&](Term step, ArrayRef<Term> running) {
                  return combine(running, read(step));
                });
}

void Reduction::emit() {
  Teams::Seat seat = teams->getSeat();
  Position position = locateItem(elements.indices, seat.job, jobExtents);
  if (laneAxis)
    position[*laneAxis] = {position[*laneAxis].base * lanes, lanes > 1};
  Position loops = elements.locateLoops(op, anchor.getResultNumber(), position);
  Terms own = elements.withLanes(lanes, [&] {
    return combiner ? foldInterleaved(loops, seat.member)
                    : foldInOrder(loops, seat.member);
  });

  auto finish = [&](ArrayRef<Term> values) {
    Terms start;
    for (OpOperand &init : op.getDpsInitsMutable())
      start.push_back(elements.emitOperand(
          init.get(), op.getMatchingIndexingMap(&init), loops));
    elements.finish(anchor, combine(start, values)[anchor.getResultNumber()],
                    position);
  };
  teams->combine(
      own,
      [&](ArrayRef<Term> earlier, ArrayRef<Term> later) {
        return combine(earlier, later);
      },
      [&](ArrayRef<Term> values) {
        b.ifElse(seat.isReal & teams->leadsBlock(), [&] {
          elements.withLanes(laneAxis ? lanes : 1, [&] { finish(values); });
        });
      });
}

Grids quant_peft::planReduction(GridContext context, linalg::LinalgOp op) {
  bool combinesItself = op->hasAttr(associativeAttrName) &&
                        !op.hasDynamicShape() && !op.hasIndexSemantics() &&
                        llvm::equal(TypeRange(op.getRegionInputArgs()),
                                    TypeRange(op.getRegionOutputArgs()));
  if (op.getNumReductionLoops() == 0 || (!findCombiner(op) && !combinesItself))
    return {};
  Reduction reduction(context, op);
  if (!reduction.isWorthSharing())
    return {};
  return {reduction.createGrid()};
}
