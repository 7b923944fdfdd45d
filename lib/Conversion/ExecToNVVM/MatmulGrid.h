//===- MatmulGrid.h - What all matmul kernels share -------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_CONVERSION_EXECTONVVM_MATMULGRID_H
#define QUANT_PEFT_LIB_CONVERSION_EXECTONVVM_MATMULGRID_H

#include "MatmulShape.h"
#include "quant-peft/Conversion/ExecToNVVM/GridGenerator.h"

namespace mlir::quant_peft {

/// The matmuls of a kernel, and their epilogue.
class MatmulGrid {
public:
  using Terms = KernelBuilder::Terms;

  MatmulGrid(const GridContext &context, const Tiling &tiling);

protected:
  /// Without its blocks and its code.
  Grid describeGrid() const;
  Address getPacked(int64_t product) const;
  Address getRows() const;
  /// The batch of the weights by which a batch of the rows is multiplied.
  Term findWeights(Term batch) const;
  /// Whether weights may be fetched before the launch before has ended.
  bool hasConstantWeights() const;

  /// Of the emitter's lanes, from `column` on. `row` counts over all batches.
  Position locate(Term row, Term column);
  /// Runs the epilogue, given the sums of each product.
  Term computeResult(const Position &position, ArrayRef<Term> sums);

  GridContext context;
  CudaBuilder &b;
  CudaEmitter &elements;
  SmallVector<exec::MatmulOp, 2> ops;
  MatmulShape shape;
  /// For what all products have in common.
  exec::FragmentsAttr layout;
  Term batches;
  MatmulRows rows;
  SmallVector<Term> columnExtents;
};

/// For a few rows, on any chip. A row has at most 8 parts in all.
Grid planDirectMatmul(const MatmulGrid &matmul);
/// For any chip: all threads copy, and splits meet in the workspace.
Grid planCopyingMatmul(const MatmulGrid &matmul);
/// For Hopper: one thread starts bulk copies, and splits form a cluster.
Grid planStreamingMatmul(const MatmulGrid &matmul);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_CONVERSION_EXECTONVVM_MATMULGRID_H
