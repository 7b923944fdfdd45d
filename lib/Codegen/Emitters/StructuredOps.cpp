//===- StructuredOps.cpp - Linalg bodies and reductions -------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Codegen/Emitters/ElementEmitter.h"

#include "quant-peft/Analysis/LinalgMatchers.h"

#include "mlir/Dialect/Linalg/Transforms/Transforms.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;
using namespace mlir::quant_peft;
using Terms = KernelBuilder::Terms;

static constexpr int64_t sumBlockSize = 256;

std::optional<unsigned> quant_peft::findContiguousLoop(linalg::LinalgOp op) {

  SmallVector<double> scores(op.getNumLoops());
  for (OpOperand *input : op.getDpsInputOperands()) {
    if (!isa<RankedTensorType>(input->get().getType()) ||
        !op.payloadUsesValueFromOperand(input))
      continue;
    MappedOperand operand =
        skipRearrangements({input->get(), op.getMatchingIndexingMap(input)});
    double size = 1;
    for (int64_t extent : getTensorType(operand.tensor).getShape())
      size *= static_cast<double>(ShapedType::isDynamic(extent) ? typicalExtent
                                                                : extent);
    if (std::optional<unsigned> loop = findInnermostLoop(operand))
      scores[*loop] += size;
  }
  const double *best = llvm::max_element(scores);
  if (scores.empty() || *best == 0)
    return std::nullopt;
  return best - scores.begin();
}

static bool hasInnerLoop(linalg::LinalgOp op) {
  return !op.getBlock()->getOps<scf::ForOp>().empty();
}

bool quant_peft::reducesAcrossLanes(linalg::LinalgOp op) {
  std::optional<unsigned> loop = findContiguousLoop(op);
  return loop && !hasInnerLoop(op) &&
         op.getIteratorTypesArray()[*loop] == utils::IteratorType::reduction &&
         findCombiner(op);
}

Term ElementEmitter::emitOperand(Value tensor, AffineMap map,
                                 ArrayRef<LaneIndex> loops) {
  if (!isa<RankedTensorType>(tensor.getType()))
    return outer.values.lookup(tensor);
  if (std::optional<Position> position = indices.apply(map, loops))
    return emit(tensor, *position);
  return emitLaneByLane(
      getTensorType(tensor).getElementType(), [&](LaneOf laneOf, Term) {
        return emitOperand(tensor, map, llvm::map_to_vector(loops, laneOf));
      });
}

Terms ElementEmitter::emitBody(linalg::LinalgOp op, ArrayRef<LaneIndex> loops,
                               ArrayRef<Term> running) {
  Scope scope;
  for (auto [operand, argument] :
       llvm::zip(op->getOpOperands(), op.getBlock()->getArguments())) {
    if (!running.empty() && op.isDpsInit(&operand))
      scope.values[argument] =
          running[op.getTiedOpResult(&operand).getResultNumber()];
    else if (!argument.use_empty())
      scope.values[argument] = emitOperand(
          operand.get(), op.getMatchingIndexingMap(&operand), loops);
  }
  scope.loops = loops;
  return emitBlock(*op.getBlock(), scope);
}

Term ElementEmitter::getLoopExtent(linalg::LinalgOp op, unsigned loop) {

  for (OpOperand &operand : op->getOpOperands())
    if (auto axis = op.getMatchingIndexingMap(&operand).getResultPosition(
            b.getAffineDimExpr(loop)))
      return getExtent(operand.get(), *axis);
  llvm_unreachable(
      "linalg verifies that an operand gives each loop its extent");
}

/// Sums `[begin, end)` from zero, in nested blocks of at most `span` steps.
static Term sumInBlocks(KernelBuilder &b, Term begin, Term end, int64_t span,
                        Term zero, StepBody body) {
  if (span == 1)
    return b.loop(begin, end, zero, body).front();
  return b
      .loop(0, (end - begin).divideCeil(span), zero,
            [&](Term block, ArrayRef<Term> sum) {
              Term first = begin + block * span;
              return Terms{sum[0] +
                           sumInBlocks(b, first, (first + span).min(end),
                                       span / sumBlockSize, zero, body)};
            })
      .front();
}

Terms quant_peft::loopOverSteps(KernelBuilder &b, linalg::LinalgOp op,
                                Term steps, ArrayRef<Term> running,
                                StepBody body) {
  auto sum = dyn_cast_if_present<arith::AddFOp>(findCombiner(op));
  if (!sum || sum.getType() != running[0].getElementType() ||
      steps.getConstant() == 1)
    return b.loop(0, steps, running, body);
  int64_t span = 1;
  while (span * sumBlockSize < steps.getConstant().value_or(1 << 24))
    span *= sumBlockSize;
  return {running[0] +
          sumInBlocks(b, b.index(0), steps, span, running[0].like(-0.0), body)};
}

