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
#include <map>
#include <memory>
#include <mutex>

namespace qpf::runtime {
class Module;
} // namespace qpf::runtime

namespace qpf::runtime::cuda {

/// Something of the driver's, and how to give it back.
using Resource = std::unique_ptr<void, std::function<void(Handle)>>;

/// Memory that only grows.
struct Pool {
  Resource memory;
  uint64_t size = 0;

  char *getData() const { return static_cast<char *>(memory.get()); }
};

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
  /// A pool that grows loses its contents. `purpose` completes "bytes for".
  Status reserve(Pool &pool, uint64_t size, const char *purpose) const;
  /// The same in the host's memory, where the GPU can copy without the host.
  Status reservePinned(Pool &pool, uint64_t size) const;
  Resource own(Handle handle, const Call<Handle> &release) const;
  /// Between any memories. Returns when it is done.
  Status copy(void *target, const void *source, size_t size) const;
  Status startCopy(void *target, const void *source, size_t size,
                   Handle stream) const;
  Status wait(Handle stream) const {
    return driver.check(driver.synchronize(stream), failureAdvice);
  }
  static constexpr const char *failureAdvice =
      "the GPU can do no more for this process; run it under compute-sanitizer "
      "to find the kernel, and report this";

  /// Work on a stream may still be writing to what is `Reachable`: device
  /// memory that is not aligned, and the host's pinned memory.
  enum class Residence : uint8_t { Usable, Reachable, Host };
  /// Fails for the memory of another GPU.
  Result<Residence> locate(Bytes data, const char *name) const;
  Result<Handle> findKernel(const char *name, int64_t sharedBytes) const;
  Status describe(const format::DeviceTensor &tensor,
                  format::TensorMap &map) const;

  /// Null if the file has none.
  void *getWeights() const { return weights.getData(); }
  /// Whether a kernel may start before the one before it ends.
  bool overlapsLaunches() const { return overlaps; }

private:
  explicit Device(const Driver &driver) : driver(driver) {}
  Status checkChip(const std::string &chip);
  Status load(const Module &module);

  int ordinal = 0;
  Handle context = nullptr;
  bool overlaps = false;
  Resource code;
  Pool weights;
  /// By the address of its name, with the shared memory that it may have.
  mutable std::map<const char *, std::pair<Handle, int64_t>> kernels;
  mutable std::mutex kernelsLock;
};

} // namespace qpf::runtime::cuda

#endif // QUANT_PEFT_RUNTIME_CUDA_DEVICE_H
