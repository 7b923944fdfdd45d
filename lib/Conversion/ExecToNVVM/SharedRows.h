//===- SharedRows.h - A slab of activations in shared memory ----*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_CONVERSION_EXECTONVVM_SHAREDROWS_H
#define QUANT_PEFT_LIB_CONVERSION_EXECTONVVM_SHAREDROWS_H

#include "TensorCores.h"

namespace mlir::quant_peft {

/// Each part of a slab's row is two halves, of 8 pieces of 16 bytes.
class SharedRows {
public:
  static constexpr int64_t halfBytes = exec::FragmentsAttr::rowBytesPerSlab / 2,
                           piecesPerHalf = halfBytes / vectorBytes,
                           tileRows = 8;

  /// All `rows` of one half and part follow each other. Their pieces are
  /// permuted by the row's number, which is `wgmma`'s 128-byte swizzle.
  static SharedRows swizzled(CudaBuilder &b, Address start, int64_t rows) {
    return {b, start, halfBytes, rows * halfBytes, Term()};
  }
  /// Whole rows of one part, `pitch` apart. Those from `count` on are not
  /// there, and read as the last.
  static SharedRows plain(CudaBuilder &b, Address start, int64_t pitch,
                          Term count) {
    return {b, start, pitch, halfBytes, count};
  }

  /// The same without the first half, if `half` is 1.
  SharedRows skipHalves(Term half) const {
    return {b, start + half * halfDistance, pitch, halfDistance, count};
  }
  Address getStart() const { return start; }
  /// In pieces from the start, for `wgmma`.
  int64_t locateTile(int64_t part, int64_t depthTile) const;

  /// The B operand of `mma` for 8 rows and the pieces `2 * tile` and the next.
  /// Each is loaded only once.
  ArrayRef<Term> getOperand(TensorCores &cores, Term lane, int64_t firstRow,
                            int64_t part, int64_t tile);
  /// For bytes: the four steps of a `row` among those 8.
  Term loadSteps(int64_t firstRow, Term row) const;

private:
  SharedRows(CudaBuilder &b, Address start, int64_t pitch, int64_t halfDistance,
             Term count)
      : b(b), start(start), pitch(pitch), halfDistance(halfDistance),
        count(count) {}

  Address locate(int64_t firstRow, Term row, int64_t half, Term piece) const;

  CudaBuilder &b;
  Address start;
  int64_t pitch, halfDistance;
  /// Null if the rows are swizzled.
  Term count;
  std::map<std::array<int64_t, 3>, Fragment> loaded;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_CONVERSION_EXECTONVVM_SHAREDROWS_H
