//===- ExpandedStrip.h - Weights expanded to f32 ----------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_EXPANDEDSTRIP_H
#define QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_EXPANDEDSTRIP_H

#include "PanelReader.h"
#include "TileRecords.h"

namespace mlir::quant_peft {

/// A stretch of the depth of some adjacent panels, expanded to f32 on the
/// stack, where many tiles share it. A vector has a lane for each of its
/// columns.
class ExpandedStrip {
public:
  using Terms = CpuBuilder::Terms;

  ExpandedStrip(CpuBuilder &builder, exec::MatmulOp matmul, int64_t numPanels);

  static int64_t countStretchSlots(CpuBuilder &b, exec::MatmulOp matmul);
  int64_t getNumStretches() const { return numStretches; }
  /// About how much of a panel a stretch takes.
  int64_t getStretchBytes() const {
    return stored.getPanelBytes() * chunksPerStretch / numChunks;
  }
  /// Expands one `stretch` of the panels from `firstPanel` on, in the batch
  /// of packed weights at `batch`. Columns past the end get some other's
  /// values.
  void fill(Address batch, Term firstPanel, Term stretch);
  /// For each row of `tile`, the product of that stretch.
  Terms multiply(const TileRecords &tile, Term stretch);

  /// From now on, rows are not made of records. `findOffset` leads from the
  /// start of one to its float at some depth.
  void useOffsets(Term stretch, function_ref<Term(Term)> findOffset);

private:
  Term countChunks(Term stretch);
  Address locate(Term chunk, Term::Operand slot, Term::Operand column);
  /// The depth at a slot, and whether the slot is only padding.
  std::pair<Term, Term> findDepth(Term stretch, Term slot);
  void expand(Address panel, Term stretch, Term column);
  void expandTransposed(Address batch, Term firstPanel, Term stretch);

  CpuBuilder &b;
  exec::TilesAttr tiles;
  exec::PanelsAttr stored;
  PanelReader reader;
  bool isTransposed;
  int64_t numPanels, numChunks, numStretches, chunksPerStretch;
  /// `offsets` has an index for each slot of a stretch, if it is not null.
  Address floats, offsets;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_EXPANDEDSTRIP_H
