//===- Arithmetic.cpp - What one thread computes --------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// Approximate instructions give the nearest value.
//
//===----------------------------------------------------------------------===//

#include "Machine.h"

#include <algorithm>
#include <bit>
#include <cfenv>
#include <cmath>
#include <optional>

using namespace emulator;
using Word = uint64_t;
using Wide = __int128;

/// `compute` takes up to four sources. Pairs are computed half by half.
template <typename Compute>
static Instruction map(const Statement &statement, Type type, Compute compute) {
  std::array<Operand, 5> operands = {};
  for (size_t index = 0;
       index < std::min(operands.size(), statement.operands.size()); ++index)
    operands[index] = statement.operands[index][0];
  auto computeAt = [=](Thread &thread, unsigned shift) -> Word {
    return compute(thread.get(operands[1]) >> shift,
                   thread.get(operands[2]) >> shift,
                   thread.get(operands[3]) >> shift, thread.get(operands[4]));
  };
  if (type.count == 2)
    return {[=](Thread &thread) {
      thread.set(operands[0],
                 (computeAt(thread, 0) & 0xffff) | computeAt(thread, 16) << 16);
    }};
  return {
      [=](Thread &thread) { thread.set(operands[0], computeAt(thread, 0)); }};
}

/// Makes `instruction` round as the statement says, to floats or to integers.
static Instruction withRounding(const Statement &statement,
                                Instruction instruction) {
  auto has = [&](const std::string &mode) {
    return statement.has(mode) || statement.has(mode + "i");
  };
  int mode = has("rz")   ? FE_TOWARDZERO
             : has("rm") ? FE_DOWNWARD
             : has("rp") ? FE_UPWARD
                         : FE_TONEAREST;
  if (mode == FE_TONEAREST)
    return instruction;
  return {[=](Thread &thread) {
    std::fesetround(mode);
    instruction.run(thread);
    std::fesetround(FE_TONEAREST);
  }};
}

static double flush(double value, bool flushes) {
  return flushes && std::abs(value) < 0x1p-126 ? std::copysign(0.0, value)
                                               : value;
}

static double saturate(double value, bool saturates) {
  return !saturates ? value : value > 0 ? std::min(value, 1.0) : 0;
}

/// Rounding to f64 first changes no result but that of an f32 fma.
static Instruction decodeFloat(const Statement &statement, Type type) {
  using Function = double (*)(double, double, double);
  static const std::map<std::string, Function> functions = {
      {"add", [](double a, double b, double) { return a + b; }},
      {"sub", [](double a, double b, double) { return a - b; }},
      {"mul", [](double a, double b, double) { return a * b; }},
      {"div", [](double a, double b, double) { return a / b; }},
      {"fma", [](double a, double b, double c) { return std::fma(a, b, c); }},
      {"fma32",
       [](double a, double b, double c) -> double {
         return std::fma(float(a), float(b), float(c));
       }},
      {"neg", [](double a, double, double) { return -a; }},
      {"abs", [](double a, double, double) { return std::abs(a); }},
      {"copysign",
       [](double a, double b, double) { return std::copysign(b, a); }},
      {"min",
       [](double a, double b, double) {
         return a == b ? (std::signbit(a) ? a : b) : std::fmin(a, b);
       }},
      {"max",
       [](double a, double b, double) {
         return a == b ? (std::signbit(a) ? b : a) : std::fmax(a, b);
       }},
      {"sqrt", [](double a, double, double) { return std::sqrt(a); }},
      {"rsqrt", [](double a, double, double) { return 1 / std::sqrt(a); }},
      {"rcp", [](double a, double, double) { return 1 / a; }},
      {"ex2", [](double a, double, double) { return std::exp2(a); }},
      {"lg2", [](double a, double, double) { return std::log2(a); }}};
  const std::string &name = statement.words.front();
  auto found =
      functions.find(name == "fma" && type.bits == 32 ? "fma32" : name);
  if (found == functions.end())
    return {};
  bool flushes = statement.has("ftz") && type.bits == 32,
       saturates = statement.has("sat"), keepsNaN = statement.has("NaN");
  return withRounding(
      statement,
      map(statement, type,
          [=, function = found->second](Word a, Word b, Word c, Word) {
            double x = flush(type.toReal(a), flushes),
                   y = flush(type.toReal(b), flushes);
            double result =
                keepsNaN && std::isunordered(x, y)
                    ? NAN
                    : function(x, y, flush(type.toReal(c), flushes));
            return type.fromReal(saturate(flush(result, flushes), saturates));
          }));
}

static Wide widen(Type type, Word value) {
  return type.kind == 's' ? Wide(static_cast<int64_t>(type.extend(value)))
                          : Wide(type.extend(value));
}

