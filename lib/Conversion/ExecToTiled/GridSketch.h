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
  struct Axis {
    enum Kind : uint8_t {
      /// Its tile is that of the options.
      Usual,
      /// Its tile is one element.
      Stepped,
      /// The same, but its blocks lie along a TPU's lanes.
      Listed,
      /// Its tile is the whole block, which keeps chains of additions short.
      Reduced,
      /// Of a dot: so is this tile by default, for which weights are decoded
      /// once.
      Rows,
      /// Of a dot: its tile fills a TPU's lanes, and holds whole groups.
      Contracted
    } kind;
    std::optional<int64_t> longestBlock = std::nullopt;
  };

  /// A buffer that holds one tile along some axes.
  struct Temporary {
    tiled::AllocOp buffer;
    SmallVector<int64_t> axes;
  };

  /// A buffer for blocks of an array, or for an accumulator.
  struct Window {
    tiled::AllocOp buffer;
    /// For each axis of the grid, the elements that share one of the buffer, or
    /// 0 if all do.
    SmallVector<int64_t> groups;
  };

  tiled::GridOp grid;
  SmallVector<Axis> axes = {};
  /// The leading axes, to which the options do not apply.
  int64_t padding = 0;
  SmallVector<Window> windows = {};
  SmallVector<Temporary> temporaries = {};
  /// Whether a value may pass through `scratch`.
  bool canStage = false;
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
