//===- AttentionRows.cpp - Attention for a block of rows ------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "AttentionRows.h"
#include "quant-peft/Codegen/Emitters/ShareScale.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

#include <numbers>

using namespace mlir;
using namespace mlir::quant_peft;

AttentionRows::AttentionRows(CpuBuilder &builder, CpuEmitter &elements,
                             exec::AttentionOp op, Value result)
    : b(builder), elements(elements), op(op), f32(builder.getF32Type()),
      depth(op.getKey().getType().getShape().back()),
      features(op.getType().getShape().back()),
      registerLanes(builder.chip.getTuning().registerLanes), result(result),
      batchExtents(elements.getExtents(op.getKey())) {
  batchExtents.pop_back();
  numKeys = batchExtents.pop_back_val();
  rowExtents.assign(ArrayRef(elements.getExtents(op.getQuery()))
                        .drop_front(batchExtents.size())
                        .drop_back());
  begin = b.index(0);
  end = numRows = b.multiply(rowExtents);
}

Position AttentionRows::locateRow(Term row) {
  Position position = batch;
  position.append(locateItem(elements.indices,
                             (firstRow + row).min(numRows - 1), rowExtents));
  return position;
}

Position AttentionRows::locateKey(Term key) {
  Position position = batch;
  position.push_back(elements.indices.uniform(
      (numKeys % tileKeys).getConstant() == 0 ? key : key.min(numKeys - 1)));
  return position;
}

Term AttentionRows::read(Value tensor, Position position,
                         const LaneIndex &first, int64_t lanes) {
  return elements.withLanes(lanes, [&] {
    position.push_back(elements.indices.consecutive(first));
    return b.splat(elements.emit(tensor, position), lanes);
  });
}

Term AttentionRows::readPadded(Value tensor, const Position &position,
                               int64_t first, int64_t lanes) {
  int64_t count =
      std::min(lanes, getTensorType(tensor).getShape().back() - first);
  Term values = read(tensor, position, elements.indices.constant(first), count);
  return count == lanes ? values
                        : b.concatenate({values, b.zeros(f32, lanes - count)});
}

Term AttentionRows::readOfKey(Value tensor, Term key, int64_t first) {
  constexpr int64_t halvesPerLine = 32;
  if (first % halvesPerLine == 0)
    elements.prefetchInputs(
        b.index(tileKeys * getTensorType(tensor).getShape().back()),
        /*ofAnySize=*/true);
  Term values = readPadded(tensor, locateKey(key), first, registerLanes);
  elements.prefetchInputs(Term());
  return values;
}

Term AttentionRows::readAlongKeys(Value tensor, Term row, Term firstKey) {
  Position position = locateRow(row);
  auto readWhole = [&] {
    return read(tensor, position,
                elements.indices.uniform(firstKey / tileKeys) * tileKeys,
                tileKeys);
  };
  if ((numKeys % tileKeys).getConstant() == 0)
    return readWhole();
  Type element = b.getRegisterType(getTensorType(tensor).getElementType());
  return b.choose(firstKey + tileKeys <= numKeys,
                  b.getLanesType(element, tileKeys), readWhole, [&] {
                    return b.fillLanes(element, tileKeys, [&](Term lane) {
                      return read(tensor, position,
                                  locateKey(firstKey + lane).back(), 1);
                    });
                  });
}

void AttentionRows::storeFeatures(Term row, int64_t first, Term values) {
  int64_t lanes = std::min(registerLanes, features - first);
  b.ifElse(firstRow + row < numRows, [&] {
    elements.withLanes(lanes, [&] {
      Position position = locateRow(row);
      position.push_back(
          elements.indices.consecutive(elements.indices.constant(first)));
      elements.bind(op, b.round(b.getLanes(values, 0, lanes),
                                op.getType().getElementType()));
      elements.store(elements.emit(result, position), position);
    });
  });
}

Term AttentionRows::computeScores(const Tile &tile, Term products, Term bias,
                                  Term counts) {
  Term scores = products * op.getScale().convertToFloat();
  if (std::optional<APFloat> cap = op.getSoftCap())
    scores = (scores * (1 / cap->convertToFloat())).apply<math::TanhOp>() *
             cap->convertToFloat();
  if (bias)
    scores = b.round(scores + bias, op.getBias().getType().getElementType());
  return counts.select(tile.isHidden.select(getHiddenScore(op), scores),
                       -INFINITY);
}

/// `exp(x) / 2^shift` within 3e-7, for a NaN or a normal result. With no other
/// cases it takes half the instructions of `math.exp`.
static Term exponentiate(CpuBuilder &b, Term x, int shift) {
  // Adding this rounds to an integer, and leaves its exponent in the low bits.
  double rounder = 0x1.8p23 + 127 - shift;
  constexpr double ln2Start = 0x1.62e4p-1;
  Term rounded = b.multiplyAdd(x, x.like(std::numbers::log2e), x.like(rounder)),
       power = rounded - rounder;
  for (double part : {ln2Start, std::numbers::ln2 - ln2Start})
    x = b.multiplyAdd(power, x.like(-part), x);
  // The polynomial with the least relative error for |x| up to ln(2) / 2.
  Term sum = x.like(0.00829030621);
  for (double coefficient :
       {0.0418979761, 0.166676366, 0.499991492, 0.999999707, 1.0})
    sum = b.multiplyAdd(sum, x, x.like(coefficient));
  return sum * (rounded.bitcast(b.getI32Type()) << 23).bitcast(b.getF32Type());
}

