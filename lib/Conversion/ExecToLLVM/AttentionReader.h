//===- AttentionReader.h - Attention's operands and scores ------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_ATTENTIONREADER_H
#define QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_ATTENTIONREADER_H

#include "quant-peft/Conversion/ExecToLLVM/KernelGenerator.h"

namespace mlir::quant_peft {

/// What all kernels of attention and of its gradient have in common.
class AttentionReader {
public:
  using Terms = CpuBuilder::Terms;
  /// One for each bit of a word of the mask.
  static constexpr int64_t tileKeys = 32;

  Term numRows;

protected:
  AttentionReader(CpuBuilder &builder, CpuEmitter &elements,
                  AttentionOpInterface op);

  /// Rows count from `firstRow`. Those and keys past the end stand for the last
  /// one.
  Position locateRow(Term row);
  Position locateKey(Term key);
  /// `lanes` consecutive elements of the last axis, from `first` on.
  Term read(Value tensor, Position position, const LaneIndex &first,
            int64_t lanes);
  /// Elements [first, first + lanes) of the last axis, with zeros past its end.
  Term readPadded(Value tensor, const Position &position, int64_t first,
                  int64_t lanes);
  /// A register of a key or of its value. It fetches those of the next tile.
  Term readOfKey(Value tensor, Term key, int64_t first);
  /// A row's mask or bias, from a multiple of `lanes` on. Lanes past the last
  /// key are arbitrary.
  Term readAlongKeys(Value tensor, Term row, Term firstKey, int64_t lanes);

  /// From products of queries and keys. `bias` is null if the op has none.
  Term computeScores(Term products, Term bias);
  /// `exp(earlier - largest)`, and 0 where both are minus infinity.
  Term computeDecay(Term earlier, Term largest);
  /// The same for scores, but smaller; see countHeadroomBits().
  Term computeShares(Term scores, Term largest);
  /// `excess` is the gradient of a share, less the row's mean of those.
  Term differentiateProducts(Term products, Term shares, Term excess);

  /// In f32, a score so far below the largest has no share.
  static constexpr double vanishingDistance = 104;

  CpuBuilder &b;
  CpuEmitter &elements;
  AttentionOpInterface op;
  Type f32;
  int64_t depth, features, registerLanes;
  Term firstRow, numKeys;
  SmallVector<Term> batchExtents, rowExtents;
  Position batch;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_ATTENTIONREADER_H
