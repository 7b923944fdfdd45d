//===- SlabMultiplier.cpp - A matmul's work on tensor cores ---------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "SlabMultiplier.h"
#include "FragmentDecoder.h"

using namespace mlir;
using namespace mlir::quant_peft;
using exec::FragmentsAttr;
using Terms = KernelBuilder::Terms;

static constexpr int64_t tilesPerSlab =
    FragmentsAttr::slabSlots / FragmentsAttr::tileSlots;

SlabMultiplier::SlabMultiplier(CudaBuilder &builder, FragmentsAttr layout,
                               Type type, int64_t parts, const MatmulTile &tile,
                               Term lane)
    : b(builder), tile(tile), layout(layout), cores(b, type), lane(lane),
      takesBytes(type.isInteger(8)), parts(parts), sumsPerPanel(tile.rows / 2),
      tilesPerSegment(layout.getSlotsPerSegment() / FragmentsAttr::tileSlots) {}

Terms SlabMultiplier::getZeros() const {
  return Terms(tile.panels * sumsPerPanel, b.zeros(b.getF32Type(), 1));
}

SlabMultiplier::Factors SlabMultiplier::loadFactors(Address scales) {
  SchemeAttr scheme = layout.getScheme();
  int64_t pairBytes = 2 * exec::getElementBytes(scheme.getScaleType());
  Term pair = b.load(scheme.getScaleType(), 2, scales + lane / 4 * pairBytes,
                     pairBytes);
  Factors factors = {b.getLanes(pair, 0, 1), b.getLanes(pair, 1, 1)};
  if (scheme.dividesByScale())
    for (Term &factor : factors)
      factor = b.approximateReciprocal(factor);
  return factors;
}

Address SlabMultiplier::locateScales(const Stretch &stretch, int64_t panel,
                                     int64_t firstTile) {
  return stretch.scales +
         (panel * layout.getRecordBytes() +
          firstTile * FragmentsAttr::tileSlots / layout.getSlotsPerScale() *
              layout.getScaleBytes());
}

/// Null if the scales apply at the end.
SlabMultiplier::Factors
SlabMultiplier::loadSegmentFactors(const Stretch &stretch, int64_t panel,
                                   int64_t firstTile, int64_t term) {
  if (layout.hasScalesAtEnd())
    return {};
  int64_t part = layout.getScheme().hasMinimum() ? term : 0;
  Factors factors = loadFactors(locateScales(stretch, panel, firstTile) +
                                part * layout.getScalePartBytes());
  if (!layout.getScheme().hasBlockScales())
    return factors;
  int64_t slot = firstTile * FragmentsAttr::tileSlots;
  Address string =
      stretch.record + panel * layout.getRecordBytes() + lane / 4 +
      layout.getMultipliersOffset(
          stretch.firstHalf + slot / FragmentsAttr::halfSlots, part);
  for (int64_t side : {0, 1})
    factors[side] =
        factors[side] * FragmentDecoder(b, layout).loadMultiplier(
                            string, b.index(layout.getMultiplierPlace(
                                        side * FragmentsAttr::strings, slot)));
  return factors;
}

/// Null if the scheme has none.
SlabMultiplier::Factors SlabMultiplier::loadZeroPoints(const Stretch &stretch,
                                                       int64_t panel,
                                                       int64_t firstTile) {
  if (!layout.getScheme().hasZeroPoint())
    return {};
  return loadFactors(locateScales(stretch, panel, firstTile) +
                     layout.getScalePartBytes());
}

SmallVector<Fragment, 0>
SlabMultiplier::decodeSegment(TensorCores::Record &record,
                              const Stretch &stretch, int64_t panel,
                              int64_t firstTile, int64_t term) {
  Factors zeroPoints = loadZeroPoints(stretch, panel, firstTile);
  return llvm::map_to_vector<0>(
      llvm::seq(firstTile, firstTile + tilesPerSegment),
      [&](int64_t depthTile) {
        return takesBytes ? record.decodeBytes(depthTile, term, zeroPoints)
                          : record.decode(depthTile, term, zeroPoints);
      });
}

SmallVector<std::pair<int64_t, int64_t>>
SlabMultiplier::listTerms(const Stretch &stretch) {
  SmallVector<std::pair<int64_t, int64_t>> terms;
  for (int64_t first = 0; first < stretch.tiles; first += tilesPerSegment)
    for (int64_t term : llvm::seq(cores.countTerms(layout.getScheme())))
      terms.emplace_back(first, term);
  return terms;
}

/// Tensor cores truncate as they add, so even unscaled sums move out of them
/// after every slab.
void SlabMultiplier::accumulate(MutableArrayRef<Term> sums,
                                ArrayRef<Term> products,
                                const Factors &factors) {
  for (auto [index, sum, product] : llvm::enumerate(sums, products))
    sum = factors[0] ? product.fma(factors[index / 2 % 2], sum) : sum + product;
}

Fragment SlabMultiplier::multiplyFloats(SharedRows &rows, int64_t firstRow,
                                        int64_t firstTile,
                                        ArrayRef<Fragment> weights) {
  Fragment products(4, b.zeros(b.getF32Type(), 1));
  // The smallest part first, which truncation would lose otherwise.
  for (int64_t part : llvm::reverse(llvm::seq(parts)))
    for (int64_t offset : llvm::seq(tilesPerSegment))
      products = cores.multiply(
          weights[offset],
          rows.getOperand(cores, lane, firstRow, part, firstTile + offset),
          products);
  return products;
}

