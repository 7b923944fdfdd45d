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
  /// Does the work listed so far, and returns the boolean at an address, or
  /// nothing if the call has failed.
  using FlagReader =
      std::function<std::optional<bool>(const WorkList &, const void *)>;

  /// Runs a plan, which then only lists its work. `frame` has its buffers. The
  /// list starts afresh after each flag that the plan reads.
  WorkList(format::RunFunction plan, format::Frame frame, FlagReader reader);

  /// Whether the list serves every call with the same buffers and extents.
  bool isWhole() const { return !hasReadFlag; }

  uint64_t getWorkspaceSize() const { return workspaceSize; }
  bool hasChecks() const { return numPlaced > 0; }
  /// The requirement, from 1, that a `DeviceStatus` says has failed.
  int64_t findRequirement(uint64_t failure) const;

  Status enqueue(const Device &device, Handle stream, void *status,
                 void *workspace) const;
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
  bool readFlag(const void *flag);

  /// Null once the call has failed.
  FlagReader reader;
  bool hasReadFlag = false;
  std::vector<Step> steps;
  /// The steps before this know their requirements, if they have checks.
  size_t numPlaced = 0;
  uint64_t workspaceSize = 0;
};

} // namespace qpf::runtime::cuda

#endif // QUANT_PEFT_RUNTIME_CUDA_WORKLIST_H
