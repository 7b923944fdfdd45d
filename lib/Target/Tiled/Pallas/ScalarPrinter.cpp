//===- ScalarPrinter.cpp - Scalar ops as Python ---------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "ScalarPrinter.h"

#include "quant-peft/Conversion/Passes.h"
#include "quant-peft/Dialect/Tiled/Tiled.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"
#include "mlir/IR/Matchers.h"
#include "mlir/Pass/PassManager.h"
#include "llvm/ADT/StringSwitch.h"

using namespace mlir;
using namespace mlir::quant_peft;
using namespace mlir::quant_peft::pallas;

static constexpr StringLiteral zeroWord = "i32(0)";

static unsigned getWidth(Type type) {
  return type.isIndex() ? 32 : type.getIntOrFloatBitWidth();
}

static StringRef getMnemonic(Operation *op) {
  return op->getName().stripDialect();
}

/// `pattern` is null for an op that we cannot print, which gives "".
static std::string apply(const char *pattern, Texts operands) {
  operands.resize(3);
  return pattern ? format(pattern, operands[0], operands[1], operands[2]) : "";
}

static StringRef getComputeDtype(Type type) {
  if (getWidth(type) == 64)
    return type.isFloat() ? "jnp.float64" : "jnp.int64";
  return type.isFloat() ? "f32" : type.isInteger(1) ? "jnp.bool_" : "i32";
}

std::string pallas::widen(StringRef loaded, Type element) {
  if (getWidth(element) >= 32 || element.isInteger(1))
    return loaded.str();
  return format("{0}.astype({1})", loaded, getComputeDtype(element));
}

std::string pallas::toStored(StringRef value, Type element) {
  if (getWidth(element) >= 32 || element.isInteger(1))
    return value.str();
  return format("{0}.astype({1})", value, getStoredDtype(element));
}

/// A result that was computed in 32 bits, as a value of `type`.
static std::string roundTo(const std::string &text, Type type) {
  if (text.empty() || getWidth(type) >= 32)
    return text;
  return type.isFloat() ? format("round_to_{1}({0})", text, type)
                        : format("narrow({0}, {1})", text, getWidth(type));
}

static const char *getComparison(StringRef predicate) {
  return llvm::StringSwitch<const char *>(predicate.take_back(2))
      .Case("eq", "{0} == {1}")
      .Case("ne", "{0} != {1}")
      .Case("lt", "{0} < {1}")
      .Case("le", "{0} <= {1}")
      .Case("gt", "{0} > {1}")
      .Case("ge", "{0} >= {1}")
      .Default(nullptr);
}

//===----------------------------------------------------------------------===//
// Python numbers
//===----------------------------------------------------------------------===//

static bool isHostType(Type type) {
  return type.isIndex() || type.isInteger(1) || getWidth(type) == 64;
}

static const char *getLogic(Operation *op) {
  return llvm::StringSwitch<const char *>(getMnemonic(op))
      .Case("andi", "{0} & {1}")
      .Case("ori", "{0} | {1}")
      .Case("xori", "{0} ^ {1}")
      .Case("select", "{1} if {0} else {2}")
      .Case("extui", "int({0})")
      .Default(nullptr);
}

