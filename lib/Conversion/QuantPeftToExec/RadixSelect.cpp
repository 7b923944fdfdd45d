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
// The first digit is the costly one, since every key counts. So a large tensor
// is sampled for a narrow window that should hold both keys, and one pass
// counts within that. If the guess is wrong, the passes start from the top as
// usual.
//
//===----------------------------------------------------------------------===//

#include "TunedLowerings.h"
#include "quant-peft/Dialect/Exec/Exec.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;
using namespace mlir::quant_peft;

using Terms = ScalarBuilder::Terms;
using Pair = std::array<Term, 2>;

/// The counters of one digit stay in L1.
static constexpr int digitBits = 11;
static constexpr int64_t digits = 1 << digitBits;
/// A search scans the sums of so many counters, and then one run of them.
static constexpr int64_t runLength = 64;
static constexpr int64_t minElementsToSample = 1 << 20, maxSampleSize = 1 << 15;
/// The half-width of the window, in standard deviations of a sample's position.
static constexpr double windowDeviations = 4;

namespace {
/// What is known of the two keys.
struct Search {
  /// The keys without their last `unknown` bits.
  Pair prefixes;
  Term unknown;
  /// Among the keys that have those prefixes.
  Pair positions;
};

class RadixSelector {
public:
  /// `values` has rank 1.
  RadixSelector(TensorBuilder &builder, const PrunedTensor &tensor,
                Value values, int64_t pieceSize)
      : b(builder), tensor(tensor), values(values), pieceSize(pieceSize),
        word(b.getI32Type()), unused(tensor.countUnusedBits()) {}

  Search start(Pair positions) {
    Term zero = b.constant(word, 0);
    return {{zero, zero}, zero.like(sortKeyBits), positions};
  }
  Search searchWindow(Pair positions);
  /// Learns up to `bits` more, and returns the keys with 0 for the rest.
  Pair finish(Search search, int bits, bool checksFinite);

private:
  std::array<Term, 3> countAndFind(Pair positions, int64_t numBins,
                                   Term enabled, bool checksFinite,
                                   function_ref<Term(Term)> getBin);
  Pair guessWindow(Term position);

  TensorBuilder &b;
  const PrunedTensor &tensor;
  Value values;
  int64_t pieceSize;
  Type word;
  int unused;
};
} // namespace

/// Returns the bins in which the positions lie, and the count before the first.
/// Bin -1 is for all negative ones.
std::array<Term, 3>
RadixSelector::countAndFind(Pair positions, int64_t numBins, Term enabled,
                            bool checksFinite,
                            function_ref<Term(Term)> getBin) {
  Value bins = b.map(values, [&](ArrayRef<Term> x) {
    if (checksFinite)
      tensor.requireFinite(b, x[0], /*isSorted=*/true);
    return getBin(tensor.getSortKey(b, x[0]));
  });
  int64_t size = getTensorType(values).getDimSize(0), columns = numBins + 1;
  int64_t pieces = ShapedType::isDynamic(size)
                       ? size
                       : llvm::divideCeilSigned(size, pieceSize);
  Value counts = exec::HistogramOp::create(
      b, RankedTensorType::get({pieces, columns}, word), bins, enabled,
      pieceSize);
  Term zero = positions[0].like(0);
  auto sumAlong = [&](Value matrix, int64_t kept) {
    return b
        .reduce(2, b.whole(matrix),
                b.along(b.fill(b.getShape(matrix)[kept], zero), kept),
                [](ArrayRef<Term> x) -> SmallVector<Value> {
                  return {x[1] + x[0].to(x[1].getType())};
                })
        .front();
  };
  counts = sumAlong(counts, 1);
  Value runs = sumAlong(b.reshape(tensor::ExtractSliceOp::create(
                                      b, counts, b.getShape(1),
                                      b.getShape(numBins), b.getShape(1)),
                                  {numBins / runLength, runLength}),
                        0);

  Value found = b.generate(b.getShape({3}), {}, [&](ArrayRef<Term>) {
    Term which = b.loopIndex(0),
         position = which.equals(1).select(positions[1], positions[0]);
    // The state is the total so far, and the number and the sum of the counts
    // that end before the position.
    auto scan = [&](Value source, Term first, int64_t length, Term start) {
      return b.loop(0, length, {start, b.index(0), start},
                    [&](Term step, ArrayRef<Term> state) -> Terms {
                      Term total = state[0] + b.extract(source, first + step),
                           isBefore = total <= position;
                      return {total, state[1] + isBefore.to(b.getIndexType()),
                              isBefore.select(total, state[2])};
                    });
    };
    // The last run is always scanned, so that there is one.
    Term negative = b.extract(counts, b.index(0));
    Terms coarse = scan(runs, b.index(0), numBins / runLength - 1, negative);
    Term first = coarse[1] * runLength + 1;
    Terms fine = scan(counts, first, runLength, coarse[2]);
    return (negative <= position)
        .select(which.equals(2).select(fine[2],
                                       (first + fine[1]).to(zero.getType())),
                0);
  });
  auto read = [&](int64_t index) { return b.extract(found, b.index(index)); };
  return {read(0).to(word) - 1, read(1).to(word) - 1, read(2)};
}

