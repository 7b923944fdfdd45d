//===- SlabMultiplier.h - A matmul's work on tensor cores -------*- C++ -*-===//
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

#ifndef QUANT_PEFT_LIB_CONVERSION_EXECTONVVM_SLABMULTIPLIER_H
#define QUANT_PEFT_LIB_CONVERSION_EXECTONVVM_SLABMULTIPLIER_H

#include "SharedRows.h"

namespace mlir::quant_peft {

/// A thread's sums are those of its first panel, 4 for each 8 rows, and then
/// those of its second.
class SlabMultiplier {
public:
  using Terms = KernelBuilder::Terms;

  /// A warp takes the rows and panels of `tile`. Each row is the sum of so many
  /// `parts` of `type`.
  SlabMultiplier(CudaBuilder &builder, exec::FragmentsAttr layout, Type type,
                 int64_t parts, const MatmulTile &tile, Term lane);

  Terms getZeros() const;
  /// Loads all of `rows` now, for several calls of multiply().
  void load(SharedRows &rows);
  /// Adds the products of one slab. The warp's records start at `record`.
  Terms multiply(SharedRows &rows, Address record, ArrayRef<Term> sums);
  /// Applies the scales of a layout that has them at its end. `findScales`
  /// takes a panel of the warp.
  Terms scaleOnce(ArrayRef<Term> sums,
                  function_ref<Address(int64_t)> findScales);

  /// If set, the warp group waits for its turn at the tensor cores.
  std::optional<TensorCores::Turns> turns;

private:
  /// What to multiply the sums of a thread's near and far column by.
  using Factors = std::array<Term, 2>;
  /// A slab or a half of one in shared memory: its rows, and the codes and
  /// scales of the warp's first panel, whose record is `record`.
  struct Stretch {
    SharedRows &rows;
    Address record, codes, scales;
    Term firstHalf;
    int64_t tiles;
  };

  Factors loadFactors(Address scales);
  Factors loadSegmentFactors(const Stretch &stretch, int64_t panel,
                             int64_t firstTile, int64_t term);
  Address locateScales(const Stretch &stretch, int64_t panel,
                       int64_t firstTile);
  Factors loadZeroPoints(const Stretch &stretch, int64_t panel,
                         int64_t firstTile);
  SmallVector<Fragment, 0> decodeSegment(TensorCores::Record &record,
                                         const Stretch &stretch, int64_t panel,
                                         int64_t firstTile, int64_t term);
  /// The first tile of each segment, with each of the weights' terms.
  SmallVector<std::pair<int64_t, int64_t>> listTerms(const Stretch &stretch);
  void accumulate(MutableArrayRef<Term> sums, ArrayRef<Term> products,
                  const Factors &factors);
  Fragment multiplyFloats(SharedRows &rows, int64_t firstRow, int64_t firstTile,
                          ArrayRef<Fragment> weights);
  Fragment multiplyBytes(SharedRows &rows, int64_t firstRow, int64_t firstTile,
                         ArrayRef<Fragment> weights);
  Terms multiplyInWarps(const Stretch &stretch, ArrayRef<Term> sums);
  Terms multiplyInWarpGroups(const Stretch &stretch, ArrayRef<Term> sums);

  CudaBuilder &b;
  MatmulTile tile;
  exec::FragmentsAttr layout;
  TensorCores cores;
  Term lane;
  bool takesBytes;
  int64_t parts, sumsPerPanel, tilesPerSegment;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_CONVERSION_EXECTONVVM_SLABMULTIPLIER_H
