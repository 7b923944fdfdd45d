//===- StreamingMatmul.cpp - A matmul fed by bulk copies ------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// One thread of an extra warp, the producer, fills a ring of buffers. Each has
// an mbarrier that opens when it is full, and one that opens when all other
// warps are done with it.
//
// Memory would idle between launches. So the producer lets the next launch
// start once it has asked for its last weights, and that one fills its own ring
// with weights while this one drains.
//
//===----------------------------------------------------------------------===//

#include "MatmulGrid.h"
#include "MemoryBarrier.h"

using namespace mlir;
using namespace mlir::quant_peft;
using exec::FragmentsAttr;

/// The hardware's barriers. The first is that of the whole block.
static constexpr int64_t consumersBarrier = 1, firstTurnBarrier = 2;
/// Each thread starts with 168, and the producers hand over most of theirs.
static constexpr int64_t consumerRegisters = 232, producerRegisters = 40;

namespace {
class StreamingMatmul : public MatmulGrid {
public:
  explicit StreamingMatmul(const MatmulGrid &matmul) : MatmulGrid(matmul) {}
  Grid createGrid() const;

private:
  /// Loops carry a place in the ring last: a buffer, and the parity of the lap.
  Terms getFirstPlace() const { return Terms(2, b.zeros(b.getI32Type(), 1)); }
  Terms advance(ArrayRef<Term> place) const;
  MemoryBarrier getFull(Term buffer) const;
  MemoryBarrier getEmpty(Term buffer) const {
    return getFull(buffer + shape.tile.buffers);
  }

  /// Registers move only between whole warp groups.
  bool movesRegisters() const {
    return shape.getThreads() > warpGroupSize &&
           shape.tile.rows * shape.tile.panels >= 128;
  }
  int64_t getRowsPerCopy() const {
    return std::clamp<int64_t>(rows.perBatch.getConstant().value_or(INT64_MAX),
                               1, shape.tile.rows);
  }
  Term countBlocks() const;
  Term countTurns() const;
  /// Threads a place through all the work of this block.
  void forEachWork(
      function_ref<Terms(const Work &, Term turn, ArrayRef<Term>)> body);
  /// The slabs whose weights are fetched before the launch before has ended.
  Term countEarlySlabs(const Work &first) const;
  void asProducer(function_ref<void()> body);

  void fetchRecords(const Work &work, Term slab, Term buffer);
  void fetchRows(const Work &work, Term slab, Term buffer);
  void start();
  void cancel();
  void produce();
  void consume();
  void finishAlone(SlabMultiplier &multiplier, const Work &work,
                   ArrayRef<Term> sums);
  void finishInCluster(SlabMultiplier &multiplier, const Work &work,
                       ArrayRef<Term> sums);
  void syncConsumers() {
    b.syncSome(b.index(consumersBarrier), shape.getThreads());
  }
  void emit();
};
} // namespace

Grid StreamingMatmul::createGrid() const {
  auto bind = [this](void (StreamingMatmul::*part)()) {
    return [part, matmul = *this]() mutable { (matmul.*part)(); };
  };
  Grid grid = describeGrid();
  grid.blocks = countBlocks();
  grid.threads += movesRegisters() ? warpGroupSize : warpSize;
  grid.clusterSize = shape.splits;
  grid.emit = bind(&StreamingMatmul::emit);
  grid.start = bind(&StreamingMatmul::start);
  grid.cancel = bind(&StreamingMatmul::cancel);
  grid.mapped = {
      elements.getAddress(exec::MatmulOp(op).getRows()),
      {b.index(layout.getSlotsPerRow()), b.index(shape.parts), rows.total},
      {FragmentsAttr::slabSlots / 2, 1, getRowsPerCopy()}};
  return grid;
}

StreamingMatmul::Terms StreamingMatmul::advance(ArrayRef<Term> place) const {
  Term buffer = advanceBuffer(place[0], 1);
  return {buffer, place[1] ^ buffer.equals(0).to(b.getI32Type())};
}

MemoryBarrier StreamingMatmul::getFull(Term buffer) const {
  return {b, b.getSharedMemory() + shape.getBarriersOffset() +
                 (buffer * 8).to(b.getIndexType())};
}

Term StreamingMatmul::countBlocks() const {
  return shape.persistentBlocks ? countWork().min(*shape.persistentBlocks)
                                : countWork();
}

