//===- CudaContext.cpp - Calls as CUDA graphs -----------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "../Context.h"
#include "Staging.h"
#include "WorkList.h"

#include <map>

using namespace qpf;
using namespace qpf::runtime;
using namespace qpf::runtime::cuda;

static constexpr size_t maxGraphs = 256;

namespace {
class CudaContext : public Context {
public:
  CudaContext(const Module &module, const std::shared_ptr<Device> &device)
      : Context(module, device->getWeights()), device(device),
        driver(device->driver), staging(*device) {}
  ~CudaContext() override;

  Status start();
  uint64_t getArenaSize() const override { return arena.size; }
  Status copy(void *target, const void *source, size_t size) override;

private:
  /// It has an instance from its second call on. Many calls never repeat.
  struct Graph {
    WorkList work;
    Resource instance;
  };
  /// The call under way.
  struct Call {
    const Function &function;
    const CallSizes &sizes;
    Handle stream;
    bool mustWait;
    int64_t requirement = 0;
  };
  /// What the host reads back besides results.
  struct Answers {
    uint64_t failure;
    uint8_t flag;
  };

  Result<Allocation> allocateMemory(size_t size) override;
  Status useWeights(Bytes replacement) override;
  Status await(void *stream) override;
  Result<int64_t> run(const Function &function, const CallSizes &sizes,
                      const std::vector<Bytes> &tensors,
                      Stream stream) override;

  Status detectCapture(Handle stream);
  Status reserve(Pool &pool, uint64_t size, const char *purpose);
  Status launchDirectly(const Call &call, const WorkList &work);
  Status wait(Call &call, const WorkList &work);
  Status finish(Call &call, const WorkList &work);
  Status replay(Call &call, Graph &graph);
  Status runPlan(Call &call, std::vector<uintptr_t> key);
  Status perform(Call &call, const std::vector<Bytes> &tensors);
  Status clearStatus(Handle stream) {
    QPF_TRY(
        driver.check(driver.fill(status.getData(), 0, status.size, stream)));
    return device->wait(stream);
  }
  Status awaitLastCall() const {
    return driver.check(driver.awaitEvent(lastCall.get()));
  }
  Answers &getAnswers() {
    return *static_cast<Answers *>(answers.memory.get());
  }

  std::shared_ptr<Device> device;
  const Driver &driver;
  /// The first waits for the default stream, so it sees what others have
  /// enqueued there. Capturing on it would make their work fail.
  Resource ownStream, captureStream;
  /// The end of a call that was not waited for. The next uses the same memory.
  Resource lastCall;
  bool isPending = false;
  /// Whether the call under way only records its work in the caller's graph.
  bool isCaptured = false;
  Pool status, arena, workspace, boundWeights, answers;
  /// Once a caller's graph has their addresses, outgrown pools stay.
  std::optional<std::vector<Pool>> outgrown;
  Staging staging;
  /// By everything that a plan depends on.
  std::map<std::vector<uintptr_t>, Graph> graphs;
};
} // namespace

static Failure refuseCapture() {
  return fail("the call has to wait for the GPU, to check its data, to take a "
              "branch or to copy a tensor; call it outside the capture of a "
              "CUDA graph");
}

CudaContext::~CudaContext() {
  if (isPending)
    driver.warnOnFailure(driver.awaitEvent(lastCall.get()));
  releaseAll();
}

Status CudaContext::start() {
  for (auto [target, flags] :
       {std::pair(&ownStream, 0),
        std::pair(&captureStream, int{NonBlockingStream})}) {
    Handle stream = nullptr;
    QPF_TRY(driver.check(driver.createStream(&stream, flags)));
    *target = device->own(stream, driver.destroyStream);
  }
  Handle event = nullptr;
  QPF_TRY(driver.check(driver.createEvent(&event, EventWithoutTiming)));
  lastCall = device->own(event, driver.destroyEvent);
  QPF_TRY(device->reservePinned(answers, sizeof(Answers)));
  QPF_TRY(reserve(status, sizeof(format::DeviceStatus), "a context"));
  return clearStatus(ownStream.get());
}

