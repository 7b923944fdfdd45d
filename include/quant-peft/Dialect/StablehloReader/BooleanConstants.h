//===- BooleanConstants.h - Newer text --------------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_DIALECT_STABLEHLOREADER_BOOLEANCONSTANTS_H
#define QUANT_PEFT_DIALECT_STABLEHLOREADER_BOOLEANCONSTANTS_H

#include "llvm/Support/MemoryBuffer.h"

namespace mlir::quant_peft {

/// Newer MLIR, as in recent jaxlib, prints a large `i1` constant in hex with a
/// byte per element, where MLIR 22 reads a bit per element. Rewrites such
/// constants, keeping every line and column. Other text passes through.
std::unique_ptr<llvm::MemoryBuffer>
respellBooleanConstants(std::unique_ptr<llvm::MemoryBuffer> source);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_DIALECT_STABLEHLOREADER_BOOLEANCONSTANTS_H
