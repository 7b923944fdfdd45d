//===- ScatterGrid.cpp - Updates in their order ---------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// Duplicates combine in the order of the indices, as on a CPU, so atomics on
// the values will not do. A line is the updates that differ only on the op's
// axis, and only those can meet. The data are copied first, and then:
//
// - Unique updates are applied by a thread each.
// - Otherwise a block takes a few lines, one update per thread at a time.
//   Threads claim their targets, the earliest wins, and the others try again.
// - If lines are few and long, that would leave the GPU idle. Then the updates
//   are linked into a list per target, which a thread sorts. Only targets with
//   long lists are left to the blocks.
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Conversion/ExecToNVVM/GridGenerator.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

using namespace mlir;
using namespace mlir::quant_peft;
using Terms = KernelBuilder::Terms;
using Atomic = CudaBuilder::Atomic;

static constexpr int64_t threads = 512, wordBytes = 4;
/// Targets share so many claims by a hash. A collision only costs a round.
static constexpr int64_t claimBits = 12;
static constexpr int32_t unclaimed = -1;
/// Lines of memory are used well if so many neighbouring lines go together.
static constexpr int64_t minNeighbours = 8;
static constexpr int64_t fewLines = 256, longLine = 1 << 13,
                         maxTargetsPerUpdate = 256, maxListLength = 32;
/// In place of the head of a list that is too long.
static constexpr int32_t crowded = -1;

namespace {
class Scatter {
public:
  Scatter(GridContext context, exec::ScatterOp op);
  Grids plan();

private:
  Grid copyData();
  Grid applyUnique();
  Grid applyByClaims(bool onlyCrowded);
  Grids applyByLists();
  void claimAndApply(Term isPending, Term target, Term update);
  void applyList(Term target);

  /// The number in the result of the element that an update goes to.
  Term findTarget(Position position);
  Term readUpdate(const Position &position) {
    return elements.emit(op.getUpdates(), position);
  }
  Address getElement(Term target) const {
    return context.output + target * exec::getElementBytes(element);
  }
  Term combine(Term old, Term update) {
    return elements.emitRegion(op.getCombiner(), {old, update}).front();
  }
  void apply(Term target, Term update) {
    b.store(combine(b.load(element, 1, getElement(target)), update), element,
            getElement(target));
  }

  /// The workspace has a flag for any crowding, a head per target, and a link
  /// per update. Heads and links count updates from 1.
  Address getHead(Term target) const {
    return elements.state.workspace + (target + 1) * wordBytes;
  }
  Term loadWord(Address from) { return b.load(word, 1, from); }
  Address getLink(Term update) const {
    return getHead(numTargets + update - 1);
  }

  GridContext context;
  CudaBuilder &b;
  CudaEmitter &elements;
  exec::ScatterOp op;
  Type element, word;
  int64_t axis;
  SmallVector<Term> extents, indexExtents, lineExtents;
  Term numTargets, numUpdates, numLines;
};
} // namespace

Scatter::Scatter(GridContext context, exec::ScatterOp op)
    : context(context), b(context.b), elements(context.elements), op(op),
      element(op.getType().getElementType()), word(b.getI32Type()),
      axis(op.getAxis()), extents(elements.getExtents(op)),
      indexExtents(elements.getExtents(op.getIndices())),
      lineExtents(indexExtents) {
  lineExtents[axis] = b.index(1);
  numTargets = b.multiply(extents);
  numUpdates = b.multiply(indexExtents);
  numLines = b.multiply(lineExtents);
}

Term Scatter::findTarget(Position position) {
  IndexAlgebra &indices = elements.indices;
  position[axis] = indices.uniform(elements.emit(op.getIndices(), position));
  return indices.getBase(*indices.linearize(position, extents));
}

Grid Scatter::copyData() {
  Grid grid = mapPositions(
      context, "scatter_copy", op, extents,
      [*this](const Position &position) mutable {
        elements.store(elements.emit(op.getData(), position), position);
      });
  if (Address data = elements.getAddress(exec::getViewedTensor(op.getData())))
    grid.blocks = b.term(Value(LLVM::ICmpOp::create(b, LLVM::ICmpPredicate::eq,
                                                    data, context.output)))
                      .select(0, grid.blocks);
  return grid;
}

Grid Scatter::applyUnique() {
  return mapNumbers(
      context, "scatter_unique", numUpdates, [*this](Term number) mutable {
        Position position = locateItem(elements.indices, number, indexExtents);
        Term target = findTarget(position);
        apply(target, readUpdate(position));
      });
}

//===----------------------------------------------------------------------===//
// Claims
//===----------------------------------------------------------------------===//

void Scatter::claimAndApply(Term isPending, Term target, Term update) {
  constexpr int64_t goldenRatio = 0x9E3779B9;
  Term own = elements.state.thread.to(word);
  Address claim =
      b.getSharedMemory() + (target.to(word) * goldenRatio)
                                    .shiftRightLogical(32 - claimBits)
                                    .to(b.getIndexType()) *
                                wordBytes;
  b.repeat(isPending, [&](ArrayRef<Term> pending) -> Terms {
    b.ifElse(pending[0], [&] { b.atomic(Atomic::Min, claim, own); });
    b.syncThreads();
    Term wins = pending[0] & loadWord(claim).equals(own),
         waits = pending[0] ^ wins;
    b.syncThreads();
    b.ifElse(wins, [&] {
      apply(target, update);
      b.store(own.like(unclaimed), word, claim);
    });
    return {b.syncThreadsAny(waits), waits};
  });
}

