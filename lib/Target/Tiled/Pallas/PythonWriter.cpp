//===- PythonWriter.cpp - Lines, names and literals of Python -------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "PythonWriter.h"

#include "llvm/ADT/APFloat.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/ConvertUTF.h"
#include "llvm/Support/JSON.h"

#include <charconv>

using namespace mlir;
using namespace mlir::quant_peft;
using namespace mlir::quant_peft::pallas;

static constexpr StringLiteral prelude =
#include "PallasPrelude.inc"
    ;

/// Python's keywords, and what else generated code names.
static constexpr StringLiteral reservedWords =
    "False None True and as assert async await break class continue def del "
    "elif else except finally for from global if import in is lambda nonlocal "
    "not or pass raise return try while with yield __debug__ "
    "abs all any bool enumerate float int len max min range str sum tuple zip "
    "ValueError "
    "math jax jnp np Array lax pl pltpu ArrayLike DTypeLike i32 f32 interpret "
    "frozenset getattr slice FUNCTIONS WEIGHTS load_weights";

std::string pallas::quote(StringRef text) {
  std::string valid = llvm::json::isUTF8(text) ? text.str()
                                               : llvm::json::fixUTF8(text),
              quoted = "\"";
  const auto *next = reinterpret_cast<const llvm::UTF8 *>(valid.data()),
             *end = next + valid.size();
  for (llvm::UTF32 code = 0;
       next < end &&
       llvm::convertUTF8Sequence(&next, end, &code, llvm::strictConversion) ==
           llvm::conversionOK;) {
    if (code >= ' ' && code <= '~' && code != '"' && code != '\\')
      quoted += static_cast<char>(code);
    else
      quoted += format(code <= 0xff ? "\\x{0:x-2}" : "\\U{0:x-8}", code);
  }
  return quoted + '"';
}

std::string pallas::list(ArrayRef<std::string> items) {
  return llvm::join(items, ", ");
}

std::string pallas::tuple(ArrayRef<std::string> items) {
  return "(" + list(items) + (items.size() == 1 ? ",)" : ")");
}

std::string pallas::tuple(ArrayRef<int64_t> numbers) {
  return tuple(llvm::map_to_vector(
      numbers, [](int64_t number) { return std::to_string(number); }));
}

std::string pallas::spellFloat(const APFloat &number) {
  if (!number.isFinite())
    return number.isNaN()        ? "math.nan"
           : number.isNegative() ? "-math.inf"
                                 : "math.inf";
  std::array<char, 32> digits = {};
  std::string text(digits.data(), std::to_chars(digits.begin(), digits.end(),
                                                number.convertToDouble())
                                      .ptr);
  return StringRef(text).find_first_of(".e") == StringRef::npos ? text + ".0"
                                                                : text;
}

std::string pallas::getPublicDtype(Type element, bool isUnsigned) {
  if (element.isInteger(1))
    return "jnp.bool_";
  if (element.isBF16())
    return "jnp.bfloat16";
  unsigned width = element.isIndex() ? 32 : element.getIntOrFloatBitWidth();
  return format("jnp.{0}{1}",
                element.isFloat() ? "float"
                : isUnsigned      ? "uint"
                                  : "int",
                std::max<uint64_t>(8, llvm::PowerOf2Ceil(width)));
}

std::string pallas::getStoredDtype(Type element) {
  if (element.isInteger(4))
    return "jnp.int4";
  return isPair(element) ? "jnp.int32"
                         : getPublicDtype(element, /*isUnsigned=*/false);
}

/// The imports, and then each helper.
static SmallVector<StringRef> splitPrelude() {
  SmallVector<StringRef> parts;
  prelude.split('\n').second.rtrim().split(parts, "\n\n\n");
  return parts;
}

static StringRef getHelperName(StringRef helper) {
  return helper.split(' ').second.split('(').first;
}

PythonWriter::PythonWriter() {
  taken.insert_range(llvm::split(reservedWords, ' '));
  SmallVector<StringRef> parts = splitPrelude();
  for (StringRef helper : llvm::drop_begin(parts))
    taken.insert(getHelperName(helper));
}

std::string PythonWriter::claim(StringRef hint) {
  std::string stem;
  for (char character : hint.ltrim('_').take_front(64))
    stem += llvm::isAlnum(character) ? character : '_';
  if (stem.empty() || !llvm::isAlpha(stem.front()) ||
      StringRef(stem).starts_with(polynomialPrefix))
    stem.insert(0, "x");
  // Values are always numbered.
  std::string name = stem;
  while (name == "v" || !taken.insert(name).second)
    name = stem + (llvm::isDigit(stem.back()) ? "_" : "") +
           std::to_string(nextNumbers[stem]++);
  return name;
}

PythonWriter PythonWriter::startFunction() const {
  PythonWriter inner;
  inner.taken = taken;
  return inner;
}

void PythonWriter::line(const Twine &code) {
  std::string spelled = code.str();
  text += spelled.empty()
              ? "\n"
              : std::string(size_t{4} * depth, ' ') + spelled + "\n";
}

std::string PythonWriter::bind(const Twine &expression, StringRef hint) {
  std::string name = claim(hint);
  line(name + " = " + expression);
  return name;
}

void PythonWriter::indent(const Twine &heading, function_ref<void()> body) {
  line(heading + ":");
  size_t start = text.size();
  ++depth;
  body();
  if (text.size() == start)
    line("pass");
  --depth;
}

std::string PythonWriter::buildPrelude() const {
  SmallVector<StringRef> parts = splitPrelude(),
                         unused(llvm::drop_begin(parts));
  SmallVector<StringRef> users = {text};
  while (!users.empty()) {
    StringRef user = users.pop_back_val();
    llvm::erase_if(unused, [&](StringRef helper) {
      if (!user.contains((getHelperName(helper) + "(").str()))
        return false;
      users.push_back(helper);
      return true;
    });
  }
  llvm::erase_if(
      parts, [&](StringRef part) { return llvm::is_contained(unused, part); });
  return llvm::join(parts, "\n\n\n") + "\n";
}
