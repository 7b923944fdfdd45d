//===- CApi.cpp - C API of the runtime ------------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Context.h"
#include "LastError.h"

#include "quant-peft/Support/Cpus.h"

#include <algorithm>

using namespace qpf;
using namespace qpf::runtime;

static const Module *unwrap(const qpf_module *module) {
  return reinterpret_cast<const Module *>(module);
}
static Context *unwrap(qpf_context *context) {
  return reinterpret_cast<Context *>(context);
}
static const Function *unwrap(const qpf_function *function) {
  return static_cast<const Function *>(function);
}

const char *qpf_last_error() { return lastError.c_str(); }

qpf_module *qpf_module_open(const char *path) {
  auto module = Module::open(path);
  return noteFailure(module)
             ? nullptr
             : reinterpret_cast<qpf_module *>(module->release());
}

void qpf_module_close(qpf_module *module) { delete unwrap(module); }

int64_t qpf_module_function_count(const qpf_module *module) {
  return std::ssize(unwrap(module)->getFunctions());
}

const qpf_function *qpf_module_function(const qpf_module *module,
                                        int64_t index) {
  if (index >= 0 && index < qpf_module_function_count(module))
    return &unwrap(module)->getFunctions()[index];
  lastError = fail("there is no function number ", index).message;
  return nullptr;
}

const qpf_function *qpf_module_find_function(const qpf_module *module,
                                             const char *name) {
  auto function = unwrap(module)->findFunction(name);
  return noteFailure(function) ? nullptr : *function;
}

const void *qpf_module_weights(const qpf_module *module, size_t *size) {
  *size = unwrap(module)->getWeightsSize();
  return unwrap(module)->getManifest().externalWeightsSize
             ? nullptr
             : unwrap(module)->getWeights().data();
}

const char *qpf_module_target(const qpf_module *module) {
  return unwrap(module)->getManifest().target.c_str();
}

const char *qpf_module_metadata(const qpf_module *module) {
  return unwrap(module)->getManifest().metadata.c_str();
}

int qpf_module_save(const qpf_module *module, const char *path,
                    const char *metadata) {
  return noteFailure(unwrap(module)->save(path, metadata));
}

qpf_context *qpf_context_create(const qpf_module *module, int threads) {
  auto context = Context::create(*unwrap(module), threads);
  return noteFailure(context)
             ? nullptr
             : reinterpret_cast<qpf_context *>(context->release());
}

void qpf_context_destroy(qpf_context *context) { delete unwrap(context); }

int qpf_context_bind_weights(qpf_context *context, const void *weights,
                             size_t size) {
  return noteFailure(
      unwrap(context)->bindWeights({static_cast<const char *>(weights), size}));
}

size_t qpf_context_arena_size(const qpf_context *context) {
  return reinterpret_cast<const Context *>(context)->getArenaSize();
}

void *qpf_device_allocate(qpf_context *context, size_t size) {
  Result<void *> memory = unwrap(context)->allocate(size);
  return noteFailure(memory) ? nullptr : *memory;
}

void qpf_device_free(qpf_context *context, void *memory) {
  unwrap(context)->release(memory);
}

int qpf_device_copy(qpf_context *context, void *target, const void *source,
                    size_t size) {
  return noteFailure(unwrap(context)->copy(target, source, size));
}

int qpf_infer_results(const qpf_function *function, const qpf_tensor *inputs,
                      qpf_tensor *results) {
  Result<CallSizes> sizes = unwrap(function)->computeSizes(inputs);
  if (noteFailure(sizes))
    return 1;
  for (int64_t i = 0; i < function->result_count; ++i) {
    results[i].dtype = function->results[i].dtype;
    results[i].rank = function->results[i].rank;
    std::ranges::copy(sizes->results[i].shape, results[i].shape);
  }
  return 0;
}

int qpf_infer_arena_size(const qpf_function *function, const qpf_tensor *inputs,
                         size_t *size) {
  Result<CallSizes> sizes = unwrap(function)->computeSizes(inputs);
  if (noteFailure(sizes))
    return 1;
  *size = sizes->arenaSize;
  return 0;
}

int qpf_call(qpf_context *context, const qpf_function *function,
             const qpf_tensor *inputs, const qpf_tensor *results) {
  return noteFailure(
      unwrap(context)->call(*unwrap(function), inputs, results, std::nullopt));
}

int qpf_call_on_stream(qpf_context *context, const qpf_function *function,
                       const qpf_tensor *inputs, const qpf_tensor *results,
                       void *stream) {
  return noteFailure(
      unwrap(context)->call(*unwrap(function), inputs, results, stream));
}

int qpf_context_profile(qpf_context *context,
                        void (*report)(void *user, const qpf_launch *launch),
                        void *user) {
  Context::Profiler profiler;
  if (report)
    profiler = [=](const qpf_launch &launch) { report(user, &launch); };
  return noteFailure(unwrap(context)->setProfiler(std::move(profiler)));
}

void qpf_set_interrupt_check(int (*check)()) { Interruption::setCheck(check); }

int qpf_default_threads() { return countUsableCpus(); }
