//===- ContractionGrid.cpp - Float contractions on tensor cores -----------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// A block computes a tile of the result from tiles of both operands in shared
// memory, where each float is a sum of 16-bit terms. Producers fuse into the
// loads, such as the decoding of a layer's weights for its input's gradient.
// If there are few tiles, blocks also split the depth, and the last to finish
// adds up their sums in order.
//
//===----------------------------------------------------------------------===//

#include "TensorCores.h"
#include "quant-peft/Conversion/ExecToNVVM/GridGenerator.h"

#include "quant-peft/Analysis/LinalgMatchers.h"

using namespace mlir;
using namespace mlir::quant_peft;
using Terms = KernelBuilder::Terms;

/// A warp takes two squares of 16 rows by one of 16 columns.
static constexpr int64_t side = 64, tileDepth = 32, square = 16,
                         threads = 8 * warpSize,
                         sumsPerThread = side * side / threads;
static constexpr int64_t sumsPitch = (side + 4) * 4,
                         sumsBytes = side * sumsPitch;
/// With fewer rows or columns, most of a tile is wasted.
static constexpr int64_t minSide = 8;
/// Sums start afresh after so many tiles, so that they keep taking in small
/// terms.
static constexpr int64_t tilesPerSum = 16;
static constexpr int64_t maxSplits = 8, minTilesPerSplit = 2;

namespace {
/// Loops that count as one.
struct LoopGroup {
  SmallVector<unsigned> loops;
  SmallVector<Term> extents;
  Term size;

  /// How many neighbours along `loop` may be read or written together.
  int64_t countLanes(std::optional<unsigned> loop, int64_t limit) const {
    return !loops.empty() && loops.back() == loop
               ? std::gcd(extents.back().getConstant().value_or(1), limit)
               : 1;
  }
};

/// Its tiles lie in shared memory as it does in global memory.
struct Operand {
  Value tensor;
  Contraction::Labels labels;
  LoopGroup outer;
  bool depthIsInner;
  int64_t lanes, terms, offset;
  Term first = {};

  int64_t getWidth() const { return depthIsInner ? tileDepth : side; }
  /// With an odd number of 16-byte pieces, rows start in different banks.
  int64_t getPitch() const { return getWidth() * 2 + vectorBytes; }
  int64_t getTermBytes() const {
    return side * tileDepth / getWidth() * getPitch();
  }
  int64_t getEnd() const { return offset + terms * getTermBytes(); }
};

class TiledContraction {
public:
  TiledContraction(GridContext context, linalg::LinalgOp op,
                   MatchedContraction matched);

  bool isWorthTiling() const {
    return estimate(left.outer.size) >= minSide &&
           estimate(right.outer.size) >= minSide;
  }
  Grid createGrid();

private:
  SmallVector<Term> getGridExtents() const {
    return {batches.size, left.outer.size.divideCeil(side),
            right.outer.size.divideCeil(side), splits};
  }
  LoopGroup describe(ArrayRef<unsigned> loops) const;
  Operand describe(Value tensor, ArrayRef<unsigned> labels,
                   ArrayRef<unsigned> outer, int64_t offset) const;
  void place(const LoopGroup &group, Term index, int64_t lanes);
  Position select(ArrayRef<unsigned> labels) const;

  Terms loadTile(const Operand &operand, Term tile);
  void storeTile(const Operand &operand, ArrayRef<Term> vectors);
  SmallVector<Fragment, 3> loadSquare(const Operand &operand, Term outer,
                                      int64_t first);
  Terms multiplyTiles(ArrayRef<Term> sums);
  Terms multiply(Term firstTile, Term endTile);
  void finish(Address partials);
  void emit();

  CudaBuilder &b;
  CudaEmitter &elements;
  linalg::LinalgOp op;
  Contraction::Labels output;
  TensorCores cores;
  LoopGroup batches, depth;
  Operand left, right;
  Term splits;
  /// An index for each of the op's loops.
  Position loops;
};
} // namespace

LoopGroup TiledContraction::describe(ArrayRef<unsigned> loops) const {
  auto extents = llvm::map_to_vector(
      loops, [&](unsigned loop) { return elements.getLoopExtent(op, loop); });
  return {llvm::to_vector(loops), extents, b.multiply(extents)};
}

