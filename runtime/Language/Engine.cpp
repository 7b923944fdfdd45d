//===- Engine.cpp - Requests and their events -----------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Engine.h"

#include <algorithm>

using namespace qpf;
using namespace qpf::runtime;

/// More would leave a CPU's caches, and fewer would leave a GPU idle.
static constexpr int64_t cpuWindow = 256, gpuWindow = 4096;

Engine::Engine(Context &context, Signature given, qpf_engine_options options)
    : context(context), signature(std::move(given)), options(options),
      adapters(context, signature),
      cache(context, signature,
            options.cache_tokens ? std::optional(options.cache_tokens)
                                 : std::nullopt,
            // A recurrent state is as large as thousands of keys.
            options.sequences * (signature.hasState ? 1 : 4)),
      step(context, signature, cache, adapters) {}

Result<std::unique_ptr<Engine>> Engine::create(Context &context,
                                               qpf_engine_options options) {
  Result<Signature> signature = Signature::read(context.getModule());
  if (!signature)
    return signature.getFailure();
  for (int64_t option : {options.context, options.sequences,
                         options.cache_tokens, options.window})
    if (option < 0 || option > INT32_MAX)
      return fail("an option of the engine must be from 0 to ", INT32_MAX,
                  ", not ", option);
  if (options.context > signature->context)
    return fail("the context is ", options.context, ", and the model has only ",
                signature->context, " positions");
  auto fill = [](int64_t &option, int64_t usual) {
    option = option ? option : usual;
  };
  fill(options.context, signature->context);
  fill(options.sequences, signature->sequences);
  fill(options.window, signature->isOnGpu ? gpuWindow : cpuWindow);
  if (options.cache_tokens)
    options.context = std::min(options.context, options.cache_tokens);
  std::unique_ptr<Engine> engine(
      new Engine(context, std::move(*signature), options));
  QPF_TRY(engine->adapters.start());
  return engine;
}

qpf_engine_status Engine::getStatus() const {
  qpf_engine_status status = counts;
  status.context = options.context;
  status.sequences = options.sequences;
  status.vocabulary = signature.vocabulary;
  status.token_bytes = cache.getTokenBytes();
  status.cache_tokens_held = cache.countHeldTokens();
  for (const auto &[number, request] : requests) {
    if (!request.isPaused)
      ++(request.sequence.cached ? status.running : status.waiting);
    status.cache_tokens_used += request.sequence.cached;
  }
  for (const auto &[number, text] : texts)
    status.cache_tokens_used += text.cached;
  return status;
}

Result<int64_t> Engine::loadAdapter(std::span<const char *const> names,
                                    const qpf_tensor *tensors) {
  Result<Lease> slot = adapters.load(names, tensors);
  if (!slot)
    return slot.getFailure();
  loaded[++lastNumber] = std::move(*slot);
  return lastNumber;
}

Result<Lease> Engine::findAdapter(int64_t number) const {
  if (auto found = loaded.find(number); found != loaded.end())
    return found->second;
  if (number)
    return fail("there is no adapter number ", number);
  return Lease();
}

Status Engine::unloadAdapter(int64_t number) {
  auto entry = loaded.extract(number);
  if (!entry)
    return fail("there is no adapter number ", number);
  cache.forgetFinished(entry.mapped());
  return ok();
}

Status Engine::checkTokens(qpf_tokens tokens, int64_t earlier) const {
  if (tokens.count < 1)
    return fail("there is no token to read");
  if (tokens.count > options.context - earlier)
    return fail("the text has ", earlier + tokens.count,
                " tokens, and the context ", options.context);
  for (int32_t token : toSpan(tokens))
    if (token < 0 || token >= signature.vocabulary)
      return fail("token ", token, " is outside the model's ",
                  signature.vocabulary, " tokens");
  return ok();
}

Result<int64_t> Engine::submit(const qpf_request &given) {
  QPF_TRY(checkTokens(given.prompt, 0));
  QPF_TRY(Sampler::check(given.sampling, signature.vocabulary));
  if (std::min({given.limit, given.top_count, given.end_tokens.count}) < 0)
    return fail("a count in the request is negative");
  Result<Lease> adapter = findAdapter(given.adapter);
  if (!adapter)
    return adapter.getFailure();
  auto [prompt, length] = given.prompt;
  requests.try_emplace(++lastNumber,
                       Sequence{{prompt, prompt + length}, *adapter},
                       Sampler(given.sampling, signature.vocabulary, length,
                               given.end_tokens.data ? toSpan(given.end_tokens)
                                                     : signature.endTokens),
                       length, given.limit, given.scores_prompt ? 1 : length,
                       given.scores_tokens != 0,
                       std::min(given.top_count, signature.vocabulary));
  return lastNumber;
}

