//===- qpf_engine.h - C API for generating text -----------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// An engine turns requests into tokens. It holds a language model's cache and
// adapters, and has no thread of its own: the caller submits requests, and
// calls qpf_engine_step() until each has ended. Calls on an engine take turns.
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_RUNTIME_QPF_ENGINE_H
#define QUANT_PEFT_RUNTIME_QPF_ENGINE_H

#include "quant-peft/Runtime/qpf.h"

#ifdef __cplusplus
extern "C" {
#endif

// NOLINTBEGIN(modernize-use-using, readability-identifier-naming)

typedef struct qpf_engine qpf_engine;

/// A field that is 0 takes its default.
typedef struct qpf_engine_options {
  /// The most tokens of a text. By default the file's limit.
  int64_t context;
  /// The most requests that run at once. By default the file's number.
  int64_t sequences;
  /// The most positions in the cache, and so of a text. By default the cache
  /// grows as long as there is memory.
  int64_t cache_tokens;
  /// The most tokens of a prompt that one call reads.
  int64_t window;
  /// Turns drafts off.
  int64_t never_drafts;
} qpf_engine_options;

typedef struct qpf_engine_status {
  int64_t context, sequences, vocabulary;
  /// What a position takes in the cache.
  int64_t token_bytes;
  int64_t running, waiting;
  /// The positions that unfinished texts have, and all that are allocated.
  int64_t cache_tokens_used, cache_tokens_held;
  /// Since the engine was created. `cached_tokens` are those of prompts that it
  /// did not have to read, and `computed_tokens` all that went through the
  /// model.
  int64_t prompt_tokens, cached_tokens, generated_tokens, computed_tokens;
  int64_t drafted_tokens, accepted_tokens, preemptions, calls;
} qpf_engine_status;

typedef struct qpf_tokens {
  const int32_t *data;
  int64_t count;
} qpf_tokens;

/// Added to the logit of the last token, where the others have just come.
typedef struct qpf_bias {
  qpf_tokens tokens;
  double amount;
} qpf_bias;

/// A field that is 0 does nothing, so all zeros choose the likeliest token. The
/// fields apply in this order, and mean what they do in transformers.
typedef struct qpf_sampling {
  const qpf_bias *biases;
  int64_t bias_count;
  double repetition_penalty;
  /// Taken from a token's logit for each time that it was generated, and once
  /// if it was at all.
  double frequency_penalty, presence_penalty;
  int64_t no_repeat_ngram_size;
  /// No end token comes while the whole text is shorter.
  int64_t min_length;
  qpf_tokens banned_first;
  /// Before each token, it learns the one that was generated last, or -1. It
  /// sets bit `t % 32` of `allowed[t / 32]` for each token `t` that may come. A
  /// non-zero result fails the request. It must not call the engine.
  int (*mask)(void *user, int32_t last, uint32_t *allowed);
  void *mask_user;
  double temperature;
  int64_t top_k;
  double top_p, min_p, typical_p, epsilon_cutoff, eta_cutoff;
  uint64_t seed;
} qpf_sampling;

typedef struct qpf_request {
  qpf_tokens prompt;
  /// The most tokens to generate.
  int64_t limit;
  /// With null `data`, those that the file names.
  qpf_tokens end_tokens;
  /// From qpf_engine_load_adapter(), or 0 for none.
  int64_t adapter;
  qpf_sampling sampling;
  /// Whether events have log-probabilities, and whether the prompt's tokens,
  /// but for the first, get events too.
  int64_t scores_tokens, scores_prompt;
  /// How many of the likeliest tokens such an event lists.
  int64_t top_count;
} qpf_request;

typedef enum qpf_event_kind {
  /// The engine has read more of the prompt.
  QPF_PROGRESS,
  QPF_PROMPT_TOKEN,
  QPF_TOKEN,
  /// Each of these is a request's last event. The model chose an end token; the
  /// limit is reached; the context is full; or `message` says what went wrong.
  QPF_END,
  QPF_LIMIT,
  QPF_CONTEXT,
  QPF_ERROR
} qpf_event_kind;

/// As the model gives it, before any setting of the request.
typedef struct qpf_score {
  int32_t token;
  float log_probability;
} qpf_score;

typedef struct qpf_event {
  int64_t request;
  qpf_event_kind kind;
  qpf_score chosen;
  const qpf_score *top;
  int64_t top_count;
  /// Of the prompt's tokens: those that were in the cache, and all done so far.
  int64_t cached_tokens, read_tokens;
  const char *message;
} qpf_event;

typedef struct qpf_events {
  const qpf_event *data;
  int64_t count;
} qpf_events;

/// For a context of a language model, which must outlive the engine. `options`
/// may be null.
QPF_API qpf_engine *qpf_engine_create(qpf_context *context,
                                      const qpf_engine_options *options);
QPF_API void qpf_engine_destroy(qpf_engine *engine);
QPF_API void qpf_engine_get_status(qpf_engine *engine,
                                   qpf_engine_status *status);

/// Copies an adapter, and returns its number, or 0. It has a tensor for each of
/// the inputs `adapters/...` of the model, without any axis for slots.
QPF_API int64_t qpf_engine_load_adapter(qpf_engine *engine, int64_t count,
                                        const char *const *names,
                                        const qpf_tensor *tensors);
/// What has begun with the adapter goes on with it.
QPF_API int qpf_engine_unload_adapter(qpf_engine *engine, int64_t adapter);

/// Copies a request, and returns its number, or 0. Requests start in order.
QPF_API int64_t qpf_engine_submit(qpf_engine *engine,
                                  const qpf_request *request);
/// A paused request keeps its cache while there is room, and lets others run.
QPF_API void qpf_engine_pause(qpf_engine *engine, int64_t request, int paused);
/// No further event comes. A request that has ended is ignored.
QPF_API void qpf_engine_cancel(qpf_engine *engine, int64_t request);

/// Advances the running requests. The `events` last until the next step. It
/// fails only if it is interrupted, and the next step then goes on from there.
QPF_API int qpf_engine_step(qpf_engine *engine, qpf_events *events);

/// For callers that want logits: opens a text of their own, and returns its
/// number, or 0.
QPF_API int64_t qpf_text_open(qpf_engine *engine, int64_t adapter);
QPF_API void qpf_text_close(qpf_engine *engine, int64_t text);
/// Appends `pieces` to different `texts`, and writes a row of `logits` for
/// each. If it fails, the texts are as they were.
QPF_API int qpf_text_feed(qpf_engine *engine, int64_t count,
                          const int64_t *texts, const qpf_tokens *pieces,
                          float *logits);
/// Forgets all tokens but the first `length`.
QPF_API int qpf_text_rewind(qpf_engine *engine, int64_t text, int64_t length);
/// Keeps the recurrent state, so that going back here computes nothing again.
QPF_API int qpf_text_save_state(qpf_engine *engine, int64_t text);

// NOLINTEND(modernize-use-using, readability-identifier-naming)

#ifdef __cplusplus
}
#endif

#endif // QUANT_PEFT_RUNTIME_QPF_ENGINE_H
