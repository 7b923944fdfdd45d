//===- AttentionBlock.cpp - Masks, scores and tiles -----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "AttentionBlock.h"

#include "TensorCores.h"

#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;
using namespace mlir::quant_peft;

AttentionOperands::AttentionOperands(GridContext context,
                                     AttentionOpInterface op, int64_t warps)
    : warps(warps), threads(warps * warpSize),
      batchExtents(context.elements.getExtents(op.getKey())),
      depth(op.getKey().getType().getShape().back()),
      features(op.getValue().getType().getShape().back()), b(context.b),
      elements(context.elements), op(op) {
  batchExtents.pop_back();
  numKeys = batchExtents.pop_back_val();
  rowExtents.assign(ArrayRef(elements.getExtents(op.getQuery()))
                        .drop_front(batchExtents.size())
                        .drop_back());
  numRows = b.multiply(rowExtents);
}

AttentionBlock::Partial AttentionBlock::loadPartial(Address row, Term feature,
                                                    bool isFresh) {
  auto load = [&](Term::Operand index) {
    Address from = row + b.asIndex(index) * 4;
    return isFresh ? b.loadFresh(b.getF32Type(), 1, from)
                   : b.load(b.getF32Type(), 1, from);
  };
  return {load(0), load(1), load(feature + 2)};
}

AttentionBlock::Partial AttentionBlock::merge(ArrayRef<Partial> partials) {
  if (partials.size() == 1)
    return partials.front();
  Term largest = partials.front().largest, zero = largest.like(0);
  for (const Partial &partial : partials.drop_front())
    largest = largest.max(partial.largest);
  Partial whole{largest, zero, zero};
  for (const Partial &partial : partials) {
    Term decay = b.approximateExp(partial.largest - getReference(largest));
    whole.sum = partial.sum.fma(decay, whole.sum);
    whole.mixed = partial.mixed.fma(decay, whole.mixed);
  }
  return whole;
}

Position AttentionOperands::locateRow(Term row, const LaneIndex &last) {
  Position position = batch;
  position.append(locateItem(elements.indices,
                             (firstRow + row).min(numRows - 1), rowExtents));
  position.push_back(last);
  return position;
}

Position AttentionOperands::locateKey(Term key, const LaneIndex &last) {
  Position position = batch;
  position.append({elements.indices.uniform(key), last});
  return position;
}

Term AttentionOperands::isVisible(Term row, Term key) {
  if (!op.getMask())
    return b.constant(b.getI1Type(), 1);
  return elements.emit(op.getMask(),
                       locateRow(row, elements.indices.uniform(key)));
}

Term AttentionBlock::sees(Term row, Term key) {
  if ((numKeys % getTileKeys()).getConstant() == 0)
    return isVisible(row, key);
  return (key < numKeys) & isVisible(row, key.min(numKeys - 1));
}

Term AttentionOperands::computeScore(Term product, Term row, Term key,
                                     Term isSeen) {
  Term score = product * op.getScale().convertToFloat();
  if (std::optional<APFloat> cap = op.getSoftCap())
    score = (score * (1 / cap->convertToFloat())).apply<math::TanhOp>() *
            cap->convertToFloat();
  if (op.getBias())
    score = b.round(
        score + elements.emit(op.getBias(),
                              locateRow(row, elements.indices.uniform(
                                                 key.min(numKeys - 1)))),
        op.getBias().getType().getElementType());
  return isSeen.select(score, -INFINITY);
}

/// Turns alternate between two sets of flags, so that one barrier is enough.
Term AttentionBlock::uniteBits(Term bits, Term turn) {
  Type type = bits.getType();
  int64_t size = exec::getElementBytes(type);
  Term thread = elements.state.thread;
  Address flags = b.getSharedMemory() + turn % 2 * (flagBytes / 2);
  bits = b.uniteBitsInWarp(bits);
  b.ifElse((thread % warpSize).equals(0),
           [&] { b.store(bits, type, flags + thread / warpSize * size); });
  b.syncThreads();
  return b.reduceLanes(vector::CombiningKind::OR,
                       b.load(type, warps, flags, vectorBytes));
}

void AttentionOperands::copyTile(
    Value tensor, int64_t rows, int64_t width, Type type, Address to,
    int64_t pitch, function_ref<Position(Term, const LaneIndex &)> locate,
    function_ref<Term(Term)> isRead, int64_t firstColumn) {
  // A few loads are under way at once, before their stores.
  constexpr int64_t maxBatch = 4;
  int64_t extent = getTensorType(tensor).getShape().back() - firstColumn,
          size = exec::getElementBytes(type),
          lanes = std::gcd(std::gcd(vectorBytes / size, extent), width),
          perRow = width / lanes,
          turns = llvm::divideCeilSigned(rows * perRow, threads),
          batchSize = std::gcd(turns, maxBatch);
  b.forEach(0, turns / batchSize, [&](Term group) {
    if (turns > batchSize)
      b.forbidUnrolling();
    SmallVector<std::array<Term, 3>, maxBatch> loaded;
    for (int64_t turn : llvm::seq(batchSize)) {
      Term number =
               (group * batchSize + turn) * threads + elements.state.thread,
           row = number / perRow, vector = number % perRow,
           isReal = (row < rows) & (vector < extent / lanes) &
                    isRead(row.min(rows - 1));
      // A branch would make each load wait for the one before.
      Term values = elements.withLanes(lanes, [&] {
        return elements.emit(
            tensor,
            locate(
                isReal.select(row, 0),
                elements.indices.consecutive(
                    elements.indices.uniform(isReal.select(vector, 0)) * lanes +
                    elements.indices.constant(firstColumn))));
      });
      loaded.push_back({row, vector, isReal.select(b.splat(values, lanes), 0)});
    }
    for (auto [row, vector, values] : loaded)
      b.ifElse(row < rows, [&] {
        Address place = to + (row * pitch + vector * (lanes * size));
        if (type.isF32())
          return b.store(values, type, place, lanes * size);
        TensorCores cores(b, type);
        cores.storeTerms(values, cores.countTerms(tensor), place, rows * pitch);
      });
  });
}
