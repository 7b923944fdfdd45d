//===- Sampler.h - Chooses each next token ----------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_RUNTIME_LANGUAGE_SAMPLER_H
#define QUANT_PEFT_RUNTIME_LANGUAGE_SAMPLER_H

#include "Step.h"

#include "quant-peft/Runtime/qpf_engine.h"

#include <random>

namespace qpf::runtime {

inline std::span<const int32_t> toSpan(qpf_tokens tokens) {
  return {tokens.data, static_cast<size_t>(tokens.count)};
}

/// A token, and how the model rates it and the likeliest ones.
struct Choice {
  qpf_score chosen;
  std::vector<qpf_score> top = {};
};

/// For a `token` that is given.
Result<Choice> score(const Logits &logits, int32_t token, int64_t topCount);

/// As transformers does under the same settings. It draws one random number
/// for each token, so neither drafts nor other requests change its choices.
class Sampler {
public:
  static Status check(const qpf_sampling &settings, int64_t vocabulary);
  Sampler(const qpf_sampling &settings, int64_t vocabulary,
          int64_t promptLength, std::span<const int32_t> endTokens);

  /// The token after `text`. It has scores if there is a `topCount`.
  Result<Choice> choose(const Logits &logits, std::span<const int32_t> text,
                        std::optional<int64_t> topCount);
  bool isEnd(int32_t token) const;
  /// Whether so many of the largest logits can decide on a token.
  bool canChooseAmong(int64_t count) const {
    return !raises && keptCount <= count;
  }

private:
  void penalize(std::span<float> row, std::span<const int32_t> text) const;
  void ban(std::span<float> row, std::span<const int32_t> text) const;
  /// Penalizes `row`, and returns the tokens that `top_k` leaves.
  Result<std::vector<qpf_score>> findCandidates(std::span<float> row,
                                                std::span<const int32_t> text);
  /// The same from only the best logits, if the others cannot matter.
  std::optional<std::vector<qpf_score>>
  findAmongBest(const Logits &logits, std::span<const int32_t> text);
  int32_t draw(std::span<const qpf_score> candidates);

  struct Bias {
    std::vector<int32_t> tokens;
    float amount;
  };

  /// Its pointers are the caller's, and are not used.
  qpf_sampling settings;
  int64_t vocabulary, promptLength, keptCount;
  std::vector<Bias> biases;
  std::vector<int32_t> bannedFirst, endTokens;
  /// Whether the settings can raise a logit.
  bool raises;
  std::vector<uint32_t> allowed;
  std::vector<float> scratch;
  std::mt19937_64 random;
};

} // namespace qpf::runtime

#endif // QUANT_PEFT_RUNTIME_LANGUAGE_SAMPLER_H