void Engine::pause(int64_t number, bool isPaused) {
  if (auto found = requests.find(number); found != requests.end())
    found->second.isPaused = isPaused;
}

void Engine::retire(Sequence &sequence) {
  cache.retire(sequence);
  if (sequence.adapter && std::ranges::none_of(loaded, [&](const auto &each) {
        return each.second == sequence.adapter;
      }))
    cache.forgetFinished(sequence.adapter);
}

void Engine::cancel(int64_t number) {
  if (auto entry = requests.extract(number))
    retire(entry.mapped().sequence);
  std::erase_if(pending, [&](const Event &each) {
    return each.fields.request == number;
  });
}

void Engine::report(Entry &entry, qpf_event_kind kind, Choice choice,
                    std::string message) {
  auto &[number, request] = entry;
  pending.push_back(
      {{number, kind, choice.chosen, nullptr, 0, request.found.value_or(0),
        std::min(request.sequence.cached, request.promptLength), nullptr},
       std::move(choice.top),
       std::move(message)});
  request.hasEnded = kind >= QPF_END;
}

void Engine::dropDrafts(Request &request) {
  Sequence &sequence = request.sequence;
  sequence.text.resize(request.getLength());
  request.drafts = 0;
  cache.fallBack(sequence, sequence.size());
  sequence.beforeDrafts = {};
}

bool Engine::take(Entry &entry, int64_t position, const Logits &logits) {
  Request &request = entry.second;
  std::vector<int32_t> &text = request.sequence.text;
  bool isPrompt = position < request.promptLength;
  if (!isPrompt && request.limit == 0) {
    report(entry, QPF_LIMIT);
    return false;
  }
  Result<Choice> choice =
      isPrompt ? score(logits, text[position], request.topCount)
               : request.sampler.choose(logits, std::span(text).first(position),
                                        request.scoresTokens
                                            ? std::optional(request.topCount)
                                            : std::nullopt);
  if (!choice) {
    // Attention lets an infinity spoil the earlier tokens of its passage too.
    cache.discard(request.sequence);
    report(entry, QPF_ERROR, {}, choice.getMessage());
    return false;
  }
  int32_t token = choice->chosen.token;
  ++request.reported;
  report(entry,
         isPrompt                       ? QPF_PROMPT_TOKEN
         : request.sampler.isEnd(token) ? QPF_END
                                        : QPF_TOKEN,
         std::move(*choice));
  if (isPrompt || request.hasEnded)
    return isPrompt;

  ++counts.generated_tokens;
  request.drafter.earn(1);
  bool wasGuessed = request.drafts && text[position] == token;
  if (wasGuessed) {
    --request.drafts;
    ++counts.accepted_tokens;
    request.drafter.noteAccepted();
  } else {
    dropDrafts(request);
    text.push_back(token);
  }
  if (position + 1 - request.promptLength == request.limit)
    report(entry, QPF_LIMIT);
  else if (position == options.context)
    report(entry, QPF_CONTEXT);
  return wasGuessed && !request.hasEnded;
}

Status Engine::runCall(std::span<const Piece> pieces) {
  ++counts.calls;
  Status status = step.run(pieces);
  if (!status && context.wasInterrupted())
    return status;
  int64_t place = 0;
  for (const Piece &piece : pieces) {
    Entry &entry = *requests.find(piece.owner);
    Request &request = entry.second;
    if (!status) {
      report(entry, QPF_ERROR, {}, status.getMessage());
      continue;
    }
    counts.computed_tokens += piece.count;
    int64_t end = request.sequence.cached;
    if (end == findSnapshotPosition(request))
      request.sequence.saved = cache.takeSnapshot(request.sequence);
    if (!request.isDecoding())
      report(entry, QPF_PROGRESS);
    for (int64_t number = 0;
         number < piece.wanted && take(entry, end - piece.wanted + 1 + number,
                                       step.getLogits(place + number));)
      ++number;
    place += piece.wanted;
  }
  return ok();
}

Result<std::span<const qpf_event>> Engine::advance() {
  Status status = ok();
  for (const std::vector<Piece> &call : step.divide(schedule()))
    if (status)
      status = runCall(call);
  for (auto &[number, request] : requests) {
    // After an interruption, this also frees the pages that stayed empty.
    if (request.drafts || !status)
      dropDrafts(request);
    if (request.hasEnded)
      retire(request.sequence);
  }
  std::erase_if(requests,
                [](const Entry &each) { return each.second.hasEnded; });
  QPF_TRY(status);

  delivered = std::exchange(pending, {});
  views.clear();
  for (const Event &event : delivered) {
    qpf_event &view = views.emplace_back(event.fields);
    view.top = event.top.data();
    view.top_count = std::ssize(event.top);
    view.message = event.message.c_str();
  }
  return std::span<const qpf_event>(views);
}
