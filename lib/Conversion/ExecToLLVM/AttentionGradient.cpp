//===- AttentionGradient.cpp - The gradient of attention ------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// Both kernels compute the scores again, tile by tile. The first has a lane for
// each row, and the second one for each key, so no two work items add to the
// same gradient.
//
//===----------------------------------------------------------------------===//

#include "ManyRows.h"

#include "quant-peft/Codegen/Emitters/ShareScale.h"

#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;
using namespace mlir::quant_peft;
using exec::QueryGradientOp;

/// Stores the lanes of `values` that fall before the column `end`.
static void storeColumns(CpuBuilder &b, CpuEmitter &elements, Position position,
                         int64_t first, int64_t end, Term values) {
  int64_t lanes = std::min(b.chip.getTuning().registerLanes, end - first);
  elements.withLanes(lanes, [&] {
    position.push_back(
        elements.indices.consecutive(elements.indices.constant(first)));
    elements.store(b.getLanes(values, 0, lanes), position);
  });
}

//===----------------------------------------------------------------------===//
// Queries
//===----------------------------------------------------------------------===//

namespace {
/// The forward kernel, but it mixes the keys, by the gradients of their
/// products. Those decay with the running maximum just as shares do.
class QueryGradient : public ManyRows {
public:
  QueryGradient(const GeneratorContext &context, QueryGradientOp op,
                int64_t rows)
      : ManyRows(context.b, context.elements, op, context.result, rows),
        gradient(op) {}

private:
  int64_t getMixedWidth() const override { return depth; }
  void start() override;
  void addTile(const Tile &tile) override;
  void finish() override;
  Term invertSums(Term sum) {
    return sum.equals(0).select(0, sum.like(1) / sum);
  }

  QueryGradientOp gradient;
  Address cotangents, means;
};
} // namespace

void QueryGradient::start() {
  ManyRows::start();
  cotangents = readAsLines(gradient.getCotangent());
  means = lines.allocate(1);
  Address results = readAsLines(gradient.getMixed());
  lines.forEachRegister([&](Term offset) {
    Terms mean =
        b.loop(0, features, b.zeros(f32, registerLanes),
               [&](Term feature, ArrayRef<Term> sum) -> Terms {
                 return {b.multiplyAdd(
                     load(lines.get(cotangents, feature), offset),
                     load(lines.get(results, feature), offset), sum[0])};
               });
    b.store(mean[0], f32, means + offset);
  });
}

void QueryGradient::addTile(const Tile &tile) {
  Lines::Matrix keys = shareOut(tile);
  Address slopes = lines.allocate(tileKeys);
  lines.multiplyRows(slopes, copyTile(op.getValue(), tile.firstKey), keyGroups,
                     cotangents);
  lines.forEachRegister([&](Term offset) {
    b.forEach(0, keyGroups * Lines::group, [&](Term key) {
      // A hidden score is a constant.
      Term shares = load(lines.get(scores, key), offset),
           weights = differentiateProducts(
               load(lines.get(products, key), offset),
               tile.isHidden.select(0, shares),
               load(lines.get(slopes, key), offset) - load(means, offset));
      b.store(weights, f32, lines.get(scores, key) + offset);
    });
  });
  lines.addColumns(mixed, keys, keyGroups, scores, decays);
}

void QueryGradient::finish() {
  auto ifReal = [&](Term row, function_ref<void()> body) {
    b.ifElse(firstRow + row < numRows, body);
  };
  lines.readRows(
      mixed, depth,
      [&](Term sum, Term offset) {
        return sum * invertSums(load(sums, offset));
      },
      [&](Term row, int64_t first, Term values) {
        ifReal(row, [&] {
          storeColumns(b, elements, locateRow(row), first, depth, values);
        });
      });
  b.forEach(0, height, [&](Term row) {
    auto get = [&](Address line) { return b.load(f32, 1, line + row * 4); };
    std::array<Term, QueryGradientOp::numStatistics> statistics;
    statistics.fill(b.zeros(f32, 1));
    statistics[QueryGradientOp::Largest] = get(maxima);
    statistics[QueryGradientOp::InverseSum] =
        invertSums(get(sums)) * std::ldexp(1.0, -countHeadroomBits(numKeys));
    statistics[QueryGradientOp::Mean] = get(means);
    ifReal(row, [&] {
      for (auto [column, value] :
           llvm::zip(llvm::seq(depth, INT64_MAX), statistics))
        storeColumns(b, elements, locateRow(row), column, column + 1, value);
    });
  });
}

