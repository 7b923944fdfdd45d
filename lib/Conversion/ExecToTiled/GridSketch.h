//===- GridSketch.h - A grid that has no sizes yet --------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_CONVERSION_EXECTOTILED_GRIDSKETCH_H
#define QUANT_PEFT_LIB_CONVERSION_EXECTOTILED_GRIDSKETCH_H

#include "quant-peft/Conversion/Passes.h"
#include "quant-peft/Dialect/Exec/Exec.h"
#include "quant-peft/Dialect/Tiled/Tiled.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace mlir::quant_peft {

/// A grid with all of its ops, and what limits its tiles and blocks.
struct GridSketch {
  /// A buffer for blocks of an array.
  struct Window {
    tiled::AllocOp buffer;
    /// For each axis of the grid, the elements that share one of the buffer, or
    /// 0 if all do.
    SmallVector<int64_t> groups;
  };

  tiled::GridOp grid;
  tiled::TilesOp tiles;
  /// The leading axes that only bring the grid's rank up to 2.
  int64_t padding = 0;
  SmallVector<Window> windows = {};
  /// Holds one tile: the words of `draw`, or else a staged value. May be null.
  tiled::AllocOp scratch = {};
  exec::DrawOp draw = {};
  /// For each check in the grid, the one of the kernel that it repeats.
  DenseMap<Operation *, Operation *> checks;
};

/// Builds a grid that computes the result of `kernel`, before its terminator.
FailureOr<GridSketch> sketchGrid(func::FuncOp kernel);

LogicalResult verifyTilingOptions(const TilingOptions &options,
                                  Location location);

/// Chooses the tile, the block and the order, and places the buffers.
LogicalResult planMemory(GridSketch &sketch, const TilingOptions &options);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_CONVERSION_EXECTOTILED_GRIDSKETCH_H