static const char *getHostPattern(Operation *op) {
  // True is 1 to Python, but -1 to signed arithmetic.
  if (llvm::any_of(op->getOperandTypes(),
                   [](Type type) { return type.isInteger(1); }))
    return getLogic(op);
  if (getMnemonic(op).ends_with("ui") &&
      op->getOperand(0).getType().isInteger(32))
    return nullptr;
  if (isa<arith::TruncIOp>(op))
    return op->getResult(0).getType().isInteger(32) ? "{0}" : nullptr;
  if (auto compare = dyn_cast<arith::CmpIOp>(op))
    return stringifyEnum(compare.getPredicate()).starts_with("u")
               ? nullptr
               : getComparison(stringifyEnum(compare.getPredicate()));
  if (auto compare = dyn_cast<arith::CmpFOp>(op))
    return compare.getPredicate() == arith::CmpFPredicate::OLT ? "{0} < {1}"
                                                               : nullptr;
  return llvm::StringSwitch<const char *>(getMnemonic(op))
      .Cases({"addi", "addf"}, "{0} + {1}")
      .Case("subi", "{0} - {1}")
      .Cases({"muli", "mulf"}, "{0} * {1}")
      .Case("divsi", "int({0} / {1})")
      .Case("remsi", "int(math.fmod({0}, {1}))")
      .Cases({"floordivsi", "divui"}, "{0} // {1}")
      .Case("ceildivsi", "-(-{0} // {1})")
      .Case("remui", "{0} % {1}")
      .Case("minsi", "min({0}, {1})")
      .Case("maxsi", "max({0}, {1})")
      .Cases({"index_cast", "extsi"}, "int({0})")
      .Cases({"sitofp", "extf"}, "float({0})")
      .Case("subf", "{0} - {1}")
      .Case("floor", "float(np.floor({0}))")
      .Case("ceil", "float(np.ceil({0}))")
      .Case("truncf", "{0}")
      .Case("fptosi", "int({0})")
      .Default(getLogic(op));
}

/// Most checks of extents are, and would only hide the others.
static bool isObviouslyTrue(Operation *op) {
  auto compare = dyn_cast<arith::CmpIOp>(op);
  if (!compare)
    return false;
  if (compare.getPredicate() == arith::CmpIPredicate::eq)
    return compare.getLhs() == compare.getRhs();
  return compare.getPredicate() == arith::CmpIPredicate::sge &&
         compare.getLhs().getDefiningOp<tensor::DimOp>() &&
         getConstantIntValue(compare.getRhs()) == 0;
}

/// Python gives the same 32 bits as a kernel, if it rounds or wraps each
/// result.
bool ScalarPrinter::isHost(Operation *op) const {
  if (op->getNumResults() != 1 ||
      !op->getResult(0).getType().isIntOrIndexOrFloat())
    return false;
  Type type = op->getResult(0).getType();
  auto isKnown = [&](Value operand) { return values.lookup(operand).isHost; };
  return (isHostType(type) ||
          (getWidth(type) == 32 && llvm::any_of(op->getOperands(), isKnown))) &&
         (isa<arith::ConstantOp>(op) || getHostPattern(op)) &&
         llvm::all_of(op->getOperands(), [&](Value operand) {
           return isKnown(operand) || (operand.getType().isIntOrFloat() &&
                                       getWidth(operand.getType()) == 32 &&
                                       matchPattern(operand, m_Constant()));
         });
}

std::optional<std::string> ScalarPrinter::getHost(OpFoldResult index) const {
  if (std::optional<int64_t> known = getConstantIntValue(index))
    return std::to_string(*known);
  Scalar scalar = values.lookup(cast<Value>(index));
  return scalar.isHost ? std::optional(scalar.text) : std::nullopt;
}

static Scalar spellConstant(arith::ConstantOp op) {
  Type type = op.getType();
  std::string text;
  if (auto real = dyn_cast<FloatAttr>(op.getValue()))
    text = spellFloat(real.getValue());
  else if (int64_t number =
               cast<IntegerAttr>(op.getValue()).getValue().getSExtValue();
           type.isInteger(1))
    text = number ? "True" : "False";
  else
    text = std::to_string(number);
  return {isHostType(type) ? text
                           : format("{0}({1})", getComputeDtype(type), text),
          isHostType(type)};
}

//===----------------------------------------------------------------------===//
// Pairs of words
//===----------------------------------------------------------------------===//

std::string ScalarPrinter::get(Value value) {
  Scalar scalar = values.lookup(value);
  isWide |= getWidth(value.getType()) == 64;
  if (scalar.text.empty())
    return format("join_words({0}, {1})", scalar.low, scalar.high);
  return scalar.isHost
             ? format("{0}({1})", getComputeDtype(value.getType()), scalar.text)
             : scalar.text;
}