/// Keeps one running value per lane, and combines the lanes at the end.
Term ElementEmitter::emitVectorReduction(linalg::LinalgOp op, Position &loops,
                                         unsigned loop, Term running) {
  Operation *combiner = findCombiner(op);
  Term extent = getLoopExtent(op, loop);
  std::optional<int64_t> known = extent.getConstant();
  auto reduceSteps = [&](const LaneIndex &first, Term steps, int64_t lanes) {
    Term neutral =
        b.splat(b.scalarConstant(
                    arith::getNeutralElement(combiner).value_or(TypedAttr())),
                lanes);
    Term partial = loopOverSteps(b, op, steps, neutral,
                                 [&](Term step, ArrayRef<Term> sums) {
                                   return withLanes(lanes, [&] {
                                     loops[loop] = indices.consecutive(
                                         first + indices.uniform(step) * lanes);
                                     return emitBody(op, loops, sums);
                                   });
                                 })
                       .front();
    // Halving keeps the combination in whole registers.
    for (; lanes > 1; lanes /= 2)
      partial = repeatOp(b, combiner,
                         {b.getLanes(partial, 0, lanes / 2),
                          b.getLanes(partial, lanes / 2, lanes / 2)});
    running = repeatOp(b, combiner, {running, partial});
  };

  Term done = b.index(0);
  for (int64_t lanes : getReductionWidths()) {
    Term steps = (extent - done) / lanes;
    if (steps.getConstant() != 0)
      reduceSteps(known ? indices.uniform(done)
                        : indices.uniform(done / lanes) * lanes,
                  steps, lanes);
    done = done + steps * lanes;
  }
  return running;
}

Terms ElementEmitter::emitReduction(linalg::LinalgOp op, Position &loops,
                                    ArrayRef<unsigned> remaining,
                                    ArrayRef<Term> running,
                                    bool vectorizeLast) {
  if (remaining.empty()) {
    Terms next = emitBody(op, loops, running);
    for (auto [value, before] : llvm::zip(next, running))
      value = b.broadcastLike(value, before.getType());
    return next;
  }
  unsigned loop = remaining.front();
  if (vectorizeLast && remaining.size() == 1)
    return {emitVectorReduction(op, loops, loop, running.front())};
  return loopOverSteps(b, op, getLoopExtent(op, loop), running,
                       [&](Term step, ArrayRef<Term> sums) {
                         loops[loop] = indices.uniform(step);
                         return emitReduction(op, loops, remaining.drop_front(),
                                              sums, vectorizeLast);
                       });
}

Position ElementEmitter::locateLoops(linalg::LinalgOp op, unsigned result,
                                     ArrayRef<LaneIndex> position) {
  Position loops(op.getNumLoops(), indices.constant(0));
  for (auto [expr, index] : llvm::zip(
           op.getMatchingIndexingMap(op.getDpsInitOperand(result)).getResults(),
           position))
    if (auto loop = dyn_cast<AffineDimExpr>(expr))
      loops[loop.getPosition()] = index;
  return loops;
}

Term ElementEmitter::emitStructured(linalg::LinalgOp op, unsigned result,
                                    ArrayRef<LaneIndex> position) {
  // Lanes could disagree on how often an inner loop runs.
  if (indices.lanes > 1 && hasInnerLoop(op))
    return {};
  Position loops = locateLoops(op, result, position);
  if (op.isAllParallelLoops())
    return emitBody(op, loops, {})[result];

  bool isUniform = llvm::all_of(position, std::mem_fn(&LaneIndex::isUniform));
  Terms running;
  for (OpOperand &init : op.getDpsInitsMutable())
    running.push_back(b.splat(
        emitOperand(init.get(), op.getMatchingIndexingMap(&init), loops),
        isUniform ? 1 : indices.lanes));
  SmallVector<unsigned> reduced;
  op.getReductionDims(reduced);
  bool vectorize = isUniform && reducesAcrossLanes(op);
  if (vectorize) {
    unsigned *contiguous = llvm::find(reduced, findContiguousLoop(op));
    std::rotate(contiguous, contiguous + 1, reduced.end());
  }
  return emitReduction(op, loops, reduced, running, vectorize)[result];
}
