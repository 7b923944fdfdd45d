//===- Context.cpp - Threads and memory for calls -------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Context.h"

#include "quant-peft/Support/Cpus.h"

#include <algorithm>
#include <pthread.h>
#include <set>

using namespace qpf;
using namespace qpf::runtime;

static constexpr int maxThreads = 1024;

namespace {
struct LiveContexts {
  std::mutex lock;
  std::set<Context *> all;
};
} // namespace

/// Never destroyed, since a context may outlive static objects.
static LiveContexts &getLiveContexts() {
  static auto *contexts = new LiveContexts;
  return *contexts;
}

Context::Context(const Module &module, const void *storedWeights)
    : weights(storedWeights), module(module), storedWeights(storedWeights) {
  static std::once_flag once;
  std::call_once(once, [] {
    pthread_atfork([] { getLiveContexts().lock.lock(); },
                   [] { getLiveContexts().lock.unlock(); },
                   [] {
                     for (Context *context : getLiveContexts().all)
                       context->recoverFromFork();
                     getLiveContexts().lock.unlock();
                   });
  });
  std::scoped_lock lock(getLiveContexts().lock);
  getLiveContexts().all.insert(this);
}

Context::~Context() {
  std::scoped_lock lock(getLiveContexts().lock);
  getLiveContexts().all.erase(this);
}

void Context::recoverFromFork() {
  // Whichever thread held one is gone.
  std::construct_at(&callLock);
  std::construct_at(&allocationsLock);
}

Result<std::unique_ptr<Context>> Context::create(const Module &module,
                                                 int threads) {
  if (threads < 0 || threads > maxThreads)
    return fail("cannot use ", threads, " threads; the limit is ", maxThreads);
  return module.getManifest().target == "cuda"
             ? createCudaContext(module)
             : createCpuContext(module, threads ? threads : countUsableCpus());
}

Status Context::bindWeights(Bytes replacement) {
  if (replacement.size() != module.getWeightsSize())
    return fail("the new weights have ", replacement.size(),
                " bytes, but the module's have ", module.getWeightsSize());
  std::scoped_lock lock(callLock);
  QPF_TRY(useWeights(replacement));
  hasBoundWeights = true;
  return ok();
}

Status Context::setProfiler(Profiler replacement) {
  if (module.getManifest().target == "cuda")
    return fail(
        "only kernels on a CPU can be profiled; for a GPU, use Nsight Systems");
  std::scoped_lock lock(callLock);
  profiler = std::move(replacement);
  return ok();
}

Result<void *> Context::allocate(size_t size) {
  Result<Allocation> memory = allocateMemory(size);
  if (!memory)
    return memory.getFailure();
  void *address = memory->get();
  std::scoped_lock lock(allocationsLock);
  allocations.try_emplace(address, std::move(*memory));
  return address;
}

void Context::release(void *memory) {
  std::scoped_lock lock(allocationsLock);
  allocations.erase(memory);
}

format::Frame Context::createFrame(const Function &function, void *arena,
                                   const std::vector<void *> &bindings,
                                   const CallSizes &sizes) const {
  format::Frame frame = {};
  // The packer reads the file's own part, whatever is bound.
  frame.weights = function.packsWeights ? storedWeights : weights;
  frame.arena = arena;
  frame.bindings = bindings.data();
  frame.extents = sizes.inputExtents.data();
  return frame;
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

/// Kernels read only the low `bits` of each byte. `data` may be on a GPU.
static Status checkNarrowInput(Context &context,
                               const Manifest::Parameter &input, uint64_t bits,
                               Bytes data) {
  constexpr size_t maxPieceSize = 1 << 18;
  const int count = 1 << bits,
            lowest = input.spec.dtype == "U8" ? 0 : -count / 2;
  auto getExcess = [=](uint8_t byte) {
    return static_cast<uint8_t>((byte - lowest) & -count);
  };
  std::vector<uint8_t> piece;
  for (size_t start = 0; start < data.size(); start += piece.size()) {
    piece.resize(std::min(maxPieceSize, data.size() - start));
    QPF_TRY(context.copy(piece.data(), data.data() + start, piece.size()));
    // Unlike a search, this loop becomes vector code.
    uint8_t excess = 0;
    for (uint8_t byte : piece)
      excess |= getExcess(byte);
    if (!excess)
      continue;
    auto found = std::find_if(piece.begin(), piece.end(), getExcess);
    int value = lowest < 0 && *found > INT8_MAX ? *found - 256 : *found;
    return fail("input '", input.name, "' holds ", value, " as its element ",
                start + static_cast<size_t>(found - piece.begin()),
                ", expected a ", bits, "-bit integer from ", lowest, " to ",
                lowest + count - 1);
  }
  return ok();
}

Status Context::call(const Function &function, const qpf_tensor *inputs,
                     const qpf_tensor *results, Stream stream) {
  std::scoped_lock lock(callLock);
  interruption = {};
  if (stream && module.getManifest().target != "cuda")
    return fail("a model for the ", module.getManifest().target,
                " target cannot use tensors on a GPU; move them to the host, "
                "or compile with --target cuda");
  if (function.module != &module)
    return fail("function '", function.name, "' belongs to another module");
  if (module.getManifest().externalWeightsSize && !hasBoundWeights &&
      !function.packsWeights)
    return fail("the model's weights are external; call '",
                format::packFunctionName, "' and bind its result first");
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
  if (stream && !function.signature->narrowInputs.empty())
    QPF_TRY(await(*stream));
  for (auto [input, bits] : function.signature->narrowInputs)
    QPF_TRY(checkNarrowInput(*this, function.signature->inputs[input], bits,
                             ranges[input]));
  Result<int64_t> outcome = run(function, *sizes, ranges, stream);
  if (interruption.hasHappened())
    return fail("'", function.name, "' was interrupted");
  if (!outcome)
    return fail("'", function.name, "' failed: ", outcome.getMessage());
  int64_t failure = *outcome;
  if (failure == 0)
    return ok();
  const std::vector<std::string> &messages = function.signature->requirements;
  return fail("'", function.name, "' failed: ",
              failure <= std::ssize(messages) ? messages[failure - 1]
                                              : "a check does not hold");
}
