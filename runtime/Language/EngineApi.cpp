//===- EngineApi.cpp - C API for generating text --------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "../LastError.h"
#include "Engine.h"

using namespace qpf;
using namespace qpf::runtime;

/// Calls a member of the engine, in its turn.
template <typename Member, typename... Arguments>
static auto call(qpf_engine *handle, Member member, Arguments... arguments) {
  auto &engine = *reinterpret_cast<Engine *>(handle);
  std::scoped_lock lock(engine.lock);
  return (engine.*member)(arguments...);
}

static int64_t toNumber(Result<int64_t> number) {
  return noteFailure(number) ? 0 : *number;
}

qpf_engine *qpf_engine_create(qpf_context *context,
                              const qpf_engine_options *options) {
  auto engine = Engine::create(*reinterpret_cast<Context *>(context),
                               options ? *options : qpf_engine_options{});
  return noteFailure(engine)
             ? nullptr
             : reinterpret_cast<qpf_engine *>(engine->release());
}

void qpf_engine_destroy(qpf_engine *engine) {
  delete reinterpret_cast<Engine *>(engine);
}

void qpf_engine_get_status(qpf_engine *engine, qpf_engine_status *status) {
  *status = call(engine, &Engine::getStatus);
}

int64_t qpf_engine_load_adapter(qpf_engine *engine, int64_t count,
                                const char *const *names,
                                const qpf_tensor *tensors) {
  return toNumber(call(engine, &Engine::loadAdapter,
                       std::span(names, std::max<int64_t>(count, 0)), tensors));
}

int qpf_engine_unload_adapter(qpf_engine *engine, int64_t adapter) {
  return noteFailure(call(engine, &Engine::unloadAdapter, adapter));
}

int64_t qpf_engine_submit(qpf_engine *engine, const qpf_request *request) {
  return toNumber(call(engine, &Engine::submit, *request));
}

void qpf_engine_pause(qpf_engine *engine, int64_t request, int paused) {
  call(engine, &Engine::pause, request, paused != 0);
}

void qpf_engine_cancel(qpf_engine *engine, int64_t request) {
  call(engine, &Engine::cancel, request);
}

int qpf_engine_step(qpf_engine *engine, qpf_events *events) {
  auto found = call(engine, &Engine::advance);
  *events =
      found ? qpf_events{found->data(), std::ssize(*found)} : qpf_events{};
  return noteFailure(found);
}

int64_t qpf_text_open(qpf_engine *engine, int64_t adapter) {
  return toNumber(call(engine, &Engine::openText, adapter));
}

void qpf_text_close(qpf_engine *engine, int64_t text) {
  call(engine, &Engine::closeText, text);
}

int qpf_text_feed(qpf_engine *engine, int64_t count, const int64_t *texts,
                  const qpf_tokens *pieces, float *logits) {
  return noteFailure(call(engine, &Engine::feed,
                          std::span(texts, std::max<int64_t>(count, 0)), pieces,
                          logits));
}

int qpf_text_rewind(qpf_engine *engine, int64_t text, int64_t length) {
  return noteFailure(call(engine, &Engine::rewind, text, length));
}

int qpf_text_save_state(qpf_engine *engine, int64_t text) {
  return noteFailure(call(engine, &Engine::saveState, text));
}
