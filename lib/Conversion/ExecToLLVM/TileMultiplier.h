//===- TileMultiplier.h - One tile times one panel --------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_TILEMULTIPLIER_H
#define QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_TILEMULTIPLIER_H

#include "BlockDot.h"
#include "PanelReader.h"
#include "TileRecords.h"

namespace mlir::quant_peft {

/// The inner loops of a matmul with int8 activations, or with few rows. Sums
/// are one vector per row of the tile, with a lane per column of the panel.
class TileMultiplier {
public:
  using Terms = CpuBuilder::Terms;

  /// `others` are the distances in bytes to any further panels of a strip,
  /// whose lanes follow. Only int8 activations allow them. Unless it
  /// `prefetches`, the weights should be in the cache.
  TileMultiplier(CpuBuilder &builder, exec::TilesAttr tiles,
                 exec::PanelsAttr panels, ArrayRef<Term> others,
                 bool prefetches)
      : b(builder), tiles(tiles), panels(panels), reader(builder, panels),
        others(others), prefetches(prefetches),
        lanes((1 + std::ssize(others)) * exec::PanelsAttr::width) {}

  /// The whole product, with the weights unpacked in registers.
  Terms multiply(const TileRecords &tile, Address panel);
  /// The same for float weights, with the bits that an `ExpandedStrip` gives.
  Terms multiplyByStretches(const TileRecords &tile, Address panel,
                            int64_t stretch);

  /// Whether it pays to decode the blocks of `panels` once for many tiles of
  /// int8.
  static bool shouldDecodeAhead(const CpuChip &chip, exec::PanelsAttr panels);
  int64_t getDecodedBlockBytes();
  /// Stores the levels and the scales of a block, by its number in `panel`.
  void decodeBlock(Address panel, Term block, Address target);
  /// Adds the products of one record of each row, as multiply() would.
  Terms accumulateDecoded(ArrayRef<Address> records, Address decoded,
                          function_ref<Term(int64_t)> loadTotal);

private:
  /// Gives the steps of a group, and what findOffsetFactors() does or null.
  using ReadScales = function_ref<std::pair<Term, Term>(int64_t firstSlot)>;
  std::pair<Term, Term> readStepsAndFactors(const PanelGroup &group);
  bool hasShortGroups() const;
  int64_t getDecodedGroupBytes();
  Terms accumulatePieces(ArrayRef<BlockDot::Piece> pieces, ReadScales read,
                         ArrayRef<Term> totals);
  Terms multiplyGroup(const TileRecords &records, const PanelGroup &group,
                      int64_t size, bool isInOrder = false);
  Terms scaleGroup(const TileRecords &records, const PanelGroup &group,
                   int64_t size, Terms sums, ArrayRef<Term> totals);
  Terms sumCorrections(const TileRecords &records, int64_t size);
  Terms accumulateChunk(ArrayRef<Address> records, Address chunk, Term steps,
                        Term offsets, ArrayRef<Term> sums);
  /// A minimum cannot be taken out of a sum of floats without losing precision.
  bool scalesEachWeight() const {
    return panels.getScheme() && panels.getScheme().hasMinimum() &&
           !tiles.isQuantized();
  }
  Terms accumulateBlock(const BlockDot::Piece &block, ArrayRef<Term> sums);
  Terms accumulateShortGroups(const TileRecords &tile, Address panel,
                              Term block, int64_t size, ArrayRef<Term> totals);
  Term findOffsetFactors(const PanelGroup &group, Term steps);
  BlockDot makeDot() { return {b, tiles, panels, others}; }
  Term readScales(const PanelGroup &group,
                  Term (PanelReader::*read)(const PanelGroup &));
  void prefetchAhead(Address first, int64_t bytes);

  CpuBuilder &b;
  exec::TilesAttr tiles;
  exec::PanelsAttr panels;
  PanelReader reader;
  Terms others;
  bool prefetches;
  int64_t lanes;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_TILEMULTIPLIER_H
