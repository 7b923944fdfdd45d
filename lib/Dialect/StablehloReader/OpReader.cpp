//===- OpReader.cpp - The pretty form of one op ---------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "OpReader.h"

#include "mlir/IR/Builders.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSwitch.h"

using namespace mlir;

namespace {
/// Most ops are operands, then `key = value` clauses, attributes and types.
class OpReader {
public:
  OpReader(OpAsmParser &parser, OperationState &state)
      : parser(parser), state(state), builder(parser.getBuilder()),
        name(state.name.stripDialect()) {}

  ParseResult read();

private:
  ParseResult readConstant();
  ParseResult readCompare();
  ParseResult readSlice();
  ParseResult readReduce();
  ParseResult readWhile();
  ParseResult readCall();
  ParseResult readConvolution();
  ParseResult readTopK();
  ParseResult readSharding();

  ParseResult readAxisNames(std::string &text);
  ParseResult readWindowList();
  ParseResult skipGroup();

  ParseResult readOperandsAndClauses();
  ParseResult readClause(StringRef key);
  ParseResult readDotAxes(StringRef role);
  ParseResult readIntegers(SmallVectorImpl<int64_t> &values);
  ParseResult readReducer();
  ParseResult buildReducer(StringRef opName);
  /// The attribute dictionary and the types.
  ParseResult readTail();
  StringRef getGenericName(StringRef key) const;
  void addOpaque(StringRef attrName, const Twine &text);

  OpAsmParser &parser;
  OperationState &state;
  Builder builder;
  StringRef name;
  SmallVector<OpAsmParser::UnresolvedOperand> operands;
  SmallVector<std::string> dotFields;
};
} // namespace

void OpReader::addOpaque(StringRef attrName, const Twine &text) {
  state.addAttribute(attrName,
                     OpaqueAttr::get(builder.getStringAttr("stablehlo"),
                                     text.str(), builder.getNoneType()));
}

StringRef OpReader::getGenericName(StringRef key) const {
  if (key == "dims")
    return name == "transpose" ? "permutation"
           : name == "reverse" ? "dimensions"
                               : "broadcast_dimensions";
  if (key == "dim")
    return name.ends_with("iota") ? "iota_dimension" : "dimension";
  return llvm::StringSwitch<StringRef>(key)
      .Case("sizes", "slice_sizes")
      .Case("low", "edge_padding_low")
      .Case("high", "edge_padding_high")
      .Case("interior", "interior_padding")
      .Default(key);
}

ParseResult OpReader::readIntegers(SmallVectorImpl<int64_t> &values) {
  return parser.parseCommaSeparatedList(AsmParser::Delimiter::Square, [&] {
    return parser.parseInteger(values.emplace_back());
  });
}

ParseResult OpReader::readDotAxes(StringRef role) {
  SmallVector<int64_t> lhs, rhs;
  if (readIntegers(lhs) || parser.parseKeyword("x") || readIntegers(rhs))
    return failure();
  for (auto [side, axes] : {std::pair("lhs", &lhs), std::pair("rhs", &rhs)}) {
    llvm::raw_string_ostream field(dotFields.emplace_back());
    field << side << "_" << role << "_dimensions = [";
    llvm::interleaveComma(*axes, field);
    field << "]";
  }
  return success();
}

ParseResult OpReader::readClause(StringRef key) {
  if (parser.parseEqual())
    return failure();
  if (key == "batching_dims" || key == "contracting_dims")
    return readDotAxes(key.split('_').first);

  // Products are always exact and summed in f32, so precision hints are moot.
  StringRef word;
  Attribute attribute;
  if (key == "precision")
    return parser.parseCommaSeparatedList(AsmParser::Delimiter::Square, [&] {
      return parser.parseKeyword(&word);
    });
  if (key == "algorithm" && name == "rng_bit_generator") {
    if (parser.parseKeyword(&word))
      return failure();
    addOpaque("rng_algorithm", "rng_algorithm " + word);
    return success();
  }
  if (key == "algorithm")
    return parser.parseCommaSeparatedList(
        AsmParser::Delimiter::LessGreater, [&] {
          return failure(parser.parseKeyword(&word) || parser.parseEqual() ||
                         parser.parseAttribute(attribute));
        });
  if (key == "format") {
    SMLoc start = parser.getCurrentLocation();
    int32_t exponent = 0, mantissa = 0;
    if (parser.parseKeyword(&word) || !word.consume_front("e") ||
        word.consumeInteger(10, exponent) || !word.consume_front("m") ||
        word.getAsInteger(10, mantissa))
      return parser.emitError(start, "expected a format such as e8m7");
    state.addAttribute("exponent_bits", builder.getI32IntegerAttr(exponent));
    state.addAttribute("mantissa_bits", builder.getI32IntegerAttr(mantissa));
    return success();
  }

  int64_t integer = 0;
  SmallVector<int64_t> integers;
  if (OptionalParseResult parsed = parser.parseOptionalInteger(integer);
      parsed.has_value()) {
    state.addAttribute(getGenericName(key), builder.getI64IntegerAttr(integer));
    return *parsed;
  }
  if (succeeded(parser.parseOptionalKeyword(&word))) {
    state.addAttribute(key, builder.getStringAttr(word));
    return success();
  }
  if (readIntegers(integers))
    return failure();
  state.addAttribute(getGenericName(key),
                     builder.getDenseI64ArrayAttr(integers));
  return success();
}

