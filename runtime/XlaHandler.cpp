//===- XlaHandler.cpp - Calls from XLA's programs -------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "XlaAbi.h"

#include "quant-peft/Runtime/qpf.h"

#include <array>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <span>
#include <vector>

using namespace qpf::runtime;

namespace {
struct Bindings {
  std::shared_mutex lock;
  std::map<int64_t, std::pair<qpf_context *, const qpf_function *>> byKey;
};
} // namespace

/// Never destroyed, since XLA's threads may outlive static objects.
static Bindings &getBindings() {
  static auto *bindings = new Bindings;
  return *bindings;
}

static const char *getDtype(unsigned xlaType) {
  static constexpr std::array names = {
      "?",   "BOOL", "I8",  "I16", "I32", "I64", "U8", "U16", "U32",
      "U64", "F16",  "F32", "F64", "?",   "?",   "?",  "BF16"};
  return names[xlaType < names.size() ? xlaType : 0];
}

static std::vector<qpf_tensor> getTensors(const xla::Buffers &buffers) {
  std::vector<qpf_tensor> tensors;
  for (const xla::Buffer *buffer : std::span(buffers.items, buffers.count))
    tensors.push_back(
        {getDtype(buffer->type), buffer->rank, buffer->shape, buffer->data});
  return tensors;
}

/// Returns why it failed, or null.
static const char *execute(const xla::CallFrame &frame,
                           std::optional<void *> stream) {
  const xla::Attributes &attributes = frame.attributes;
  if (attributes.count != 1 || attributes.kinds[0] != xla::scalarAttribute ||
      attributes.items[0]->type != xla::int64Type)
    return "a call of a quant-peft model needs one attribute, an i64 key";
  int64_t key = 0;
  std::memcpy(&key, attributes.items[0]->value, sizeof(key));

  std::shared_lock lock(getBindings().lock);
  auto found = getBindings().byKey.find(key);
  if (found == getBindings().byKey.end())
    return "the quant-peft model of this call was freed, or lives in another "
           "process";
  auto [context, function] = found->second;
  if (frame.arguments.count != function->input_count ||
      frame.results.count != function->result_count)
    return "the call has other arguments or results than its quant-peft model";
  std::vector<qpf_tensor> inputs = getTensors(frame.arguments),
                          results = getTensors(frame.results);
  int status = stream
                   ? qpf_call_on_stream(context, function, inputs.data(),
                                        results.data(), *stream)
                   : qpf_call(context, function, inputs.data(), results.data());
  return status ? qpf_last_error() : nullptr;
}

static void *handle(void *frame, bool isOnGpu) {
  const auto &call = *static_cast<const xla::CallFrame *>(frame);
  if (xla::Extension *query = call.header.extension;
      query && query->type == xla::metadataQuery) {
    query->metadata->version = {
        {sizeof(xla::Version), nullptr}, xla::majorVersion, xla::minorVersion};
    query->metadata->traits = 0;
    return nullptr;
  }
  std::optional<void *> stream;
  if (isOnGpu) {
    xla::StreamQuery query = {{sizeof(query), nullptr}, call.context, nullptr};
    if (void *error = call.api->getStream(&query))
      return error;
    stream = query.stream;
  }
  xla::NewError error = {
      {sizeof(error), nullptr}, execute(call, stream), xla::invalidArgument};
  return error.message ? call.api->createError(&error) : nullptr;
}

void *qpf_xla_handler(void *frame) { return handle(frame, /*isOnGpu=*/false); }

void *qpf_xla_cuda_handler(void *frame) {
  return handle(frame, /*isOnGpu=*/true);
}

void qpf_xla_bind(int64_t key, qpf_context *context,
                  const qpf_function *function) {
  std::scoped_lock lock(getBindings().lock);
  if (context)
    getBindings().byKey[key] = {context, function};
  else
    getBindings().byKey.erase(key);
}
