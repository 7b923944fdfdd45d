//===- CpuContext.cpp - Calls on a pool of threads ------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Context.h"
#include "LocalMemory.h"
#include "ThreadPool.h"

#include <algorithm>
#include <chrono>
#include <csetjmp>
#include <cstdlib>
#include <cstring>

using namespace qpf;
using namespace qpf::runtime;

namespace {
class CpuContext : public Context {
public:
  explicit CpuContext(const Module &module)
      : Context(module, module.getWeights().data()) {}

  ThreadPool threadPool;
  LocalMemory localMemory;

  uint64_t getArenaSize() const override { return arenaSize; }
  Status copy(void *target, const void *source, size_t size) override {
    if (size && target != source)
      std::memcpy(target, source, size);
    return ok();
  }

private:
  Result<Allocation> allocateMemory(size_t size) override;
  Status useWeights(Bytes replacement) override {
    weights = replacement.data();
    return ok();
  }
  Result<int64_t> run(const Function &function, const CallSizes &sizes,
                      const std::vector<Bytes> &tensors, Stream) override;
  void recoverFromFork() override {
    Context::recoverFromFork();
    threadPool.forgetWorkers();
  }
  Status reserveArena(uint64_t size);
  static void launch(const format::Frame *frame, format::Kernel kernel,
                     const void *arguments, int64_t items, int64_t grain);
  void runPlan(const Function &function, const format::Frame &frame);
  void runTimed(const Function &function, format::Frame frame);

  /// Shared by all functions; it only grows.
  Allocation arena;
  uint64_t arenaSize = 0;
  std::jmp_buf endOfPlan = {};
};
} // namespace

Result<Context::Allocation> CpuContext::allocateMemory(size_t size) {
  size_t padded = std::max<size_t>(size + -size % format::bufferAlignment,
                                   format::bufferAlignment);
  Allocation memory(padded < size
                        ? nullptr
                        : std::aligned_alloc(format::bufferAlignment, padded),
                    std::free);
  if (!memory)
    return fail("cannot allocate ", size, " bytes");
  return memory;
}

Status CpuContext::reserveArena(uint64_t size) {
  if (size <= arenaSize)
    return ok();
  arena.reset();
  arenaSize = 0;
  size += -size % format::bufferAlignment;
  Result<Allocation> memory = allocateMemory(size);
  if (!memory)
    return fail("cannot allocate an arena of ", size, " bytes");
  arena = std::move(*memory);
  arenaSize = size;
  return ok();
}

// A plan has no other way out, and its frames hold nothing to release.
// NOLINTBEGIN(modernize-avoid-setjmp-longjmp)
void CpuContext::launch(const format::Frame *frame, format::Kernel kernel,
                        const void *arguments, int64_t items, int64_t grain) {
  auto &context = *static_cast<CpuContext *>(frame->threadPool);
  context.threadPool.run(kernel, arguments, items, grain, context.interruption);
  if (context.interruption.poll())
    std::longjmp(context.endOfPlan, 1);
}

void CpuContext::runPlan(const Function &function, const format::Frame &frame) {
  if (!setjmp(endOfPlan))
    function.run(&frame);
}
// NOLINTEND(modernize-avoid-setjmp-longjmp)

void CpuContext::runTimed(const Function &function, format::Frame frame) {
  using Clock = std::chrono::steady_clock;
  const auto &described = function.signature->launches;
  struct End {
    Clock::time_point time;
    size_t number;
    bool isParallel;
  };
  using Ends = std::vector<End>;
  Ends ends;
  ends.reserve(described.size());
  frame.workList = &ends;
  frame.launch = [](const format::Frame *frame, format::Kernel kernel,
                    const void *arguments, int64_t items, int64_t grain) {
    launch(frame, kernel, arguments, items, grain);
    static_cast<Ends *>(frame->workList)
        ->emplace_back(Clock::now(), (*frame->launchNumber)++, items > grain);
  };
  Clock::time_point start = Clock::now();
  runPlan(function, frame);

  // Older files describe no launch, or none in a loop.
  bool isDescribed = std::ranges::all_of(
      ends, [&](const auto &end) { return end.number < described.size(); });
  double previous = 0;
  for (auto [time, number, isParallel] : ends) {
    double end = std::chrono::duration<double>(time - start).count();
    qpf_launch launch = {
        "kernel", "",        number, 0, 0, 0, std::exchange(previous, end),
        end,      isParallel};
    if (isDescribed) {
      const auto &[kernel, layer] = described[number];
      const Manifest::Work &work =
          function.module->getManifest().kernels[kernel];
      launch = {work.kind.c_str(),    layer.c_str(),      kernel,
                work.bytes,           work.products,      work.cycles,
                launch.start_seconds, launch.end_seconds, isParallel};
    }
    profiler(launch);
  }
}

Result<int64_t> CpuContext::run(const Function &function,
                                const CallSizes &sizes,
                                const std::vector<Bytes> &tensors, Stream) {
  QPF_TRY(threadPool.start(threadPool.getThreadCount())); // After a fork.
  QPF_TRY(reserveArena(sizes.arenaSize));
  std::vector<void *> bindings;
  bindings.reserve(tensors.size());
  for (Bytes tensor : tensors)
    bindings.push_back(const_cast<char *>(tensor.data()));
  for (size_t i = function.input_count; i < tensors.size(); ++i) {
    if (int64_t donor = function.parameters[i].donor; donor >= 0) {
      QPF_TRY(copy(bindings[i], bindings[donor], tensors[donor].size()));
      bindings[donor] = bindings[i];
    }
  }

  int64_t failure = 0, launchNumber = 0;
  format::Frame frame = createFrame(function, arena.get(), bindings, sizes);
  frame.launch = launch;
  frame.threadPool = this;
  frame.threads = threadPool.getThreadCount();
  frame.failure = &failure;
  frame.launchNumber = &launchNumber;
  frame.localMemories = localMemory.getStarts();
  if (profiler)
    runTimed(function, frame);
  else
    runPlan(function, frame);
  return failure;
}

Result<std::unique_ptr<Context>> runtime::createCpuContext(const Module &module,
                                                           int threads) {
  auto context = std::make_unique<CpuContext>(module);
  QPF_TRY(context->threadPool.start(threads));
  QPF_TRY(context->localMemory.allocate(context->threadPool.getThreadCount(),
                                        module.getManifest().localMemorySize));
  return std::unique_ptr<Context>(std::move(context));
}
