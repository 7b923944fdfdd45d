//===- Drafter.h - Guesses tokens from earlier in the text ------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_RUNTIME_LANGUAGE_DRAFTER_H
#define QUANT_PEFT_RUNTIME_LANGUAGE_DRAFTER_H

#include <cstdint>
#include <span>
#include <vector>

namespace qpf::runtime {

/// Where a text's end has come before, it guesses that the same will follow.
///
/// It keeps an account in units of the time of a token. The account gets a
/// small share of all work, and whatever drafts save. It pays for each draft in
/// advance, so drafts can never lose more than that share. No clock is read,
/// so that a run can be repeated.
class Drafter {
public:
  /// For work that takes as long as generating so many `tokens`.
  void earn(double tokens);
  /// At most `limit` tokens, each of which costs `price` to verify.
  std::vector<int32_t> propose(std::span<const int32_t> text, int64_t limit,
                               double price);
  void noteAccepted();

private:
  double credit = 0;
};

} // namespace qpf::runtime

#endif // QUANT_PEFT_RUNTIME_LANGUAGE_DRAFTER_H
