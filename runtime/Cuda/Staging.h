//===- Staging.h - Tensors that are not on the GPU --------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_RUNTIME_CUDA_STAGING_H
#define QUANT_PEFT_RUNTIME_CUDA_STAGING_H

#include "../Module.h"
#include "Device.h"

namespace qpf::runtime::cuda {

/// Gives each tensor of a call a place that kernels can use. The host's small
/// tensors pass through pinned memory, with one copy each way.
class Staging {
public:
  explicit Staging(const Device &device) : device(device) {}

  /// Starts on a call. A donated input takes the place of its result.
  Status place(const Function &function, const std::vector<Bytes> &tensors);
  const std::vector<void *> &getPlaces() const { return places; }
  /// Whether the stream must be waited for, and deliver() called.
  bool needsWait() const { return isUsed; }

  Status copyIn(Handle stream);
  Status copyOut(Handle stream);
  void deliver();

private:
  /// The counterpart of a tensor's place, or null.
  char *findPinned(size_t number) const;

  const Device &device;
  Pool memory, pinned;
  std::vector<Bytes> tensors;
  std::vector<void *> places;
  std::vector<Device::Residence> residences;
  size_t numInputs = 0;
  /// Both pools start with inputs alone, then those that are also results,
  /// then results alone.
  uint64_t resultsBegin = 0, inputsEnd = 0, pinnedEnd = 0;
  bool isUsed = false;
};

} // namespace qpf::runtime::cuda

#endif // QUANT_PEFT_RUNTIME_CUDA_STAGING_H
