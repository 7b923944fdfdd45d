//===- TileWriter.h - Stores the rows of a matmul ---------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_TILEWRITER_H
#define QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_TILEWRITER_H

#include "quant-peft/Conversion/ExecToLLVM/CpuEmitter.h"

namespace mlir::quant_peft {

/// Writes the records of `exec.tile_rows`.
class TileWriter {
public:
  TileWriter(CpuBuilder &builder, CpuEmitter &elements, exec::TileRowsOp op,
             Address output)
      : rows(builder, elements, op, op.getTiles().getBatches()), b(builder),
        elements(elements), tiles(op.getTiles()), output(output) {}

  int64_t getSlotsPerRecord() const { return tiles.getSlotsPerRecord(); }

  /// Fills a record with `count` values, and then zeros. `read` gives the
  /// emitter's lanes of them, from a slot of the record on.
  void write(Term row, Term record, int64_t count,
             function_ref<Term(int64_t)> read);

  const MatmulRows rows;

private:
  void storeQuantized(Term values, Address record);
  Address locateRecord(Term row, Term record);

  CpuBuilder &b;
  CpuEmitter &elements;
  exec::TilesAttr tiles;
  Address output;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_TILEWRITER_H
