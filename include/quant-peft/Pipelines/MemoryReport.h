//===- MemoryReport.h - What tiled kernels keep where -----------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_PIPELINES_MEMORYREPORT_H
#define QUANT_PEFT_PIPELINES_MEMORYREPORT_H

#include "mlir/IR/BuiltinOps.h"
#include "llvm/Support/JSON.h"

namespace mlir::quant_peft {

/// The buffers of each tiled kernel.
class MemoryReport {
public:
  MemoryReport() = default;
  /// Reads a module after its plan stage.
  explicit MemoryReport(ModuleOp module);

  bool empty() const { return kernels.empty(); }
  void printTable(raw_ostream &stream) const;
  llvm::json::Array toJson() const;

private:
  struct Buffer {
    StringRef role;
    SmallVector<int64_t> shape;
    std::string type;
    int64_t slots, offset, bytes;
  };
  struct Kernel {
    std::string name;
    /// Of the op that it computes, or 0.
    unsigned line;
    SmallVector<int64_t> extents, block, tile;
    int64_t usedBytes, localMemory;
    /// The smallest useful size, the one that it got, and the largest useful.
    SmallVector<int64_t> scratch;
    std::vector<Buffer> buffers = {};
    /// Nothing if an extent is dynamic.
    std::optional<double> movedBytes = {}, operations = {};

    std::optional<double> getIntensity() const {
      return movedBytes > 0 ? std::optional(*operations / *movedBytes)
                            : std::nullopt;
    }
  };

  std::vector<Kernel> kernels;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_PIPELINES_MEMORYREPORT_H
