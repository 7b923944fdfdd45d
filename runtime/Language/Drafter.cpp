//===- Drafter.cpp - Guesses tokens from earlier in the text --------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Drafter.h"

#include <algorithm>

using namespace qpf::runtime;

static constexpr double allowedLoss = 0.025;
/// Old gains should not pay for a long run of bad guesses.
static constexpr double maxCredit = 12;
static constexpr int64_t maxMatch = 64, maxDrafts = 15;

void Drafter::earn(double tokens) { credit += allowedLoss * tokens; }

void Drafter::noteAccepted() { credit = std::min(credit + 1, maxCredit); }

std::vector<int32_t> Drafter::propose(std::span<const int32_t> text,
                                      int64_t limit, double price) {
  if (credit < price)
    return {};
  // The longest match of the text's end, and of those the latest.
  int64_t size = std::ssize(text), longest = 0, next = 0;
  for (int64_t end = size - 1; end > 0 && longest < maxMatch; --end) {
    int64_t length = 0;
    while (length < std::min(end, maxMatch) &&
           text[end - 1 - length] == text[size - 1 - length])
      ++length;
    if (length > longest) {
      longest = length;
      next = end;
    }
  }
  std::vector<int32_t> drafts;
  double chance = 1;
  for (int64_t count = 0; count < std::min(limit, maxDrafts); ++count) {
    // A match of 3 tokens goes on about half of the time.
    auto matched = static_cast<double>(longest + count);
    chance *= matched / (matched + 3);
    if (chance <= price || credit < price)
      break;
    credit -= price;
    drafts.push_back(next + count < size ? text[next + count]
                                         : drafts[next + count - size]);
  }
  return drafts;
}
