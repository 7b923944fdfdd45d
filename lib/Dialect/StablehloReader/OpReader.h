//===- OpReader.h - The pretty form of one op -------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_DIALECT_STABLEHLOREADER_OPREADER_H
#define QUANT_PEFT_LIB_DIALECT_STABLEHLOREADER_OPREADER_H

#include "mlir/IR/OpImplementation.h"

namespace mlir::quant_peft {

/// Parses what follows the name of a StableHLO or CHLO op into `state`, with
/// the attribute names of the generic form.
ParseResult readStablehloOp(OpAsmParser &parser, OperationState &state);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_DIALECT_STABLEHLOREADER_OPREADER_H