/// An instruction takes a block of activations, which is two tiles. A segment
/// of one tile leaves the other as zeros.
Fragment SlabMultiplier::multiplyBytes(SharedRows &rows, int64_t firstRow,
                                       int64_t firstTile,
                                       ArrayRef<Fragment> weights) {
  std::array steps = {rows.loadSteps(firstRow, lane % 4 * 2),
                      rows.loadSteps(firstRow, lane % 4 * 2 + 1)};
  Fragment products(4);
  for (int64_t first = firstTile; first < firstTile + tilesPerSegment;
       first += 2) {
    Fragment codes(4, b.zeros(b.getI32Type(), 1));
    for (int64_t own :
         llvm::seq(first, std::min(first + 2, firstTile + tilesPerSegment)))
      llvm::copy(weights[own - firstTile], codes.begin() + own % 2 * 2);
    Fragment sums = cores.multiplyBytes(
        codes, rows.getOperand(cores, lane, firstRow, /*part=*/0, first / 2));
    for (auto [index, product, sum] : llvm::enumerate(products, sums)) {
      Term step = b.getLanes(steps[index % 2], first / 2, 1);
      product = product ? sum.fma(step, product) : sum * step;
    }
  }
  return products;
}

void SlabMultiplier::load(SharedRows &rows) {
  for (int64_t depthTile :
       llvm::seq(takesBytes ? tilesPerSlab / 2 : tilesPerSlab))
    (void)rows.getOperand(cores, lane, /*firstRow=*/0, /*part=*/0, depthTile);
}

Terms SlabMultiplier::multiplyInWarps(const Stretch &stretch,
                                      ArrayRef<Term> sums) {
  SmallVector<TensorCores::Record, 2> records;
  for (int64_t panel : llvm::seq(tile.panels))
    records.emplace_back(cores, layout,
                         stretch.codes + panel * layout.getRecordBytes(), lane);

  Terms next(sums);
  for (auto [first, term] : listTerms(stretch)) {
    SmallVector<SmallVector<Fragment, 0>> weights;
    SmallVector<Factors, 2> factors;
    for (int64_t panel : llvm::seq(tile.panels)) {
      weights.push_back(
          decodeSegment(records[panel], stretch, panel, first, term));
      factors.push_back(loadSegmentFactors(stretch, panel, first, term));
    }
    for (int64_t row = 0; row < tile.rows; row += SharedRows::tileRows) {
      for (int64_t panel : llvm::seq(tile.panels)) {
        Fragment products =
            takesBytes
                ? multiplyBytes(stretch.rows, row, first, weights[panel])
                : multiplyFloats(stretch.rows, row, first, weights[panel]);
        accumulate(
            MutableArrayRef(next).slice(panel * sumsPerPanel + row / 2, 4),
            products, factors[panel]);
      }
    }
  }
  return next;
}

Terms SlabMultiplier::multiplyInWarpGroups(const Stretch &stretch,
                                           ArrayRef<Term> sums) {
  Term rows = cores.describe(stretch.rows.getStart());
  Terms next(sums);
  for (int64_t panel : llvm::seq(tile.panels)) {
    TensorCores::Record record(
        cores, layout, stretch.codes + panel * layout.getRecordBytes(), lane);
    for (auto [first, term] : listTerms(stretch)) {
      SmallVector<Fragment, 0> weights =
          decodeSegment(record, stretch, panel, first, term);
      SmallVector<std::pair<Fragment, Term>, 0> products;
      for (int64_t part : llvm::reverse(llvm::seq(parts)))
        for (int64_t depthTile : llvm::seq(first, first + tilesPerSegment))
          products.emplace_back(weights[depthTile - first],
                                rows +
                                    stretch.rows.locateTile(part, depthTile));
      Fragment product = cores.multiplyInWarpGroup(products, tile.rows, turns);
      // Any earlier, their reciprocals would delay the products.
      Factors factors = loadSegmentFactors(stretch, panel, first, term);
      accumulate(
          MutableArrayRef(next).slice(panel * sumsPerPanel, sumsPerPanel),
          product, factors);
    }
  }
  return next;
}

/// Given all the segments of many rows at once, ptxas starts on more of them
/// than it has registers for. So those come half a slab at a time. Multipliers
/// take registers too.
Terms SlabMultiplier::multiply(SharedRows &rows, Address record,
                               ArrayRef<Term> sums) {
  int64_t manyRows = layout.getScheme().hasBlockScales() ? 32 : 64,
          stretches = tile.rows >= manyRows && tilesPerSegment < tilesPerSlab &&
                              !takesBytes
                          ? 2
                          : 1,
          tiles = tilesPerSlab / stretches;
  return b.loop(0, stretches, sums, [&](Term half, ArrayRef<Term> running) {
    if (stretches > 1)
      b.forbidUnrolling();
    int64_t scales =
        tiles * FragmentsAttr::tileSlots / layout.getSlotsPerScale();
    SharedRows later = rows.skipHalves(half);
    Stretch stretch{stretches > 1 ? later : rows,
                    record,
                    record + half * (layout.getCodeBytes() / 2),
                    record + layout.getCodeBytes() +
                        half * (scales * layout.getScaleBytes()),
                    half,
                    tiles};
    return tile.usesWarpGroups() ? multiplyInWarpGroups(stretch, running)
                                 : multiplyInWarps(stretch, running);
  });
}

Terms SlabMultiplier::scaleOnce(ArrayRef<Term> sums,
                                function_ref<Address(int64_t)> findScales) {
  Terms scaled;
  for (int64_t panel : llvm::seq(tile.panels)) {
    Factors factors = loadFactors(findScales(panel));
    for (int64_t index : llvm::seq(sumsPerPanel))
      scaled.push_back(sums[scaled.size()] * factors[index / 2 % 2]);
  }
  return scaled;
}
