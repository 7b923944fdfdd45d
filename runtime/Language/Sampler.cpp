//===- Sampler.cpp - Chooses each next token ------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Sampler.h"

#include "Filters.h"

#include <algorithm>
#include <cmath>

using namespace qpf;
using namespace qpf::runtime;

static Failure refuseLogits() {
  return fail("the model's logits are not finite");
}

static bool isLikelier(qpf_score lhs, qpf_score rhs) {
  return std::pair(-lhs.log_probability, lhs.token) <
         std::pair(-rhs.log_probability, rhs.token);
}

/// The `count` largest finite logits, in no order.
static Result<std::vector<qpf_score>> selectTop(std::span<const float> row,
                                                size_t count) {
  std::vector<qpf_score> top;
  float floor = -INFINITY;
  auto trim = [&] {
    auto last = top.begin() + static_cast<int64_t>(count) - 1;
    std::ranges::nth_element(top, last, isLikelier);
    floor = last->log_probability;
    top.resize(count);
  };
  for (size_t token = 0; count && token < row.size(); ++token) {
    if (row[token] <= floor) [[likely]]
      continue;
    if (!std::isfinite(row[token]))
      return refuseLogits();
    top.push_back({static_cast<int32_t>(token), row[token]});
    if (top.size() == 2 * count)
      trim();
  }
  if (top.size() > count)
    trim();
  return top;
}

Result<Choice> runtime::score(const Logits &logits, int32_t token,
                              int64_t topCount) {
  Choice choice{{token, 0}};
  float total = logits.total;
  auto known = std::ranges::find(logits.bestTokens, token);
  if (known != logits.bestTokens.end() && topCount <= std::ssize(logits.best)) {
    choice.chosen.log_probability =
        logits.best[known - logits.bestTokens.begin()];
    for (int64_t place = 0; place < topCount; ++place)
      choice.top.push_back({logits.bestTokens[place], logits.best[place]});
  } else {
    Result<std::span<float>> row = logits.fetch();
    if (!row)
      return row.getFailure();
    auto top = selectTop(*row, std::max<int64_t>(topCount, 1));
    if (!top || top->empty())
      return refuseLogits();
    std::ranges::sort(*top, isLikelier);
    float peak = top->front().log_probability;
    double sum = 0;
    for (float logit : *row)
      sum += std::exp(logit - peak);
    total = peak + static_cast<float>(std::log(sum));
    top->resize(std::min<size_t>(top->size(), topCount));
    choice = {{token, (*row)[token]}, std::move(*top)};
  }
  if (!std::isfinite(total))
    return refuseLogits();
  choice.chosen.log_probability -= total;
  for (qpf_score &each : choice.top)
    each.log_probability -= total;
  return choice;
}

Status Sampler::check(const qpf_sampling &settings, int64_t vocabulary) {
  for (double share : {settings.top_p, settings.min_p, settings.typical_p,
                       settings.epsilon_cutoff, settings.eta_cutoff})
    if (!(share >= 0 && share <= 1))
      return fail("a filter's setting must be from 0 to 1, not ", share);
  if (!std::isfinite(settings.temperature + settings.repetition_penalty +
                     settings.frequency_penalty + settings.presence_penalty) ||
      std::min(settings.temperature, settings.repetition_penalty) < 0 ||
      std::min({settings.top_k, settings.no_repeat_ngram_size,
                settings.bias_count, settings.banned_first.count}) < 0)
    return fail("a setting for sampling is negative or not finite");
  for (const qpf_bias &bias : std::span(settings.biases, settings.bias_count))
    if (bias.tokens.count < 1 || !(bias.amount < INFINITY) ||
        toSpan(bias.tokens).back() < 0 ||
        toSpan(bias.tokens).back() >= vocabulary)
      return fail("a bias must be below infinity, and for one of the model's ",
                  vocabulary, " tokens");
  return ok();
}

Sampler::Sampler(const qpf_sampling &settings, int64_t vocabulary,
                 int64_t promptLength, std::span<const int32_t> endTokens)
    : settings(settings), vocabulary(vocabulary), promptLength(promptLength),
      keptCount(settings.temperature == 0 ? 1
                : settings.top_k          ? std::min(settings.top_k, vocabulary)
                                          : vocabulary),
      bannedFirst(settings.banned_first.data,
                  settings.banned_first.data + settings.banned_first.count),
      endTokens(endTokens.begin(), endTokens.end()),
      raises(
          std::min(settings.frequency_penalty, settings.presence_penalty) < 0 ||
          (settings.repetition_penalty > 0 && settings.repetition_penalty < 1)),
      allowed(settings.mask ? (vocabulary + 31) / 32 : 0),
      random(settings.seed) {
  for (auto [tokens, amount] :
       std::span(settings.biases, settings.bias_count)) {
    biases.push_back({{tokens.data, tokens.data + tokens.count},
                      static_cast<float>(amount)});
    raises |= amount > 0;
  }
}

