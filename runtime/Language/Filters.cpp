//===- Filters.cpp - Which candidates may be drawn ------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Filters.h"

#include <algorithm>
#include <cmath>
#include <functional>

using namespace qpf;
using namespace qpf::runtime;

using Shares = std::vector<Share>;

static void normalize(Shares &shares) {
  double sum = 0;
  for (Share each : shares)
    sum += each.share;
  for (Share &each : shares)
    each.share /= sum;
}

static double findPeak(const Shares &shares) {
  return std::ranges::max(shares, {}, &Share::share).share;
}

static double measureEntropy(const Shares &shares) {
  double entropy = 0;
  for (Share each : shares)
    entropy -= each.share * std::log(each.share);
  return entropy;
}

/// The likeliest always stays.
static void dropBelow(Shares &shares, double floor) {
  floor = std::min(floor, findPeak(shares));
  std::erase_if(shares, [&](Share each) { return each.share < floor; });
}

/// The fewest that add up to `mass`, from the lowest `rank` on.
static void keepFirst(Shares &shares, double mass, auto rank) {
  std::ranges::sort(shares, {}, [&](Share each) {
    return std::pair(rank(each.share), each.token);
  });
  size_t count = 0;
  for (double sum = 0; count < shares.size() && sum < mass; ++count)
    sum += shares[count].share;
  shares.resize(count);
}

Shares runtime::filter(std::span<const qpf_score> logits,
                       const qpf_sampling &settings) {
  double peak =
      std::ranges::max(logits, {}, &qpf_score::log_probability).log_probability;
  Shares shares;
  shares.reserve(logits.size());
  for (auto [token, logit] : logits)
    if (float share =
            std::exp(static_cast<float>((logit - peak) / settings.temperature));
        share > 0)
      shares.push_back({token, share});
  normalize(shares);

  auto apply = [&](double setting, bool keepsAll, auto keep) {
    if (setting == 0 || keepsAll)
      return;
    keep(setting);
    normalize(shares);
  };
  apply(settings.top_p, settings.top_p == 1, [&](double mass) {
    // All of these together are less than what is left out, so need no sorting.
    dropBelow(shares, (1 - mass) / static_cast<double>(shares.size()));
    keepFirst(shares, mass, std::negate());
  });
  apply(settings.min_p, false,
        [&](double ratio) { dropBelow(shares, ratio * findPeak(shares)); });
  apply(settings.typical_p, settings.typical_p == 1, [&](double mass) {
    keepFirst(shares, mass, [entropy = measureEntropy(shares)](double share) {
      return std::abs(std::log(share) + entropy);
    });
  });
  apply(settings.epsilon_cutoff, false,
        [&](double floor) { dropBelow(shares, floor); });
  apply(settings.eta_cutoff, false, [&](double eta) {
    dropBelow(shares, std::min(eta, std::sqrt(eta) *
                                        std::exp(-measureEntropy(shares))));
  });
  if (!std::ranges::is_sorted(shares, {}, &Share::token))
    std::ranges::sort(shares, {}, &Share::token);
  return shares;
}
