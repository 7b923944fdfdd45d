//===- WorkList.h - What a plan asks of the GPU -----------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_RUNTIME_CUDA_WORKLIST_H
#define QUANT_PEFT_RUNTIME_CUDA_WORKLIST_H

#include "Device.h"

#include "quant-peft/Runtime/Format.h"

#include <optional>
#include <vector>

namespace qpf::runtime::cuda {

/// The launches of one call, in order.
class WorkList {
public:
  /// Runs a plan, which then only lists its work. `frame` has its buffers.
  WorkList(format::RunFunction plan, format::Frame frame);

  uint64_t getWorkspaceSize() const { return workspaceSize; }
  bool hasChecks() const { return numPlaced > 0; }
  /// The requirement, from 1, that a `DeviceStatus` says has failed.
  int64_t findRequirement(uint64_t failure) const;

  /// A CUDA graph of it all, ready to launch. `stream` must be idle.
  Result<Resource> instantiate(const Device &device, Handle stream,
                               void *status, void *workspace) const;

private:
  struct Step {
    format::DeviceLaunch launch;
    std::vector<uint64_t> arguments;
    std::optional<format::DeviceTensor> tensor;
    int64_t numEarlierRequirements = 0;
  };
  void add(const format::DeviceLaunch &launch,
           std::optional<format::DeviceTensor> tensor);
  Status enqueue(const Device &device, Handle stream, void *status,
                 void *workspace) const;

  std::vector<Step> steps;
  /// The steps before this know their requirements, if they have checks.
  size_t numPlaced = 0;
  uint64_t workspaceSize = 0;
};

} // namespace qpf::runtime::cuda

#endif // QUANT_PEFT_RUNTIME_CUDA_WORKLIST_H