std::pair<std::string, std::string> ScalarPrinter::getWords(Value value) {
  Scalar scalar = values.lookup(value);
  if (std::optional<int64_t> known = getConstantIntValue(value))
    return {format("i32({0})", static_cast<int32_t>(*known)),
            format("i32({0})", *known >> 32)};
  if (scalar.text.empty())
    return {scalar.low, scalar.high};
  if (scalar.isHost)
    return {format("i32(np.int64({0}).astype(np.int32))", scalar.text),
            format("i32({0} >> 32)", scalar.text)};
  return {scalar.text + ".astype(i32)",
          format("({0} >> 32).astype(i32)", scalar.text)};
}

/// Nothing unless a helper does `op` on the words of 64-bit integers.
std::optional<Scalar> ScalarPrinter::printWordArithmetic(Operation *op) {
  if (!op->getNumOperands() || !llvm::all_of(op->getOperandTypes(), isPair))
    return std::nullopt;
  auto spell = [&](Value value) {
    auto [low, high] = getWords(value);
    return low + ", " + high;
  };
  Value lhs = op->getOperands().front(), rhs = op->getOperands().back();
  if (isa<arith::SIToFPOp>(op) && op->getResult(0).getType().isF32())
    return Scalar{out.bind(format("exact(words_to_f32({0}))", spell(lhs)))};
  auto less = [&](Value x, Value y, bool isSigned) {
    return format("less_words({0}, {1}, {2})", spell(x), spell(y),
                  isSigned ? "True" : "False");
  };
  auto [lhsLow, lhsHigh] = getWords(lhs);
  auto [rhsLow, rhsHigh] = getWords(rhs);
  if (auto compare = dyn_cast<arith::CmpIOp>(op)) {
    StringRef name = stringifyEnum(compare.getPredicate()),
              way = name.take_back(2);
    std::string holds =
        name.size() == 2 ? format("(({0} == {1}) & ({2} == {3}))", lhsLow,
                                  rhsLow, lhsHigh, rhsHigh)
        : way == "lt" || way == "ge" ? less(lhs, rhs, name.starts_with("s"))
                                     : less(rhs, lhs, name.starts_with("s"));
    return Scalar{out.bind((way.ends_with("e") ? "~" : "") + holds)};
  }
  StringRef mnemonic = getMnemonic(op);
  if (isa<arith::MinSIOp, arith::MinUIOp, arith::MaxSIOp, arith::MaxUIOp>(op)) {
    std::string isLess = out.bind(less(lhs, rhs, mnemonic.ends_with("si")));
    const char *pick = mnemonic.starts_with("min") ? "jnp.where({0}, {1}, {2})"
                                                   : "jnp.where({0}, {2}, {1})";
    return Scalar{"", false, out.bind(format(pick, isLess, lhsLow, rhsLow)),
                  out.bind(format(pick, isLess, lhsHigh, rhsHigh))};
  }
  StringRef helper = llvm::StringSwitch<StringRef>(mnemonic)
                         .Case("addi", "add_words")
                         .Case("subi", "subtract_words")
                         .Case("muli", "multiply_words")
                         .Default("");
  if (helper.empty())
    return std::nullopt;
  Scalar result{"", false, out.claim("v"), out.claim("v")};
  out.line(format("{0}, {1} = {2}({3}, {4})", result.low, result.high, helper,
                  spell(lhs), spell(rhs)));
  return result;
}

