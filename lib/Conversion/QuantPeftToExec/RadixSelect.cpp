//===- RadixSelect.cpp - Selection by histograms --------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// Each pass counts one more digit of the keys that start like the two that are
// sought. Those two are neighbours, so the keys that start like the lower, and
// then those that start like the higher, are one stretch of the sorted order.
//
//===----------------------------------------------------------------------===//

#include "TunedLowerings.h"
#include "quant-peft/Dialect/Exec/Exec.h"

using namespace mlir;
using namespace mlir::quant_peft;

using Terms = ScalarBuilder::Terms;

/// The counters of one digit stay in L1.
static constexpr int maxDigitBits = 11;
/// Large enough that clearing and adding up the counters does not matter.
static constexpr int64_t pieceSize = 1 << 17;

static Value countBins(TensorBuilder &b, Value bins, int64_t numBins) {
  int64_t size = getTensorType(bins).getDimSize(0);
  int64_t pieces = ShapedType::isDynamic(size)
                       ? size
                       : llvm::divideCeilSigned(size, pieceSize);
  Value counts = exec::HistogramOp::create(
      b, RankedTensorType::get({pieces, numBins}, b.getI32Type()), bins,
      pieceSize);
  Value zeros = b.fill(b.getShape(numBins), b.constant(b.getI64Type(), 0));
  return b
      .reduce(2, b.whole(counts), b.along(zeros, 1),
              [](ArrayRef<Term> x) -> SmallVector<Value> {
                return {x[1] + x[0].to(x[1].getType())};
              })
      .front();
}

/// The bins in which the two positions lie, and the count before the first.
static std::array<Term, 3> findBins(TensorBuilder &b, Value counts,
                                    std::array<Term, 2> positions) {
  Value found = b.generate(b.getShape({3}), {}, [&](ArrayRef<Term>) {
    Term which = b.loopIndex(0), zero = positions[0].like(0);
    Term position = which.equals(1).select(positions[1], positions[0]);
    Terms last =
        b.loop(0, getTensorType(counts).getDimSize(0), {zero, zero},
               [&](Term bin, ArrayRef<Term> state) -> Terms {
                 Term count = b.extract(counts, bin), total = state[0] + count;
                 Term gain = which.equals(2).select(count, 1);
                 return {total, state[1] + (total <= position).select(gain, 0)};
               });
    return last[1];
  });
  return {b.extract(found, b.index(0)), b.extract(found, b.index(1)),
          b.extract(found, b.index(2))};
}

std::array<Term, 2> quant_peft::selectByRadix(TensorBuilder &b,
                                              const PrunedTensor &tensor,
                                              std::array<Term, 2> positions) {
  Value values = b.flatten(tensor.values);
  Term zero = b.constant(b.getI32Type(), 0);
  std::array<Term, 2> prefixes = {zero, zero};
  int unused = tensor.countUnusedBits();
  for (int unknown = sortKeyBits; unknown > unused;) {
    bool isFirst = unknown == sortKeyBits;
    int bits = std::min(maxDigitBits, unknown - unused), digits = 1 << bits;
    Value bins = b.map(values, [&](ArrayRef<Term> x) {
      Term key = tensor.getSortKey(b, x[0]);
      Term prefix = key >> unknown,
           digit = (key >> (unknown - bits)) & (digits - 1);
      if (isFirst) {
        tensor.requireFinite(b, x[0]);
        return digit;
      }
      return prefix.equals(prefixes[0])
          .select(digit, prefix.equals(prefixes[1]).select(digit + digits, -1));
    });
    auto [low, high, before] = findBins(
        b, countBins(b, bins, isFirst ? digits : 2 * digits), positions);
    auto extend = [&](Term bin) {
      bin = bin.to(zero.getType());
      return ((bin < digits).select(prefixes[0], prefixes[1]) << bits) |
             (bin & (digits - 1));
    };
    prefixes = {extend(low), extend(high)};
    positions = {positions[0] - before, positions[1] - before};
    unknown -= bits;
  }
  return {prefixes[0] << unused, prefixes[1] << unused};
}
