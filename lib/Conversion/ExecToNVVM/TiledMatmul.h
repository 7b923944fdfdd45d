//===- TiledMatmul.h - A matmul cut into tiles ------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// If there are too few tiles to fill the GPU, the depth is split too. The sums
// of the splits are added in the order of the depth, so results repeat.
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_CONVERSION_EXECTONVVM_TILEDMATMUL_H
#define QUANT_PEFT_LIB_CONVERSION_EXECTONVVM_TILEDMATMUL_H

#include "MatmulGrid.h"
#include "SlabMultiplier.h"

namespace mlir::quant_peft {

/// What both ways of feeding the tensor cores have in common. Twins have half
/// of a block's warps each.
class TiledMatmul : public MatmulGrid {
public:
  explicit TiledMatmul(const MatmulGrid &matmul);

protected:
  /// A tile, or a split of one. Its rows and panels lie in one batch, and its
  /// first row is counted over all batches.
  struct Work {
    Term batch, firstRow, rowCount, firstPanel, panelCount, firstSlab,
        slabCount;
  };
  /// Some threads, and this one's number among them.
  struct Crew {
    Term thread;
    int64_t threads;
  };
  /// Gives the sums at a row and a column, where the products stand side by
  /// side.
  using SumsReader = function_ref<Term(Term, Term)>;

  Term countTiles() const { return b.multiply(getGridExtents()); }
  Work locateWork(Term tile, Term split, Term splits);

  /// `slab` counts from the first of `work`.
  Address getRecords(const Work &work, Term slab, int64_t product) const;
  /// Loops carry the number of the current buffer, since a remainder costs
  /// more.
  Term advanceBuffer(Term number, int64_t distance) const;
  Address getBuffer(Term number) const;

  Terms getZeros() const;
  /// Adds this warp's products of the slab in `buffer`.
  Terms multiply(Term buffer, ArrayRef<Term> sums,
                 std::optional<TensorCores::Turns> turns = {});
  /// Applies any scales that are left, and puts the sums in shared memory.
  void storeSums(const Work &work, ArrayRef<Term> sums);
  /// From `shared`, which may be that of another block.
  Term loadSums(Address shared, Term row, Term column);

  /// A place in the workspace holds the sums of one split.
  int64_t getPartialBytes() const {
    return shape.tile.rows * shape.getSumsPitch();
  }
  void storePartial(const Work &work, const Crew &crew, Term place);
  static constexpr int64_t maxSplitsAtRunTime = 4;
  Term addPartials(Term firstPlace, Term splits, Term row, Term column);

  /// Runs the epilogue, and stores.
  void finish(const Work &work, const Crew &crew, SumsReader read);

private:
  SmallVector<Term> getGridExtents() const;
  int64_t getWarpsPerProduct() const {
    return shape.tile.warps / shape.countProducts();
  }
  /// Runs `body` with this warp's product and its multiplier. For twins of one
  /// format that is the first, and the second lies `skip` times as far on.
  Terms withOwnProduct(
      ArrayRef<Term> sums,
      function_ref<Terms(SlabMultiplier &, int64_t product, Term skip)> body);

  /// Of a vector of sums.
  int64_t lanes = 1;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_CONVERSION_EXECTONVVM_TILEDMATMUL_H