/// Nothing unless `op` only moves the words of 64-bit integers.
std::optional<Scalar> ScalarPrinter::printOnWords(Operation *op) {
  if (op->getNumOperands() == 0)
    return std::nullopt;
  Value last = op->getOperands().back();
  Type from = last.getType(), to = op->getResult(0).getType();
  auto pair = [](StringRef low, StringRef high) {
    return Scalar{"", false, low.str(), high.str()};
  };
  if (isPair(from) && !isPair(to) &&
      isa<arith::TruncIOp, arith::IndexCastOp>(op)) {
    std::string low = getWords(last).first;
    return Scalar{getWidth(to) == 32 ? low : out.bind(roundTo(low, to))};
  }
  if (!isPair(to))
    return std::nullopt;
  if (isa<arith::ExtUIOp>(op))
    return pair(getWidth(from) == 32 ? get(last)
                                     : format("zero_extend({0}, {1})",
                                              get(last), getWidth(from)),
                zeroWord);
  if (isa<arith::ExtSIOp, arith::IndexCastOp>(op))
    return pair(getSigned(last), format("({0} >> 31)", getSigned(last)));
  if (isa<arith::ShLIOp, arith::ShRUIOp>(op) &&
      getConstantIntValue(last) == 32) {
    auto [low, high] = getWords(op->getOperand(0));
    return isa<arith::ShLIOp>(op) ? pair(zeroWord, low) : pair(high, zeroWord);
  }
  if (!isa<arith::OrIOp, arith::XOrIOp, arith::AndIOp, arith::SelectOp>(op))
    return std::nullopt;
  auto combine = [&](const std::string &lhs, const std::string &rhs) {
    if (isa<arith::SelectOp>(op))
      return out.bind(
          format("jnp.where({0}, {1}, {2})", get(op->getOperand(0)), lhs, rhs));
    if (!isa<arith::AndIOp>(op) && (lhs == zeroWord || rhs == zeroWord))
      return lhs == zeroWord ? rhs : lhs;
    return out.bind(::apply(getLogic(op), {lhs, rhs}));
  };
  auto [lhsLow, lhsHigh] = getWords(op->getOperands().take_back(2).front());
  auto [rhsLow, rhsHigh] = getWords(last);
  std::string low = combine(lhsLow, rhsLow);
  return pair(low, combine(lhsHigh, rhsHigh));
}

//===----------------------------------------------------------------------===//
// Integers and casts
//===----------------------------------------------------------------------===//

std::string ScalarPrinter::getSigned(Value value) {
  return value.getType().isInteger(1) ? format("(-{0}.astype(i32))", get(value))
                                      : get(value);
}

std::string ScalarPrinter::getUnsigned(Value value) {
  unsigned width = getWidth(value.getType());
  return width < 32 ? format("zero_extend({0}, {1})", get(value), width)
                    : format("{0}.astype(jnp.uint{1})", get(value), width);
}

std::string ScalarPrinter::spellCast(Operation *op) {
  Value source = op->getOperand(0);
  Type from = source.getType(), to = op->getResult(0).getType();
  if (isa<arith::BitcastOp>(op)) {
    if (getWidth(to) >= 32)
      return format(to.isFloat() ? "from_bits({0})" : "to_bits({0})",
                    get(source));
    return widen(format("lax.bitcast_convert_type({0}, {1})",
                        toStored(get(source), from), getStoredDtype(to)),
                 to);
  }
  bool isUnsigned =
      isa<arith::ExtUIOp, arith::UIToFPOp, arith::IndexCastUIOp>(op);
  std::string text = isUnsigned ? getUnsigned(source) : getSigned(source);
  if (isa<arith::FPToUIOp>(op))
    text += format(".astype(jnp.uint{0})", std::max(32U, getWidth(to)));
  StringRef dtype = to.isInteger(1) ? "i32" : getComputeDtype(to);
  if (dtype != (from.isInteger(1) ? "i32" : getComputeDtype(from)) ||
      (isUnsigned && getWidth(from) >= 32))
    text += format(".astype({0})", dtype);
  bool isExact =
      from.isFloat() == to.isFloat() && getWidth(to) > getWidth(from);
  return isExact ? text : roundTo(text, to);
}

