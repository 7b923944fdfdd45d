//===- MatmulBlock.h - One block's part of a matmul -------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// Tensor cores compute the transposed product: a panel of 16 columns is the A
// operand, which may be in registers, and rows of activations are B, in
// multiples of 8. Codes are exact in 16 bits, so scales apply to f32 sums.
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_CONVERSION_EXECTONVVM_MATMULBLOCK_H
#define QUANT_PEFT_LIB_CONVERSION_EXECTONVVM_MATMULBLOCK_H

#include "CudaEmitter.h"

namespace mlir::quant_peft {

/// A tile of the table, fitted to a matmul, and the shared memory that it
/// takes.
///
/// A stage holds one step. First come the activations: for each part and each
/// half of the step, rows of 128 bytes whose 16-byte pieces are permuted by the
/// row's number, which is `wgmma`'s 128-byte swizzle. Then come the records.
struct MatmulShape {
  MatmulShape(exec::MatmulOp op, const CudaTarget &target, int64_t rows);

  static constexpr int64_t swizzleBytes = 128, swizzleRows = 8;

  exec::FragmentsAttr layout;
  Type activationType;
  /// How many rows of 16-bit floats add up to one of activations.
  int64_t parts;
  MatmulTile tile;

  int64_t getThreads() const { return tile.warps * warpSize; }
  int64_t getPanels() const { return tile.warps * tile.panels; }
  int64_t getColumns() const {
    return getPanels() * exec::FragmentsAttr::width;
  }
  int64_t getHalfBytes() const { return tile.rows * swizzleBytes; }
  int64_t getRecordsOffset() const { return parts * 2 * getHalfBytes(); }
  int64_t getStageBytes() const;
  /// The finished sums replace the stages, in rows of this many bytes.
  int64_t getSumsPitch() const { return (getColumns() + 4) * 4; }
  int64_t getBarriersOffset() const;
  int64_t getSharedBytes() const {
    return getBarriersOffset() + tile.stages * 8;
  }
};

/// Where a block works. Its rows and panels lie in one batch.
struct MatmulWork {
  /// Its first row of activations, and the packed weights.
  Address rows, packed;
  Term batch, rowCount, firstPanel, panelCount, firstStep, stepCount;
};

/// Multiplies, and leaves the scaled sums in shared memory.
void multiplyBlock(CudaBuilder &b, CudaEmitter &elements,
                   const MatmulShape &shape, const MatmulWork &work);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_CONVERSION_EXECTONVVM_MATMULBLOCK_H
