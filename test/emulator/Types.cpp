//===- Types.cpp - The types of operands ----------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Machine.h"

#include <bit>
#include <cmath>

using namespace emulator;

std::vector<Type> emulator::findTypes(const Statement &statement) {
  std::vector<Type> types;
  for (std::string_view word : statement.words) {
    unsigned count = word.ends_with("x2") && word.size() > 2 ? 2 : 1;
    word.remove_suffix(count == 2 ? 2 : 0);
    if (word == "pred")
      types.push_back({'u', 1});
    if (word == "bf16")
      types.push_back({'b', 16, count});
    for (unsigned bits : {8, 16, 32, 64})
      for (char kind : {'b', 'u', 's', 'f'})
        if (word == kind + std::to_string(bits))
          types.push_back({kind == 'b' ? 'u' : kind, bits, count});
  }
  return types;
}

double Type::toReal(uint64_t value) const {
  if (bits == 64)
    return std::bit_cast<double>(value);
  if (bits == 32 || kind == 'b')
    return std::bit_cast<float>(static_cast<uint32_t>(value << (32 - bits)));
  int exponent = static_cast<int>(value >> 10 & 31);
  double fraction = static_cast<double>(value & 1023) / 1024,
         size = exponent == 31 ? (fraction == 0 ? INFINITY : NAN)
                               : (fraction + (exponent > 0)) *
                                     (1 << std::max(exponent, 1)) / (1 << 15);
  return value & 0x8000 ? -size : size;
}

uint64_t Type::fromReal(double value) const {
  // A GPU keeps neither the sign nor the payload of a NaN.
  if (std::isnan(value))
    return mask() >> 1;
  if (bits == 64)
    return std::bit_cast<uint64_t>(value);
  if (bits == 32)
    return std::bit_cast<uint32_t>(static_cast<float>(value));

  // Counted in units of the last place, the bits are the number itself.
  int mantissa = kind == 'b' ? 7 : 10, minExponent = kind == 'b' ? -126 : -14,
      maxExponent = 1 - minExponent;
  uint64_t sign = std::signbit(value) ? 0x8000 : 0,
           infinity = 0x7fff >> mantissa << mantissa;
  int exponent =
      value == 0 ? minExponent : std::max(std::ilogb(value), minExponent);
  if (exponent > maxExponent)
    return sign | infinity;
  auto units = static_cast<uint64_t>(
      std::abs(std::nearbyint(std::ldexp(value, mantissa - exponent))));
  return sign |
         (units + (static_cast<uint64_t>(exponent - minExponent) << mantissa));
}
