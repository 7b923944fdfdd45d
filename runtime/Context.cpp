//===- Context.cpp - Threads and memory for calls -------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Context.h"

#include <cstring>

using namespace qpf;
using namespace qpf::runtime;

static constexpr int maxThreads = 1024;

Result<std::unique_ptr<Context>> Context::create(const Module &module,
                                                 int threads) {
  if (threads < 0 || threads > maxThreads)
    return fail("cannot use ", threads, " threads; the limit is ", maxThreads);
  std::unique_ptr<Context> context(new Context(module));
  if (Status status = context->threadPool.start(threads); !status)
    return status.getFailure();
  return context;
}

Status Context::bindWeights(Bytes replacement) {
  if (replacement.size() != module.getWeights().size())
    return fail("the new weights have ", replacement.size(),
                " bytes, but the module's have ", module.getWeights().size());
  weights = replacement.data();
  return ok();
}

Status Context::reserveArena(uint64_t size) {
  if (size <= arenaSize)
    return ok();
  arena.reset();
  size += -size % format::bufferAlignment;
  arena.reset(std::aligned_alloc(format::bufferAlignment, size));
  arenaSize = arena ? size : 0;
  if (!arena)
    return fail("cannot allocate an arena of ", size, " bytes");
  return ok();
}

static Bytes getBytes(const qpf_tensor &tensor) {
  return {static_cast<const char *>(tensor.data),
          getSpec(tensor).getByteSize().value_or(0)};
}

static bool overlap(Bytes a, Bytes b) {
  return !a.empty() && !b.empty() && a.data() < b.data() + b.size() &&
         b.data() < a.data() + a.size();
}

/// Kernels assume that what they write is no other tensor's memory. `ranges`
/// holds the inputs, then the results.
static Status checkMemory(const Function &function,
                          const std::vector<Bytes> &ranges) {
  for (int64_t i = 0; i < std::ssize(ranges); ++i) {
    const qpf_parameter &parameter = function.parameters[i];
    if (!ranges[i].data() && !ranges[i].empty())
      return fail("'", parameter.name, "' has no data");
    for (int64_t other = 0; i >= function.input_count && other < i; ++other)
      if (overlap(ranges[i], ranges[other]) &&
          (other != parameter.donor ||
           ranges[i].data() != ranges[other].data()))
        return fail("result '", parameter.name, "' overlaps '",
                    function.parameters[other].name, "'");
  }
  return ok();
}

static void launch(const format::Frame *frame, format::Kernel kernel,
                   const void *arguments, int64_t items, int64_t grain) {
  static_cast<ThreadPool *>(frame->threadPool)
      ->run(kernel, arguments, items, grain);
}

Status Context::call(const Function &function, const qpf_tensor *inputs,
                     const qpf_tensor *results) {
  if (function.module != &module)
    return fail("function '", function.name, "' belongs to another module");
  Result<CallSizes> sizes = function.computeSizes(inputs);
  if (!sizes)
    return sizes.getFailure();

  std::vector<Bytes> ranges;
  ranges.reserve(function.parameters.size());
  for (int64_t i = 0; i < function.input_count; ++i)
    ranges.push_back(getBytes(inputs[i]));
  for (int64_t i = 0; i < function.result_count; ++i) {
    if (getSpec(results[i]) != sizes->results[i])
      return fail("result '", function.results[i].name, "' is ",
                  sizes->results[i].str(), ", but its buffer is ",
                  getSpec(results[i]).str());
    ranges.push_back(getBytes(results[i]));
  }
  if (Status status = checkMemory(function, ranges); !status)
    return status;
  if (Status status = reserveArena(sizes->arenaSize); !status)
    return status;

  std::vector<void *> bindings;
  bindings.reserve(ranges.size());
  for (Bytes range : ranges)
    bindings.push_back(const_cast<char *>(range.data()));
  for (int64_t i = 0; i < function.result_count; ++i) {
    int64_t donor = function.results[i].donor;
    if (donor < 0 || bindings[donor] == results[i].data)
      continue;
    std::memcpy(results[i].data, bindings[donor], ranges[donor].size());
    bindings[donor] = results[i].data;
  }

  int64_t failure = 0;
  format::Frame frame = {launch,
                         weights,
                         arena.get(),
                         bindings.data(),
                         sizes->inputExtents.data(),
                         &threadPool,
                         threadPool.getThreadCount(),
                         &failure};
  function.run(&frame);
  if (failure == 0)
    return ok();
  const std::vector<std::string> &messages = function.signature->requirements;
  return fail("'", function.name, "' failed: ",
              failure <= std::ssize(messages) ? messages[failure - 1]
                                              : "a check does not hold");
}