std::string ScalarPrinter::spellInteger(Operation *op) {
  Type type = op->getResult(0).getType();
  auto getAll = [&](std::string (ScalarPrinter::*read)(Value)) {
    return llvm::map_to_vector(op->getOperands(), [&](Value operand) {
      return (this->*read)(operand);
    });
  };
  if (isa<arith::AndIOp, arith::OrIOp, arith::XOrIOp>(op))
    return ::apply(getLogic(op), getAll(&ScalarPrinter::get));
  if (auto compare = dyn_cast<arith::CmpIOp>(op)) {
    StringRef predicate = stringifyEnum(compare.getPredicate());
    return ::apply(getComparison(predicate),
                   getAll(predicate.starts_with("u")
                              ? &ScalarPrinter::getUnsigned
                              : &ScalarPrinter::getSigned));
  }
  if (isa<arith::ShRUIOp>(op) && getWidth(type) >= 32)
    return ::apply("shift_right({0}, {1})", getAll(&ScalarPrinter::get));

  if (const char *pattern =
          llvm::StringSwitch<const char *>(getMnemonic(op))
              .Case("ctpop", "count_ones({0}, {1})")
              .Case("ctlz", "count_leading_zeros({0}, {1})")
              .Case("cttz", "count_ones(~{0} & ({0} - 1), {1})")
              .Default(nullptr))
    return roundTo(
        format(pattern, getSigned(op->getOperand(0)), getWidth(type)), type);

  bool isUnsigned = getMnemonic(op).ends_with("ui");
  std::string text =
      ::apply(llvm::StringSwitch<const char *>(getMnemonic(op))
                  .Case("addi", "{0} + {1}")
                  .Case("subi", "{0} - {1}")
                  .Case("muli", "{0} * {1}")
                  .Cases({"divsi", "divui"}, "lax.div({0}, {1})")
                  .Cases({"remsi", "remui"}, "lax.rem({0}, {1})")
                  .Case("floordivsi", "floor_divide({0}, {1})")
                  .Cases({"ceildivsi", "ceildivui"}, "ceil_divide({0}, {1})")
                  .Cases({"minsi", "minui"}, "jnp.minimum({0}, {1})")
                  .Cases({"maxsi", "maxui"}, "jnp.maximum({0}, {1})")
                  .Case("shli", "{0} << {1}")
                  .Cases({"shrsi", "shrui"}, "{0} >> {1}")
                  .Case("absi", "jnp.abs({0})")

                  .Default(nullptr),
              getAll(isUnsigned ? &ScalarPrinter::getUnsigned
                                : &ScalarPrinter::getSigned));
  if (isUnsigned && getWidth(type) >= 32 && !text.empty())
    return format("{0}.astype({1})", text, getComputeDtype(type));
  return roundTo(text, type);
}

//===----------------------------------------------------------------------===//
// Floats
//===----------------------------------------------------------------------===//

/// Compiled code does not call libm for these, so neither does the module.
std::string ScalarPrinter::findPolynomial(Operation *op) {
  if (auto known = module.polynomials.find(op->getName());
      known != module.polynomials.end())
    return known->second;
  ImplicitLocOpBuilder b(op->getLoc(), op->getContext());
  OwningOpRef<ModuleOp> scratch = ModuleOp::create(b.getLoc());
  b.setInsertionPointToStart(scratch->getBody());
  auto function = func::FuncOp::create(
      b, "f", b.getFunctionType(b.getF32Type(), b.getF32Type()));
  b.setInsertionPointToStart(function.addEntryBlock());
  func::ReturnOp::create(
      b, b.OpBuilder::create(b.getLoc(), op->getName().getIdentifier(),
                             function.getArguments(), function.getResultTypes())
             ->getResults());
  PassManager passes(b.getContext());
  passes.addPass(createExpandMathPass());
  if (failed(passes.run(*scratch)) ||
      llvm::hasSingleElement(function.front().without_terminator()))
    return module.polynomials[op->getName()] = "";

  std::string name = (polynomialPrefix + getMnemonic(op)).str();
  // An expansion may keep its own op for a rare case.
  module.polynomials[op->getName()] = "";
  PythonWriter text = module.writer.startFunction();
  ScalarPrinter inner(module, text);
  std::string x = inner.values[function.getArgument(0)].text = text.claim("x");
  text.line("\n");
  text.indent(format("def {0}({1})", name, x), [&] {
    for (Operation &step : function.front().without_terminator())
      std::ignore = inner.print(&step);
    text.line("return " + inner.get(function.front().back().getOperand(0)));
  });
  module.writer.append(text);
  return module.polynomials[op->getName()] = name;
}

/// XLA cannot merge a rounding into these. It can through most other ops, and
/// through a store, since it fuses consecutive kernels.
static bool endsArithmetic(Operation *op) {
  return isa<arith::CmpFOp, arith::FPToSIOp, arith::FPToUIOp, math::FloorOp,
             math::CeilOp, math::RoundOp, math::RoundEvenOp>(op);
}

