//===- TileKernel.h - One tile times one panel ------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_TILEKERNEL_H
#define QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_TILEKERNEL_H

#include "PanelReader.h"

namespace mlir::quant_peft {

/// The inner loops of a matmul. Sums are one vector per row of the tile, with a
/// lane per column of the panel.
class TileKernel {
public:
  using Terms = CpuBuilder::Terms;

  TileKernel(CpuBuilder &builder, exec::TilesAttr tiles,
             exec::PanelsAttr panels)
      : b(builder), tiles(tiles), panels(panels), reader(builder, panels) {}

  /// The whole product, with the weights unpacked in registers.
  Terms multiply(Address tile, int64_t height, Address panel);

  /// The chunks that hold any values.
  int64_t countChunks() const;
  /// Expands `count` chunks of `panel`, from `first` on, into f32 at `staged`.
  void stage(Address panel, Term first, Term count, Address staged);
  /// Adds to `sums` the product of those chunks and the same ones of `tile`.
  Terms multiplyStaged(Address tile, Term first, Term count, Address staged,
                       ArrayRef<Term> sums);

private:
  Terms multiplyGroup(Address records, int64_t height, Address slots,
                      int64_t size);
  Terms accumulateChunk(PanelReader &source, Address records, int64_t height,
                        Address chunk, ArrayRef<Term> sums);
  Terms accumulateBlock(Address records, Address block, ArrayRef<Term> sums);
  Terms dotNibbles(Address records, int64_t height, Address block);
  Terms dotBytes(Address records, int64_t height, Address block);
  Term broadcastWord(Address from, Type lane);
  void prefetchAhead(Address weights, int64_t bytes);

  CpuBuilder &b;
  exec::TilesAttr tiles;
  exec::PanelsAttr panels;
  PanelReader reader;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_TILEKERNEL_H
