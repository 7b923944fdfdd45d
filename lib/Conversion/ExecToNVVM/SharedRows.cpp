//===- SharedRows.cpp - A slab of activations in shared memory ------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "SharedRows.h"

using namespace mlir;
using namespace mlir::quant_peft;

Address SharedRows::locate(int64_t firstRow, Term row, int64_t half,
                           Term piece) const {
  Term own = count ? row.min(count - 1) * pitch + piece * vectorBytes
                   : row * pitch + (piece ^ row) * vectorBytes;
  return start + own + (half * halfDistance + firstRow * pitch);
}

int64_t SharedRows::locateTile(int64_t part, int64_t depthTile) const {
  int64_t piece = depthTile * 2;
  return (part * 2 + piece / piecesPerHalf) * halfDistance / vectorBytes +
         piece % piecesPerHalf;
}

/// One load covers two tiles.
ArrayRef<Term> SharedRows::getOperand(TensorCores &cores, Term lane,
                                      int64_t firstRow, int64_t part,
                                      int64_t tile) {
  Fragment &pair = loaded[{firstRow, part, tile / 2}];
  int64_t firstPiece = tile / 2 * 4;
  if (pair.empty())
    pair = cores.loadMatrices(
        locate(firstRow, lane % tileRows, part * 2 + firstPiece / piecesPerHalf,
               lane / tileRows + firstPiece % piecesPerHalf));
  return ArrayRef(pair).slice(tile % 2 * 2, 2);
}

Term SharedRows::loadSteps(int64_t firstRow, Term row) const {
  return b.load(b.getF32Type(), 4,
                locate(firstRow, row, /*half=*/1, b.index(0)), vectorBytes);
}
