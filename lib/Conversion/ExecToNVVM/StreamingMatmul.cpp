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
// Persistent blocks take one tile after another. They split the tiles of a last
// wave that would leave many of them idle. If the producer has a warp group,
// its other warps finish each tile while the next is multiplied.
//
//===----------------------------------------------------------------------===//

#include "MemoryBarrier.h"
#include "TiledMatmul.h"

using namespace mlir;
using namespace mlir::quant_peft;
using exec::FragmentsAttr;

/// The hardware's barriers. The first is that of the whole block.
enum : uint8_t { ConsumersBarrier = 1, FirstTurnBarrier };
/// The producer's group hands over most of its share.
static constexpr int64_t allRegisters = 3 * MatmulShape::evenRegisters;
static constexpr int64_t finishers = warpGroupSize - warpSize;
/// With fewer, the finishers would not keep up.
static constexpr int64_t minSlabsToOverlap = 12;
namespace {
class StreamingMatmul : public TiledMatmul {
public:
  explicit StreamingMatmul(const MatmulGrid &matmul);

  Grid createGrid() const;

private:
  /// One turn of a block. Its splits have the places in the workspace from
  /// `firstPlace` on.
  struct Turn : Work {
    Term number, split, splits, firstPlace;
  };

  /// Loops carry a place in the ring last: a buffer, and the parity of the lap.
  Terms getFirstPlace() const { return Terms(2, b.zeros(b.getI32Type(), 1)); }
  Terms advance(ArrayRef<Term> place) const;
  MemoryBarrier getFull(Term buffer) const;
  MemoryBarrier getEmpty(Term buffer) const {
    return getFull(buffer + shape.tile.buffers);
  }

  /// The same pair between the consumers and the finishers.
  MemoryBarrier getSumsFull() const {
    return getFull(b.constant(b.getI32Type(), 2 * shape.tile.buffers));
  }
  MemoryBarrier getSumsEmpty() const {
    return getFull(b.constant(b.getI32Type(), 2 * shape.tile.buffers + 1));
  }
  Term getLap(Term turn) const { return turn.to(b.getI32Type()) & 1; }
  bool hasFinishers() const {
    return shape.isPersistent && shape.movesRegisters() &&
           shape.tile.rows == 128 && shape.tile.panels == 1 &&
           layout.getNumSlabs() >= minSlabsToOverlap;
  }
  int64_t getRowsPerCopy() const {
    return std::clamp<int64_t>(rows.perBatch.getConstant().value_or(INT64_MAX),
                               1, shape.tile.rows);
  }
  Term countWork() const {
    return wholeTiles + (countTiles() - wholeTiles) * splits;
  }
  Term countTurns() const;
  Turn locateTurn(Term number);
  /// Threads a place through all the turns of this block.
  void forEachTurn(function_ref<Terms(const Turn &, ArrayRef<Term>)> body);
  /// The slabs whose weights are fetched before the launch before has ended.
  Term countEarlySlabs(const Work &first) const;

  void asProducer(function_ref<void()> body);
  void fetchRecords(const Work &work, Term slab, Term buffer);
  void fetchRows(const Work &work, Term slab, Term buffer);
  void start();
  void cancel();
  void produce();

  void consume();
  void finishWhole(const Work &work, const Crew &crew);
  void finishPersistent(const Turn &turn, ArrayRef<Term> sums);
  void finishInCluster(const Work &work);
  void finishForConsumers();
  void syncConsumers() {
    b.syncSome(b.index(ConsumersBarrier), shape.getThreads());
  }
  Crew getConsumers() const {
    return {elements.state.thread, shape.getThreads()};
  }

  void emit();

  /// This kernel's share of the persistent blocks.
  int64_t blocks;
  /// The tiles that are not split, and the splits of each other one.
  Term wholeTiles, splits;
};
} // namespace

StreamingMatmul::StreamingMatmul(const MatmulGrid &matmul)
    : TiledMatmul(matmul),
      blocks(std::max<int64_t>(
          shape.tile.blocks * shape.getColumnTiles() / shape.columnTiles, 1)),
      wholeTiles(b.index(0)), splits(b.index(shape.splits)) {
  // Adding up a split takes about as long as four slabs.
  int64_t most = std::min(maxSplitsAtRunTime, layout.getNumSlabs() / 4);
  if (!shape.isPersistent || most < 2 || blocks > elements.maxCounters)
    return;
  Term left = countTiles() % blocks;
  wholeTiles = countTiles() - left;
  splits = (b.index(blocks) / left.max(1)).min(most);
}

