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

#include "AttentionReader.h"

namespace mlir::quant_peft {

/// What the forms for few and for many rows have in common.
class AttentionRows : public KernelGenerator, public AttentionReader {
public:
  AttentionRows(CpuBuilder &builder, CpuEmitter &elements,
                AttentionOpInterface op, Value result)
      : AttentionReader(builder, elements, op), begin(b.index(0)), end(numRows),
        result(result) {}

  Term countItems() override {
    return b.multiply(batchExtents) * countBlocks();
  }
  int64_t getGrain() override { return 1; }
  void emitItem(Term item) override;

  /// It takes the rows from `begin` to `end`, of `numRows`.
  Term begin, end;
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

  void storeFeatures(Term row, int64_t first, Term values);

  /// Minus infinity unless a key `counts`.
  Term computeScores(const Tile &tile, Term products, Term bias, Term counts) {
    return counts.select(
        tile.isHidden.select(getHiddenScore(op),
                             AttentionReader::computeScores(products, bias)),
        -INFINITY);
  }
  /// For a row's sum of shares. With no keys at all, the result is 0.
  Term getDivisor(Term sum) {
    return numKeys.equals(0).select(sum.like(1), sum);
  }

private:
  Term countBlocks() { return (end - begin).divideCeil(height); }
  Term readMask(Term row, Term firstKey, Term isHidden);
  void addKeys(Term isHidden);

  Value result;
};

/// With lanes along the depth and the features.
std::unique_ptr<AttentionRows> createFewRows(CpuBuilder &builder,
                                             CpuEmitter &elements,
                                             exec::AttentionOp op,
                                             Value result);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_ATTENTIONROWS_H