Operand TiledContraction::describe(Value tensor, ArrayRef<unsigned> labels,
                                   ArrayRef<unsigned> outer,
                                   int64_t offset) const {
  // Neighbouring threads read neighbouring memory.
  std::optional<unsigned> innermost = findInnermostLoop(
      {tensor,
       AffineMap::getMultiDimMapWithTargets(linalg::LinalgOp(op).getNumLoops(),
                                            labels, b.getContext())});
  LoopGroup group = describe(outer);
  bool depthIsInner = llvm::is_contained(depth.loops, innermost);
  return {tensor,
          Contraction::Labels(labels),
          group,
          depthIsInner,
          (depthIsInner ? depth : group)
              .countLanes(innermost, side * tileDepth / threads),
          cores.countTerms(tensor),
          offset};
}

TiledContraction::TiledContraction(GridContext context, linalg::LinalgOp op,
                                   MatchedContraction matched)
    : b(context.b), elements(context.elements), op(op),
      output(matched.contraction.output),
      cores(b, TensorCores::chooseType({matched.input, matched.kernel})),
      splits(b.index(1)) {
  const Contraction &contraction = matched.contraction;
  // Neighbouring threads store neighbouring columns.
  if (!output.empty() && !llvm::is_contained(contraction.kernel, output.back()))
    matched.swapOperands();
  batches = describe(contraction.getKernelLabels(contraction.getBatchAxes()));
  depth =
      describe(contraction.getKernelLabels(contraction.getContractedAxes()));
  left =
      describe(matched.input, contraction.input, contraction.getRowLabels(), 0);
  right = describe(matched.kernel, contraction.kernel,
                   contraction.getKernelLabels(contraction.getFeatureAxes()),
                   left.getEnd());
  Term wanted = b.index(std::min(2 * b.chip.processors, elements.maxCounters));
  splits = (wanted / b.multiply(getGridExtents()).max(1))
               .min(depth.size / (tileDepth * minTilesPerSplit))
               .clamp(1, maxSplits);
}

Grid TiledContraction::createGrid() {
  Term blocks = b.multiply(getGridExtents());
  return {"contract",
          blocks,
          threads,
          [*this]() mutable { emit(); },
          std::max(right.getEnd(), sumsBytes),
          (splits > 1).select(blocks * sumsBytes, 0)};
}

/// Past the end, it takes the last indices.
void TiledContraction::place(const LoopGroup &group, Term index,
                             int64_t lanes) {
  SmallVector<Term> extents = group.extents;
  if (lanes > 1)
    extents.back() = extents.back() / lanes;
  Position parts = locateItem(elements.indices,
                              index.min(group.size - lanes) / lanes, extents);
  if (lanes > 1)
    parts.back() = elements.indices.consecutive(parts.back() * lanes);
  for (auto [loop, part] : llvm::zip(group.loops, parts))
    loops[loop] = part;
}

Position TiledContraction::select(ArrayRef<unsigned> labels) const {
  return llvm::map_to_vector(labels,
                             [&](unsigned loop) { return loops[loop]; });
}

/// This thread's vectors. Rows past the end may hold anything, but the depth
/// past its end is zeros.
Terms TiledContraction::loadTile(const Operand &operand, Term tile) {
  int64_t lanes = operand.lanes, width = operand.getWidth();
  return elements.withLanes(lanes, [&] {
    return llvm::map_to_vector(
        llvm::seq(side * tileDepth / threads / lanes), [&](int64_t turn) {
          Term number = (elements.state.thread + turn * threads) * lanes,
               across = operand.depthIsInner ? number / width : number % width,
               along = tile * tileDepth +
                       (operand.depthIsInner ? number % width : number / width);
          place(operand.outer, operand.first + across,
                operand.depthIsInner ? 1 : lanes);
          place(depth, along, operand.depthIsInner ? lanes : 1);
          Term values = b.splat(
              elements.emit(operand.tensor, select(operand.labels)), lanes);
          return (depth.size % tileDepth).getConstant() == 0
                     ? values
                     : (along < depth.size).select(values, 0);
        });
  });
}