Grid StreamingMatmul::createGrid() const {
  auto bind = [this](void (StreamingMatmul::*part)()) {
    return [part, matmul = *this]() mutable { (matmul.*part)(); };
  };
  Grid grid = describeGrid();
  grid.blocks = shape.isPersistent ? countWork().min(blocks) : countWork();
  if (shape.isPersistent && splits.getConstant() != 1)
    grid.workspaceBytes = b.index(blocks * getPartialBytes());
  grid.clusterSize = shape.splits;
  grid.emit = bind(&StreamingMatmul::emit);
  grid.start = bind(&StreamingMatmul::start);
  grid.cancel = bind(&StreamingMatmul::cancel);
  grid.mapped = {
      getRows(),
      {b.index(shape.rowBytes / 2), b.index(shape.parts), rows.total},
      {SharedRows::halfBytes / 2, 1, getRowsPerCopy()}};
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

Term StreamingMatmul::countTurns() const {
  return shape.isPersistent
             ? (countWork() - elements.state.block).divideCeil(blocks)
             : b.index(1);
}

StreamingMatmul::Turn StreamingMatmul::locateTurn(Term number) {
  Term work = number * blocks + elements.state.block, own = splits,
       tile = work / splits, split = work % splits;
  if (wholeTiles.getConstant() != 0) {
    Term late = (work - wholeTiles).max(0);
    own = (work < wholeTiles).select(1, splits);
    tile = work.min(wholeTiles) + late / splits;
    split = late % splits;
  }
  if (splits.getConstant() == 1)
    std::tie(own, tile, split) = std::tuple(splits, work, b.index(0));
  return {locateWork(tile, split, own), number, split, own,
          elements.state.block - split};
}

void StreamingMatmul::forEachTurn(
    function_ref<Terms(const Turn &, ArrayRef<Term>)> body) {
  b.loop(0, countTurns(), getFirstPlace(),
         [&](Term number, ArrayRef<Term> place) {
           return body(locateTurn(number), place);
         });
}

Term StreamingMatmul::countEarlySlabs(const Work &first) const {
  return hasConstantWeights() ? first.slabCount.min(shape.tile.buffers)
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
  for (int64_t product : llvm::seq(shape.countProducts()))
    getFull(buffer).copy(getBuffer(buffer) + shape.getRecordsOffset(product),
                         getRecords(work, slab, product),
                         work.panelCount *
                             shape.layouts[product].getRecordBytes(),
                         /*isReadOnce=*/shape.hasOneRowTile());
}

/// The depth past the end arrives as zeros. Rows and panels past the end may
/// hold anything, since only their own sums see them.
void StreamingMatmul::fetchRows(const Work &work, Term slab, Term buffer) {
  MemoryBarrier full = getFull(buffer);
  full.arriveExpecting(shape.parts * getRowsPerCopy() *
                       FragmentsAttr::rowBytesPerSlab);
  for (int64_t part : llvm::seq(shape.parts))
    for (int64_t half : {0, 1})
      full.copyBox(
          getBuffer(buffer) + (part * 2 + half) * shape.getHalfBytes(),
          elements.state.tensorMap,
          {((work.firstSlab + slab) * 2 + half) * FragmentsAttr::halfSlots,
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
    if (hasFinishers()) {
      getSumsFull().initialize(shape.getThreads());
      getSumsEmpty().initialize(finishers);
    }
    b.fenceCopies();
    Work first = locateTurn(b.index(0));
    Term early = countEarlySlabs(first);
    b.forEach(0, early, [&](Term slab) {
      b.forbidUnrolling();
      fetchRecords(first, slab, slab.to(word));
    });
    if (!shape.isPersistent)
      b.ifElse(early.equals(first.slabCount), [&] { b.admitNextLaunch(); });
  });
  b.syncThreads();
}

/// A block must outlive the copies into it.
void StreamingMatmul::cancel() {
  asProducer([&] {
    b.forEach(0, countEarlySlabs(locateTurn(b.index(0))), [&](Term slab) {
      MemoryBarrier full = getFull(slab.to(b.getI32Type()));
      full.arrive();
      full.wait(getFirstPlace()[1]);
    });
  });
}

void StreamingMatmul::produce() {
  forEachTurn([&](const Turn &turn, ArrayRef<Term> first) {
    Term early = turn.number.equals(0).select(countEarlySlabs(turn), 0);
    Terms next = b.loop(0, early, first, [&](Term slab, ArrayRef<Term> place) {
      // Unrolled, this has made ptxas 13.0 emit an illegal instruction.
      b.forbidUnrolling();
      fetchRows(turn, slab, place[0]);
      return advance(place);
    });
    return b.loop(early, turn.slabCount, next,
                  [&](Term slab, ArrayRef<Term> place) {
                    b.forbidUnrolling();
                    getEmpty(place[0]).wait(place[1] ^ 1);
                    fetchRecords(turn, slab, place[0]);
                    fetchRows(turn, slab, place[0]);
                    return advance(place);
                  });
  });
  b.admitNextLaunch();
}

//===----------------------------------------------------------------------===//
// The consumers
//===----------------------------------------------------------------------===//

void StreamingMatmul::consume() {
  // In lockstep, two warp groups would both leave the tensor cores idle while
  // they decode.
  std::optional<TensorCores::Turns> turns;
  Term group =
      b.getWarpIndex(elements.state.thread) / (warpGroupSize / warpSize);
  if (shape.tile.usesWarpGroups() && shape.getThreads() == 2 * warpGroupSize &&
      shape.tile.rows >= 64 && llvm::all_equal(shape.layouts)) {
    turns = {group + int64_t{FirstTurnBarrier},
             (group ^ 1) + int64_t{FirstTurnBarrier}};
    b.ifElse(group.equals(1),
             [&] { b.arriveWithSome(turns->other, shape.getThreads()); });
  }

  forEachTurn([&](const Turn &turn, ArrayRef<Term> first) {
    Terms state = getZeros();
    llvm::append_range(state, first);
    state = b.loop(0, turn.slabCount, state, [&](Term, ArrayRef<Term> running) {
      ArrayRef<Term> place = running.take_back(2);
      getFull(place[0]).wait(place[1]);
      Terms next = multiply(place[0], running.drop_back(2), turns);
      // A bulk copy could otherwise overtake this thread's loads of the buffer.
      b.fenceCopies();
      getEmpty(place[0]).arrive();
      next.append(advance(place));
      return next;
    });
    ArrayRef<Term> sums = ArrayRef(state).drop_back(2);
    if (shape.isPersistent) {
      finishPersistent(turn, sums);
    } else {
      syncConsumers();
      storeSums(turn, sums);
      finishInCluster(turn);
    }
    return Terms(ArrayRef(state).take_back(2));
  });
}

void StreamingMatmul::finishWhole(const Work &work, const Crew &crew) {
  finish(work, crew, [&](Term row, Term column) {
    return loadSums(b.getSharedMemory(), row, column);
  });
}

/// The consumers finish the last tile themselves, since they are many more.
void StreamingMatmul::finishPersistent(const Turn &turn, ArrayRef<Term> sums) {
  if (hasFinishers())
    getSumsEmpty().wait(getLap(turn.number) ^ 1);
  else
    syncConsumers();
  storeSums(turn, sums);
  auto finishSplit = [&] {
    Address flag = b.getSharedMemory() + shape.getFlagOffset();
    storePartial(turn, getConsumers(), elements.state.block);
    syncConsumers();
    b.ifElse(elements.state.thread.equals(0), [&] {
      b.store(elements.arrive(turn.firstPlace, turn.splits), b.getI1Type(),
              flag);
    });
    syncConsumers();
    b.ifElse(b.load(b.getI1Type(), 1, flag), [&] {
      finish(turn, getConsumers(), [&](Term row, Term column) {
        return addPartials(turn.firstPlace, turn.splits, row, column);
      });
    });
  };
  b.ifElse(
      hasFinishers() ? turn.number + 1 < countTurns()
                     : b.constant(b.getI1Type(), 0),
      [&] { getSumsFull().arrive(); },
      [&] {
        syncConsumers();
        b.ifElse(turn.splits > 1, finishSplit,
                 [&] { finishWhole(turn, getConsumers()); });
      });
}

void StreamingMatmul::finishForConsumers() {
  b.forEach(0, countTurns() - 1, [&](Term number) {
    getSumsFull().wait(getLap(number));
    finishWhole(
        locateTurn(number),
        {elements.state.thread - (shape.getThreads() + warpSize), finishers});
    getSumsEmpty().arrive();
  });
}

/// Each block reads a share of the sums from all of them.
void StreamingMatmul::finishInCluster(const Work &work) {
  if (shape.splits == 1) {
    syncConsumers();
    return finishWhole(work, getConsumers());
  }
  const ThreadState &state = elements.state;
  b.syncCluster(/*fences=*/true);
  Term warp =
      state.thread / warpSize * shape.splits + state.block % shape.splits;
  finish(work,
         {warp * warpSize + state.thread % warpSize,
          shape.getThreads() * shape.splits},
         [&](Term row, Term column) {
           Term total = loadSums(b.getSharedMemoryOf(0), row, column);
           for (int64_t split : llvm::seq<int64_t>(1, shape.splits))
             total = total + loadSums(b.getSharedMemoryOf(split), row, column);
           return total;
         });
  // The other blocks may end after this, so the loads from them must be done.
  b.syncCluster(/*fences=*/true);
}

void StreamingMatmul::emit() {
  int64_t fewRegisters = hasFinishers() ? 88 : 40;
  Term warp = b.getWarpIndex(elements.state.thread);
  b.ifElse(
      warp < shape.tile.warps,
      [&] {
        if (shape.movesRegisters())
          b.resizeRegisters((allRegisters - fewRegisters) / 2, /*grows=*/true);
        consume();
      },
      [&] {
        if (shape.movesRegisters())
          b.resizeRegisters(fewRegisters, /*grows=*/false);
        asProducer([&] { produce(); });
        if (hasFinishers())
          b.ifElse(warp > shape.tile.warps, [&] { finishForConsumers(); });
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
