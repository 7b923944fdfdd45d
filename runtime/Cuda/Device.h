//===- Device.h - A module's kernels and weights on a GPU -------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_RUNTIME_CUDA_DEVICE_H
#define QUANT_PEFT_RUNTIME_CUDA_DEVICE_H

#include "Driver.h"

#include "quant-peft/Runtime/Format.h"
#include "quant-peft/Support/File.h"

#include <functional>
#include <memory>

namespace qpf::runtime {
class Module;
} // namespace qpf::runtime

namespace qpf::runtime::cuda {

/// Something of the driver's, and how to give it back.
using Resource = std::unique_ptr<void, std::function<void(Handle)>>;

/// The first visible GPU, in the primary context that frameworks use too. That
/// is never released, since starting it again takes long. All contexts of a
/// module share one, which must outlive its resources.
class Device {
public:
  static Result<std::shared_ptr<Device>> open(const Module &module);

  Device(const Device &) = delete;
  Device &operator=(const Device &) = delete;

  const Driver driver;

  /// Runs `body` with the GPU's context current. The other methods need that.
  Status enter(const std::function<Status()> &body) const;
  /// `purpose` completes "bytes for".
  Result<Resource> allocate(uint64_t size, const char *purpose) const;
  Result<Resource> createStream(unsigned flags) const;
  Resource own(Handle handle, const Call<Handle> &release) const;
  /// Between any memories. Returns when it is done.
  Status copy(void *target, const void *source, size_t size) const;
  /// Whether kernels can use `data` where it is.
  Result<bool> holds(const void *data) const;
  Result<Handle> findKernel(const char *name, int64_t sharedBytes) const;
  Status describe(const format::DeviceTensor &tensor,
                  format::TensorMap &map) const;

  /// Null if the file has none.
  void *getWeights() const { return weights.get(); }
  /// Whether a kernel may start before the one before it ends.
  bool overlapsLaunches() const { return overlaps; }

private:
  explicit Device(const Driver &driver) : driver(driver) {}
  Status checkChip(const std::string &chip);
  Status load(const Module &module);

  int ordinal = 0;
  Handle context = nullptr;
  bool overlaps = false;
  Resource code, weights;
};

} // namespace qpf::runtime::cuda

#endif // QUANT_PEFT_RUNTIME_CUDA_DEVICE_H
