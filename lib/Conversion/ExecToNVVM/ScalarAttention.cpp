//===- ScalarAttention.cpp - Attention in f32 -----------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// A warp has a few rows. For the scores each of its threads takes a key, and
// for the mixing every 32nd feature.
//
//===----------------------------------------------------------------------===//

#include "AttentionBlock.h"

using namespace mlir;
using namespace mlir::quant_peft;

namespace {
class ScalarAttention : public AttentionBlock {
public:
  ScalarAttention(GridContext context, exec::AttentionOp op);

  int64_t getRows() const override { return warps * rowsPerWarp; }
  int64_t getTileKeys() const override { return warpSize; }
  int64_t getSharedBytes() const override {
    return getSharesOffset() + getRows() * warpSize * 4;
  }
  void run(Term split, Term splits) override;

private:
  /// Shared memory has the flags, queries, keys, values and shares, all in f32.
  int64_t getKeysOffset() const { return flagBytes + getRows() * depthPitch; }
  int64_t getValuesOffset() const {
    return getKeysOffset() + warpSize * depthPitch;
  }
  int64_t getValuePitch() const { return featuresPerThread * warpSize * 4; }
  int64_t getSharesOffset() const {
    return getValuesOffset() + warpSize * getValuePitch();
  }

  /// A thread's state is, for each row, the largest score, its own part of the
  /// sum, and its features.
  int64_t getStatePerRow() const { return 2 + featuresPerThread; }

  Terms multiplyKeys();
  Terms mixValues(ArrayRef<Term> state);
  Terms takeTile(Term key, ArrayRef<Term> isSeen, ArrayRef<Term> state);

  Type f32;
  int64_t depthVectors, depthPitch, featuresPerThread, rowsPerWarp;
  Address shared;
  Term lane, ownRow;
};
} // namespace

ScalarAttention::ScalarAttention(GridContext context, exec::AttentionOp op)
    : AttentionBlock(context, op), f32(b.getF32Type()),
      depthVectors(llvm::divideCeilSigned<int64_t>(depth, 4)),
      // With an odd number of vectors, the keys start in different banks.
      depthPitch((depthVectors | 1) * vectorBytes),
      featuresPerThread(llvm::divideCeilSigned(features, warpSize)) {
  constexpr int64_t maxRowsPerWarp = 8, maxSums = 32;
  rowsPerWarp = std::min({llvm::divideCeilSigned(estimate(numRows), warps),
                          maxRowsPerWarp, maxSums / featuresPerThread});
}

ScalarAttention::Terms ScalarAttention::multiplyKeys() {
  return b.loop(
      0, depthVectors, Terms(rowsPerWarp, b.zeros(f32, 1)),
      [&](Term vector, ArrayRef<Term> sums) {
        auto load = [&](int64_t start, Term row) {
          return b.load(f32, 4,
                        shared + start +
                            (row * depthPitch + vector * vectorBytes),
                        vectorBytes);
        };
        Term key = load(getKeysOffset(), lane);
        Terms next(sums);
        for (auto [row, sum] : llvm::enumerate(next)) {
          Term query = load(flagBytes, ownRow + row);
          for (int64_t index : llvm::seq(4))
            sum =
                b.getLanes(query, index, 1).fma(b.getLanes(key, index, 1), sum);
        }
        return next;
      });
}

ScalarAttention::Terms ScalarAttention::mixValues(ArrayRef<Term> state) {
  return b.loop(
      0, warpSize / 4, state, [&](Term group, ArrayRef<Term> running) {
        Terms next(running), shares;
        for (int64_t row : llvm::seq(rowsPerWarp))
          shares.push_back(
              b.load(f32, 4,
                     shared + getSharesOffset() +
                         ((ownRow + row) * warpSize + group * 4) * 4,
                     vectorBytes));
        for (int64_t key : llvm::seq(4)) {
          for (int64_t feature : llvm::seq(featuresPerThread)) {
            Term value = b.load(f32, 1,
                                shared + getValuesOffset() +
                                    ((group * 4 + key) * getValuePitch() +
                                     (lane + feature * warpSize) * 4));
            for (int64_t row : llvm::seq(rowsPerWarp)) {
              Term &sum = next[row * getStatePerRow() + 2 + feature];
              sum = b.getLanes(shares[row], key, 1).fma(value, sum);
            }
          }
        }
        return next;
      });
}

