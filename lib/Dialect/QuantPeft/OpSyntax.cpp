//===- OpSyntax.cpp - Custom directives of assembly formats ---------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "OpSyntax.h"

#include "mlir/IR/Builders.h"

using namespace mlir;
using namespace mlir::quant_peft;

ParseResult quant_peft::parseSchemeOrMethod(OpAsmParser &parser,
                                            SchemeAttr &scheme,
                                            SimulationMethodAttr &method) {
  SMLoc start = parser.getCurrentLocation();
  StringRef name;
  if (failed(parser.parseOptionalKeyword(&name)))
    return parser.parseCustomAttributeWithFallback(scheme);
  std::optional<SimulationMethod> known = symbolizeSimulationMethod(name);
  if (!known)
    return parser.emitError(start) << "unknown method '" << name
                                   << "'; expected none, int4, int8, q4_0, "
                                      "q4_0_transpose, sfp8 or a <scheme>";
  method = SimulationMethodAttr::get(parser.getContext(), *known);
  return success();
}

void quant_peft::printSchemeOrMethod(OpAsmPrinter &printer, Operation *,
                                     SchemeAttr scheme,
                                     SimulationMethodAttr method) {
  if (method)
    printer << stringifyEnum(method.getValue());
  else
    printer.printStrippedAttrOrType(scheme);
}

ParseResult quant_peft::parsePruneMethod(OpAsmParser &parser,
                                         PruneMethodAttr &method) {
  SMLoc start = parser.getCurrentLocation();
  std::string name;
  if (parser.parseKeywordOrString(&name))
    return failure();
  FailureOr<PruneMethod> known =
      parsePruneMethodName(name, [&] { return parser.emitError(start); });
  if (succeeded(known))
    method = PruneMethodAttr::get(parser.getContext(), *known);
  return LogicalResult(known);
}

void quant_peft::printPruneMethod(OpAsmPrinter &printer, Operation *,
                                  PruneMethodAttr method) {
  printer << stringifyEnum(method.getValue());
}

ParseResult quant_peft::parseNamedState(
    OpAsmParser &parser, ArrayAttr &names,
    SmallVectorImpl<OpAsmParser::UnresolvedOperand> &state,
    SmallVectorImpl<Type> &types) {
  SmallVector<Attribute> parsed;
  auto parseEntry = [&]() -> ParseResult {
    std::string name;
    if (parser.parseString(&name) || parser.parseEqual() ||
        parser.parseOperand(state.emplace_back()))
      return failure();
    parsed.push_back(parser.getBuilder().getStringAttr(name));
    return parser.parseColonType(types.emplace_back());
  };
  if (parser.parseCommaSeparatedList(AsmParser::Delimiter::Braces, parseEntry))
    return failure();
  names = parser.getBuilder().getArrayAttr(parsed);
  return success();
}

void quant_peft::printNamedState(OpAsmPrinter &printer, Operation *,
                                 ArrayAttr names, OperandRange state,
                                 TypeRange types) {
  printer << '{';
  llvm::interleaveComma(llvm::zip(names, state, types), printer,
                        [&](auto entry) {
                          auto [name, value, type] = entry;
                          printer << name << " = " << value << " : " << type;
                        });
  printer << '}';
}
