//===- Step.h - Calls a language model's function ---------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_RUNTIME_LANGUAGE_STEP_H
#define QUANT_PEFT_RUNTIME_LANGUAGE_STEP_H

#include "Adapters.h"
#include "Cache.h"

namespace qpf::runtime {

/// From so many tokens on, attention reads each key once for all of them, and
/// rounds in another way than it does for one token.
inline constexpr int64_t shortestPassage = 9;

/// The next `count` tokens of a sequence that the cache lacks.
struct Piece {
  Sequence *sequence;
  int64_t count;
  /// The logits are wanted after so many of its last tokens.
  int64_t wanted;
  /// What the piece is for, to the caller.
  int64_t owner = 0;
  /// Whether each token must get the bits that it would get alone.
  bool hasDrafts = false;
  /// Whether the best logits are sure not to be enough.
  bool needsAllLogits = true;
};

/// What follows one token. It lasts until the next call.
struct Logits {
  /// Every token's, which the reader may change. On a GPU this copies them.
  std::function<Result<std::span<float>>()> fetch;
  /// If not empty, the largest in descending order, and the logarithm of the
  /// sum of all exponentials.
  std::span<const float> best = {};
  std::span<const int32_t> bestTokens = {};
  float total = 0;
};

/// A call has rows of equally many tokens. So a long piece has a call of its
/// own, and short ones share one, with a row for each token. A layer writes
/// the keys of all rows before any attends, so those rows see each other.
class Step {
public:
  Step(Context &context, const Signature &signature, Cache &cache,
       const Adapters &adapters);

  /// The pieces of each call.
  std::vector<std::vector<Piece>> divide(std::span<const Piece> pieces) const;
  /// Computes the pieces of one call. They must have their room in the cache.
  Status run(std::span<const Piece> pieces);
  /// By their place among all that the last call wanted.
  Logits getLogits(int64_t place);

private:
  struct Row {
    const Sequence *sequence;
    int64_t start;
  };

  bool canShareCall(const Piece &piece) const;
  /// Sizes an input of the host's, and returns it filled with zeros.
  std::span<int32_t> bind(size_t place, std::vector<int64_t> shape);
  void bindTokens(std::span<const Row> rows, int64_t count);
  void bindCache(std::span<const Row> rows, int64_t count);
  void bindAdapters(std::span<const Row> rows, int64_t count);
  Status bindResults(int64_t wanted, bool needsAll);
  Status call();
  template <typename T>
  std::span<T> getResult(size_t result, int64_t row);

  Context &context;
  const Signature &signature;
  Cache &cache;
  const Adapters &adapters;
  /// The inputs, then the results. `bytes` holds those that are the host's.
  struct Binding {
    std::vector<int64_t> shape;
    void *data = nullptr;
    std::vector<std::byte> bytes = {};
  };
  std::vector<Binding> bindings;
  /// Where the kernels run, and those that have come from a GPU.
  Stack logits;
  std::vector<float> fetched;
  /// Whether the last call brought all of its logits to the host.
  bool areFetched = false;
};

} // namespace qpf::runtime

#endif // QUANT_PEFT_RUNTIME_LANGUAGE_STEP_H
