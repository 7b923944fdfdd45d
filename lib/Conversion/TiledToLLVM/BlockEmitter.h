//===- BlockEmitter.h - One block of a grid, on a CPU -----------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// A thread stands for a core, and has that core's local memory. A copy is done
// when it returns, so a buffer needs only its first slot.
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_CONVERSION_TILEDTOLLVM_BLOCKEMITTER_H
#define QUANT_PEFT_LIB_CONVERSION_TILEDTOLLVM_BLOCKEMITTER_H

#include "quant-peft/Conversion/ExecToLLVM/CpuEmitter.h"

#include "quant-peft/Dialect/Tiled/Tiled.h"

namespace mlir::quant_peft {

struct BlockEmitter {
  CpuBuilder &b;
  CpuEmitter &elements;
  tiled::GridOp grid;
  Address localMemory, output;
  /// Of the grid, and the number of this block on each axis.
  SmallVector<Term> extents, blockIndex;
  /// Of the scalars within the grid.
  DenseMap<Value, Term> values;

  Term lookUp(Value scalar) {
    Term value = values.lookup(scalar);
    return value ? value : elements.getIndex(scalar);
  }
  Address getBuffer(Value buffer) const {
    return localMemory + buffer.getDefiningOp<tiled::AllocOp>().getOffset();
  }
  /// How many of `length` elements from `first`, a multiple of that, lie below
  /// `extent`.
  Term countInside(Term extent, Term first, int64_t length) const {

    return (extent % length).getConstant() == 0
               ? b.index(length)
               : (extent - first).clamp(0, length);
  }
  /// Runs `body` for each position within `counts`, in row-major order.
  void forEachPosition(ArrayRef<Term> counts,
                       function_ref<void(ArrayRef<Term>)> body,
                       SmallVector<Term> outer = {});

  void emitScalarOp(Operation *op);

  /// How many elements of the current tile lie within the grid, by axis.
  SmallVector<Term> countInTile(tiled::TilesOp tiles);
  // In TiledCopies.cpp.
  void emitCopy(Value array, Address data, AffineMap map, Value buffer,
                ArrayRef<Term> position, bool isInward);

  // In TiledCombining.cpp.
  void emitDot(tiled::DotOp op);
  void emitReduce(tiled::ReduceOp op);
  void emitScatter(tiled::ScatterOp op);
  // In TiledLanes.cpp.
  void emitCompute(tiled::ComputeOp op);
  void emitDraw(tiled::PrngRandomBitsOp op);
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_CONVERSION_TILEDTOLLVM_BLOCKEMITTER_H
