//===- FewRowsAttention.cpp - Attention for decoding ----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// Keys and values go from memory straight to registers. Some neighbouring
// threads, a crew, take a key together, with 8 elements each. A warp keeps its
// own softmax, so nothing waits for another warp until the end.
//
//===----------------------------------------------------------------------===//

#include "AttentionBlock.h"

using namespace mlir;
using namespace mlir::quant_peft;

static constexpr int64_t perThread = 8, maxRows = 4;

namespace {
class FewRowsAttention : public AttentionBlock {
public:
  FewRowsAttention(GridContext context, exec::AttentionOp op);

  int64_t getRows() const override { return rows; }
  int64_t getTileKeys() const override {
    return threads / crewSize * keysPerCrew;
  }
  /// The block's partial results, and then those of each warp.
  int64_t getSharedBytes() const override {
    return (1 + warps) * rows * getPartialBytes();
  }
  void run(Term split, Term splits) override;

private:
  /// A thread's state is, for each row, the largest score, its crew's part of
  /// the sum, and a vector of features.
  static constexpr int64_t statePerRow = 3;

  Term findKey(Term tile, int64_t number) const;
  Term read(Value tensor, function_ref<Position(const LaneIndex &)> locate);
  /// Combines the values of all crews in the warp.
  Term reduceCrews(Term value, function_ref<Term(Term, Term)> combine);
  Term isNeeded(Term tile);
  /// This thread's keys, and then their values.
  Terms loadTile(Term tile);
  Terms takeTile(Term tile, ArrayRef<Term> loaded, Terms state);
  void mergeWarps(ArrayRef<Term> state);

  int64_t rows, crewSize, keysPerCrew;
  Terms queries;
};
} // namespace

FewRowsAttention::FewRowsAttention(GridContext context, exec::AttentionOp op)
    : AttentionBlock(context, op, /*warps=*/8),
      crewSize(static_cast<int64_t>(llvm::PowerOf2Ceil(llvm::divideCeilSigned(
          std::max<int64_t>({depth, features, 1}), perThread)))) {
  // A dynamic extent is most often 1 here.
  auto countUsual = [](ArrayRef<Term> extents) {
    int64_t count = 1;
    for (const Term &extent : extents)
      count *= std::max<int64_t>(extent.getConstant().value_or(1), 1);
    return count;
  };
  // Rows that share a block read their keys once, but take turns with them.
  // That pays once there are enough blocks to keep the GPU busy.
  int64_t usual = countUsual(rowExtents),
          most = std::clamp<int64_t>(2 * usual * countUsual(batchExtents) /
                                         b.chip.processors,
                                     1, maxRows);
  rows = llvm::divideCeilSigned(usual, llvm::divideCeilSigned(usual, most));
  keysPerCrew = rows == 1 ? 4 : 2;
}

Term FewRowsAttention::findKey(Term tile, int64_t number) const {
  return tile * getTileKeys() + number * (threads / crewSize) +
         elements.state.thread / crewSize;
}

/// This thread's elements of the last axis, with zeros past its end.
Term FewRowsAttention::read(Value tensor,
                            function_ref<Position(const LaneIndex &)> locate) {
  int64_t extent = getTensorType(tensor).getShape().back(),
          lanes = std::gcd(extent, perThread);
  Terms pieces;
  for (int64_t piece : llvm::seq(perThread / lanes)) {
    Term vector =
             elements.state.thread % crewSize * (perThread / lanes) + piece,
         isReal = b.constant(b.getI1Type(), 1);
    if (extent < crewSize * perThread) {
      isReal = vector < extent / lanes;
      vector = vector.min(extent / lanes - 1);
    }
    pieces.push_back(elements.withLanes(lanes, [&] {
      LaneIndex last = elements.indices.consecutive(
          elements.indices.uniform(vector) * lanes);
      return isReal.select(b.splat(elements.emit(tensor, locate(last)), lanes),
                           0);
    }));
  }
  return pieces.size() == 1 ? pieces.front() : b.concatenate(pieces);
}

Term FewRowsAttention::reduceCrews(Term value,
                                   function_ref<Term(Term, Term)> combine) {
  for (int64_t distance = crewSize; distance < warpSize; distance *= 2)
    value = combine(value, b.exchange(value, distance));
  return value;
}

/// Whether a row sees any of the warp's keys.
Term FewRowsAttention::isNeeded(Term tile) {
  Term any = b.constant(b.getI1Type(), 0);
  for (int64_t number : llvm::seq(keysPerCrew)) {
    Term key = findKey(tile, number);
    for (int64_t row : llvm::seq(rows))
      any = any |
            ((key < numKeys) & isVisible(b.index(row), key.min(numKeys - 1)));
  }
  return b.uniteBitsInWarp(any.to(b.getI32Type())) > 0;
}

FewRowsAttention::Terms FewRowsAttention::loadTile(Term tile) {
  Terms loaded;
  for (Value tensor : {op.getKey(), op.getValue()})
    for (int64_t number : llvm::seq(keysPerCrew))
      loaded.push_back(read(tensor, [&](const LaneIndex &last) {
        return locateKey(findKey(tile, number).min(numKeys - 1), last);
      }));
  return loaded;
}

