//===- MatmulShape.h - A tile, fitted to a matmul ---------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_CONVERSION_EXECTONVVM_MATMULSHAPE_H
#define QUANT_PEFT_LIB_CONVERSION_EXECTONVVM_MATMULSHAPE_H

#include "SharedRows.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace mlir::quant_peft {

/// The matmuls of one kernel: one, or twins.
struct MatmulProblem {
  explicit MatmulProblem(func::FuncOp kernel);

  SmallVector<exec::FragmentsAttr, 2> layouts;
  /// A row of activations is the sum of so many rows of this type.
  Type type;
  int64_t parts;
  /// Of one part in memory.
  int64_t rowBytes;
  bool hasChecks;
  /// If so, the number of batches is known only at run time.
  bool hasExperts = false;

  /// For what all have in common.
  exec::FragmentsAttr getLayout() const { return layouts.front(); }
  int64_t countProducts() const { return std::ssize(layouts); }
  /// The bytes of a record of each product before `end`.
  int64_t countRecordBytes(int64_t end) const;
  /// Whether their codes take few registers to decode.
  bool isPlain() const;
};

/// How the kernels of a launch, which have the same rows, share the GPU.
struct Tiling {
  MatmulTile tile;
  /// The blocks that share the depth of a tile.
  int64_t splits = 1;
  /// Whether `tile.blocks` blocks take one tile after another.
  bool isPersistent = false;
  /// Registers and shared memory are limited so that this many fit.
  int64_t blocksPerProcessor = 1;
  /// Over all kernels.
  int64_t columnTiles = 0;
  /// Of a batch, if there is a limit.
  std::optional<int64_t> maxRows = {};
};

/// One kernel's part in a tiling, and its shared memory.
struct MatmulShape : MatmulProblem, Tiling {
  MatmulShape(const MatmulProblem &problem, const Tiling &tiling)
      : MatmulProblem(problem), Tiling(tiling) {}

  /// Those that multiply.
  int64_t getThreads() const { return tile.warps * warpSize; }
  /// What a block takes of each product.
  int64_t getPanels() const;
  int64_t getColumns() const {
    return getPanels() * exec::FragmentsAttr::width;
  }
  int64_t getColumnTiles() const {
    return llvm::divideCeilSigned(getLayout().getPanelsPerBatch(), getPanels());
  }
  bool hasOneRowTile() const { return maxRows && *maxRows <= tile.rows; }
  /// What ptxas needs for a thread that multiplies, if it is not to spill.
  int64_t countRegisters() const;
  /// Whether threads and registers suffice for `blocksPerProcessor`.
  bool fitsProcessor(const CudaChip &chip) const;
  /// For so many rows, which only the direct engine depends on.
  int64_t getSharedBytes(int64_t rows) const;

  // A buffer of the tiled engines holds one slab: first swizzled rows, and then
  // the records of each product.

  /// What each thread of three warp groups starts with.
  static constexpr int64_t evenRegisters = 168;
  /// Registers move only between whole warp groups.
  bool movesRegisters() const {
    return getThreads() > warpGroupSize && blocksPerProcessor == 1 &&
           (tile.rows * tile.panels >= 128 || countRegisters() > evenRegisters);
  }
  /// With the producer's, on a chip that has bulk copies.
  int64_t getAllThreads(const CudaChip &chip) const;
  int64_t getHalfBytes() const { return tile.rows * SharedRows::halfBytes; }
  int64_t getRecordsOffset(int64_t product) const {
    return parts * 2 * getHalfBytes() + getPanels() * countRecordBytes(product);
  }
  int64_t getBufferBytes() const;
  /// Finished sums replace the buffers. A persistent block is already filling
  /// those again, so its sums have a place after them.
  int64_t getSumsOffset() const;
  int64_t getSumsPitch() const {
    return (countProducts() * getColumns() + 4) * 4;
  }
  /// Each buffer has two, and so have the sums.
  int64_t getBarriersOffset() const;
  /// A word in which a thread tells the others something.
  int64_t getFlagOffset() const {
    return getBarriersOffset() + (tile.buffers + 1) * 2 * 8;
  }

  // The direct engine has a ring of records for each warp, then room for a
  // RowTeam, and then each part of each row with all its warps' sums.

  int64_t getRingBytes() const {
    return tile.buffers * countRecordBytes(countProducts());
  }
  int64_t getRowsOffset() const;
  int64_t getPaddedRowBytes() const {
    return getLayout().getNumSlabs() * exec::FragmentsAttr::rowBytesPerSlab;
  }
  int64_t getRowPitch() const;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_CONVERSION_EXECTONVVM_MATMULSHAPE_H