ParseResult OpReader::readOperandsAndClauses() {
  do {
    OpAsmParser::UnresolvedOperand operand;
    StringRef key;
    if (OptionalParseResult parsed = parser.parseOptionalOperand(operand);
        parsed.has_value()) {
      if (failed(*parsed))
        return failure();
      operands.push_back(operand);
    } else if (succeeded(parser.parseOptionalKeyword(&key)) &&
               readClause(key)) {
      return failure();
    }
  } while (succeeded(parser.parseOptionalComma()));
  if (name == "dot_general")
    addOpaque("dot_dimension_numbers",
              "dot<" + llvm::join(dotFields, ", ") + ">");
  return success();
}

ParseResult OpReader::readTail() {
  if (parser.parseOptionalAttrDict(state.attributes))
    return failure();
  SMLoc start = parser.getCurrentLocation();
  SmallVector<Type> types;
  if (parser.parseOptionalColonTypeList(types))
    return failure();

  auto function =
      types.size() == 1 ? dyn_cast<FunctionType>(types[0]) : nullptr;
  if (function) {
    state.addTypes(function.getResults());
    types.assign(function.getInputs().begin(), function.getInputs().end());
  } else if (succeeded(parser.parseOptionalArrow())) {
    if (parser.parseTypeList(state.types))
      return failure();
  } else if (name == "optimization_barrier") {
    state.addTypes(types);
  } else if (name != "return" && !types.empty()) {
    // The last type stands for the result and for all remaining operands.
    Type last = types.back();
    if (name != "sharding_group")
      state.addTypes(last);
    types.resize(operands.size(), last);
  }
  return parser.resolveOperands(operands, types, start, state.operands);
}

ParseResult OpReader::readConstant() {
  ElementsAttr value;
  if (parser.parseOptionalAttrDict(state.attributes) ||
      parser.parseAttribute(value, "value", state.attributes))
    return failure();
  state.addTypes(value.getType());
  return success();
}

ParseResult OpReader::readCompare() {
  StringRef word;
  operands.resize(2);
  if (parser.parseKeyword(&word) || parser.parseComma() ||
      parser.parseOperand(operands[0]) || parser.parseComma() ||
      parser.parseOperand(operands[1]))
    return failure();
  addOpaque("comparison_direction", "comparison_direction " + word);
  if (succeeded(parser.parseOptionalComma())) {
    if (parser.parseKeyword(&word))
      return failure();
    addOpaque("compare_type", "comparison_type " + word);
  }
  return readTail();
}

ParseResult OpReader::readSlice() {
  SmallVector<int64_t> starts, limits, strides;
  auto readRange = [&]() -> ParseResult {
    strides.push_back(1);
    return failure(parser.parseInteger(starts.emplace_back()) ||
                   parser.parseColon() ||
                   parser.parseInteger(limits.emplace_back()) ||
                   (succeeded(parser.parseOptionalColon()) &&
                    parser.parseInteger(strides.back())));
  };
  if (parser.parseOperand(operands.emplace_back()) ||
      parser.parseCommaSeparatedList(AsmParser::Delimiter::Square, readRange))
    return failure();
  state.addAttribute("start_indices", builder.getDenseI64ArrayAttr(starts));
  state.addAttribute("limit_indices", builder.getDenseI64ArrayAttr(limits));
  state.addAttribute("strides", builder.getDenseI64ArrayAttr(strides));
  return readTail();
}

/// `reducer(%a0, %b0) (%a1, %b1) {...}` has the arguments a0, a1, b0, b1.
ParseResult OpReader::readReducer() {
  SmallVector<OpAsmParser::Argument> left, right;
  if (parser.parseKeyword("reducer"))
    return failure();
  while (succeeded(parser.parseOptionalLParen()))
    if (parser.parseArgument(left.emplace_back(), /*allowType=*/true) ||
        parser.parseComma() ||
        parser.parseArgument(right.emplace_back(), /*allowType=*/true) ||
        parser.parseRParen())
      return failure();
  left.append(right);
  return parser.parseRegion(*state.addRegion(), left);
}

