//===- TensorAttention.cpp - Attention in 16 bits -------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// A warp has 16 rows. Their scores come out of `mma` in the layout that its A
// operand has, so they stay in registers for the mixing. Shares are split into
// two 16-bit terms for that, or three if the result is an f32. So are queries,
// keys and values that are wider than the tensor cores' type.
//
//===----------------------------------------------------------------------===//

#include "AttentionBlock.h"
#include "TensorCores.h"

using namespace mlir;
using namespace mlir::quant_peft;

static constexpr int64_t side = 16, tileKeys = 32;
/// Groups of 8 keys in a tile. A thread has two keys of each, in two rows.
static constexpr int64_t keyGroups = tileKeys / 8;

namespace {
class TensorAttention : public AttentionBlock {
public:
  TensorAttention(GridContext context, exec::AttentionOp op, Type type)
      : AttentionBlock(context, op), type(type), f32(b.getF32Type()),
        cores(b, type), depthTiles(llvm::divideCeilSigned(depth, side)),
        featureTiles(llvm::divideCeilSigned(features, side)),
        queryTerms(cores.countTerms(op.getQuery())),
        keyTerms(cores.countTerms(op.getKey())),
        valueTerms(cores.countTerms(op.getValue())),
        shareTerms(type.isBF16() &&
                           getElementTypeOrSelf(op->getResult(0)).isF32()
                       ? 3
                       : 2) {}

  int64_t getRows() const override { return warps * side; }
  int64_t getTileKeys() const override { return tileKeys; }
  int64_t getSharedBytes() const override {
    return getValuesOffset() + valueTerms * tileKeys * getPitch(featureTiles);
  }
  void run(Term split, Term splits) override;

private:
  /// In f16, small shares would be subnormal, and no sum can overflow.
  float getShareScale() const { return type.isF16() ? 0x1p14f : getHeadroom(); }
  /// With an odd number of 16-byte pieces, rows start in different banks.
  static int64_t getPitch(int64_t tiles) {
    return (tiles * 2 + 1) * vectorBytes;
  }
  /// Shared memory has the flags, queries, keys and values.
  int64_t getKeysOffset() const {
    return flagBytes + queryTerms * getRows() * getPitch(depthTiles);
  }
  int64_t getValuesOffset() const {
    return getKeysOffset() + keyTerms * tileKeys * getPitch(depthTiles);
  }

  /// Of the score at `index` among a thread's.
  Term getRow(int64_t index) const { return ownRow + index / 2 % 2 * 8; }
  Term getKeyInTile(int64_t index) const {
    return lane % 4 * 2 + (index / 4 * 8 + index % 2);
  }
  /// The four matrices of 16 rows from `firstRow` on, by 16 columns.
  Fragment loadSquare(int64_t offset, int64_t pitch, Term firstRow,
                      Term::Operand tile, bool transposes);

  Terms multiplyKeys();
  /// The state is the largest score of each of a thread's two rows, its parts
  /// of their sums, and then fragments of features.
  Terms takeTile(Term firstKey, Term seen, Terms state);

  Type type, f32;
  TensorCores cores;
  int64_t depthTiles, featureTiles, queryTerms, keyTerms, valueTerms,
      shareTerms;
  Address shared;
  Term lane, warpRow, ownRow;
};
} // namespace

Fragment TensorAttention::loadSquare(int64_t offset, int64_t pitch,
                                     Term firstRow, Term::Operand tile,
                                     bool transposes) {
  return cores.loadMatrices(
      shared + offset +
          ((firstRow + lane % side) * pitch +
           (b.asIndex(tile) * 2 + lane / side) * vectorBytes),
      transposes);
}

TensorAttention::Terms TensorAttention::multiplyKeys() {
  return b.loop(
      0, depthTiles, Terms(keyGroups * 4, b.zeros(f32, 1)),
      [&](Term tile, ArrayRef<Term> sums) {
        // The sums of many features leave no registers for loading ahead.
        if (featureTiles > 8)
          b.forbidUnrolling();
        auto queries =
            llvm::map_to_vector<3>(llvm::seq(queryTerms), [&](int64_t term) {
              return loadSquare(flagBytes, getPitch(depthTiles),
                                warpRow + term * getRows(), tile,
                                /*transposes=*/false);
            });
        Terms next;
        for (int64_t first = 0; first < tileKeys; first += side) {
          std::array<SmallVector<Fragment, 3>, 2> keys;
          for (int64_t term : llvm::seq(keyTerms)) {
            Fragment both = loadSquare(getKeysOffset(), getPitch(depthTiles),
                                       b.index(term * tileKeys + first), tile,
                                       /*transposes=*/false);
            for (int64_t half : {0, 1})
              keys[half].push_back({both[half], both[half + 2]});
          }
          for (ArrayRef<Fragment> half : keys)
            next.append(
                cores.multiplyTerms(queries, half, sums.slice(next.size(), 4)));
        }
        return next;
      });
}