bool Sampler::isEnd(int32_t token) const {
  return std::ranges::count(endTokens, token);
}

static bool endsWith(std::span<const int32_t> text,
                     std::span<const int32_t> end) {
  return end.size() <= text.size() &&
         std::ranges::equal(end, text.last(end.size()));
}

/// Changes the logit of each of `tokens` once, however often it comes.
static void changeOnce(std::span<float> row, std::span<const int32_t> tokens,
                       auto change) {
  std::vector<bool> isDone(row.size());
  for (int32_t token : tokens) {
    if (!isDone[token])
      row[token] = change(row[token]);
    isDone[token] = true;
  }
}

void Sampler::penalize(std::span<float> row,
                       std::span<const int32_t> text) const {
  for (const auto &[tokens, amount] : biases)
    if (endsWith(text, std::span(tokens).first(tokens.size() - 1)))
      row[tokens.back()] += amount;
  auto factor = static_cast<float>(settings.repetition_penalty);
  if (factor != 0 && factor != 1)
    changeOnce(row, text,
               [&](float x) { return x < 0 ? x * factor : x / factor; });
  std::span<const int32_t> generated = text.subspan(promptLength);
  if (settings.frequency_penalty != 0)
    for (int32_t token : generated)
      row[token] -= static_cast<float>(settings.frequency_penalty);
  if (settings.presence_penalty != 0)
    changeOnce(row, generated, [&](float x) {
      return x - static_cast<float>(settings.presence_penalty);
    });
}

void Sampler::ban(std::span<float> row, std::span<const int32_t> text) const {
  auto banAll = [&](std::span<const int32_t> tokens) {
    for (int32_t token : tokens)
      if (token >= 0 && token < vocabulary)
        row[token] = -INFINITY;
  };
  if (std::ssize(text) < settings.min_length)
    banAll(endTokens);
  if (std::ssize(text) == promptLength)
    banAll(bannedFirst);
  size_t size = settings.no_repeat_ngram_size;
  for (size_t first = 0; size && first + size <= text.size(); ++first)
    if (endsWith(text, text.subspan(first, size - 1)))
      row[text[first + size - 1]] = -INFINITY;
  for (size_t token = 0; !allowed.empty() && token < row.size(); ++token)
    if (!(allowed[token / 32] >> token % 32 & 1))
      row[token] = -INFINITY;
}

Result<std::vector<qpf_score>>
Sampler::findCandidates(std::span<float> row, std::span<const int32_t> text) {
  penalize(row, text);
  ban(row, text);
  return selectTop(row, keptCount);
}

std::optional<std::vector<qpf_score>>
Sampler::findAmongBest(const Logits &logits, std::span<const int32_t> text) {
  if (!canChooseAmong(std::ssize(logits.best)) || !std::isfinite(logits.total))
    return std::nullopt;
  scratch.assign(vocabulary, -INFINITY);
  for (size_t place = 0; place < logits.best.size(); ++place)
    scratch[logits.bestTokens[place]] = logits.best[place];
  auto candidates = findCandidates(scratch, text);
  // No other logit is above the last of the best.
  if (!candidates || std::ranges::count_if(*candidates, [&](qpf_score each) {
                       return each.log_probability >= logits.best.back();
                     }) < keptCount)
    return std::nullopt;
  return std::move(*candidates);
}

int32_t Sampler::draw(std::span<const qpf_score> candidates) {
  // The standard's distributions differ between libraries.
  double point = std::ldexp(static_cast<double>(random() >> 11), -53);
  if (candidates.size() == 1)
    return candidates.front().token;
  std::vector<Share> shares = filter(candidates, settings);
  for (auto [token, share] : shares) {
    point -= share;
    if (point < 0)
      return token;
  }
  return shares.back().token;
}

Result<Choice> Sampler::choose(const Logits &logits,
                               std::span<const int32_t> text,
                               std::optional<int64_t> topCount) {
  if (settings.mask) {
    std::ranges::fill(allowed, 0);
    if (settings.mask(settings.mask_user,
                      std::ssize(text) > promptLength ? text.back() : -1,
                      allowed.data()))
      return fail("the request's mask failed");
  }
  std::optional<std::vector<qpf_score>> candidates =
      findAmongBest(logits, text);
  if (!candidates) {
    Result<std::span<float>> row = logits.fetch();
    if (!row)
      return row.getFailure();
    // Scores are those of the unchanged logits.
    if (topCount)
      scratch.assign(row->begin(), row->end());
    auto found = findCandidates(topCount ? scratch : *row, text);
    if (!found)
      return found.getFailure();
    candidates = std::move(*found);
  }
  if (candidates->empty())
    return fail("the request's settings allow no token");
  int32_t token = draw(*candidates);
  return topCount ? score(logits, token, *topCount) : Choice{{token, 0}};
}
