//===- PanelReader.h - Decodes packed weights -------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_PANELREADER_H
#define QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_PANELREADER_H

#include "CpuBuilder.h"

#include "quant-peft/Dialect/Exec/Exec.h"

namespace mlir::quant_peft {

/// Reads the layout that `#exec.panels` describes. Unless said otherwise, a
/// vector has one lane for each column of a panel.
class PanelReader {
public:
  PanelReader(CpuBuilder &builder, exec::PanelsAttr panels)
      : b(builder), panels(panels), scheme(panels.getScheme()) {}

  /// What to multiply the codes of the group at `group` by.
  Term loadSteps(Address group, int64_t lanes = exec::PanelsAttr::width);

  /// Calls `visit(slot, weights)` for the 8 slots at `chunk`, with codes
  /// converted to f32 but not scaled.
  void forEachSlot(Address chunk, function_ref<void(int64_t, Term)> visit);

  void prefetchAhead(Address weights, int64_t bytes);

  /// The chunks that hold any values.
  int64_t countChunks() const;
  /// Where chunk `number` of a panel's slots is.
  struct Chunk {
    Address group, slots;
  };
  Chunk locateChunk(Address panel, Term number);

  /// The scaled codes of one column of a chunk, with a lane for each slot.
  Term readColumn(Chunk chunk, Term column);

  /// The values of `dequantize`, bit for bit, at one depth and at `lanes`
  /// columns from `column` on.
  Term readExactly(Address panel, Term depth, Term column, int64_t lanes);

private:
  Term loadWords(Address from, int64_t lanes);
  Term extractCodes(Term words, Term::Operand bitOffset);

  CpuBuilder &b;
  exec::PanelsAttr panels;
  SchemeAttr scheme;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_PANELREADER_H
