//===- WorkList.cpp - What a plan asks of the GPU -------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "WorkList.h"

using namespace qpf;
using namespace qpf::runtime::cuda;
using format::Frame;

static WorkList &getList(const Frame *frame) {
  return *static_cast<WorkList *>(frame->workList);
}

WorkList::WorkList(format::RunFunction plan, Frame frame, FlagReader reader)
    : reader(std::move(reader)) {
  frame.workList = this;
  frame.launchOnDevice = [](const Frame *frame,
                            const format::DeviceLaunch *launch) {
    getList(frame).add(*launch, std::nullopt);
  };
  frame.launchWithTensor = [](const Frame *frame,
                              const format::DeviceLaunch *launch,
                              const format::DeviceTensor *tensor) {
    getList(frame).add(*launch, *tensor);
  };
  frame.placeChecks = [](const Frame *frame, int64_t numEarlier) {
    WorkList &list = getList(frame);
    while (list.numPlaced < list.steps.size())
      list.steps[list.numPlaced++].numEarlierRequirements = numEarlier;
  };
  frame.readFlag = [](const Frame *frame, const void *flag) -> int64_t {
    return getList(frame).readFlag(flag);
  };
  plan(&frame);
}

bool WorkList::readFlag(const void *flag) {
  std::optional<bool> value = reader ? reader(*this, flag) : std::nullopt;
  if (!value)
    reader = nullptr;
  hasReadFlag = true;
  steps.clear();
  numPlaced = 0;
  return value.value_or(false);
}

void WorkList::add(const format::DeviceLaunch &launch,
                   std::optional<format::DeviceTensor> tensor) {
  if (launch.blocks == 0 || !reader)
    return;
  steps.push_back({launch,
                   {launch.arguments, launch.arguments + launch.numArguments},
                   tensor});
  workspaceSize = std::max<uint64_t>(workspaceSize, launch.workspaceBytes);
}

int64_t WorkList::findRequirement(uint64_t failure) const {
  uint64_t step = ~failure >> 32;
  return step < steps.size() ? steps[step].numEarlierRequirements +
                                   static_cast<uint32_t>(~failure)
                             : INT64_MAX;
}

Status WorkList::enqueue(const Device &device, Handle stream, void *status,
                         void *workspace) const {
  const Driver &driver = device.driver;
  for (uint64_t number = 0; number < steps.size(); ++number) {
    const Step &step = steps[number];
    const format::DeviceLaunch &launch = step.launch;
    if (launch.blocks > INT32_MAX)
      return fail("the kernel '", launch.kernel, "' would need ", launch.blocks,
                  " blocks; use smaller inputs");
    Result<Handle> kernel =
        device.findKernel(launch.kernel, launch.sharedBytes);
    if (!kernel)
      return kernel.getFailure();

    std::vector<void *> arguments = {static_cast<void *>(&status),
                                     static_cast<void *>(&workspace), &number};
    for (const uint64_t &word : step.arguments)
      arguments.push_back(const_cast<uint64_t *>(&word));
    format::TensorMap map = {};
    if (step.tensor) {
      QPF_TRY(device.describe(*step.tensor, map));
      arguments.push_back(&map);
    }
    LaunchAttribute overlap = {ProgrammaticStreamSerialization, {1}};

    LaunchConfig config = {{static_cast<unsigned>(launch.blocks), 1, 1},
                           {static_cast<unsigned>(launch.threads), 1, 1},
                           static_cast<unsigned>(launch.sharedBytes),
                           stream,
                           &overlap,
                           number > 0 && device.overlapsLaunches()};
    Outcome outcome =
        driver.launchKernel(&config, *kernel, arguments.data(), nullptr);
    if (outcome.code != Success)
      return driver.check(
          outcome, std::string("the GPU refused the kernel '") + launch.kernel +
                       "'; compile with --plain to avoid it, and report this");
  }
  return ok();
}

Result<Resource> WorkList::instantiate(const Device &device, Handle stream,
                                       void *status, void *workspace) const {
  const Driver &driver = device.driver;
  QPF_TRY(driver.check(driver.beginCapture(stream, RelaxedCapture)));
  Status enqueued = enqueue(device, stream, status, workspace);
  Handle captured = nullptr, instance = nullptr;
  Status ended = driver.check(driver.endCapture(stream, &captured));
  Resource graph = device.own(captured, driver.destroyGraph);
  QPF_TRY(enqueued);
  QPF_TRY(ended);
  QPF_TRY(driver.check(driver.instantiateGraph(&instance, captured, 0)));
  return device.own(instance, driver.destroyInstance);
}