ScalarAttention::Terms ScalarAttention::takeTile(Term key,
                                                 ArrayRef<Term> isSeen,
                                                 ArrayRef<Term> state) {
  Terms products = multiplyKeys(), next(state);
  for (int64_t row : llvm::seq(rowsPerWarp)) {
    MutableArrayRef<Term> own =
        MutableArrayRef(next).slice(row * getStatePerRow(), getStatePerRow());
    Term score = computeScore(products[row], ownRow + row, key, isSeen[row]),
         largest = own[0].max(b.reduceThreads(
             score, warpSize, [](Term lhs, Term rhs) { return lhs.max(rhs); })),
         reference = getReference(largest),
         share = b.approximateExp(score - reference) * getHeadroom(),
         decay = b.approximateExp(own[0] - reference);
    own[0] = largest;
    for (Term &sum : own.drop_front())
      sum = sum * decay;
    own[1] = own[1] + share;
    b.store(share, f32,
            shared + getSharesOffset() +
                ((ownRow + row) * warpSize + lane) * 4);
  }
  b.syncWarp();
  return mixValues(next);
}

void ScalarAttention::run(Term split, Term splits) {
  shared = b.getSharedMemory();
  lane = elements.state.thread % warpSize;
  ownRow = elements.state.thread / warpSize * rowsPerWarp;
  Term always = b.constant(b.getI1Type(), 1),
       one = b.constant(b.getI32Type(), 1);
  copyTile(
      op.getQuery(), getRows(), depthVectors * 4, f32, shared + flagBytes,
      depthPitch,
      [&](Term row, const LaneIndex &last) { return locateRow(row, last); },
      [&](Term) { return always; });

  Terms state(rowsPerWarp * getStatePerRow(), b.zeros(f32, 1));
  for (int64_t row : llvm::seq(rowsPerWarp))
    state[row * getStatePerRow()] = b.constant(f32, -INFINITY);
  state = b.loop(
      0, countTurns(split, splits), state,
      [&](Term turn, ArrayRef<Term> running) {
        Term firstKey = (turn * splits + split) * warpSize,
             isNeeded = always ^ 1;
        Terms isSeen;
        for (int64_t row : llvm::seq(rowsPerWarp))
          isNeeded = isNeeded |
                     isSeen.emplace_back(sees(ownRow + row, firstKey + lane));
        Term live =
            uniteBits(isNeeded.select(one << lane.to(one.getType()), 0), turn);
        return b.onlyIf(live.equals(0) ^ 1, running, [&] {
          auto locate = [&](Term key, const LaneIndex &last) {
            return locateKey(firstKey + key, last);
          };
          auto isLive = [&](Term key) {
            return (live >> key.to(one.getType()) & 1) > 0;
          };
          copyTile(op.getKey(), warpSize, depthVectors * 4, f32,
                   shared + getKeysOffset(), depthPitch, locate, isLive);
          copyTile(op.getValue(), warpSize, getValuePitch() / 4, f32,
                   shared + getValuesOffset(), getValuePitch(), locate, isLive);
          b.syncThreads();
          return takeTile(firstKey + lane, isSeen, running);
        });
      });

  b.syncThreads();
  for (int64_t row : llvm::seq(rowsPerWarp)) {
    ArrayRef<Term> own =
        ArrayRef(state).slice(row * getStatePerRow(), getStatePerRow());
    Address partial = shared + (ownRow + row) * getPartialBytes();
    Term sum = b.reduceThreads(own[1], warpSize,
                               [](Term lhs, Term rhs) { return lhs + rhs; });
    b.ifElse(lane < 2, [&] {
      b.store(lane.equals(0).select(own[0], sum), f32, partial + lane * 4);
    });
    for (int64_t index : llvm::seq(featuresPerThread)) {
      Term feature = lane + index * warpSize;
      b.ifElse(feature < features, [&] {
        b.store(own[2 + index], f32, partial + (feature + 2) * 4);
      });
    }
  }
}

std::unique_ptr<AttentionBlock>
quant_peft::createScalarAttention(GridContext context, exec::AttentionOp op) {
  return std::make_unique<ScalarAttention>(context, op);
}
