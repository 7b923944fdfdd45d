//===- Signature.h - What a language model's file says of itself *- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_RUNTIME_LANGUAGE_SIGNATURE_H
#define QUANT_PEFT_RUNTIME_LANGUAGE_SIGNATURE_H

#include "../Module.h"

namespace qpf::runtime {

/// The positions in a page of the cache.
inline constexpr int64_t pageSize = 32;

inline int64_t countPages(int64_t positions) {
  return (positions + pageSize - 1) / pageSize;
}

/// The places of the inputs and results of `main`, which docs/generate.md
/// describes, and the file's limits.
struct Signature {
  static Result<Signature> read(const Module &module);

  /// Layers that see equally far back, or all recurrent ones.
  struct Group {
    size_t table;
    std::vector<size_t> layers;
    std::optional<int64_t> window;
    bool isState;
  };

  const Function *function = nullptr;
  size_t tokens = 0, start = 0, wanted = 0, logits = 0;
  std::optional<size_t> length, slots;
  std::vector<Group> groups;
  std::vector<size_t> factors;
  /// The results that sum up the logits, for a GPU.
  struct Best {
    size_t logits, tokens, total;
    int64_t count;
  };
  std::optional<Best> best;

  int64_t context = 0, sequences = 0, vocabulary = 0;
  std::vector<int32_t> endTokens;
  /// Whether a call takes more than one row.
  bool isBatched = false;
  bool isOnGpu = false, hasState = false, hasExperts = false;
  /// The keys of a longer text have other rotary angles.
  int64_t longestShort = INT64_MAX;
  /// Whether those angles depend on how the text was divided among calls.
  bool hasDynamicAngles = false;

  const TensorSpec &getInput(size_t place) const {
    return function->signature->inputs[place].spec;
  }
  std::string_view getName(size_t place) const {
    return function->inputs[place].name;
  }
};

} // namespace qpf::runtime

#endif // QUANT_PEFT_RUNTIME_LANGUAGE_SIGNATURE_H
