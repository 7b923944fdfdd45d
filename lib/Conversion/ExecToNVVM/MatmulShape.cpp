//===- MatmulShape.cpp - A tile, fitted to a matmul -----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "MatmulShape.h"

#include "RowGrid.h"

using namespace mlir;
using namespace mlir::quant_peft;
using exec::FragmentsAttr;

static int64_t roundUp(int64_t count, int64_t unit) {
  return llvm::divideCeilSigned(count, unit) * unit;
}

MatmulProblem::MatmulProblem(func::FuncOp kernel)
    : hasChecks(!exec::findChecks(kernel).empty()) {
  RankedTensorType rows;
  for (auto op : kernel.getOps<exec::MatmulOp>()) {
    layouts.push_back(cast<FragmentsAttr>(op.getPanels()));
    rows = op.getRows().getType();
    hasExperts = op.getExperts() != nullptr;
  }
  type = rows.getElementType();
  parts = type.isFloat() ? rows.getShape().back() / getLayout().getSlotsPerRow()
                         : 1;
  rowBytes = rows.getShape().back() * exec::getElementBytes(type) / parts;
}

int64_t MatmulProblem::countRecordBytes(int64_t end) const {
  int64_t bytes = 0;
  for (FragmentsAttr layout : ArrayRef(layouts).take_front(end))
    bytes += layout.getRecordBytes();
  return bytes;
}

bool MatmulProblem::isPlain() const {
  return llvm::all_of(layouts, [](FragmentsAttr layout) {
    SchemeAttr scheme = layout.getScheme();
    return scheme.hasFastPath() && !scheme.hasOffsets() && !scheme.hasTable();
  });
}

int64_t MatmulShape::getPanels() const {
  return (tile.engine == MatmulTile::Direct ? 1 : tile.warps) * tile.panels /
         countProducts();
}

/// Fitted to what ptxas 13.0 reports.
int64_t MatmulShape::countRegisters() const {
  bool isSimple = isPlain() && type.isFloat();
  int64_t segments =
              FragmentsAttr::slabSlots / getLayout().getSlotsPerSegment(),
          sums = tile.rows / 2 * tile.panels, others = isSimple ? 64 : 128;
  if (tile.engine == MatmulTile::Direct)
    return others + (isSimple && segments > 1 ? 16 : 0);
  if (tile.usesWarpGroups())
    return others + sums + tile.rows / 2 * std::min<int64_t>(segments, 2) +
           (parts - 1) * 24 + (tile.panels - 1) * 32;
  return others + sums + tile.rows * parts +
         (std::min<int64_t>(segments, type.isFloat() ? 4 : 8) - 1) * 8 +
         (tile.panels - 1) * (isSimple ? 48 : 72);
}

bool MatmulShape::fitsProcessor(const CudaChip &chip) const {
  // Those are cut down by format.
  if (tile.usesWarpGroups() && blocksPerProcessor == 1)
    return true;
  int64_t threads = getAllThreads(chip),
          registers =
              chip.hasBulkCopies && movesRegisters()
                  ? 232
                  : CudaChip::countRegisters(threads, blocksPerProcessor);
  return threads * blocksPerProcessor <= chip.threadsPerProcessor &&
         countRegisters() + chip.extraRegisters <= registers;
}

int64_t MatmulShape::getSharedBytes(int64_t rows) const {
  return tile.engine == MatmulTile::Direct
             ? getRowsOffset() + rows * parts * getRowPitch()
             : getFlagOffset() + 4;
}

int64_t MatmulShape::getAllThreads(const CudaChip &chip) const {
  if (!chip.hasBulkCopies || tile.engine == MatmulTile::Direct)
    return getThreads();
  return getThreads() + (movesRegisters() ? warpGroupSize : warpSize);
}

int64_t MatmulShape::getBufferBytes() const {
  return roundUp(getRecordsOffset(countProducts()),
                 SharedRows::halfBytes * SharedRows::tileRows);
}

int64_t MatmulShape::getSumsOffset() const {
  return isPersistent ? tile.buffers * getBufferBytes() : 0;
}

int64_t MatmulShape::getBarriersOffset() const {
  return std::max(tile.buffers * getBufferBytes(),
                  getSumsOffset() + tile.rows * getSumsPitch());
}

int64_t MatmulShape::getRowsOffset() const {
  return tile.warps * getRingBytes() + RowTeam::sharedBytes;
}

/// With an odd number of pieces, rows start in different banks.
int64_t MatmulShape::getRowPitch() const {
  return getPaddedRowBytes() + tile.warps * countProducts() * getColumns() * 4 +
         vectorBytes;
}