Generated quant_peft::generateQueryGradient(const GeneratorContext &context,
                                            QueryGradientOp op) {
  Term rows = QueryGradient(context, op, 1).numRows;
  return std::make_unique<QueryGradient>(
      context, op, rows.getConstant().value_or(typicalExtent));
}

//===----------------------------------------------------------------------===//
// Keys and values
//===----------------------------------------------------------------------===//

namespace {
/// A work item is a block of keys. It collects the rows that give those any
/// share, and takes them a tile at a time.
class KeyGradient : public KernelGenerator, AttentionReader {
public:
  KeyGradient(const GeneratorContext &context, exec::KeyGradientOp op)
      : AttentionReader(context.b, context.elements, op), gradient(op),
        lines(b, numKeys.getConstant().value_or(typicalExtent)) {}

  Term countItems() override {
    return b.multiply(batchExtents) * countBlocks();
  }
  int64_t getGrain() override { return 1; }
  void emitItem(Term item) override;

private:
  static constexpr int64_t tileRows = 32;

  Term countBlocks() { return numKeys.divideCeil(lines.lanes); }
  Address readAsLines(Value tensor);
  Term readStatistic(Term row, int64_t which) {
    return read(gradient.getStatistics(), locateRow(row),
                elements.indices.constant(which), 1);
  }
  Term scanRow(Term row, Term place);
  void addTile(Term count);
  void differentiateRow(Term place, Term row, Term isReal);
  void store(Address sums, int64_t first, int64_t count);

  exec::KeyGradientOp gradient;
  Lines lines;
  Term firstKey;
  /// Lines for the block's columns.
  Address keys, values, keySums, valueSums;
  /// For each place of the tile, the number of its row, and lines.
  Address rowNumbers, masks, products, slopes, shares, weights;
};
} // namespace

Address KeyGradient::readAsLines(Value tensor) {
  return lines.transposeRows(
      getTensorType(tensor).getShape().back(), [&](Term key, int64_t first) {
        return readPadded(tensor, locateKey((firstKey + key).min(numKeys - 1)),
                          first, registerLanes);
      });
}

/// Puts `row` in a place of the tile, and returns whether it should stay.
Term KeyGradient::scanRow(Term row, Term place) {
  b.store(row, b.getIndexType(), rowNumbers + place * 8);
  if (!op.getMask())
    return b.constant(b.getI1Type(), 1);
  Term any;
  for (int64_t first = 0; first < lines.lanes; first += registerLanes) {
    Term isVisible =
        readAlongKeys(op.getMask(), row, firstKey + first, registerLanes);
    b.store(isVisible.select(b.constant(f32, 1), 0), f32,
            lines.get(masks, place) + first * 4);
    any = any ? any | isVisible : isVisible;
  }
  Term stays = b.reduceLanes(vector::CombiningKind::OR, any);
  if (float hidden = getHiddenScore(op); hidden != -INFINITY)
    stays = stays | (readStatistic(row, QueryGradientOp::Largest) - hidden <
                     vanishingDistance);
  return stays;
}

