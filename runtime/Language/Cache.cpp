//===- Cache.cpp - The keys, values and states of texts -------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Cache.h"

#include <algorithm>

using namespace qpf;
using namespace qpf::runtime;

Cache::Cache(Context &context, const Signature &signature,
             std::optional<int64_t> tokens, int64_t maxFinished)
    : signature(signature), maxFinished(maxFinished) {
  if (tokens)
    maxPages = countPages(*tokens);
  for (const Signature::Group &group : signature.groups)
    pools.emplace_back(context, signature, group);
}

int64_t Cache::getTokenBytes() const {
  uint64_t bytes = 0;
  for (const PagePool &pool : pools)
    bytes += pool.isState() ? 0 : pool.getPageBytes();
  return static_cast<int64_t>(bytes / pageSize);
}

int64_t Cache::countHeldTokens() const {
  int64_t pages = 0;
  for (const PagePool &pool : pools)
    pages = std::max(pages, pool.isState() ? 0 : pool.size());
  return pages * pageSize;
}

Status Cache::makeRoom(PagePool &pool, const PageTable &table, int64_t start,
                       int64_t end) {
  // On a GPU, growing takes as long as some tokens do.
  int64_t fewest = pool.isState()      ? 1
                   : signature.isOnGpu ? 32
                                       : 4,
          most = pool.isState() ? INT32_MAX : maxPages.value_or(INT32_MAX);
  for (int64_t lacking = 0;
       (lacking = pool.countLacking(table, start, end)) > 0;
       finished.pop_front()) {
    Status status = fail("the cache is full");
    // Small steps waste little, and cost no more than a token's attention.
    if (pool.size() + lacking <= most && (maxPages || finished.empty()))
      status = pool.grow(std::min(
          pool.size() + std::max({lacking, pool.size() / 4, fewest}), most));
    if (status || finished.empty())
      return status;
  }
  return ok();
}

Status Cache::reserve(Sequence &sequence, int64_t count) {
  int64_t start = sequence.cached, end = start + count;
  sequence.tables.resize(pools.size());
  for (size_t group = 0; group < pools.size(); ++group) {
    PageTable &table = sequence.tables[group];
    pools[group].truncate(table, start);
    pools[group].dropBefore(table, start);
    QPF_TRY(makeRoom(pools[group], table, start, end));
    QPF_TRY(pools[group].cover(table, start, end));
  }
  return ok();
}

int64_t Cache::findResumption(const Sequence &sequence,
                              int64_t position) const {
  if (position >= sequence.cached)
    return sequence.cached;
  if (signature.hasState) {
    int64_t limit = std::exchange(position, 0);
    for (int64_t at : {sequence.saved.position, sequence.beforeDrafts.position})
      position = std::max(position, at <= limit ? at : 0);
  }
  // What a sliding window has dropped is computed again.
  for (size_t group = 0; group < pools.size(); ++group)
    if (!pools[group].canResume(sequence.tables[group], position))
      return 0;
  return position;
}

void Cache::fallBack(Sequence &sequence, int64_t position) const {
  sequence.cached = findResumption(sequence, position);
  for (size_t group = 0; group < sequence.tables.size(); ++group)
    pools[group].truncate(sequence.tables[group], sequence.cached);
  for (Sequence::Snapshot *snapshot :
       {&sequence.saved, &sequence.beforeDrafts}) {
    if (snapshot->position > sequence.cached)
      *snapshot = {};
    if (snapshot->state && snapshot->position == sequence.cached)
      for (size_t group = 0; group < pools.size(); ++group)
        if (pools[group].isState())
          sequence.tables[group].pages = {snapshot->state};
  }
}

void Cache::recover(Sequence &sequence) const {
  int64_t position = sequence.cached;
  // Nothing can resume from the present state.
  sequence.cached += signature.hasState;
  fallBack(sequence, position);
}

void Cache::expectLength(Sequence &sequence, int64_t length) const {
  bool isLong = length > signature.longestShort;
  if (std::exchange(sequence.isLong, isLong) != isLong)
    fallBack(sequence, 0);
}

Sequence::Snapshot Cache::takeSnapshot(const Sequence &sequence) const {
  for (size_t group = 0; sequence.cached && group < pools.size(); ++group)
    if (pools[group].isState())
      return {sequence.tables[group].pages.front(), sequence.cached};
  return {};
}

/// The tokens at the start of `sequence` whose keys `other` has.
static int64_t countCommon(const Sequence &sequence, const Sequence &other) {
  if (sequence.adapter != other.adapter || sequence.isLong != other.isLong)
    return 0;
  return std::ranges::mismatch(sequence.text,
                               std::span(other.text).first(other.cached))
             .in1 -
         sequence.text.begin();
}

void Cache::findPrefix(Sequence &sequence, int64_t limit,
                       std::span<const Sequence *const> others) {
  if (signature.hasDynamicAngles)
    return;
  const Sequence *best = nullptr;
  int64_t longest = 0;
  auto consider = [&](const Sequence &other) {
    int64_t length =
        findResumption(other, std::min(limit, countCommon(sequence, other)));
    if (length > longest)
      std::tie(best, longest) = std::pair(&other, length);
  };
  std::ranges::for_each(finished, consider);
  for (const Sequence *other : others)
    consider(*other);
  if (!best)
    return;
  std::vector<int32_t> text = std::move(sequence.text);
  sequence = *best;
  sequence.text = std::move(text);
  fallBack(sequence, longest);
  sequence.beforeDrafts = {};
}

void Cache::retire(Sequence &sequence) {
  sequence.beforeDrafts = {};
  if (sequence.cached && !signature.hasDynamicAngles) {
    finished.remove_if([&](const Sequence &other) {
      return other.cached <= sequence.cached &&
             countCommon(sequence, other) == other.cached;
    });
    finished.push_back(sequence);
    if (std::ssize(finished) > maxFinished)
      finished.pop_front();
  }
  fallBack(sequence, 0);
}

void Cache::discard(Sequence &sequence) {
  finished.remove_if(
      [&](const Sequence &other) { return countCommon(sequence, other) > 0; });
  fallBack(sequence, 0);
}

void Cache::forgetFinished(const Lease &adapter) {
  finished.remove_if(
      [&](const Sequence &other) { return other.adapter == adapter; });
}
