//===- TensorSpec.cpp - Element type and shape ----------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Support/TensorSpec.h"

#include <algorithm>
#include <utility>

using namespace qpf;

std::optional<unsigned> qpf::getDtypeBits(std::string_view dtype) {
  static constexpr std::pair<std::string_view, unsigned> widths[] = {
      {"BOOL", 8},  {"I8", 8},   {"U8", 8},   {"I16", 16}, {"U16", 16},
      {"I32", 32},  {"U32", 32}, {"I64", 64}, {"U64", 64}, {"F16", 16},
      {"BF16", 16}, {"F32", 32}, {"F64", 64}, {"C64", 64}, {"F4", 4}};
  for (auto [name, bits] : widths)
    if (name == dtype)
      return bits;
  if (dtype.starts_with("F8_"))
    return 8;
  if (dtype.starts_with("F6_"))
    return 6;
  return std::nullopt;
}

std::optional<uint64_t> TensorSpec::getByteSize() const {
  std::optional<unsigned> elementBits = getDtypeBits(dtype);
  if (!elementBits ||
      std::ranges::any_of(shape, [](int64_t e) { return e < 0; }))
    return std::nullopt;
  if (std::ranges::count(shape, 0))
    return 0;
  uint64_t bits = *elementBits;
  for (int64_t extent : shape)
    if (__builtin_mul_overflow(bits, static_cast<uint64_t>(extent), &bits))
      return std::nullopt;
  return bits / 8;
}

bool TensorSpec::admits(const TensorSpec &actual) const {
  return dtype == actual.dtype &&
         std::ranges::equal(shape, actual.shape, [](int64_t want, int64_t got) {
           return got >= 0 && (want == dynamic || want == got);
         });
}

std::string TensorSpec::str() const {
  std::string text = dtype + "[";
  const char *separator = "";
  for (int64_t extent : shape) {
    text += std::exchange(separator, ", ");
    text += extent == dynamic ? "?" : std::to_string(extent);
  }
  return text + "]";
}