Grid Scatter::applyByClaims(bool onlyCrowded) {
  Term length = indexExtents[axis];
  bool linesAreAdjacent = findLastLongAxis(indexExtents) > axis;
  int64_t linesPerBlock =
      std::min(std::max(threads / estimate(length),
                        linesAreAdjacent ? minNeighbours : 1),
               estimate(numLines));

  auto emit = [=, *this]() mutable {
    const ThreadState &state = elements.state;
    elements.forEachShareUnrolled(1 << claimBits, threads, [&](Term slot) {
      b.store(b.constant(word, unclaimed), word,
              b.getSharedMemory() + slot * wordBytes);
    });
    b.syncThreads();
    Term turns = (length * linesPerBlock).divideCeil(threads);
    if (onlyCrowded)
      turns = loadWord(state.workspace).equals(0).select(0, turns);
    b.forEach(0, turns, [&](Term turn) {
      Term number = turn * threads + state.thread,
           line = state.block * linesPerBlock + (linesAreAdjacent
                                                     ? number % linesPerBlock
                                                     : number / length.max(1)),
           step = linesAreAdjacent ? number / linesPerBlock
                                   : number % length.max(1);
      Term isPending = (number < length * linesPerBlock) & (line < numLines);
      // A spare thread reads an update that exists.
      Position position =
          locateItem(elements.indices, line.min(numLines - 1), lineExtents);
      position[axis] = elements.indices.uniform(step.min(length - 1));
      Term target = findTarget(position);
      if (onlyCrowded)
        isPending = isPending & loadWord(getHead(target)).equals(crowded);
      claimAndApply(isPending, target, readUpdate(position));
    });
  };
  return {"scatter_claims", numLines.divideCeil(linesPerBlock), threads, emit,
          wordBytes << claimBits};
}

//===----------------------------------------------------------------------===//
// Lists
//===----------------------------------------------------------------------===//

void Scatter::applyList(Term target) {
  auto follow = [&](Address link) {
    return loadWord(link).to(b.getIndexType());
  };
  Term head = follow(getHead(target));
  b.ifElse(head > 0, [&] {
    Terms end = b.repeat({head, b.index(0)}, [&](ArrayRef<Term> at) -> Terms {
      Term next = follow(getLink(at[0])), count = at[1] + 1;
      return {(next > 0) & (count < maxListLength), next, count};
    });
    auto applyNext = [&](Term, ArrayRef<Term> done) -> Terms {
      Terms earliest =
          b.loop(0, end[1], {head, b.index(INT32_MAX)},
                 [&](Term, ArrayRef<Term> at) -> Terms {
                   return {follow(getLink(at[0])),
                           (at[0] > done[0]).select(at[0].min(at[1]), at[1])};
                 });
      return {earliest[1],
              combine(done[1],
                      readUpdate(locateItem(elements.indices, earliest[1] - 1,
                                            indexExtents)))};
    };
    b.ifElse(
        end[0] > 0,
        [&] {
          b.store(b.constant(word, crowded), word, getHead(target));
          b.atomic(Atomic::Max, elements.state.workspace, b.constant(word, 1));
        },
        [&] {
          b.store(b.loop(0, end[1],
                         {b.index(0), b.load(element, 1, getElement(target))},
                         applyNext)[1],
                  element, getElement(target));
        });
  });
}

Grids Scatter::applyByLists() {
  Grids grids = {
      mapNumbers(context, "scatter_clear", numTargets + 1,
                 [*this](Term number) mutable {
                   b.store(b.constant(word, 0), word, getHead(number - 1));
                 }),
      mapNumbers(context, "scatter_link", numUpdates,
                 [*this](Term number) mutable {
                   Term target = findTarget(
                       locateItem(elements.indices, number, indexExtents));
                   b.store(b.atomic(Atomic::Exchange, getHead(target),
                                    (number + 1).to(word)),
                           word, getLink(number + 1));
                 }),
      mapNumbers(context, "scatter_lists", numTargets,
                 [*this](Term target) mutable { applyList(target); }),
      applyByClaims(/*onlyCrowded=*/true)};
  grids.front().workspaceBytes = (numTargets + numUpdates + 1) * wordBytes;
  return grids;
}

Grids Scatter::plan() {
  Grids grids = {copyData()};
  auto addIf = [&](Term condition, ArrayRef<Grid> some) {
    for (Grid grid : some) {
      grid.onlyIf(condition);
      grids.push_back(std::move(grid));
    }
  };
  // One token's write to a cache has lines of one update.
  Term mayMeet = op.getUnique() ? b.constant(b.getI1Type(), 0)
                                : (indexExtents[axis] > 1) & (numUpdates > 0);
  Term usesLists = (numLines <= fewLines) & (indexExtents[axis] >= longLine) &
                   (numUpdates < INT32_MAX) &
                   (numTargets <= numUpdates * maxTargetsPerUpdate);
  addIf(mayMeet ^ 1, applyUnique());
  addIf(mayMeet & usesLists, applyByLists());
  addIf(mayMeet & (usesLists ^ 1), applyByClaims(/*onlyCrowded=*/false));
  return grids;
}

Grids quant_peft::planScatter(GridContext context, exec::ScatterOp op) {
  return Scatter(context, op).plan();
}