/// The operand of `x + 0`, `0 + x` or `x - -0`.
static Value findAddedToZero(Operation *op) {
  if (isa<arith::SubFOp>(op) &&
      matchPattern(op->getOperand(1), m_NegZeroFloat()))
    return op->getOperand(0);
  for (unsigned side : {0, 1})
    if (isa<arith::AddFOp>(op) &&
        matchPattern(op->getOperand(side), m_PosZeroFloat()))
      return op->getOperand(1 - side);
  return nullptr;
}

static const char *getFloatComparison(arith::CmpFPredicate predicate) {
  using enum arith::CmpFPredicate;
  switch (predicate) {
  case AlwaysFalse:
    return "jnp.bool_(False)";
  case AlwaysTrue:
    return "jnp.bool_(True)";
  case ONE:
    return "({0} < {1}) | ({0} > {1})";
  case UEQ:
    return "~(({0} < {1}) | ({0} > {1}))";
  case ORD:
    return "({0} == {0}) & ({1} == {1})";
  case UNO:
    return "({0} != {0}) | ({1} != {1})";
  case ULT:
    return "~({0} >= {1})";
  case ULE:
    return "~({0} > {1})";
  case UGT:
    return "~({0} <= {1})";
  case UGE:
    return "~({0} < {1})";
  default:
    return getComparison(stringifyEnum(predicate));
  }
}

std::string ScalarPrinter::spellFloatOp(Operation *op) {
  Texts operands = llvm::map_to_vector(
      op->getOperands(), [&](Value operand) { return get(operand); });
  if (auto compare = dyn_cast<arith::CmpFOp>(op))
    return ::apply(getFloatComparison(compare.getPredicate()), operands);
  if (Value addend = findAddedToZero(op))
    return format("add_zero({0})", get(addend));
  // These round nothing.
  if (const char *pattern = llvm::StringSwitch<const char *>(getMnemonic(op))
                                .Case("negf", "-{0}")
                                .Case("absf", "jnp.abs({0})")
                                .Case("copysign", "copy_sign({0}, {1})")
                                .Case("minimumf", "jnp.minimum({0}, {1})")
                                .Case("maximumf", "jnp.maximum({0}, {1})")
                                .Case("minnumf", "jnp.fmin({0}, {1})")
                                .Case("maxnumf", "jnp.fmax({0}, {1})")
                                .Case("floor", "jnp.floor({0})")
                                .Case("ceil", "jnp.ceil({0})")
                                .Case("trunc", "jnp.trunc({0})")
                                .Case("round", "lax.round({0})")
                                .Case("roundeven", "jnp.rint({0})")
                                .Case("isnan", "{0} != {0}")
                                .Case("isinf", "jnp.abs({0}) == math.inf")
                                .Case("isfinite", "jnp.abs({0}) < math.inf")
                                .Default(nullptr))
    return ::apply(pattern, operands);

  Type type = op->getResult(0).getType();
  std::string text = ::apply(
      llvm::StringSwitch<const char *>(getMnemonic(op))
          .Case("addf", "{0} + {1}")
          .Case("subf", "{0} - {1}")
          .Case("mulf", "{0} * {1}")
          .Case("divf", "divide({0}, {1})")
          .Case("remf", "lax.rem({0}, {1})")
          .Cases({"fma", "intr.fmuladd"}, "{0} * {1} + {2}")
          .Cases({"powf", "fpowi"}, "{0} ** {1}.astype({0}.dtype)")
          .Case("atan2", "lax.atan2({0}, {1})")
          .Case("rsqrt", "divide({0}.dtype.type(1), exact(jnp.sqrt({0})))")
          .Case("log2", "jnp.log2({0})")
          .Case("log10", "jnp.log10({0})")
          .Case("atan", "lax.atan2({0}, jnp.ones_like({0}))")
          .Case("asin", "lax.atan2({0}, other_leg({0}))")
          .Case("acos", "lax.atan2(other_leg({0}), {0})")
          .Case("sinh", "jnp.tanh({0}) * hyperbolic_cosine({0})")
          .Case("cosh", "hyperbolic_cosine({0})")
          .Case("asinh", "area_sine({0})")
          .Case("acosh", "area_cosine({0})")
          .Case("atanh", "(jnp.log1p({0}) - jnp.log1p(-{0})) / 2")
          .Case("cbrt", "cube_root({0})")
          .Default(nullptr),
      operands);
  if (text.empty() && operands.size() == 1 && type.isFloat()) {
    std::string function = type.isF64() ? "" : findPolynomial(op);
    text =
        format("{0}({1})",
               function.empty() ? ("lax." + getMnemonic(op)).str() : function,
               operands[0]);
  }
  if (getWidth(type) >= 32 && !text.empty() &&
      !llvm::all_of(op->getUsers(), endsArithmetic))
    return format("exact({0})", text);
  return roundTo(text, type);
}