static Instruction decodeConversion(const Statement &statement, Type to,
                                    Type from) {
  bool toInteger = std::ranges::any_of(
           std::array{"rni", "rzi", "rmi", "rpi"},
           [&](const char *mode) { return statement.has(mode); }),
       flushes = statement.has("ftz"), saturates = statement.has("sat");
  Wide highest = to.mask() >> (to.kind == 's'),
       lowest = to.kind == 's' ? -highest - 1 : 0;
  auto convert = [=](Word value) -> Word {
    if (!from.isFloat()) {
      Wide number = widen(from, value);
      if (to.isFloat())
        return to.fromReal(
            to.bits == 32
                ? static_cast<float>(static_cast<long double>(number))
                : static_cast<double>(static_cast<long double>(number)));
      return to.extend(static_cast<Word>(
          saturates ? std::clamp(number, lowest, highest) : number));
    }
    double real = flush(from.toReal(value), flushes);
    real = toInteger ? std::nearbyint(real) : real;
    if (to.isFloat())
      return to.fromReal(saturate(real, saturates));
    // 64-bit results of NaN are the lowest number, and others 0.
    if (std::isnan(real))
      return to.bits == 64 || from.bits == 64
                 ? to.extend(Word(1) << (to.bits - 1))
                 : 0;
    return static_cast<Word>(std::clamp(
        static_cast<Wide>(std::clamp(real, -0x1p65, 0x1p65)), lowest, highest));
  };
  return withRounding(
      statement, map(statement, from, [=](Word a, Word b, Word, Word) {
        return to.count == 2 ? convert(a) << 16 | convert(b) : convert(a);
      }));
}

static Instruction decodeComparison(const Statement &statement, Type type) {
  // For each relation, whether it holds if less, equal, greater and unordered.
  static const std::map<std::string, std::string_view> relations = {
      {"eq", "0100"},  {"ne", "1010"},  {"lt", "1000"},  {"le", "1100"},
      {"gt", "0010"},  {"ge", "0110"},  {"equ", "0101"}, {"neu", "1011"},
      {"ltu", "1001"}, {"leu", "1101"}, {"gtu", "0011"}, {"geu", "0111"},
      {"num", "1110"}, {"nan", "0001"}};
  auto found = relations.find(statement.words[1]);
  if (found == relations.end() || statement.operands.size() != 3)
    return {};
  return {[=, holds = found->second, results = statement.operands[0],
           lhs = statement.operands[1][0],
           rhs = statement.operands[2][0]](Thread &thread) {
    auto classify = [](auto a, auto b) {
      return a < b ? 0 : a == b ? 1 : a > b ? 2 : 3;
    };
    for (unsigned half = 0; half < type.count; ++half) {
      Word a = thread.get(lhs) >> half * 16, b = thread.get(rhs) >> half * 16;
      thread.set(
          results[half],
          holds[type.isFloat() ? classify(type.toReal(a), type.toReal(b))
                               : classify(widen(type, a), widen(type, b))] ==
              '1');
    }
  }};
}

static Instruction decodeMove(const Statement &statement, Type type) {
  const std::vector<Operand> &to = statement.operands[0],
                             &from = statement.operands[1];
  Type toPart = {'u', static_cast<unsigned>(type.bits / to.size())},
       fromPart = {'u', static_cast<unsigned>(type.bits / from.size())};
  return {[=](Thread &thread) {
    Word whole = 0;
    for (size_t part = 0; part < from.size(); ++part)
      whole |= fromPart.extend(thread.get(from[part])) << part * fromPart.bits;
    for (size_t part = 0; part < to.size(); ++part)
      thread.set(to[part], whole >> part * toPart.bits);
  }};
}

/// Products, and sums that carry.
static Instruction decodeLongArithmetic(const Statement &statement, Type type) {
  std::string name = statement.words.front();
  bool takesCarry = name.ends_with('c'), givesCarry = statement.has("cc"),
       isHigh = statement.has("hi");
  name.resize(3);
  bool multiplies = name == "mul" || name == "mad", subtracts = name == "sub";
  Type result = {'u', type.bits * (statement.has("wide") ? 2 : 1)};
  Operand target = statement.operands[0][0], lhs = statement.operands[1][0],
          rhs = statement.operands[2][0],
          addend = name == "mul" ? Operand() : statement.operands.back()[0];
  return {[=](Thread &thread) {
    using Unsigned = unsigned __int128;
    Word first = thread.get(lhs);
    if (multiplies)
      first = static_cast<Word>(Unsigned(widen(type, first)) *
                                    Unsigned(widen(type, thread.get(rhs))) >>
                                (isHigh ? type.bits : 0));
    Wide second = Wide(result.extend(thread.get(addend))) +
                  (takesCarry ? thread.registers[CarryRegister] : 0),
         sum = result.extend(first) + (subtracts ? -second : second);
    if (givesCarry)
      thread.registers[CarryRegister] = sum >> result.bits & 1;
    thread.set(target, static_cast<Word>(sum));
  }};
}