void TiledContraction::storeTile(const Operand &operand,
                                 ArrayRef<Term> vectors) {
  int64_t width = operand.getWidth();
  for (auto [turn, values] : llvm::enumerate(vectors)) {
    Term number = (elements.state.thread + turn * threads) * operand.lanes;
    cores.storeTerms(
        values, operand.terms,
        b.getSharedMemory() + operand.offset +
            (number / width * operand.getPitch() + number % width * 2),
        operand.getTermBytes());
  }
}

/// For each term, 16 rows or columns from `outer` on by 16 of the depth from
/// `first` on, in the order of an A operand.
SmallVector<Fragment, 3> TiledContraction::loadSquare(const Operand &operand,
                                                      Term outer,
                                                      int64_t first) {
  Term lane = elements.state.thread % warpSize,
       across = outer + lane / 8 % 2 * 8, along = lane / 16 * 8 + first;
  if (!operand.depthIsInner)
    std::swap(across, along);
  return llvm::map_to_vector<3>(llvm::seq(operand.terms), [&](int64_t term) {
    return cores.loadMatrices(
        b.getSharedMemory() +
            ((across + lane % 8) * operand.getPitch() + along * 2) +
            (operand.offset + term * operand.getTermBytes()),
        /*transposes=*/!operand.depthIsInner);
  });
}

Terms TiledContraction::multiplyTiles(ArrayRef<Term> sums) {
  Term warp = elements.state.thread / warpSize;
  Terms next(sums);
  for (int64_t first = 0; first < tileDepth; first += square) {
    std::array<SmallVector<Fragment, 3>, 2> columns;
    for (const Fragment &both : loadSquare(right, warp / 2 * square, first))
      for (int64_t half : {0, 1})
        columns[half].push_back({both[half], both[half + 2]});
    for (int64_t lower : {0, 1}) {
      auto rows = loadSquare(left, (warp % 2 * 2 + lower) * square, first);
      for (int64_t half : {0, 1}) {
        MutableArrayRef<Term> own =
            MutableArrayRef(next).slice((lower * 2 + half) * 4, 4);
        llvm::copy(cores.multiplyTerms(rows, columns[half], own), own.begin());
      }
    }
  }
  return next;
}

/// While a tile is multiplied, the next is on its way to registers.
Terms TiledContraction::multiply(Term firstTile, Term endTile) {
  Terms zeros(sumsPerThread, b.zeros(b.getF32Type(), 1)), state = zeros;
  state.append(zeros);
  size_t numLeft = side * tileDepth / threads / left.lanes;
  state.append(numLeft, b.zeros(b.getF32Type(), left.lanes));
  state.append(side * tileDepth / threads / right.lanes,
               b.zeros(b.getF32Type(), right.lanes));

  // A first turn only loads, so that the producers are emitted once.
  state = b.loop(
      firstTile, endTile + 1, state, [&](Term tile, ArrayRef<Term> running) {
        b.forbidUnrolling();
        ArrayRef<Term> sums = running.take_front(2 * sumsPerThread),
                       loaded = running.drop_front(2 * sumsPerThread);
        b.syncThreads();
        storeTile(left, loaded.take_front(numLeft));
        storeTile(right, loaded.drop_front(numLeft));
        b.syncThreads();
        Terms ahead = b.onlyIf(tile < endTile, loaded, [&] {
          Terms both = loadTile(left, tile);
          both.append(loadTile(right, tile));
          return both;
        });
        Terms next =
            b.onlyIf(tile > firstTile, sums.take_front(sumsPerThread), [&] {
              return multiplyTiles(sums.take_front(sumsPerThread));
            });
        llvm::append_range(next, sums.drop_front(sumsPerThread));
        if (depth.size.getConstant().value_or(INT64_MAX) >
            tilesPerSum * tileDepth)
          next = b.onlyIf((tile % tilesPerSum).equals(0), next, [&] {
            Terms moved = zeros;
            for (int64_t index : llvm::seq(sumsPerThread))
              moved.push_back(next[index] + next[index + sumsPerThread]);
            return moved;
          });
        next.append(ahead);
        return next;
      });
  return llvm::map_to_vector(llvm::seq(sumsPerThread), [&](int64_t index) {
    return state[index] + state[index + sumsPerThread];
  });
}

