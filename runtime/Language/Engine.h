//===- Engine.h - Runs many requests on one model ---------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_RUNTIME_LANGUAGE_ENGINE_H
#define QUANT_PEFT_RUNTIME_LANGUAGE_ENGINE_H

#include "Drafter.h"
#include "Sampler.h"

namespace qpf::runtime {

/// qpf_engine.h says what its functions do.
class Engine {
public:
  static Result<std::unique_ptr<Engine>> create(Context &context,
                                                qpf_engine_options options);
  qpf_engine_status getStatus() const;

  Result<int64_t> loadAdapter(std::span<const char *const> names,
                              const qpf_tensor *tensors);
  Status unloadAdapter(int64_t number);

  Result<int64_t> submit(const qpf_request &request);
  void pause(int64_t number, bool isPaused);
  void cancel(int64_t number);
  Result<std::span<const qpf_event>> advance();

  Result<int64_t> openText(int64_t adapter);
  void closeText(int64_t number) { texts.erase(number); }
  Status feed(std::span<const int64_t> numbers, const qpf_tokens *pieces,
              float *logits);
  Status rewind(int64_t number, int64_t length);
  Status saveState(int64_t number);

  std::mutex lock;

private:
  struct Request {
    /// While a step is under way, its text ends with `drafts` guesses.
    Sequence sequence;
    Sampler sampler;
    int64_t promptLength, limit;
    /// The first token whose event is yet to come.
    int64_t reported;
    bool scoresTokens;
    int64_t topCount;
    Drafter drafter = {};
    int64_t drafts = 0;
    /// The tokens that it first found in the cache.
    std::optional<int64_t> found = {};
    bool isPaused = false, hasEnded = false;

    int64_t getLength() const { return sequence.size() - drafts; }
    bool isDecoding() const { return getLength() > promptLength; }
  };
  using Entry = std::pair<const int64_t, Request>;
  struct Event {
    qpf_event fields;
    std::vector<qpf_score> top = {};
    std::string message = {};
  };

  Engine(Context &context, Signature signature, qpf_engine_options options);
  Result<Lease> findAdapter(int64_t number) const;
  Status checkTokens(qpf_tokens tokens, int64_t earlier) const;
  void retire(Sequence &sequence);

  // Scheduling.cpp
  /// The requests that may run, and the pages that they leave.
  std::pair<std::vector<Entry *>, int64_t> admit();
  void findPrefix(Request &request);
  int64_t findSnapshotPosition(const Request &request) const;
  double priceDrafts(const Request &request, int64_t batch) const;
  void addDrafts(Request &request, int64_t batch, int64_t room);
  int64_t cutPassage(const Request &request, int64_t budget) const;
  std::vector<Piece> schedule();

  // Engine.cpp
  void report(Entry &entry, qpf_event_kind kind, Choice choice = {},
              std::string message = {});
  void dropDrafts(Request &request);
  /// Takes the logits for the token at `position`. Says whether those for the
  /// next one are of use too.
  bool take(Entry &entry, int64_t position, const Logits &logits);
  Status runCall(std::span<const Piece> pieces);

  // Texts.cpp
  Result<Sequence *> findText(int64_t number);
  Status readPending(std::span<Sequence *const> sequences, float *logits);

  Context &context;
  const Signature signature;
  const qpf_engine_options options;
  Adapters adapters;
  Cache cache;
  Step step;
  qpf_engine_status counts = {};
  int64_t lastNumber = 0;
  std::map<int64_t, Lease> loaded;
  std::map<int64_t, Request> requests;
  std::map<int64_t, Sequence> texts;
  /// An interrupted step leaves its events to the next.
  std::vector<Event> pending, delivered;
  std::vector<qpf_event> views;
};

} // namespace qpf::runtime

#endif // QUANT_PEFT_RUNTIME_LANGUAGE_ENGINE_H