static Word permuteBytes(Word a, Word b, Word selectors, Word) {
  Word bytes = static_cast<uint32_t>(a) | b << 32, result = 0;
  for (unsigned index = 0; index < 4; ++index, selectors >>= 4) {
    Word byte = bytes >> (selectors & 7) * 8 & 0xff;
    result |= (selectors & 8 ? (byte >> 7) * 0xff : byte) << index * 8;
  }
  return result;
}

static Word lookUpBits(Word a, Word b, Word c, Word table) {
  Word result = 0;
  for (unsigned row = 0; row < 8; ++row)
    if (table >> row & 1)
      result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}

static Word extractField(Type type, Word value, Word position, Word length) {
  position = std::min<Word>(position & 0xff, type.bits);
  length = std::min<Word>(length & 0xff, type.bits);
  return length ? Type{type.kind, static_cast<unsigned>(length)}.extend(
                      static_cast<Word>(widen(type, value) >> position))
                : 0;
}

static Instruction decodeInteger(const Statement &statement, Type type) {
  const std::string &name = statement.words.front();
  if (name == "mul" || name == "mad" || name == "madc" || name == "addc" ||
      name == "subc" || statement.has("cc"))
    return decodeLongArithmetic(statement, type);
  if (name == "prmt" && statement.words.size() == 2)
    return map(statement, type, permuteBytes);
  if (name == "lop3")
    return map(statement, type, lookUpBits);

#define DEFINE(spelling, ...)                                                  \
  if (name == (spelling))                                                      \
    return map(statement, type, [=](Word a, Word b, Word c, Word d) -> Word {  \
      return __VA_ARGS__;                                                      \
    });
  auto value = [=](Word word) { return widen(type, word); };
  auto amount = [=](Word word) {
    return std::min<Word>(static_cast<uint32_t>(word), type.bits);
  };
  auto funnel = [isLeft = statement.has("l"),
                 wraps = statement.has("wrap")](Word a, Word b, Word c) {
    Word both = static_cast<uint32_t>(a) | b << 32,
         distance = wraps ? c & 31 : std::min<uint32_t>(c, 32);
    return isLeft ? both << distance >> 32 : both >> distance;
  };
  auto fieldMask = [=](Word position, Word length) {
    return static_cast<Word>(((Wide(1) << amount(length & 0xff)) - 1)
                             << amount(position & 0xff));
  };
  DEFINE("add", a + b)
  DEFINE("sub", a - b)
  DEFINE("neg", -a)
  DEFINE("and", a & b)
  DEFINE("or", a | b)
  DEFINE("xor", a ^ b)
  DEFINE("not", ~a)
  DEFINE("div", value(b) ? static_cast<Word>(value(a) / value(b)) : ~Word(0))
  DEFINE("rem", value(b) ? static_cast<Word>(value(a) % value(b)) : ~Word(0))
  DEFINE("abs", value(a) < 0 ? -a : a)
  DEFINE("min", value(a) < value(b) ? a : b)
  DEFINE("max", value(a) > value(b) ? a : b)
  DEFINE("shl", amount(b) == 64 ? 0 : a << amount(b))
  DEFINE("shr", static_cast<Word>(value(a) >> amount(b)))
  DEFINE("shf", funnel(a, b, c))
  DEFINE("popc", std::popcount(type.extend(a)))
  DEFINE("clz", type.bits - std::bit_width(type.extend(a)))
  DEFINE("brev", __builtin_bitreverse64(a) >> (64 - type.bits))
  DEFINE("bfe", extractField(type, a, b, c))
  DEFINE("bfi", (b & ~fieldMask(c, d)) | (a << (c & 63) & fieldMask(c, d)))
#undef DEFINE
  return {};
}

Instruction emulator::decodeArithmetic(const Statement &statement) {
  const std::string &name = statement.words.front();
  std::vector<Type> types = findTypes(statement);
  if (types.empty())
    return {};
  Type type = types.front();
  if (name == "mov")
    return decodeMove(statement, type);
  if (name == "selp")
    return map(statement, type,
               [](Word a, Word b, Word c, Word) { return c & 1 ? a : b; });
  if (name == "setp")
    return decodeComparison(statement, type);
  if (name == "cvt")
    return decodeConversion(statement, type, types.at(1));
  if (type.isFloat() && types.size() > 1)
    return {};
  return type.isFloat() ? decodeFloat(statement, type)
                        : decodeInteger(statement, type);
}
