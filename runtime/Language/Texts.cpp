//===- Texts.cpp - Logits for texts that the caller writes ----------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Engine.h"

#include <algorithm>

using namespace qpf;
using namespace qpf::runtime;

Result<int64_t> Engine::openText(int64_t adapter) {
  Result<Lease> slot = findAdapter(adapter);
  if (!slot)
    return slot.getFailure();
  texts[++lastNumber].adapter = *slot;
  return lastNumber;
}

Result<Sequence *> Engine::findText(int64_t number) {
  auto found = texts.find(number);
  if (found == texts.end())
    return fail("there is no text number ", number);
  return &found->second;
}

Status Engine::rewind(int64_t number, int64_t length) {
  Result<Sequence *> found = findText(number);
  if (!found)
    return found.getFailure();
  Sequence &sequence = **found;
  if (length < 0 || length > sequence.size())
    return fail("the length must be from 0 to ", sequence.size(), ", not ",
                length);
  sequence.text.resize(length);
  cache.fallBack(sequence, length);
  return ok();
}

Status Engine::saveState(int64_t number) {
  Result<Sequence *> found = findText(number);
  if (!found)
    return found.getFailure();
  (*found)->saved = cache.takeSnapshot(**found);
  return ok();
}

Status Engine::readPending(std::span<Sequence *const> sequences,
                           float *logits) {
  for (;;) {
    std::vector<Piece> pieces;
    for (int64_t place = 0; place < std::ssize(sequences); ++place) {
      Sequence &sequence = *sequences[place];
      int64_t count = std::min(sequence.countPending(), options.window);
      if (count == 0)
        continue;
      QPF_TRY(cache.reserve(sequence, count));
      pieces.push_back(
          {&sequence, count, count == sequence.countPending(), place});
    }
    if (pieces.empty())
      return ok();
    for (const std::vector<Piece> &call : step.divide(pieces)) {
      ++counts.calls;
      QPF_TRY(step.run(call));
      int64_t place = 0;
      for (const Piece &piece : call) {
        counts.computed_tokens += piece.count;
        if (!piece.wanted)
          continue;
        Result<std::span<float>> row = step.getLogits(place++).fetch();
        if (!row)
          return row.getFailure();
        std::ranges::copy(*row, logits + piece.owner * signature.vocabulary);
      }
    }
  }
}

Status Engine::feed(std::span<const int64_t> numbers, const qpf_tokens *pieces,
                    float *logits) {
  std::vector<Sequence *> sequences;
  for (int64_t number : numbers) {
    Result<Sequence *> found = findText(number);
    if (!found)
      return found.getFailure();
    if (std::ranges::count(sequences, *found))
      return fail("text number ", number, " comes twice");
    QPF_TRY(checkTokens(pieces[sequences.size()], (*found)->size()));
    sequences.push_back(*found);
  }
  for (size_t place = 0; place < sequences.size(); ++place) {
    Sequence &sequence = *sequences[place];
    std::ranges::copy(toSpan(pieces[place]), std::back_inserter(sequence.text));
    cache.expectLength(sequence, sequence.size());
  }
  Status status = readPending(sequences, logits);
  for (size_t place = 0; !status && place < sequences.size(); ++place)
    QPF_TRY(
        rewind(numbers[place], sequences[place]->size() - pieces[place].count));
  return status;
}