Status CudaContext::detectCapture(Handle stream) {
  int capture = 0;
  QPF_TRY(driver.check(driver.isCapturing(stream, &capture)));
  isCaptured = capture;
  return ok();
}

Status CudaContext::reserve(Pool &pool, uint64_t size, const char *purpose) {
  if (size <= pool.size)
    return ok();
  if (isCaptured)
    return fail("the capture of a CUDA graph cannot allocate ", purpose,
                "; make the same call once before the capture");
  if (isPending)
    QPF_TRY(awaitLastCall());
  graphs.clear();
  if (outgrown)
    outgrown->push_back(std::exchange(pool, {}));
  return device->reserve(pool, size, purpose);
}

Result<Context::Allocation> CudaContext::allocateMemory(size_t size) {
  Pool fresh;
  QPF_TRY(device->enter([&] {
    return device->reserve(fresh, std::max<size_t>(size, 1), "a tensor");
  }));
  return std::move(fresh.memory);
}

Status CudaContext::copy(void *target, const void *source, size_t size) {
  return device->enter([&]() -> Status {
    QPF_TRY(awaitLastCall());
    return device->copy(target, source, size);
  });
}

Status CudaContext::await(void *stream) {
  return device->enter([&]() -> Status {
    QPF_TRY(detectCapture(stream));
    if (std::exchange(isCaptured, false))
      return refuseCapture();
    return device->wait(stream);
  });
}

Status CudaContext::useWeights(Bytes replacement) {
  return device->enter([&]() -> Status {
    // The caller may free the old ones next.
    if (isPending)
      QPF_TRY(awaitLastCall());
    Result<Device::Residence> residence =
        device->locate(replacement, "weights");
    if (!residence)
      return residence.getFailure();
    bool isThere = *residence == Device::Residence::Usable;
    if (outgrown &&
        weights != (isThere ? replacement.data() : boundWeights.getData()))
      return fail("a captured CUDA graph has the address of the present "
                  "weights; write the new ones there, or use another context");
    if (!isThere) {
      QPF_TRY(reserve(boundWeights, replacement.size(), "the weights"));
      QPF_TRY(device->copy(boundWeights.getData(), replacement.data(),
                           replacement.size()));
    }
    weights = isThere ? replacement.data() : boundWeights.getData();
    return ok();
  });
}

Status CudaContext::launchDirectly(const Call &call, const WorkList &work) {
  return work.enqueue(*device, call.stream, status.getData(),
                      workspace.getData());
}

/// Sets the call's `requirement` if a check in `work` has failed.
Status CudaContext::wait(Call &call, const WorkList &work) {
  uint64_t &failure = getAnswers().failure = 0;
  if (work.hasChecks())
    QPF_TRY(device->startCopy(&failure, status.getData(), sizeof(failure),
                              call.stream));
  QPF_TRY(device->wait(call.stream));
  isPending = false;
  if (failure == 0)
    return ok();
  call.requirement = work.findRequirement(failure);
  return clearStatus(call.stream);
}

/// After the last of the call's `work` has been launched.
Status CudaContext::finish(Call &call, const WorkList &work) {
  QPF_TRY(staging.copyOut(call.stream));
  if (isCaptured)
    return ok();
  if (!call.mustWait && !work.hasChecks()) {
    isPending = true;
    return driver.check(driver.recordEvent(lastCall.get(), call.stream));
  }
  QPF_TRY(wait(call, work));
  staging.deliver();
  return ok();
}

Status CudaContext::replay(Call &call, Graph &graph) {
  if (!graph.instance) {
    Result<Resource> instance = graph.work.instantiate(
        *device, captureStream.get(), status.getData(), workspace.getData());
    if (!instance)
      return instance.getFailure();
    graph.instance = std::move(*instance);
  }
  QPF_TRY(driver.check(driver.launchGraph(graph.instance.get(), call.stream),
                       Device::failureAdvice));
  return finish(call, graph.work);
}

