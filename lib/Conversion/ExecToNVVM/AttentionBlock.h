//===- AttentionBlock.h - One block's part of attention ---------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// A block takes some rows of one batch through tiles of keys, with a running
// maximum and sum per row, so that no matrix of scores exists. It looks at a
// tile's mask first, and reads only the keys and values that one of its rows
// sees.
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_CONVERSION_EXECTONVVM_ATTENTIONBLOCK_H
#define QUANT_PEFT_LIB_CONVERSION_EXECTONVVM_ATTENTIONBLOCK_H

#include "quant-peft/Codegen/Emitters/ShareScale.h"
#include "quant-peft/Conversion/ExecToNVVM/GridGenerator.h"

namespace mlir::quant_peft {

/// What all kernels of attention and of its gradient have in common.
class AttentionOperands {
public:
  using Terms = KernelBuilder::Terms;
  AttentionOperands(GridContext context, AttentionOpInterface op,
                    int64_t warps = 4);

  /// Of a row from `firstRow` on, or of the last real one. Extended by `last`.
  Position locateRow(Term row, const LaneIndex &last);
  Position locateKey(Term key, const LaneIndex &last);
  /// For a key that exists.
  Term isVisible(Term row, Term key);
  /// What exponentials are relative to, given the largest score so far.
  static Term getReference(Term largest) {
    return largest.equals(-INFINITY).select(0, largest);
  }

  const int64_t warps, threads;
  SmallVector<Term> batchExtents, rowExtents;
  Term numRows, numKeys;
  int64_t depth, features;
  /// Set before any code is emitted.
  Position batch;
  Term firstRow;

protected:
  /// From the product of a query and a key. Minus infinity unless `isSeen`.
  Term computeScore(Term product, Term row, Term key, Term isSeen);
  /// Fills a matrix of `type` in shared memory, `rows` by `width`, from the
  /// last axis of `tensor`. Rows that are not `isRead`, and padding, are zeros.
  /// If `type` has 16 bits, a matrix for each further term follows.
  void copyTile(Value tensor, int64_t rows, int64_t width, Type type,
                Address to, int64_t pitch,
                function_ref<Position(Term, const LaneIndex &)> locate,
                function_ref<Term(Term)> isRead, int64_t firstColumn = 0);

  CudaBuilder &b;
  CudaEmitter &elements;
  AttentionOpInterface op;
};

/// What all ways of computing a block's share of attention have in common.
class AttentionBlock : public AttentionOperands {
public:
  using AttentionOperands::AttentionOperands;
  virtual ~AttentionBlock() = default;

  /// The rows of a block, the keys of a tile, and the shared memory for them.
  virtual int64_t getRows() const = 0;
  virtual int64_t getTileKeys() const = 0;
  virtual int64_t getSharedBytes() const = 0;

  /// The part of a row's result that comes from some keys: their largest score,
  /// the sum of `exp(score - largest)`, and the features weighted by those.
  int64_t getPartialBytes() const { return (features + 2) * 4; }
  /// Such a part, for one feature.
  struct Partial {
    Term largest, sum, mixed;
  };
  Partial loadPartial(Address row, Term feature, bool isFresh);
  Partial merge(ArrayRef<Partial> partials);

  /// Takes the tiles `split`, `split + splits` and so on, and stores the
  /// partial results of its rows at the start of shared memory.
  virtual void run(Term split, Term splits) = 0;

  /// What the sums of a partial result are multiplied by.
  float getHeadroom() const {
    return std::ldexp(1.0f, -countHeadroomBits(numKeys));
  }

protected:
  /// Whether the key exists and the row sees it.
  Term sees(Term row, Term key);
  Term countTurns(Term split, Term splits) const {
    return (numKeys.divideCeil(getTileKeys()) - split + splits - 1) / splits;
  }

  /// The union of the bits of all threads. Also a barrier, and uses the first
  /// `flagBytes` of shared memory.
  Term uniteBits(Term bits, Term turn);
  static constexpr int64_t flagBytes = 128;
};

/// For any types, and a few rows, as in decoding.
std::unique_ptr<AttentionBlock> createFewRowsAttention(GridContext context,
                                                       exec::AttentionOp op);
/// For any types, with `fma` in f32.
std::unique_ptr<AttentionBlock> createScalarAttention(GridContext context,
                                                      exec::AttentionOp op);
/// With tensor cores. Null unless they suit the op.
std::unique_ptr<AttentionBlock> createTensorAttention(GridContext context,
                                                      exec::AttentionOp op);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_CONVERSION_EXECTONVVM_ATTENTIONBLOCK_H