static Term exponentiateBelow(CpuBuilder &b, Term scores, Term largest,
                              int shift) {
  // Smaller results would be subnormal, and slow.
  double lowest = -80 + shift * std::numbers::ln2;
  Term distance = scores - largest.equals(-INFINITY).select(0, largest);
  return (distance < lowest).select(0, exponentiate(b, distance, shift));
}

Term AttentionRows::computeShares(Term scores, Term largest) {
  return exponentiateBelow(b, scores, largest, countHeadroomBits(numKeys));
}

Term AttentionRows::computeDecay(Term earlier, Term largest) {
  return exponentiateBelow(b, earlier, largest, /*shift=*/0);
}

Term AttentionRows::readMask(Term row, Term firstKey, Term isHidden) {
  Type word = b.getI32Type();
  Term existing = b.constant(word, -1);
  if ((numKeys % tileKeys).getConstant() != 0)
    existing = existing.shiftRightLogical(
        (firstKey + tileKeys - numKeys).max(0).to(word));
  if (!op.getMask())
    return existing;
  Term bits = b.term(Value(LLVM::BitcastOp::create(
      b, word, readAlongKeys(op.getMask(), row, firstKey))));
  return isHidden.select(bits ^ -1, bits) & existing;
}

void AttentionRows::addKeys(Term isHidden) {
  // The mask is read along its rows, for several tiles at a time.
  constexpr int64_t tilesPerStretch = 16;
  Type word = b.getI32Type();
  Address bits = b.allocateOnStack(tilesPerStretch * height * 4);
  Term tiles = numKeys.divideCeil(tileKeys);
  b.forEach(0, tiles.divideCeil(tilesPerStretch), [&](Term stretch) {
    Term first = stretch * tilesPerStretch,
         count = (tiles - first).min(tilesPerStretch);
    b.forEach(0, height, [&](Term row) {
      b.forEach(0, count, [&](Term tile) {
        b.store(readMask(row, (first + tile) * tileKeys, isHidden), word,
                bits + (tile * height + row) * 4);
      });
    });
    b.forEach(0, count, [&](Term tile) {
      Address own = bits + tile * height * 4;
      Term seen =
          b.reduceLanes(vector::CombiningKind::OR, b.load(word, height, own));
      b.ifElse(seen.equals(0) ^ 1, [&] {
        addTile({(first + tile) * tileKeys, own, seen, isHidden});
      });
    });
  });
}

void AttentionRows::emitItem(Term item) {
  SmallVector<Term> extents = batchExtents;
  extents.push_back(countBlocks().max(1));
  batch = locateItem(elements.indices, item, extents);
  // Later rows tend to see more, and long items should come first.
  firstRow = begin + (extents.back() - 1 -
                      elements.indices.getBase(batch.pop_back_val())) *
                         height;
  start();
  // Hidden keys matter only to a row that has seen nothing much larger.
  constexpr double vanishingDistance = 104;
  bool mayMatter = op.getMask() && getHiddenScore(op) != -INFINITY;
  b.forEach(0, mayMatter ? 2 : 1, [&](Term pass) {
    Term isHidden = pass.equals(1);
    b.ifElse(mayMatter
                 ? (isHidden ^ 1) | (findLowestMaximum() - getHiddenScore(op) <
                                     vanishingDistance)
                 : isHidden ^ 1,
             [&] { addKeys(isHidden); });
  });
  finish();
}

namespace {
/// The items of one generator, and then those of another.
class Sequence : public KernelGenerator {
public:
  Sequence(CpuBuilder &b, Generated first, Generated second)
      : b(b), first(std::move(first)), second(std::move(second)) {}

  Term countItems() override {
    return first->countItems() + second->countItems();
  }
  int64_t getGrain() override { return 1; }
  void emitItem(Term item) override {
    Term own = first->countItems();
    b.ifElse(
        item < own, [&] { first->emitItem(item); },
        [&] { second->emitItem(item - own); });
  }

private:
  CpuBuilder &b;
  Generated first, second;
};
} // namespace

/// A last block that would be half empty is a narrow one instead.
static Generated generateManyRows(const GeneratorContext &context,
                                  exec::AttentionOp op, Term rows) {
  CpuBuilder &b = context.b;
  auto create = [&](int64_t expected) {
    return createManyRows(b, context.elements, op, context.result, expected);
  };
  auto wide = create(rows.getConstant().value_or(typicalExtent));
  int64_t lanes = b.chip.getTuning().registerLanes,
          half = wide->height / lanes / 2 * lanes;
  Term rest = rows % wide->height;
  rest = (rest <= half).select(rest, 0);
  if (rest.getConstant() == 0)
    return wide;
  auto narrow = create(rest.getConstant().value_or(half));
  narrow->begin = wide->end = rows - rest;
  return std::make_unique<Sequence>(b, std::move(wide), std::move(narrow));
}

Generated quant_peft::generateAttention(const GeneratorContext &context,
                                        exec::AttentionOp op) {
  constexpr int64_t maxFewRows = 8;
  CpuBuilder &b = context.b;
  auto few = createFewRows(b, context.elements, op, context.result);
  Term rows = few->numRows;
  return chooseGenerator(b, rows <= maxFewRows, std::move(few),
                         generateManyRows(context, op, rows));
}