void KeyGradient::differentiateRow(Term place, Term row, Term isReal) {
  Term largest = readStatistic(row, QueryGradientOp::Largest),
       inverse =
           isReal.select(readStatistic(row, QueryGradientOp::InverseSum), 0),
       mean = readStatistic(row, QueryGradientOp::Mean);
  for (int64_t first = 0; first < lines.lanes; first += registerLanes) {
    auto load = [&](Address tile) {
      return b.load(f32, registerLanes, lines.get(tile, place) + first * 4);
    };
    Term score = computeScores(load(products),
                               op.getBias() ? readAlongKeys(op.getBias(), row,
                                                            firstKey + first,
                                                            registerLanes)
                                            : Term()),
         isVisible =
             op.getMask() ? load(masks) > 0 : b.constant(b.getI1Type(), 1),
         share = isReal.select(
             computeDecay(isVisible.select(score, getHiddenScore(op)),
                          b.splat(largest, registerLanes)) *
                 inverse,
             0);
    b.store(share, f32, lines.get(shares, place) + first * 4);
    b.store(differentiateProducts(load(products), isVisible.select(share, 0),
                                  load(slopes) - mean),
            f32, lines.get(weights, place) + first * 4);
  }
}

void KeyGradient::addTile(Term count) {
  // The last group is filled up with a row that gets no share.
  Term groups = count.divideCeil(Lines::group);
  auto getRow = [&](Term place) {
    return b.load(b.getIndexType(), 1, rowNumbers + place.min(count - 1) * 8);
  };
  auto copyRows = [&](Value tensor) {
    Lines::Matrix tile =
        lines.allocateMatrix(tileRows, getTensorType(tensor).getShape().back());
    b.forEach(0, groups * Lines::group, [&](Term place) {
      Position position = locateRow(getRow(place));
      for (int64_t first = 0; first < tile.pitch; first += registerLanes)
        b.store(readPadded(tensor, position, first, registerLanes), f32,
                tile.locate(place, first));
    });
    return tile;
  };
  Lines::Matrix queries = copyRows(op.getQuery()),
                cotangents = copyRows(gradient.getCotangent());
  lines.multiplyRows(products, queries, groups, keys);
  lines.multiplyRows(slopes, cotangents, groups, values);
  b.forEach(0, groups * Lines::group, [&](Term place) {
    differentiateRow(place, getRow(place), place < count);
  });
  lines.addColumns(valueSums, cotangents, groups, shares);
  lines.addColumns(keySums, queries, groups, weights);
}

void KeyGradient::store(Address sums, int64_t first, int64_t count) {
  lines.readRows(sums, count, nullptr, [&](Term key, int64_t column, Term row) {
    b.ifElse(firstKey + key < numKeys, [&] {
      storeColumns(b, elements, locateKey(firstKey + key), first + column,
                   first + count, row);
    });
  });
}

void KeyGradient::emitItem(Term item) {
  // Earlier keys tend to be seen by more rows, and long items should come
  // first.
  SmallVector<Term> extents = {countBlocks().max(1)};
  extents.append(batchExtents);
  batch = locateItem(elements.indices, item, extents);
  firstKey = elements.indices.getBase(batch.front()) * lines.lanes;
  batch.erase(batch.begin());

  keys = readAsLines(op.getKey());
  values = readAsLines(op.getValue());
  keySums = lines.allocateZeros(lines.pad(depth));
  valueSums = lines.allocateZeros(lines.pad(features));
  rowNumbers = b.allocateOnStack(tileRows * 8);
  masks = lines.allocateZeros(tileRows);
  for (Address *tile : {&products, &slopes, &shares, &weights})
    *tile = lines.allocate(tileRows);
  b.loop(0, numRows, b.index(0), [&](Term row, ArrayRef<Term> filled) -> Terms {
    Term count = scanRow(row, filled[0]).select(filled[0] + 1, filled[0]),
         isDue =
             count.equals(tileRows) | ((row + 1).equals(numRows) & (count > 0));
    b.ifElse(isDue, [&] { addTile(count); });
    return {isDue.select(0, count)};
  });
  store(keySums, 0, depth);
  store(valueSums, depth, features);
}

Generated quant_peft::generateKeyGradient(const GeneratorContext &context,
                                          exec::KeyGradientOp op) {
  return std::make_unique<KeyGradient>(context, op);
}
