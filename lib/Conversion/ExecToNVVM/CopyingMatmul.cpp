//===- CopyingMatmul.cpp - A matmul fed by all of its threads -------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// Each split of the depth leaves its sums in the workspace, and the last to
// finish adds them.
//
//===----------------------------------------------------------------------===//

#include "TiledMatmul.h"

using namespace mlir;
using namespace mlir::quant_peft;
using exec::FragmentsAttr;

/// The 16-byte pieces in a slab of one row, and in a half of that.
static constexpr int64_t piecesPerHalf = SharedRows::piecesPerHalf,
                         piecesPerSlab = 2 * piecesPerHalf;

namespace {
class CopyingMatmul : public TiledMatmul {
public:
  using TiledMatmul::TiledMatmul;
  Grid createGrid() const;

private:
  void copyRows(Term slab, Address buffer);
  void copyRecords(Term slab, Address buffer);
  Terms multiplyAll();
  void emit();

  Work work;
};
} // namespace

Grid CopyingMatmul::createGrid() const {
  Grid grid = describeGrid();
  grid.blocks = countTiles() * shape.splits;
  grid.emit = [matmul = *this]() mutable { matmul.emit(); };
  if (shape.splits > 1)
    grid.workspaceBytes = grid.blocks * getPartialBytes();
  return grid;
}

/// Rows and panels past the end are left as they are, since only their own sums
/// see them. The depth past the end must be zeros.
void CopyingMatmul::copyRows(Term slab, Address buffer) {
  int64_t rowsPerPass = shape.getThreads() / piecesPerSlab,
          partBytes = shape.rowBytes, rowBytes = shape.parts * partBytes;
  Term thread = elements.state.thread, piece = thread % piecesPerSlab,
       row = thread / piecesPerSlab,
       offset = ((work.firstSlab + slab) * piecesPerSlab + piece) * vectorBytes,
       isReal;
  if (partBytes % FragmentsAttr::rowBytesPerSlab) {
    isReal = offset < partBytes;
    offset = isReal.select(offset, 0);
  }
  Address source = getRows() + ((work.firstRow + row) * rowBytes + offset),
          target = buffer + (piece / piecesPerHalf * shape.getHalfBytes() +
                             row * SharedRows::halfBytes);
  for (int64_t first = 0; first < shape.tile.rows; first += rowsPerPass) {
    Term place = (piece ^ (row + first % SharedRows::tileRows)) %
                 piecesPerHalf * vectorBytes;
    b.ifElse(row + first < work.rowCount, [&] {
      for (int64_t part : llvm::seq(shape.parts))
        b.copyAsync(target + place +
                        (part * 2 * shape.getHalfBytes() +
                         first * SharedRows::halfBytes),
                    source + (first * rowBytes + part * partBytes), isReal);
    });
  }
}

void CopyingMatmul::copyRecords(Term slab, Address buffer) {
  for (int64_t product : llvm::seq(shape.countProducts())) {
    Address source = getRecords(work, slab, product),
            target = buffer + shape.getRecordsOffset(product);
    int64_t pieces = shape.layouts[product].getRecordBytes() / vectorBytes;
    elements.forEachShareUnrolled(
        shape.getPanels() * pieces, shape.getThreads(), [&](Term piece) {
          b.ifElse(piece < work.panelCount * pieces, [&] {
            b.copyAsync(target + piece * vectorBytes,
                        source + piece * vectorBytes);
          });
        });
  }
}

/// After the barrier of a slab, the buffer of the slab before is free.
CopyingMatmul::Terms CopyingMatmul::multiplyAll() {
  auto fetch = [&](Term slab, Term buffer) {
    b.ifElse(slab < work.slabCount, [&] {
      copyRecords(slab, getBuffer(buffer));
      copyRows(slab, getBuffer(buffer));
    });
    b.commitCopies();
  };
  Type word = b.getI32Type();
  int64_t ahead = shape.tile.buffers - 1;
  b.forEach(0, ahead, [&](Term slab) { fetch(slab, slab.to(word)); });
  Terms state = getZeros();
  state.push_back(b.constant(word, 0));
  state =
      b.loop(0, work.slabCount, state, [&](Term slab, ArrayRef<Term> running) {
        Term buffer = running.back();
        b.waitForCopies(ahead - 1);
        b.syncThreads();
        fetch(slab + ahead, advanceBuffer(buffer, ahead));
        Terms next = multiply(buffer, running.drop_back());
        next.push_back(advanceBuffer(buffer, 1));
        return next;
      });
  state.pop_back();
  return state;
}

void CopyingMatmul::emit() {
  const ThreadState &state = elements.state;
  Term splits = b.index(shape.splits), tile = state.block / splits;
  work = locateWork(tile, state.block % splits, splits);
  Terms sums = multiplyAll();
  b.syncThreads();
  storeSums(work, sums);
  b.syncThreads();

  Crew all{state.thread, shape.getThreads()};
  if (shape.splits == 1)
    return finish(work, all, [&](Term row, Term column) {
      return loadSums(b.getSharedMemory(), row, column);
    });
  storePartial(work, all, state.block);
  b.ifElse(elements.isLastToArrive(tile, splits), [&] {
    finish(work, all, [&](Term row, Term column) {
      return addPartials(tile * splits, splits, row, column);
    });
  });
}

Grid quant_peft::planCopyingMatmul(const MatmulGrid &matmul) {
  return CopyingMatmul(matmul).createGrid();
}