LogicalResult ScalarPrinter::print(Operation *op) {
  auto define = [&](Scalar scalar) {
    values[op->getResult(0)] = std::move(scalar);
    return success();
  };
  if (auto constant = dyn_cast<arith::ConstantOp>(op))
    return define(spellConstant(constant));
  if (isHost(op) && isObviouslyTrue(op))
    return define({"True", /*isHost=*/true});
  if (isHost(op)) {
    std::string text =
        ::apply(getHostPattern(op),
                llvm::map_to_vector(op->getOperands(), [&](Value operand) {
                  FloatAttr known;
                  return matchPattern(operand, m_Constant(&known))
                             ? spellFloat(known.getValue())
                             : getHost(operand).value_or("");
                }));
    if (op->getResult(0).getType().isF32())
      text = format("float(np.float32({0}))", text);
    else if (op->getResult(0).getType().isInteger(32) &&
             !isa<arith::IndexCastOp>(op))
      text = format("int(np.int64({0}).astype(np.int32))", text);
    return define({out.bind(text, "n"), /*isHost=*/true});
  }
  for (Value operand : op->getOperands())
    if (!ranges.fits(operand) && !ranges.isOnlyClamped(operand))
      return emitError(op->getLoc())
             << "an index of more than 32 bits has no form in Pallas; compute "
                "it in i32 or i64";
  auto getAll = [&] {
    return llvm::map_to_vector(op->getOperands(),
                               [&](Value operand) { return get(operand); });
  };
  if (isa<tiled::ThreefryOp, tiled::PhiloxOp>(op)) {
    std::string call = format("{0}({1})", getMnemonic(op), list(getAll()));
    out.line(list(llvm::map_to_vector(op->getResults(),
                                      [&](Value word) {
                                        return values[word].text =
                                                   out.claim("v");
                                      })) +
             " = " + call);
    return success();
  }
  if (isa<CastOpInterface>(op) && ranges.isOnlyClamped(op->getResult(0)) &&
      !ranges.fits(op->getResult(0))) {
    Value source = op->getOperand(0);
    auto [low, high] = isPair(source.getType())
                           ? getWords(source)
                           : std::pair(get(source), zeroWord.str());
    return define({out.bind(format("saturate({0}, {1})", low, high))});
  }
  if (std::optional<Scalar> words = printOnWords(op))
    return define(*words);
  if (std::optional<Scalar> words = printWordArithmetic(op))
    return define(*words);

  std::string text;
  if (isa<arith::SelectOp>(op))
    text = ::apply("jnp.where({0}, {1}, {2})", getAll());
  else if (isa<CastOpInterface>(op))
    text = spellCast(op);
  else if (exec::isScalarOp(op) || isa<LLVM::FMulAddOp>(op))
    text = op->getOperand(0).getType().isFloat() ? spellFloatOp(op)
                                                 : spellInteger(op);
  if (text.empty())
    return emitError(op->getLoc())
           << "'" << op->getName() << "' has no form in Pallas";
  isWide |= getWidth(op->getResult(0).getType()) == 64;
  return define(
      {text == values.lookup(op->getOperand(0)).text ? text : out.bind(text)});
}
