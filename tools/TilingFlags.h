//===- TilingFlags.h - The flags of the tiled target ------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_TOOLS_TILINGFLAGS_H
#define QUANT_PEFT_TOOLS_TILINGFLAGS_H

#include "quant-peft/Conversion/Passes.h"

#include "llvm/Support/CommandLine.h"

namespace mlir::quant_peft {

struct TilingFlags {
  using Shape = llvm::cl::list<int64_t>;
  using Bytes = llvm::cl::opt<int64_t>;
  using Help = llvm::cl::desc;
  using Kind = llvm::cl::value_desc;

  llvm::cl::OptionCategory category{"Options of the tiled target"};
  llvm::cl::cat listed{category};
  Shape tile{"tile", llvm::cl::CommaSeparated, Kind("extents"),
             Help("The shape of a tile (default 8,128)"), listed};
  Shape block{"block", llvm::cl::CommaSeparated, Kind("extents"),
              Help("The shape of a block (default: the largest that fits)"),
              listed};
  Shape gridOrder{"grid-order", llvm::cl::CommaSeparated, Kind("axes"),
                  Help("From the slowest to the fastest, such as 1,0"), listed};
  Bytes localMemory{"local-memory", llvm::cl::init(TilingOptions().localMemory),
                    Kind("bytes"), Help("Of one core (default 4194304)"),
                    listed};
  Bytes alignment{"alignment", llvm::cl::init(TilingOptions().alignment),
                  Kind("bytes"), Help("Of each local buffer (default 32)"),
                  listed};
  Bytes scratch{"scratch", Kind("bytes"),
                Help("For staged values (default: what is left)"), listed};

  bool areGiven() const {
    return !tile.empty() || !block.empty() || !gridOrder.empty() ||
           localMemory.getNumOccurrences() || alignment.getNumOccurrences() ||
           scratch.getNumOccurrences();
  }
  TilingOptions get() const {
    return {llvm::to_vector(tile),
            llvm::to_vector(block),
            llvm::to_vector(gridOrder),
            localMemory,
            alignment,
            scratch};
  }
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_TOOLS_TILINGFLAGS_H
