//===- BlockDot.h - Integer products of a block of rows ---------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_BLOCKDOT_H
#define QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_BLOCKDOT_H

#include "IntegerDot.h"

#include "quant-peft/Codegen/Emitters/PanelDecoder.h"

namespace mlir::quant_peft {

/// Multiplies int8 activations by the levels of a strip of panels, exactly. The
/// levels become bytes with a bias, which a record's correction takes out.
class BlockDot {
public:
  using Terms = CpuBuilder::Terms;

  /// Some consecutive slots of one block.
  struct Piece {
    /// Of each row.
    ArrayRef<Address> records;
    /// The piece's own first chunk, in the first panel.
    Address chunks;
    int64_t firstSlot = 0, numSlots = exec::DepthAttr::block;
    /// Whether `chunks` is what decode() wrote.
    bool isDecoded = false;
  };

  /// `others` are the distances in bytes to any further panels.
  BlockDot(CpuBuilder &builder, exec::TilesAttr tiles, exec::PanelsAttr panels,
           ArrayRef<Term> others);
  /// For pieces that are decoded already, with levels in this range.
  BlockDot(CpuBuilder &builder, exec::TilesAttr tiles, int64_t lanes,
           int64_t lowest, int64_t highest);

  /// For each row, an i32 for each column. With a minimum, levels count from 0.
  Terms multiply(const Piece &piece);

  /// Stores the levels of `piece` as bytes, and after them their sizes if they
  /// are wide.
  void decode(const Piece &piece, Address target);
  int64_t getDecodedBytesPerSlot() const { return isWide ? 2 * lanes : lanes; }
  /// The correction of a row's `record` for the piece from `firstSlot` on, as a
  /// float, and what turns that into the sum of the activations' codes.
  Term loadCorrection(Address record, int64_t firstSlot);
  double getSumPerCorrection() const;
  /// The correction, for a product with every column.
  Term repeatCorrection(Address record, int64_t firstSlot);

private:
  Term decodeQuad(Address chunk, int64_t half);
  Term loadQuad(const Piece &piece, int64_t slot);
  Term findSizes(Term quad);
  Term broadcastWord(Address from, Type lane);
  Term cancelBias(Address record, int64_t firstSlot);
  Terms multiplyInPairs(const Piece &piece);
  Terms multiplyWithSigns(const Piece &piece);
  Terms multiplyInQuads(const Piece &piece);

  CpuBuilder &b;
  exec::TilesAttr tiles;
  exec::PanelsAttr panels;
  Terms others;
  DotKind kind;
  int64_t lanes, bias, largestByte;
  /// Whether the levels need all of a byte.
  bool isWide;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_BLOCKDOT_H
