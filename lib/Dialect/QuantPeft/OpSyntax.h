//===- OpSyntax.h - Custom directives of assembly formats -------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_DIALECT_QUANTPEFT_OPSYNTAX_H
#define QUANT_PEFT_LIB_DIALECT_QUANTPEFT_OPSYNTAX_H

#include "quant-peft/Dialect/QuantPeft/QuantPeft.h"

namespace mlir::quant_peft {

/// `<int4:group=32>` or `q4_0_transpose`.
ParseResult parseSchemeOrMethod(OpAsmParser &parser, SchemeAttr &scheme,
                                SimulationMethodAttr &method);
void printSchemeOrMethod(OpAsmPrinter &printer, Operation *, SchemeAttr scheme,
                         SimulationMethodAttr method);

ParseResult parsePruneMethod(OpAsmParser &parser, PruneMethodAttr &method);
void printPruneMethod(OpAsmPrinter &printer, Operation *,
                      PruneMethodAttr method);

/// `{"name" = %value : type, ...}`.
ParseResult
parseNamedState(OpAsmParser &parser, ArrayAttr &names,
                SmallVectorImpl<OpAsmParser::UnresolvedOperand> &state,
                SmallVectorImpl<Type> &types);
void printNamedState(OpAsmPrinter &printer, Operation *, ArrayAttr names,
                     OperandRange state, TypeRange types);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_DIALECT_QUANTPEFT_OPSYNTAX_H