void TiledContraction::finish(Address partials) {
  Type f32 = b.getF32Type();
  int64_t lanes = right.outer.countLanes(output.back(), 4);
  elements.forEachShare(
      b.index(side * side / lanes), threads, [&](Term number) {
        b.forbidUnrolling();
        Term row = number * lanes / side, column = number * lanes % side,
             offset = row * sumsPitch + column * 4;
        auto addSplits = [&] {
          Term total = b.loadFresh(f32, lanes, partials + offset);
          for (int64_t split :
               llvm::seq<int64_t>(1, splits.getConstant().value_or(maxSplits)))
            total =
                (splits > split)
                    .select(total + b.loadFresh(f32, lanes,
                                                partials +
                                                    ((splits - 1).min(split) *
                                                         sumsBytes +
                                                     offset)),
                            total);
          return total;
        };
        b.ifElse(
            (left.first + row < left.outer.size) &
                (right.first + column < right.outer.size),
            [&] {
              elements.withLanes(lanes, [&] {
                Term sums = b.choose(
                    splits > 1, b.getLanesType(f32, lanes), addSplits, [&] {
                      return b.load(f32, lanes, b.getSharedMemory() + offset,
                                    lanes * 4);
                    });
                place(left.outer, left.first + row, 1);
                place(right.outer, right.first + column, lanes);
                Position position = select(output);
                elements.finish(
                    op->getResult(0),
                    elements.emit(op.getDpsInits().front(), position) + sums,
                    position);
              });
            });
      });
}

void TiledContraction::emit() {
  IndexAlgebra &indices = elements.indices;
  const ThreadState &state = elements.state;
  auto at = llvm::map_to_vector(
      locateItem(indices, state.block, getGridExtents()),
      [&](const LaneIndex &index) { return indices.getBase(index); });
  loops.assign(op.getNumLoops(), indices.constant(0));
  place(batches, at[0], 1);
  left.first = at[1] * side;
  right.first = at[2] * side;
  Term split = at[3], tiles = depth.size.divideCeil(tileDepth);
  Terms sums = multiply(split * tiles / splits, (split + 1) * tiles / splits);

  b.syncThreads();
  Term warp = state.thread / warpSize, lane = state.thread % warpSize;
  Address corner =
      b.getSharedMemory() + ((warp % 2 * 2 * square + lane / 4) * sumsPitch +
                             (warp / 2 * square + lane % 4 * 2) * 4);
  for (int64_t index : llvm::seq(sumsPerThread))
    b.store(sums[index], b.getF32Type(),
            corner + ((index / 8 * square + index / 2 % 2 * 8) * sumsPitch +
                      (index / 4 % 2 * 8 + index % 2) * 4));
  b.syncThreads();

  Address partials = state.workspace + (state.block - split) * sumsBytes;
  Terms finishes =
      b.onlyIf(splits > 1, b.constant(b.getI1Type(), 1), [&]() -> Terms {
        Term rows = (left.outer.size - left.first).min(side);
        elements.forEachShare(
            rows * (sumsPitch / vectorBytes), threads, [&](Term piece) {
              b.store(b.load(b.getF32Type(), 4,
                             b.getSharedMemory() + piece * vectorBytes,
                             vectorBytes),
                      b.getF32Type(),
                      partials + (split * sumsBytes + piece * vectorBytes),
                      vectorBytes);
            });
        return {elements.isLastToArrive(state.block / splits, splits)};
      });
  b.ifElse(finishes.front(), [&] { finish(partials); });
}

Grids quant_peft::planContraction(GridContext context, linalg::LinalgOp op) {
  std::optional<MatchedContraction> matched = matchContraction(op);
  if (!matched || !getTensorType(op->getResult(0)).getElementType().isF32())
    return {};
  TiledContraction contraction(context, op, std::move(*matched));
  if (!contraction.isWorthTiling())
    return {};
  return {contraction.createGrid()};
}