FewRowsAttention::Terms
FewRowsAttention::takeTile(Term tile, ArrayRef<Term> loaded, Terms state) {
  Terms numbers = llvm::map_to_vector(
            llvm::seq(keysPerCrew),
            [&](int64_t number) { return findKey(tile, number); }),
        keys(loaded.take_front(keysPerCrew)),
        values(loaded.drop_front(keysPerCrew));
  SmallVector<Terms, 4> scores(rows);
  for (auto [number, key, value] : llvm::zip(numbers, keys, values)) {
    Term isLive = b.constant(b.getI1Type(), 0);
    for (auto [row, query] : llvm::enumerate(queries)) {
      Term product = b.zeros(b.getF32Type(), 1),
           own = b.index(static_cast<int64_t>(row)), isSeen = sees(own, number);
      for (int64_t lane : llvm::seq(perThread))
        product =
            b.getLanes(query, lane, 1).fma(b.getLanes(key, lane, 1), product);
      product = b.reduceThreads(product, crewSize,
                                [](Term lhs, Term rhs) { return lhs + rhs; });
      scores[row].push_back(computeScore(product, own, number, isSeen));
      isLive = isLive | isSeen;
    }
    // What no row sees may be infinite.
    value = isLive.select(value, 0);
  }

  for (int64_t row : llvm::seq(rows)) {
    MutableArrayRef<Term> own =
        MutableArrayRef(state).slice(row * statePerRow, statePerRow);
    Term largest = own[0];
    for (const Term &score : scores[row])
      largest = largest.max(score);
    largest =
        reduceCrews(largest, [](Term lhs, Term rhs) { return lhs.max(rhs); });
    Term reference = getReference(largest),
         decay = b.approximateExp(std::exchange(own[0], largest) - reference);
    own[1] = own[1] * decay;
    own[2] = own[2] * decay;
    for (auto [score, value] : llvm::zip(scores[row], values)) {
      Term share = b.approximateExp(score - reference) * getHeadroom();
      own[1] = own[1] + share;
      own[2] = b.multiplyAdd(value, share, own[2]);
    }
  }
  return state;
}

void FewRowsAttention::mergeWarps(ArrayRef<Term> state) {
  Type f32 = b.getF32Type();
  Term thread = elements.state.thread, lane = thread % warpSize;
  auto locate = [&](Term place, Term row) {
    return b.getSharedMemory() + (place * rows + row) * getPartialBytes();
  };
  auto add = [](Term lhs, Term rhs) { return lhs + rhs; };
  for (int64_t row : llvm::seq(rows)) {
    ArrayRef<Term> own = state.slice(row * statePerRow, statePerRow);
    Address partial = locate(thread / warpSize + 1, b.index(row));
    Term sum = reduceCrews(own[1], add), mixed = reduceCrews(own[2], add);
    b.ifElse(lane < 2, [&] {
      b.store(lane.equals(0).select(own[0], sum), f32, partial + lane * 4);
    });
    for (int64_t index : llvm::seq(perThread)) {
      Term feature = lane * perThread + index;
      b.ifElse(feature < features, [&] {
        b.store(b.getLanes(mixed, index, 1), f32, partial + (feature + 2) * 4);
      });
    }
  }
  b.syncThreads();
  elements.forEachShare(b.index(rows * features), threads, [&](Term number) {
    Term row = number / features, feature = number % features;
    Partial whole =
        merge(llvm::map_to_vector(llvm::seq(warps), [&](int64_t warp) {
          return loadPartial(locate(b.index(warp + 1), row), feature,
                             /*isFresh=*/false);
        }));
    Address partial = locate(b.index(0), row);
    b.store(whole.mixed, f32, partial + (feature + 2) * 4);
    b.ifElse(feature.equals(0), [&] {
      b.store(whole.largest, f32, partial);
      b.store(whole.sum, f32, partial + 4);
    });
  });
}

void FewRowsAttention::run(Term split, Term splits) {
  Type f32 = b.getF32Type();
  // The first tile is taken unasked, which saves waiting for its mask.
  Terms state, first = loadTile(split);
  queries.clear();
  for (int64_t row : llvm::seq(rows)) {
    queries.push_back(read(op.getQuery(), [&](const LaneIndex &last) {
      return locateRow(b.index(row), last);
    }));
    state.append(
        {b.constant(f32, -INFINITY), b.zeros(f32, 1), b.zeros(f32, perThread)});
  }
  state = takeTile(split, first, state);
  mergeWarps(b.loop(1, countTurns(split, splits), state,
                    [&](Term turn, ArrayRef<Term> running) {
                      b.forbidUnrolling();
                      Term tile = turn * splits + split;
                      return b.onlyIf(isNeeded(tile), running, [&] {
                        return takeTile(tile, loadTile(tile), Terms(running));
                      });
                    }));
}

std::unique_ptr<AttentionBlock>
quant_peft::createFewRowsAttention(GridContext context, exec::AttentionOp op) {
  return std::make_unique<FewRowsAttention>(context, op);
}