/// The region that `applies opName` abbreviates.
ParseResult OpReader::buildReducer(StringRef opName) {
  if (state.operands.size() != 2)
    return parser.emitError(parser.getNameLoc(),
                            "'applies' needs exactly one input");
  Type type = state.operands.back().getType();
  Location location = state.location;
  OpBuilder inner(builder.getContext());
  Block *block = inner.createBlock(state.addRegion(), {}, {type, type},
                                   {location, location});
  Operation *combined = inner.create(location, builder.getStringAttr(opName),
                                     block->getArguments(), type);
  inner.create(location, builder.getStringAttr("stablehlo.return"),
               combined->getResults());
  return success();
}

ParseResult OpReader::readReduce() {
  SmallVector<OpAsmParser::UnresolvedOperand> inits;
  auto readInput = [&]() -> ParseResult {
    return failure(
        parser.parseLParen() || parser.parseOperand(operands.emplace_back()) ||
        parser.parseKeyword("init") || parser.parseColon() ||
        parser.parseOperand(inits.emplace_back()) || parser.parseRParen());
  };
  StringRef applied;
  if (parser.parseCommaSeparatedList(readInput) ||
      (succeeded(parser.parseOptionalKeyword("applies")) &&
       parser.parseKeyword(&applied)))
    return failure();
  operands.append(inits);
  if (parser.parseKeyword("across") || parser.parseKeyword("dimensions") ||
      readClause("dimensions") || readTail())
    return failure();
  return applied.empty() ? readReducer() : buildReducer(applied);
}

ParseResult OpReader::readWhile() {
  SmallVector<OpAsmParser::Argument> arguments;
  if (parser.parseAssignmentList(arguments, operands) ||
      parser.parseOptionalColonTypeList(state.types) ||
      parser.resolveOperands(operands, state.types, parser.getNameLoc(),
                             state.operands))
    return failure();
  for (auto [argument, type] : llvm::zip(arguments, state.types))
    argument.type = type;
  return failure(parser.parseOptionalAttrDictWithKeyword(state.attributes) ||
                 parser.parseKeyword("cond") ||
                 parser.parseRegion(*state.addRegion(), arguments) ||
                 parser.parseKeyword("do") ||
                 parser.parseRegion(*state.addRegion(), arguments));
}

/// `custom_call @target(%operands)` and `composite "name" %operands`.
ParseResult OpReader::readCall() {
  StringAttr target;
  bool isComposite = name == "composite";
  if (isComposite ? parser.parseAttribute(target, builder.getNoneType())
                  : parser.parseSymbolName(target))
    return failure();
  state.addAttribute(isComposite ? "name" : "call_target_name", target);
  return failure(
      parser.parseOperandList(operands, AsmParser::Delimiter::OptionalParen) ||
      (isComposite && parser.parseOperandList(operands)) || readTail());
}

/// Appends a list such as `[b, 0, f]`.
ParseResult OpReader::readAxisNames(std::string &text) {
  SmallVector<std::string> names;
  auto readName = [&]() -> ParseResult {
    if (StringRef letter; succeeded(parser.parseOptionalKeyword(&letter))) {
      names.push_back(letter.str());
      return success();
    }
    int64_t number = 0;
    ParseResult parsed = parser.parseInteger(number);
    names.push_back(std::to_string(number));
    return parsed;
  };
  ParseResult parsed =
      parser.parseCommaSeparatedList(AsmParser::Delimiter::Square, readName);
  text += "[" + llvm::join(names, ", ") + "]";
  return parsed;
}

/// `key = [...]` with numbers, booleans or pairs, which become one list.
ParseResult OpReader::readWindowList() {
  SMLoc start = parser.getCurrentLocation();
  StringRef key;
  SmallVector<int64_t> values;
  auto readEntry = [&]() -> ParseResult {
    return key == "pad" ? readIntegers(values)
                        : parser.parseInteger(values.emplace_back());
  };
  if (parser.parseKeyword(&key) || parser.parseEqual() ||
      parser.parseCommaSeparatedList(AsmParser::Delimiter::Square, readEntry))
    return failure();
  StringRef generic = llvm::StringSwitch<StringRef>(key)
                          .Case("stride", "window_strides")
                          .Case("pad", "padding")
                          .Case("lhs_dilate", "lhs_dilation")
                          .Case("rhs_dilate", "rhs_dilation")
                          .Case("reverse", "window_reversal")
                          .Default("");
  if (generic.empty())
    return parser.emitError(start) << "has no window attribute '" << key << "'";
  state.addAttribute(generic, builder.getDenseI64ArrayAttr(values));
  return success();
}

