//===- Scheduling.cpp - What each step computes ---------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Engine.h"

#include <algorithm>

using namespace qpf;
using namespace qpf::runtime;

/// The logits of a prompt that is scored are as large as the vocabulary.
static constexpr int64_t scoredWindow = 64;

/// Each text counts with all its pages, shared or not, so none ever lacks one.
/// The oldest request always fits, and the youngest give way as others grow.
std::pair<std::vector<Engine::Entry *>, int64_t> Engine::admit() {
  int64_t room =
      options.cache_tokens ? countPages(options.cache_tokens) : INT32_MAX;
  for (const auto &[number, text] : texts)
    room -= countPages(text.cached);
  std::vector<Entry *> admitted;
  bool isFull = false;
  for (bool isPaused : {false, true}) {
    for (Entry &entry : requests) {
      Request &request = entry.second;
      if (request.isPaused != isPaused)
        continue;
      bool runs = !isPaused && std::ssize(admitted) < options.sequences,
           hasStarted = request.sequence.cached > 0;
      if (!runs && !hasStarted)
        continue;
      // A new one leaves the others a page each, or it would soon give way.
      int64_t pages = countPages(request.sequence.size());
      isFull |= pages + (hasStarted ? 0 : std::ssize(admitted)) > room &&
                (isPaused || !admitted.empty());
      if (isFull) {
        counts.preemptions += hasStarted;
        retire(request.sequence);
        continue;
      }
      room -= pages;
      if (runs)
        admitted.push_back(&entry);
    }
  }
  return {admitted, room};
}

void Engine::findPrefix(Request &request) {
  std::vector<const Sequence *> others;
  for (const auto &[number, other] : requests)
    if (other.sequence.cached)
      others.push_back(&other.sequence);
  // What is left is a passage, so that the bits are those of the whole prompt.
  cache.findPrefix(
      request.sequence,
      std::clamp<int64_t>(request.sequence.size() - shortestPassage, 0,
                          request.reported - 1),
      others);
  if (request.found)
    return;
  request.found = request.sequence.cached;
  counts.prompt_tokens += request.promptLength;
  counts.cached_tokens += *request.found;
  // A token of a prompt takes at least a tenth of the time of a generated one.
  if (!signature.isOnGpu)
    request.drafter.earn(0.1 *
                         static_cast<double>(request.sequence.countPending()));
}

/// A chat's next turn may spell the opening of this answer in another way, so
/// the state is kept a little before the end of the prompt.
int64_t Engine::findSnapshotPosition(const Request &request) const {
  return signature.hasState && request.promptLength >= 2 * shortestPassage
             ? request.promptLength - shortestPassage
             : 0;
}

/// What a further token adds to a call, over the time that each of `batch`
/// requests takes for a token.
double Engine::priceDrafts(const Request &request, int64_t batch) const {
  // Rows share the reading of weights, but not that of their experts or keys.
  double ofWeights = signature.hasExperts ? 0.6
                     : signature.isOnGpu  ? 0.1
                                          : 0.35;
  auto keys =
           static_cast<double>(cache.getTokenBytes() * request.sequence.size()),
       weights = static_cast<double>(context.getModule().getWeightsSize());
  double row = (ofWeights * weights + keys) / (weights + keys + 1);
  // After a wrong guess, the right ones before it are computed again.
  if (signature.hasState)
    return batch == 1 ? std::min(2 * row, 1.0) : 1;
  auto sharers = static_cast<double>(signature.isBatched ? batch : 1);
  return row * sharers / (1 + (sharers - 1) * row);
}

void Engine::addDrafts(Request &request, int64_t batch, int64_t room) {
  Sequence &sequence = request.sequence;
  if (options.never_drafts || signature.hasDynamicAngles)
    return;
  int64_t longest = std::min(
      {options.context, (countPages(sequence.size()) + room) * pageSize,
       sequence.isLong ? INT64_MAX : signature.longestShort});
  std::vector<int32_t> drafts = request.drafter.propose(
      sequence.text,
      std::min(longest - sequence.size(),
               request.limit - (sequence.size() - request.promptLength) - 1),
      priceDrafts(request, batch));
  if (drafts.empty())
    return;
  sequence.text.insert(sequence.text.end(), drafts.begin(), drafts.end());
  sequence.beforeDrafts = cache.takeSnapshot(sequence);
  request.drafts = std::ssize(drafts);
  counts.drafted_tokens += request.drafts;
}

/// The tokens to read now. Where it can, it leaves no piece that is too short.
int64_t Engine::cutPassage(const Request &request, int64_t budget) const {
  const Sequence &sequence = request.sequence;
  int64_t rest = sequence.countPending();
  if (int64_t gap = findSnapshotPosition(request) - sequence.cached; gap > 0)
    rest = gap;
  if (request.reported < request.promptLength)
    budget = std::min(budget, scoredWindow);
  budget = std::max(budget, shortestPassage);
  return rest < budget + shortestPassage ? rest : budget;
}

/// Every request that decodes gets its token. Prompts are read in their order,
/// in pieces that keep those others waiting only a little.
std::vector<Piece> Engine::schedule() {
  auto [admitted, room] = admit();
  int64_t batch = std::ranges::count_if(
      admitted, [](const Entry *each) { return each->second.isDecoding(); });
  int64_t budget = options.window;
  if (batch && batch < std::ssize(admitted))
    budget = (budget + 3) / 4;

  std::vector<Piece> pieces;
  for (Entry *entry : admitted) {
    Request &request = entry->second;
    Sequence &sequence = request.sequence;
    cache.expectLength(sequence, sequence.size());
    int64_t count = 1;
    if (sequence.countPending() == 1 && request.isDecoding()) {
      addDrafts(request, batch, room);
      room -= countPages(sequence.size()) - countPages(request.getLength());
      count += request.drafts;
    } else if (budget > 0) {
      if (!sequence.cached)
        findPrefix(request);
      count = cutPassage(request, budget);
      // A later prompt may share a start with this one, so waits for its end.
      budget = count < sequence.countPending() || count > pageSize
                   ? 0
                   : budget - count;
    } else {
      continue;
    }
    if (Status status = cache.reserve(sequence, count); !status) {
      cache.fallBack(sequence, 0);
      report(*entry, QPF_ERROR, {}, status.getMessage());
      continue;
    }
    pieces.push_back(
        {&sequence, count,
         std::clamp<int64_t>(sequence.cached + count + 1 - request.reported, 0,
                             count),
         entry->first, request.drafts > 0,
         !signature.best ||
             !request.sampler.canChooseAmong(signature.best->count)});
  }
  return pieces;
}
