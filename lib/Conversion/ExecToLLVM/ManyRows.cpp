//===- ManyRows.cpp - Attention as in prefill -----------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "ManyRows.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;
using namespace mlir::quant_peft;

ManyRows::ManyRows(CpuBuilder &builder, CpuEmitter &elements,
                   AttentionOpInterface op, Value result, int64_t rows)
    : AttentionRows(builder, elements, op, result), lines(builder, rows) {
  height = lines.lanes;
}

Term ManyRows::findLowestMaximum() {
  return b.reduceLanes(vector::CombiningKind::MINIMUMF,
                       b.load(f32, height, maxima));
}

Address ManyRows::readAsLines(Value tensor) {
  return lines.transposeRows(
      getTensorType(tensor).getShape().back(), [&](Term row, int64_t first) {
        return readPadded(tensor, locateRow(row), first, registerLanes);
      });
}

void ManyRows::start() {
  queries = readAsLines(op.getQuery());
  // Masking in place would become `vmaskmov`, which is slow on AMD's cores.
  products = lines.allocate(tileKeys);
  scores = lines.allocate(tileKeys);
  maxima = lines.allocate(1);
  sums = lines.allocateZeros(1);
  decays = lines.allocate(1);
  mixed = lines.allocateZeros(lines.pad(getMixedWidth()));
  b.store(b.constant(b.getLanesType(f32, height), -INFINITY), f32, maxima);
}

Lines::Matrix ManyRows::copyTile(Value tensor, Term firstKey) {
  Lines::Matrix tile =
      lines.allocateMatrix(tileKeys, getTensorType(tensor).getShape().back());
  b.forEach(0, keyGroups * Lines::group, [&](Term key) {
    for (int64_t first = 0; first < tile.pitch; first += registerLanes)
      b.store(readOfKey(tensor, firstKey + key, first), f32,
              tile.locate(key, first));
  });
  return tile;
}

/// For the register at `offset` in each line.
void ManyRows::takeSoftmax(const Tile &tile, Address biases, Term offset) {
  auto store = [&](Term floats, Address line) {
    b.store(floats, f32, line + offset);
  };
  Term earlier = load(maxima, offset);
  Term largest =
      b.loop(
           0, keyGroups * Lines::group,
           {earlier, b.load(b.getI32Type(), registerLanes, tile.bits + offset)},
           [&](Term key, ArrayRef<Term> state) -> Terms {
             Term own = computeScores(
                 tile, load(lines.get(products, key), offset),
                 biases ? load(lines.get(biases, key), offset) : Term(),
                 (state[1] & 1).equals(0) ^ 1);
             store(own, lines.get(scores, key));
             // A NaN reaches the result through its share.
             return {(own > state[0]).select(own, state[0]), state[1] >> 1};
           })
          .front();
  Term decay = computeDecay(earlier, largest);
  Term sum = b.loop(0, keyGroups * Lines::group, b.zeros(f32, registerLanes),
                    [&](Term key, ArrayRef<Term> running) -> Terms {
                      Term share = computeShares(
                          load(lines.get(scores, key), offset), largest);
                      store(share, lines.get(scores, key));
                      return {running[0] + share};
                    })
                 .front();
  store(largest, maxima);
  store(decay, decays);
  store(b.multiplyAdd(load(sums, offset), decay, sum), sums);
}

Lines::Matrix ManyRows::shareOut(const Tile &tile) {
  keyGroups = (-tile.seen.apply<math::CountLeadingZerosOp>() + tileKeys)
                  .to(b.getIndexType())
                  .divideCeil(Lines::group);
  Lines::Matrix keys = copyTile(op.getKey(), tile.firstKey);
  lines.multiplyRows(products, keys, keyGroups, queries);
  Address biases;
  if (op.getBias())
    biases = lines.transposeRows(tileKeys, [&](Term row, int64_t first) {
      return b.getLanes(
          readAlongKeys(op.getBias(), row, tile.firstKey, tileKeys), first,
          registerLanes);
    });
  lines.forEachRegister(
      [&](Term offset) { takeSoftmax(tile, biases, offset); });
  return keys;
}

void ManyRows::addTile(const Tile &tile) {
  shareOut(tile);
  lines.addColumns(mixed, copyTile(op.getValue(), tile.firstKey), keyGroups,
                   scores, decays);
}

void ManyRows::finish() {
  lines.readRows(
      mixed, features,
      [&](Term sum, Term offset) {
        return sum / getDivisor(load(sums, offset));
      },
      [&](Term row, int64_t first, Term values) {
        storeFeatures(row, first, values);
      });
}
