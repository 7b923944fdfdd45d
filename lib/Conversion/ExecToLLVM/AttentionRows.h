//===- AttentionRows.h - Attention for a block of rows ----------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// A block takes some rows of one batch through tiles of keys, with a running
// maximum and sum per row, so that no matrix of scores exists. It looks at the
// mask first, and reads only the tiles that one of its rows sees.
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_ATTENTIONROWS_H
#define QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_ATTENTIONROWS_H

#include "quant-peft/Conversion/ExecToLLVM/KernelGenerator.h"

namespace mlir::quant_peft {

/// What the forms for few and for many rows have in common.
class AttentionRows : public KernelGenerator {
public:
  using Terms = CpuBuilder::Terms;
  /// One for each bit of a word of the mask.
  static constexpr int64_t tileKeys = 32;

  AttentionRows(CpuBuilder &builder, CpuEmitter &elements, exec::AttentionOp op,
                Value result);

  Term countItems() override {
    return b.multiply(batchExtents) * countBlocks();
  }
  int64_t getGrain() override { return 1; }
  void emitItem(Term item) override;

  /// It takes the rows from `begin` to `end`, of `numRows`.
  Term numRows, begin, end;
  /// The rows of a block.
  int64_t height = 1;

protected:
  struct Tile {
    Term firstKey;
    /// For each row, a word with a bit for each key that counts now.
    Address bits;
    /// The union of those.
    Term seen;
    /// Whether those are the hidden keys, which get `hidden_score`.
    Term isHidden;
  };

  /// Reads the queries, and clears the running state.
  virtual void start() = 0;
  virtual void addTile(const Tile &tile) = 0;
  /// The smallest of the rows' largest scores so far.
  virtual Term findLowestMaximum() = 0;
  /// Passes each row's result to storeFeatures().
  virtual void finish() = 0;

  /// Rows and keys past the end stand for the last one.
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
  /// A row's mask or bias for a tile. Lanes past the last key are arbitrary.
  Term readAlongKeys(Value tensor, Term row, Term firstKey);
  void storeFeatures(Term row, int64_t first, Term values);

  /// From products of queries and keys. `bias` is null if the op has none.
  Term computeScores(const Tile &tile, Term products, Term bias, Term counts);
  /// `exp(earlier - largest)`, and 0 where both are minus infinity.
  Term computeDecay(Term earlier, Term largest);
  /// The same for scores, but smaller; see countHeadroomBits().
  Term computeShares(Term scores, Term largest);
  /// For a row's sum of shares. With no keys at all, the result is 0.
  Term getDivisor(Term sum) {
    return numKeys.equals(0).select(sum.like(1), sum);
  }

  CpuBuilder &b;
  CpuEmitter &elements;
  exec::AttentionOp op;
  Type f32;
  int64_t depth, features, registerLanes;
  Term firstRow, numKeys;
  SmallVector<Term> rowExtents;

private:
  Term countBlocks() { return (end - begin).divideCeil(height); }
  Term readMask(Term row, Term firstKey, Term isHidden);
  void addKeys(Term isHidden);

  Value result;
  SmallVector<Term> batchExtents;
  Position batch;
};

/// With lanes along the depth and the features.
std::unique_ptr<AttentionRows> createFewRows(CpuBuilder &builder,
                                             CpuEmitter &elements,
                                             exec::AttentionOp op,
                                             Value result);
/// With a lane for each row, in blocks that suit `rows` of them.
std::unique_ptr<AttentionRows> createManyRows(CpuBuilder &builder,
                                              CpuEmitter &elements,
                                              exec::AttentionOp op,
                                              Value result, int64_t rows);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_ATTENTIONROWS_H
