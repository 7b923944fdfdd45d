//===- AttentionReader.cpp - Attention's operands and scores --------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "AttentionReader.h"

#include "quant-peft/Codegen/Emitters/ShareScale.h"

#include "mlir/Dialect/Math/IR/Math.h"

#include <numbers>

using namespace mlir;
using namespace mlir::quant_peft;

AttentionReader::AttentionReader(CpuBuilder &builder, CpuEmitter &elements,
                                 AttentionOpInterface op)
    : b(builder), elements(elements), op(op), f32(builder.getF32Type()),
      depth(op.getKey().getType().getShape().back()),
      features(op.getValue().getType().getShape().back()),
      registerLanes(builder.chip.getTuning().registerLanes),
      batchExtents(elements.getExtents(op.getKey())) {
  batchExtents.pop_back();
  numKeys = batchExtents.pop_back_val();
  rowExtents.assign(ArrayRef(elements.getExtents(op.getQuery()))
                        .drop_front(batchExtents.size())
                        .drop_back());
  numRows = b.multiply(rowExtents);
  firstRow = b.index(0);
}

Position AttentionReader::locateRow(Term row) {
  Position position = batch;
  position.append(locateItem(elements.indices,
                             (firstRow + row).min(numRows - 1), rowExtents));
  return position;
}

Position AttentionReader::locateKey(Term key) {
  Position position = batch;
  position.push_back(elements.indices.uniform(
      (numKeys % tileKeys).getConstant() == 0 ? key : key.min(numKeys - 1)));
  return position;
}

Term AttentionReader::read(Value tensor, Position position,
                           const LaneIndex &first, int64_t lanes) {
  return elements.withLanes(lanes, [&] {
    position.push_back(elements.indices.consecutive(first));
    return b.splat(elements.emit(tensor, position), lanes);
  });
}

Term AttentionReader::readPadded(Value tensor, const Position &position,
                                 int64_t first, int64_t lanes) {
  int64_t count =
      std::min(lanes, getTensorType(tensor).getShape().back() - first);
  Term values = read(tensor, position, elements.indices.constant(first), count);
  return count == lanes ? values
                        : b.concatenate({values, b.zeros(f32, lanes - count)});
}

Term AttentionReader::readOfKey(Value tensor, Term key, int64_t first) {
  constexpr int64_t halvesPerLine = 32;
  if (first % halvesPerLine == 0)
    elements.prefetchInputs(
        b.index(tileKeys * getTensorType(tensor).getShape().back()),
        /*ofAnySize=*/true);
  Term values = readPadded(tensor, locateKey(key), first, registerLanes);
  elements.prefetchInputs(Term());
  return values;
}

Term AttentionReader::readAlongKeys(Value tensor, Term row, Term firstKey,
                                    int64_t lanes) {
  Position position = locateRow(row);
  auto readWhole = [&] {
    return read(tensor, position,
                elements.indices.uniform(firstKey / lanes) * lanes, lanes);
  };
  if ((numKeys % lanes).getConstant() == 0)
    return readWhole();
  Type element = b.getRegisterType(getTensorType(tensor).getElementType());
  return b.choose(firstKey + lanes <= numKeys, b.getLanesType(element, lanes),
                  readWhole, [&] {
                    return b.fillLanes(element, lanes, [&](Term lane) {
                      return read(tensor, position,
                                  locateKey(firstKey + lane).back(), 1);
                    });
                  });
}

Term AttentionReader::computeScores(Term products, Term bias) {
  Term scores = products * op.getScale().convertToFloat();
  if (std::optional<APFloat> cap = op.getSoftCap())
    scores = (scores * (1 / cap->convertToFloat())).apply<math::TanhOp>() *
             cap->convertToFloat();
  if (bias)
    scores = b.round(scores + bias, op.getBias().getType().getElementType());
  return scores;
}

Term AttentionReader::differentiateProducts(Term products, Term shares,
                                            Term excess) {
  float scale = op.getScale().convertToFloat();
  Term gradient = shares * excess * scale;
  if (std::optional<APFloat> cap = op.getSoftCap()) {
    Term squashed =
        (products * scale * (1 / cap->convertToFloat())).apply<math::TanhOp>();
    gradient = gradient * (-(squashed * squashed) + 1);
  }
  // The excess of a row that sees nothing is NaN.
  return shares.equals(0).select(0, gradient);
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

Term AttentionReader::computeShares(Term scores, Term largest) {
  return exponentiateBelow(b, scores, largest, countHeadroomBits(numKeys));
}

Term AttentionReader::computeDecay(Term earlier, Term largest) {
  return exponentiateBelow(b, earlier, largest, /*shift=*/0);
}
