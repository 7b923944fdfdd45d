//===- StablehloReader.h - StableHLO syntax ---------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_DIALECT_STABLEHLOREADER_STABLEHLOREADER_H
#define QUANT_PEFT_DIALECT_STABLEHLOREADER_STABLEHLOREADER_H

#include "mlir/IR/DialectRegistry.h"

namespace mlir::quant_peft {

/// Registers `stablehlo`, `chlo` and `sdy` dialects that define no ops and
/// verify nothing. They read the pretty form into the same unregistered ops and
/// opaque attributes as the generic form gives.
///
/// For tools only: a second dialect of one name aborts the process, so a
/// compiler that has the real StableHLO must never call this.
void registerStablehloReader(DialectRegistry &registry);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_DIALECT_STABLEHLOREADER_STABLEHLOREADER_H