Pair RadixSelector::finish(Search search, int bits, bool checksFinite) {
  auto &[prefixes, unknown, positions] = search;
  for (int learned = 0; learned < std::min(bits, sortKeyBits - unused);
       learned += digitBits) {
    Term rest = (unknown - digitBits).max(unused), gained = unknown - rest,
         mask = (rest.like(1) << gained) - 1;
    auto [low, high, before] = countAndFind(
        positions, 2 * digits, gained > 0, std::exchange(checksFinite, false),
        [&](Term key) {
          Term prefix = key >> unknown, digit = (key >> rest) & mask;
          return prefix.equals(prefixes[0])
              .select(
                  digit,
                  prefix.equals(prefixes[1]).select(digit + digits, INT32_MAX));
        });
    auto extend = [&](Term bin, Term old) {
      return (gained > 0)
          .select(((bin < digits).select(prefixes[0], prefixes[1]) << gained) |
                      (bin & mask),
                  old);
    };
    search = {{extend(low, prefixes[0]), extend(high, prefixes[1])},
              rest,
              {positions[0] - before, positions[1] - before}};
  }
  return {prefixes[0] << unknown, prefixes[1] << unknown};
}

/// The lowest and the highest key of the window.
Pair RadixSelector::guessWindow(Term position) {
  OpFoldResult extent = b.getShape(values).front();
  Term count = b.term(extent), size = count.divideCeil(64).min(maxSampleSize),
       stride = count / size.max(1);
  // Even steps could keep to a few columns of a matrix.
  Value sample = b.generate(
      b.toExtent(size, isa<Attribute>(extent)), {}, [&](ArrayRef<Term>) {
        constexpr int64_t goldenRatio = 0x9E3779B9;
        Term step = b.loopIndex(0),
             fraction = (step * goldenRatio) & UINT32_MAX;
        return b.extract(
            values, step * stride + ((fraction * stride.min(INT32_MAX)) >> 32));
      });

  Type real = b.getF64Type();
  Term share = position.to(real) / count.max(1).to(real),
       middle = share * size.to(real);
  Term reach = (middle * (-share + 1).abs()).abs().apply<math::SqrtOp>() *
                   windowDeviations +
               2;
  RadixSelector sampled(b, tensor, sample, pieceSize);
  auto findKey = [&](Term place) {
    place =
        place.to(position.getType()).clamp(0, size.to(position.getType()) - 1);
    return sampled
        .finish(sampled.start({place, place}), 2 * digitBits,
                /*checksFinite=*/false)
        .front();
  };
  constexpr int32_t unlearned = (1 << (sortKeyBits - 2 * digitBits)) - 1;
  return {findKey(middle - reach), findKey(middle + reach) | unlearned};
}

Search RadixSelector::searchWindow(Pair positions) {
  auto [lowest, highest] = guessWindow(positions[0]);
  // One bin is spare, since the window need not start at a bin's edge.
  Term width = (highest - lowest).max(1) / (digits - 1);
  Term unknown = (-width.apply<math::CountLeadingZerosOp>() + 32).max(unused);
  Term first = lowest >> unknown;
  auto [low, high, before] = countAndFind(
      positions, digits, b.constant(b.getI1Type(), 1), /*checksFinite=*/true,
      [&](Term key) { return (key >> unknown) - first; });
  Term isInside = (low >= 0) & (high < digits),
       skipped = isInside.select(before, 0);
  return {{isInside.select(first + low, 0), isInside.select(first + high, 0)},
          isInside.select(unknown, sortKeyBits),
          {positions[0] - skipped, positions[1] - skipped}};
}

Pair quant_peft::selectByRadix(TensorBuilder &b, const PrunedTensor &tensor,
                               Pair positions, int64_t pieceSize) {
  Value values = b.flatten(tensor.values);
  RadixSelector selector(b, tensor, values, pieceSize);
  int64_t size = getTensorType(values).getDimSize(0);
  if (ShapedType::isStatic(size) && size < minElementsToSample)
    return selector.finish(selector.start(positions), sortKeyBits,
                           /*checksFinite=*/true);
  return selector.finish(selector.searchWindow(positions), sortKeyBits,
                         /*checksFinite=*/false);
}
