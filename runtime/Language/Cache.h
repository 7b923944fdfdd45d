//===- Cache.h - The keys, values and states of texts -----------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_RUNTIME_LANGUAGE_CACHE_H
#define QUANT_PEFT_RUNTIME_LANGUAGE_CACHE_H

#include "Pages.h"

#include <deque>
#include <list>

namespace qpf::runtime {

/// A text, and what the cache has of it. A copy shares all of that.
struct Sequence {
  std::vector<int32_t> text;
  /// Null for none.
  Lease adapter;
  /// The tokens that the cache has. A call goes on from there.
  int64_t cached = 0;
  /// Whether its keys have the rotary angles of a long text.
  bool isLong = false;
  /// One for each group.
  std::vector<PageTable> tables = {};

  /// A recurrent state cannot be taken back, so some earlier ones are kept.
  struct Snapshot {
    Lease state;
    int64_t position = 0;
  } saved = {}, beforeDrafts = {};

  int64_t size() const { return std::ssize(text); }
  int64_t countPending() const { return size() - cached; }
};

/// Hands out pages, and keeps those of finished texts for later ones that start
/// in the same way.
class Cache {
public:
  /// With no limit of `tokens`, finished texts give way before it grows.
  Cache(Context &context, const Signature &signature,
        std::optional<int64_t> tokens, int64_t maxFinished);

  const std::deque<PagePool> &getPools() const { return pools; }
  int64_t getTokenBytes() const;
  int64_t countHeldTokens() const;

  /// Makes room for `count` more tokens.
  Status reserve(Sequence &sequence, int64_t count);
  /// Goes back to the nearest place, at most `position`, that can go on.
  void fallBack(Sequence &sequence, int64_t position) const;
  /// After a call that may have changed some layers' states.
  void recover(Sequence &sequence) const;
  /// Starts again if a text of this length needs other rotary angles.
  void expectLength(Sequence &sequence, int64_t length) const;
  Sequence::Snapshot takeSnapshot(const Sequence &sequence) const;

  /// Gives an empty `sequence` the longest start of its text, up to `limit`
  /// tokens, that a finished text or one of `others` has.
  void findPrefix(Sequence &sequence, int64_t limit,
                  std::span<const Sequence *const> others);
  /// Empties the sequence's part of the cache, and keeps it while there is
  /// room.
  void retire(Sequence &sequence);
  /// Empties it, and forgets all that may share a value that is not finite.
  void discard(Sequence &sequence);
  void forgetFinished(const Lease &adapter);

private:
  Status makeRoom(PagePool &pool, const PageTable &table, int64_t start,
                  int64_t end);
  /// Where fallBack() would go.
  int64_t findResumption(const Sequence &sequence, int64_t position) const;

  const Signature &signature;
  std::optional<int64_t> maxPages;
  int64_t maxFinished;
  std::deque<PagePool> pools;
  /// From the one that was used longest ago.
  std::list<Sequence> finished;
};

} // namespace qpf::runtime

#endif // QUANT_PEFT_RUNTIME_LANGUAGE_CACHE_H
