//===- ManyRows.h - Attention as in prefill ---------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// With a lane for each row, the softmax crosses no lanes, and both products
// take keys and values as they are stored, one number at a time. Only the
// queries and the result are transposed.
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_MANYROWS_H
#define QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_MANYROWS_H

#include "AttentionRows.h"
#include "Lines.h"

namespace mlir::quant_peft {

class ManyRows : public AttentionRows {
public:
  /// In blocks that suit so many `rows`.
  ManyRows(CpuBuilder &builder, CpuEmitter &elements, AttentionOpInterface op,
           Value result, int64_t rows);

protected:
  void start() override;
  void addTile(const Tile &tile) override;
  Term findLowestMaximum() override;
  void finish() override;
  virtual int64_t getMixedWidth() const { return features; }

  Term load(Address line, Term offset) {
    return b.load(f32, registerLanes, line + offset);
  }
  Address readAsLines(Value tensor);
  Lines::Matrix copyTile(Value tensor, Term firstKey);
  /// Leaves the tile's shares in `scores`, and returns its keys.
  Lines::Matrix shareOut(const Tile &tile);

  Lines lines;
  /// The groups of the tile's keys, up to the last that counts.
  Term keyGroups;
  Address queries, products, scores, maxima, sums, decays, mixed;

private:
  void takeSoftmax(const Tile &tile, Address biases, Term offset);
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_MANYROWS_H
