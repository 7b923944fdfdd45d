//===- CudaTarget.h - A GPU, and how to tile for it -------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_TARGET_CUDATARGET_H
#define QUANT_PEFT_TARGET_CUDATARGET_H

#include "mlir/IR/Location.h"
#include "mlir/Support/LLVM.h"

#include <string>
#include <vector>

namespace mlir::quant_peft {

/// How a quantized matmul is cut up. See lib/Target/CudaTiles.txt.
struct MatmulTile {
  /// `wgmma`, or else `mma.sync`.
  bool usesWarpGroups;
  /// A block takes so many rows, and `warps * panels` panels of 16 columns.
  int64_t rows, warps, panels;
  /// The steps of the depth that shared memory holds.
  int64_t stages;
  /// The depth is split until there are about so many blocks. On Hopper, so
  /// many blocks also take all tiles in turn, if there are more.
  int64_t blocks;

  /// With fewer, no copy would be under way during a step.
  static constexpr int64_t minStages = 2;
};

class CudaTarget {
public:
  /// `chip` is sm_80 or sm_90a. `tilesPath` may name a file to use in place of
  /// the built-in table of tiles.
  static FailureOr<CudaTarget> get(StringRef chip, StringRef tilesPath,
                                   Location location);

  StringRef getChip() const { return isHopper() ? "sm_90a" : "sm_80"; }
  bool isHopper() const { return hopper; }
  /// For a block. Code for sm_80 also runs on chips with less than an A100.
  int64_t getSharedBytes() const { return (isHopper() ? 227 : 99) << 10; }

  /// The entry of the table for the fewest rows that suffice, and among those
  /// for the most similar shape.
  MatmulTile chooseTile(int64_t rows, int64_t depth, int64_t columns) const;

private:
  struct Entry {
    int64_t rows, depth, columns;
    MatmulTile tile;
  };
  LogicalResult readTiles(StringRef text, StringAttr name);

  bool hopper = false;
  std::vector<Entry> entries;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_TARGET_CUDATARGET_H
