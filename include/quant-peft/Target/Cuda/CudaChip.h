//===- CudaChip.h - The GPUs that code is made for --------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_TARGET_CUDA_CUDACHIP_H
#define QUANT_PEFT_TARGET_CUDA_CUDACHIP_H

#include "mlir/IR/Location.h"
#include "mlir/Support/LLVM.h"

#include <string>
#include <vector>

namespace mlir::quant_peft {

/// The nested module that holds the kernels of a GPU.
inline constexpr StringLiteral deviceModuleName = "device";

/// How a quantized matmul is cut up. See docs/gpu.md.
struct MatmulTile {
  enum Engine : uint8_t {
    /// For a few rows: each warp takes a part of the depth of all panels.
    Direct,
    /// `mma.sync` or `wgmma`: each warp takes the whole depth of its panels.
    Warps,
    WarpGroups
  } engine;
  /// A block takes so many rows. Each of its warps takes `panels` of 16
  /// columns.
  int64_t rows, warps, panels;
  /// The slabs of the depth that shared memory holds, or for the direct engine
  /// the panels' records that each warp holds.
  int64_t buffers;
  /// The depth is split until there are at most so many blocks. With bulk
  /// copies, so many blocks also take all tiles in turn, if there are more.
  int64_t blocks;

  /// With fewer, no copy would be under way while a slab is multiplied.
  static constexpr int64_t minBuffers = 2;
  static constexpr StringLiteral engineNames[] = {"direct", "mma", "wgmma"};

  bool usesWarpGroups() const { return engine == WarpGroups; }
  bool operator==(const MatmulTile &) const = default;
};

/// A row of the table of chips.
struct CudaChipRow {
  /// As ptxas spells it.
  StringLiteral name;
  StringLiteral description;
  /// LLVM's name for a PTX that knows the chip. 8.1 is the first with 32 KiB of
  /// parameters.
  StringLiteral ptxVersion;
  /// If set, the older chip whose instructions the code keeps to.
  StringLiteral instructionSet = "";
  /// For a block, on every GPU that the code runs on.
  int64_t sharedBytes = 99 << 10;
  /// The rest is for tuning, and describes the best-known GPU of its kind.
  int64_t processors;
  int64_t sharedBytesPerProcessor = 100 << 10, threadsPerProcessor = 1536;
  /// For one processor and cycle: its share of the memory's bytes, and the
  /// multiply-adds of `mma.sync` with f32 sums.
  double bytesPerCycle, productsPerCycle;
  /// What ptxas takes for a matmul's thread beyond what it does on Ampere.
  int64_t extraRegisters = 0;
  /// The most blocks that share the depth of a tile.
  int64_t maxSplits = 16;
  /// If it has clusters, the processors in each group that one must fit in.
  std::array<int64_t, 8> clusterGroups = {};
  /// Bulk copies with `mbarrier`, and clusters of blocks.
  bool hasBulkCopies = false;
  bool hasWarpGroups = false;
};

class CudaChip : public CudaChipRow {
public:
  /// `tilesPath` may name a table of tiles.
  static FailureOr<CudaChip> get(StringRef name, StringRef tilesPath,
                                 Location location);

  StringRef getName() const { return name; }
  StringRef getInstructionSet() const {
    return instructionSet.empty() ? name : instructionSet;
  }
  /// Whether a kernel may start before the one before it has ended.
  bool overlapsLaunches() const;

  /// What each thread, and each block, may have if a processor is to hold so
  /// many blocks.
  static int64_t countRegisters(int64_t threads, int64_t blocks = 1);
  int64_t countSharedBytes(int64_t blocks) const;
  /// The blocks that run at once, if each processor can hold `perProcessor`.
  int64_t countResident(int64_t perProcessor, int64_t clusterSize = 1) const;

  /// The entry of the table for the fewest rows that suffice, and among those
  /// for the most similar shape.
  std::optional<MatmulTile> findTile(int64_t rows, int64_t depth,
                                     int64_t columns) const;

private:
  struct Entry {
    int64_t rows, depth, columns;
    MatmulTile tile;
  };

  explicit CudaChip(const CudaChipRow &row) : CudaChipRow(row) {}
  LogicalResult readTiles(StringRef text, StringAttr file);

  std::vector<Entry> entries;
  /// Whether an entry serves only its own shape.
  bool isExact = false;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_TARGET_CUDA_CUDACHIP_H
