//===- TensorSpec.h - Element type and shape --------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_SUPPORT_TENSORSPEC_H
#define QUANT_PEFT_SUPPORT_TENSORSPEC_H

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace qpf {

/// The bits in one element of a safetensors dtype such as "F32", if known.
std::optional<unsigned> getDtypeBits(std::string_view dtype);

/// The type of a tensor as files and the C API spell it.
struct TensorSpec {
  /// Stands for an extent that is known only at run time.
  static constexpr int64_t dynamic = -1;

  std::string dtype;
  std::vector<int64_t> shape;

  /// Nothing if the dtype is unknown, an extent dynamic, or the size too large.
  std::optional<uint64_t> getByteSize() const;

  /// Whether `actual` is this type, with any extent for each dynamic one.
  bool admits(const TensorSpec &actual) const;

  /// For example "F32[?, 8]".
  std::string str() const;

  bool operator==(const TensorSpec &) const = default;
};

} // namespace qpf

#endif // QUANT_PEFT_SUPPORT_TENSORSPEC_H