Term StreamingMatmul::countTurns() const {
  return shape.persistentBlocks ? (countWork() - elements.state.block)
                                      .divideCeil(*shape.persistentBlocks)
                                : b.index(1);
}

void StreamingMatmul::forEachWork(
    function_ref<Terms(const Work &, Term, ArrayRef<Term>)> body) {
  b.loop(0, countTurns(), getFirstPlace(),
         [&](Term turn, ArrayRef<Term> place) {
           return body(locateWork(turn * shape.persistentBlocks.value_or(0) +
                                  elements.state.block),
                       turn, place);
         });
}

Term StreamingMatmul::countEarlySlabs(const Work &first) const {
  return isConstantArgument(exec::MatmulOp(op).getPacked())
             ? first.slabCount.min(shape.tile.buffers)
             : b.index(0);
}

void StreamingMatmul::asProducer(function_ref<void()> body) {
  b.ifElse(b.getWarpIndex(elements.state.thread).equals(shape.tile.warps), [&] {
    b.ifElse(b.electOne(), body);
    b.syncWarp();
  });
}

//===----------------------------------------------------------------------===//
// The producer
//===----------------------------------------------------------------------===//

void StreamingMatmul::fetchRecords(const Work &work, Term slab, Term buffer) {
  bool isReadOnce =
      rows.perBatch.getConstant().value_or(INT64_MAX) <= shape.tile.rows;
  getFull(buffer).copy(getBuffer(buffer) + shape.getRecordsOffset(),
                       getRecords(work, slab),
                       work.panelCount * layout.getRecordBytes(), isReadOnce);
}

/// The depth past the end arrives as zeros. Rows and panels past the end may
/// hold anything, since only their own sums see them.
void StreamingMatmul::fetchRows(const Work &work, Term slab, Term buffer) {
  MemoryBarrier full = getFull(buffer);
  full.arriveExpecting(shape.parts * 2 * getRowsPerCopy() *
                       MatmulShape::swizzleBytes);
  for (int64_t part : llvm::seq(shape.parts))
    for (int64_t half : {0, 1})
      full.copyBox(getBuffer(buffer) + (part * 2 + half) * shape.getHalfBytes(),
                   elements.state.tensorMap,
                   {((work.firstSlab + slab) * 2 + half) *
                        (FragmentsAttr::slabSlots / 2),
                    b.index(part), work.firstRow});
}

void StreamingMatmul::start() {
  Type word = b.getI32Type();
  asProducer([&] {
    b.prefetchTensorMap(elements.state.tensorMap);
    b.forEach(0, shape.tile.buffers, [&](Term buffer) {
      getFull(buffer.to(word)).initialize(1);
      getEmpty(buffer.to(word)).initialize(shape.getThreads());
    });
    b.fenceCopies();
    Work first = locateWork(elements.state.block);
    Term early = countEarlySlabs(first);
    b.forEach(0, early,
              [&](Term slab) { fetchRecords(first, slab, slab.to(word)); });
    if (!shape.persistentBlocks)
      b.ifElse(early.equals(first.slabCount), [&] { b.admitNextLaunch(); });
  });
  b.syncThreads();
}

/// A block must outlive the copies into it.
void StreamingMatmul::cancel() {
  asProducer([&] {
    Term early = countEarlySlabs(locateWork(elements.state.block));
    b.forEach(0, early, [&](Term slab) {
      MemoryBarrier full = getFull(slab.to(b.getI32Type()));
      full.arrive();
      full.wait(getFirstPlace()[1]);
    });
  });
}

void StreamingMatmul::produce() {

  forEachWork([&](const Work &work, Term turn, ArrayRef<Term> first) {
    Term early = turn.equals(0).select(countEarlySlabs(work), 0);
    Terms next = b.loop(0, early, first, [&](Term slab, ArrayRef<Term> place) {
      fetchRows(work, slab, place[0]);
      return advance(place);
    });
    return b.loop(early, work.slabCount, next,
                  [&](Term slab, ArrayRef<Term> place) {
                    getEmpty(place[0]).wait(place[1] ^ 1);
                    fetchRecords(work, slab, place[0]);
                    fetchRows(work, slab, place[0]);
                    return advance(place);
                  });
  });
  b.admitNextLaunch();
}

