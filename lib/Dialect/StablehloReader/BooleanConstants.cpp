//===- BooleanConstants.cpp - Newer text ----------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Dialect/StablehloReader/BooleanConstants.h"

#include "mlir/Support/LLVM.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;

/// The element count if `rest`, which follows the hex digits, has an i1 type.
static std::optional<uint64_t> countBooleans(StringRef rest) {
  rest = rest.ltrim("\">: ");
  if (!rest.consume_front("tensor<"))
    return std::nullopt;
  uint64_t count = 1, extent = 0;
  while (!rest.consumeInteger(10, extent) && rest.consume_front("x"))
    count *= extent;
  return rest.starts_with("i1>") ? std::optional(count) : std::nullopt;
}

std::unique_ptr<llvm::MemoryBuffer> quant_peft::respellBooleanConstants(
    std::unique_ptr<llvm::MemoryBuffer> source) {
  constexpr StringLiteral opening = "dense<\"0x";
  StringRef text = source->getBuffer();
  std::string copy;
  for (size_t at = text.find(opening); at != StringRef::npos;
       at = text.find(opening, at)) {
    at += opening.size();
    StringRef digits = text.slice(at, text.find('"', at));
    std::optional<uint64_t> count =
        countBooleans(text.substr(at + digits.size()));
    if (!count || *count < 2 || digits.size() != 2 * *count ||
        !llvm::all_of(digits, llvm::isHexDigit))
      continue;
    SmallVector<uint8_t> bits(llvm::divideCeil(*count, 8));
    for (size_t index = 0; index < *count; ++index)
      bits[index / 8] |= (digits.substr(2 * index, 2) != "00") << index % 8;
    std::string packed = llvm::toHex(bits) + "\"";
    packed.resize(digits.size() + 1, ' ');
    if (copy.empty())
      copy = text;
    copy.replace(at, packed.size(), packed);
  }
  return copy.empty() ? std::move(source)
                      : llvm::MemoryBuffer::getMemBufferCopy(
                            copy, source->getBufferIdentifier());
}