TensorAttention::Terms TensorAttention::takeTile(Term firstKey, Term seen,
                                                 Terms state) {
  Terms scores = multiplyKeys();
  std::array<Term, 2> largest = {state[0], state[1]}, references, decays;
  for (int64_t index : llvm::seq(keyGroups * 4)) {
    scores[index] =
        computeScore(scores[index], getRow(index),
                     firstKey + getKeyInTile(index), (seen & (1 << index)) > 0);
    largest[index / 2 % 2] = largest[index / 2 % 2].max(scores[index]);
  }
  for (int64_t row : {0, 1}) {
    largest[row] = b.reduceThreads(
        largest[row], 4, [](Term lhs, Term rhs) { return lhs.max(rhs); });
    references[row] = getReference(largest[row]);
    decays[row] = b.approximateExp(std::exchange(state[row], largest[row]) -
                                   references[row]);
    state[2 + row] = state[2 + row] * decays[row];
  }
  MutableArrayRef<Term> sums = MutableArrayRef(state).drop_front(4);
  for (auto [index, sum] : llvm::enumerate(sums))
    sum = sum * decays[index / 2 % 2];

  for (int64_t first = 0; first < tileKeys; first += side) {
    SmallVector<Fragment, 3> shares(shareTerms);
    for (int64_t pair : llvm::seq(4)) {
      auto getShare = [&](int64_t index) {
        Term share = b.approximateExp(scores[first / 2 + pair * 2 + index] -
                                      references[pair % 2]) *
                     getShareScale();
        state[2 + pair % 2] = state[2 + pair % 2] + share;
        return share;
      };
      Term low = getShare(0), high = getShare(1);
      for (auto [part, registers] :
           llvm::zip(cores.splitPair(low, high, shareTerms), shares))
        registers.push_back(part);
    }
    for (int64_t tile : llvm::seq(featureTiles)) {

      std::array<SmallVector<Fragment, 3>, 2> values;
      for (int64_t term : llvm::seq(valueTerms)) {
        Fragment both = loadSquare(getValuesOffset(), getPitch(featureTiles),
                                   b.index(term * tileKeys + first), tile,
                                   /*transposes=*/true);
        for (int64_t half : {0, 1})
          values[half].push_back({both[half * 2], both[half * 2 + 1]});
      }
      for (int64_t half : {0, 1}) {
        MutableArrayRef<Term> own = sums.slice((tile * 2 + half) * 4, 4);
        // A result of 16 bits cannot tell that tensor cores truncate its sums.
        if (valueTerms == 1 && !getElementTypeOrSelf(op->getResult(0)).isF32())
          for (const Fragment &term : llvm::reverse(shares))
            llvm::copy(cores.multiply(term, values[half].front(), own),
                       own.begin());
        else
          llvm::copy(cores.multiplyTerms(shares, values[half], own),
                     own.begin());
      }
    }
  }
  return state;
}

void TensorAttention::run(Term split, Term splits) {
  shared = b.getSharedMemory();
  lane = elements.state.thread % warpSize;
  warpRow = elements.state.thread / warpSize * side;
  ownRow = warpRow + lane / 4;
  Term none = b.constant(b.getI32Type(), 0);
  copyTile(
      op.getQuery(), getRows(), depthTiles * side, type, shared + flagBytes,
      getPitch(depthTiles),
      [&](Term row, const LaneIndex &last) { return locateRow(row, last); },
      [&](Term) { return b.constant(b.getI1Type(), 1); });

  Terms state(4 + featureTiles * 8, b.zeros(f32, 1));
  state[0] = state[1] = b.constant(f32, -INFINITY);
  state = b.loop(
      0, countTurns(split, splits), state,
      [&](Term turn, ArrayRef<Term> running) {
        // A bit for each of this thread's scores, and one for each key of the
        // tile.
        Term firstKey = (turn * splits + split) * tileKeys, seen = none,
             needed = none;
        for (int64_t index : llvm::seq(keyGroups * 4)) {
          Term isSeen = sees(getRow(index), firstKey + getKeyInTile(index))
                            .to(none.getType());
          seen = seen | isSeen << index;
          needed = needed | isSeen << getKeyInTile(index).to(none.getType());
        }
        Term live = uniteBits(needed, turn);
        return b.onlyIf(live.equals(0) ^ 1, running, [&] {
          auto locate = [&](Term key, const LaneIndex &last) {
            return locateKey(firstKey + key, last);
          };
          auto isLive = [&](Term key) {
            return (live >> key.to(none.getType()) & 1) > 0;
          };
          copyTile(op.getKey(), tileKeys, depthTiles * side, type,
                   shared + getKeysOffset(), getPitch(depthTiles), locate,
                   isLive);
          copyTile(op.getValue(), tileKeys, featureTiles * side, type,
                   shared + getValuesOffset(), getPitch(featureTiles), locate,
                   isLive);
          b.syncThreads();
          return takeTile(firstKey, seen, Terms(running));
        });
      });

  b.syncThreads();
  auto getPartial = [&](int64_t index) {
    return shared + getRow(index) * getPartialBytes();
  };
  for (int64_t row : {0, 1}) {
    Term sum = b.reduceThreads(state[2 + row], 4, [](Term lhs, Term rhs) {
      return lhs + rhs;
    }) * (getHeadroom() / getShareScale());
    b.ifElse(lane % 4 < 2, [&] {
      b.store((lane % 4).equals(0).select(state[row], sum), f32,
              getPartial(row * 2) + lane % 4 * 4);
    });
  }
  for (int64_t index : llvm::seq(featureTiles * 8)) {
    Term feature = getKeyInTile(index);
    b.ifElse(feature < features, [&] {
      b.store(state[4 + index] * (getHeadroom() / getShareScale()), f32,
              getPartial(index) + (feature + 2) * 4);
    });
  }
}

std::unique_ptr<AttentionBlock>
quant_peft::createTensorAttention(GridContext context, exec::AttentionOp op) {
  if (TensorCores::findNarrowType(op.getKey()).isF32() ||
      TensorCores::findNarrowType(op.getValue()).isF32())
    return nullptr;
  Type type =
      TensorCores::chooseType({op.getQuery(), op.getKey(), op.getValue()});
  auto block = std::make_unique<TensorAttention>(context, op, type);
  return estimate(block->numRows) >= side &&
                 block->getSharedBytes() <= context.b.chip.sharedBytes
             ? std::move(block)
             : nullptr;
}