//===----------------------------------------------------------------------===//
// The consumers
//===----------------------------------------------------------------------===//

void StreamingMatmul::consume() {
  Term thread = elements.state.thread;
  SlabMultiplier multiplier(b, shape, thread);
  // In lockstep, two warp groups would both leave the tensor cores idle while
  // they decode.
  Term group = b.getWarpIndex(thread) / (warpGroupSize / warpSize);
  if (shape.tile.usesWarpGroups && shape.getThreads() == 2 * warpGroupSize &&
      shape.tile.rows >= 64) {
    multiplier.turns = {group + firstTurnBarrier,
                        (group ^ 1) + firstTurnBarrier};
    b.ifElse(group.equals(1), [&] {
      b.arriveWithSome(multiplier.turns->other, shape.getThreads());
    });
  }

  forEachWork([&](const Work &work, Term, ArrayRef<Term> first) {
    Terms state = multiplier.getZeros();
    llvm::append_range(state, first);
    state = b.loop(0, work.slabCount, state, [&](Term, ArrayRef<Term> running) {
      ArrayRef<Term> place = running.take_back(2);
      getFull(place[0]).wait(place[1]);
      Terms next =
          multiplier.multiply(getBuffer(place[0]), running.drop_back(2));
      // A bulk copy could otherwise overtake this thread's loads of the buffer.
      b.fenceCopies();
      getEmpty(place[0]).arrive();
      next.append(advance(place));
      return next;
    });
    Terms sums = completeSums(multiplier, work, ArrayRef(state).drop_back(2));
    if (shape.splits == 1)
      finishAlone(multiplier, work, sums);
    else
      finishInCluster(multiplier, work, sums);
    return Terms(ArrayRef(state).take_back(2));
  });
}

void StreamingMatmul::finishAlone(SlabMultiplier &multiplier, const Work &work,
                                  ArrayRef<Term> sums) {
  int64_t height = shape.getRowsPerSlice(), slices = shape.tile.rows / height;
  b.forEach(0, slices, [&](Term slice) {
    syncConsumers();
    for (int64_t each : llvm::seq(slices))
      b.ifElse(slice.equals(each), [&] { multiplier.store(sums, each); });
    syncConsumers();
    Work part = work;
    part.firstRow = work.firstRow + slice * height;
    part.rowCount = work.rowCount.getConstant() == shape.tile.rows
                        ? b.index(height)
                        : (work.rowCount - slice * height).clamp(0, height);
    forEachSum(part, elements.state.thread, shape.getThreads(),
               [&](Term row, Term column) {
                 finish(part, row, column,
                        loadSums(b.getSharedMemory(), row, column));
               });
  });
}

/// Each block reads a share of the sums from all of them.
void StreamingMatmul::finishInCluster(SlabMultiplier &multiplier,
                                      const Work &work, ArrayRef<Term> sums) {
  const ThreadState &state = elements.state;
  syncConsumers();
  multiplier.store(sums, /*slice=*/0);
  b.syncCluster(/*fences=*/true);
  Term warp =
      state.thread / warpSize * shape.splits + state.block % shape.splits;
  forEachSum(work, warp * warpSize + state.thread % warpSize,
             shape.getThreads() * shape.splits, [&](Term row, Term column) {
               finish(work, row, column, addSplits([&](int64_t split) {
                        return loadSums(b.getSharedMemoryOf(split), row,
                                        column);
                      }));
             });
  // The other blocks may end after this, so the loads from them must be done.
  b.syncCluster(/*fences=*/true);
}

void StreamingMatmul::emit() {
  b.ifElse(
      b.getWarpIndex(elements.state.thread) < shape.tile.warps,
      [&] {
        if (movesRegisters())
          b.resizeRegisters(consumerRegisters, /*grows=*/true);
        consume();
      },
      [&] {
        if (movesRegisters())
          b.resizeRegisters(producerRegisters, /*grows=*/false);
        asProducer([&] { produce(); });
        // These keep the block's sums alive even if all others fail a check.
        if (shape.splits > 1) {
          b.syncCluster(/*fences=*/false);
          b.syncCluster(/*fences=*/false);
        }
      });
}

Grid quant_peft::planStreamingMatmul(const MatmulGrid &matmul) {
  return StreamingMatmul(matmul).createGrid();
}