/// A plan that decides by its data cannot be a graph, and runs piece by piece.
Status CudaContext::runPlan(Call &call, std::vector<uintptr_t> key) {
  auto launch = [&](const WorkList &work) -> Status {
    QPF_TRY(reserve(workspace, work.getWorkspaceSize(), "scratch memory"));
    return launchDirectly(call, work);
  };
  Status progress = ok();
  auto readFlag = [&](const WorkList &work, const void *address) {
    uint8_t &flag = getAnswers().flag;
    progress = [&]() -> Status {
      if (isCaptured)
        return refuseCapture();
      QPF_TRY(launch(work));
      QPF_TRY(device->startCopy(&flag, address, sizeof(flag), call.stream));
      return wait(call, work);
    }();
    return progress && !call.requirement && !interruption.poll()
               ? std::optional<bool>(flag & 1)
               : std::nullopt;
  };
  WorkList work(call.function.run,
                createFrame(call.function, arena.getData(), staging.getPlaces(),
                            call.sizes),
                readFlag);
  QPF_TRY(progress);
  if (isCaptured && work.hasChecks())
    return refuseCapture();
  QPF_TRY(launch(work));
  QPF_TRY(finish(call, work));
  if (isCaptured && !outgrown)
    outgrown.emplace();
  if (graphs.size() == maxGraphs)
    graphs.clear();
  if (work.isWhole())
    graphs.try_emplace(std::move(key), Graph{std::move(work), nullptr});
  return ok();
}

Status CudaContext::perform(Call &call, const std::vector<Bytes> &tensors) {
  if (!call.mustWait)
    QPF_TRY(detectCapture(call.stream));
  for (size_t i = 0; isCaptured && i < tensors.size(); ++i)
    if (Result<Device::Residence> residence =
            device->locate(tensors[i], call.function.parameters[i].name);
        residence && *residence != Device::Residence::Usable)
      return refuseCapture();
  if (isPending && !isCaptured)
    QPF_TRY(driver.check(driver.followEvent(call.stream, lastCall.get(), 0)));
  QPF_TRY(reserve(arena, call.sizes.arenaSize, "the arena"));
  QPF_TRY(staging.place(call.function, tensors));
  call.mustWait |= staging.needsWait();
  QPF_TRY(staging.copyIn(call.stream));

  std::vector<uintptr_t> key = {reinterpret_cast<uintptr_t>(&call.function),
                                reinterpret_cast<uintptr_t>(weights)};
  key.insert(key.end(), call.sizes.inputExtents.begin(),
             call.sizes.inputExtents.end());
  for (void *place : staging.getPlaces())
    key.push_back(reinterpret_cast<uintptr_t>(place));
  auto known = graphs.find(key);
  return known == graphs.end() || isCaptured ? runPlan(call, std::move(key))
                                             : replay(call, known->second);
}

Result<int64_t> CudaContext::run(const Function &function,
                                 const CallSizes &sizes,
                                 const std::vector<Bytes> &tensors,
                                 Stream stream) {
  Call call{function, sizes, stream.value_or(ownStream.get()), !stream};
  QPF_TRY(device->enter([&] {
    Status outcome = perform(call, tensors);
    // What a failed call has launched must not outlast it.
    if (!std::exchange(isCaptured, false) && !outcome)
      std::ignore = device->wait(call.stream);
    return outcome;
  }));
  return call.requirement;
}

Result<std::unique_ptr<Context>>
runtime::createCudaContext(const Module &module) {
  Result<std::shared_ptr<Device>> device = module.getDevice();
  if (!device)
    return device.getFailure();
  auto context = std::make_unique<CudaContext>(module, *device);
  QPF_TRY((*device)->enter([&] { return context->start(); }));
  return std::unique_ptr<Context>(std::move(context));
}
