//===- Limits.h - Bounds on what is read ------------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// Each lies far above real use, and is checked before any work that grows with
// it. See docs/models.md.
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_SUPPORT_LIMITS_H
#define QUANT_PEFT_SUPPORT_LIMITS_H

#include <algorithm>
#include <cstdint>
#include <span>

namespace qpf::limits {

inline constexpr int64_t maxRank = 64;
/// Sizes in bytes are computed without checks below this.
inline constexpr int maxElementsLog2 = 48;
/// Of brackets in a model's text, and of calls.
inline constexpr int maxNesting = 256;
/// Of attributes, types and locations that are made of each other's aliases.
inline constexpr int maxAliasNesting = 2048;
/// In a function, once its calls are inlined.
inline constexpr int64_t maxOps = 4'000'000;
/// That of the safetensors format itself.
inline constexpr uint64_t maxHeaderBytes = 100'000'000;
inline constexpr int maxJsonNesting = 16;

/// Empty and dynamic axes count as 1, since strides leave them out.
inline bool isTooLarge(std::span<const int64_t> shape) {
  double count = 1;
  for (int64_t extent : shape)
    count *= static_cast<double>(std::max<int64_t>(extent, 1));
  return count > static_cast<double>(int64_t(1) << maxElementsLog2);
}

} // namespace qpf::limits

#endif // QUANT_PEFT_SUPPORT_LIMITS_H