ParseResult OpReader::readConvolution() {
  std::string input, kernel, result;
  if (parser.parseOperandList(operands, AsmParser::Delimiter::Paren) ||
      parser.parseKeyword("dim_numbers") || parser.parseEqual() ||
      readAxisNames(input) || parser.parseKeyword("x") ||
      readAxisNames(kernel) || parser.parseArrow() || readAxisNames(result) ||
      parser.parseComma() || parser.parseKeyword("window") ||
      parser.parseEqual() ||
      parser.parseCommaSeparatedList(AsmParser::Delimiter::Braces,
                                     [&] { return readWindowList(); }))
    return failure();
  addOpaque("dimension_numbers",
            "conv<" + input + "x" + kernel + "->" + result + ">");
  return readTail();
}

ParseResult OpReader::readTopK() {
  Type type;
  SMLoc start = parser.getCurrentLocation();
  return failure(
      parser.parseLParen() || readOperandsAndClauses() ||
      parser.parseRParen() || parser.parseOptionalAttrDict(state.attributes) ||
      parser.parseColonType(type) || parser.parseArrowTypeList(state.types) ||
      parser.resolveOperands(operands, ArrayRef(type), start, state.operands));
}

/// Skips `<...>`, in which there are only the tokens of a mesh or a sharding.
ParseResult OpReader::skipGroup() {
  if (parser.parseLess())
    return failure();
  using Token = ParseResult (AsmParser::*)();
  constexpr std::array<Token, 10> punctuation = {
      &AsmParser::parseOptionalLSquare, &AsmParser::parseOptionalRSquare,
      &AsmParser::parseOptionalLBrace,  &AsmParser::parseOptionalRBrace,
      &AsmParser::parseOptionalLParen,  &AsmParser::parseOptionalRParen,
      &AsmParser::parseOptionalComma,   &AsmParser::parseOptionalEqual,
      &AsmParser::parseOptionalColon,   &AsmParser::parseOptionalQuestion};
  for (int depth = 1; depth > 0;) {
    std::string word;
    StringAttr symbol;
    APInt number;
    if (succeeded(parser.parseOptionalLess()))
      ++depth;
    else if (succeeded(parser.parseOptionalGreater()))
      --depth;
    else if (llvm::all_of(
                 punctuation,
                 [&](Token token) { return failed((parser.*token)()); }) &&
             failed(parser.parseOptionalKeywordOrString(&word)) &&
             failed(parser.parseOptionalSymbolName(symbol)) &&
             parser.parseInteger(number))
      return failure();
  }
  return success();
}

/// `mesh @name = <...>` and `reshard %x <...>`. On one device, what is in the
/// brackets does not matter.
ParseResult OpReader::readSharding() {
  if (name != "mesh")
    return failure(parser.parseOperand(operands.emplace_back()) ||
                   skipGroup() || readTail());
  StringAttr symbol;
  return failure(parser.parseSymbolName(symbol) || parser.parseEqual() ||
                 skipGroup() || parser.parseOptionalAttrDict(state.attributes));
}

ParseResult OpReader::read() {
  if (name == "constant")
    return readConstant();
  if (name == "compare")
    return readCompare();
  if (name == "slice")
    return readSlice();
  if (name == "reduce")
    return readReduce();
  if (name == "while")
    return readWhile();
  if (name == "custom_call" || name == "composite")
    return readCall();
  if (name == "return")
    return failure(parser.parseOperandList(operands) || readTail());
  if (name == "convolution")
    return readConvolution();
  if (name == "top_k")
    return readTopK();
  if (llvm::is_contained({"mesh", "reshard", "sharding_constraint"}, name))
    return readSharding();
  // These have no comma between their operand and their clause.
  if ((name == "sharding_group" || name == "propagation_barrier") &&
      parser.parseOperand(operands.emplace_back()))
    return failure();
  if (llvm::is_contained({"get_tuple_element", "manual_computation"}, name))
    return parser.emitError(parser.getNameLoc(), "is not supported");
  // This one op writes its attributes before its operands.
  if (name == "optimization_barrier" &&
      parser.parseOptionalAttrDict(state.attributes))
    return failure();
  return failure(readOperandsAndClauses() || readTail());
}

ParseResult quant_peft::readStablehloOp(OpAsmParser &parser,
                                        OperationState &state) {
  return OpReader(parser, state).read();
}
