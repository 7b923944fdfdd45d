//===- Device.cpp - A module's kernels and weights on a GPU ---------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Device.h"

#include "../Module.h"

#include <algorithm>
#include <bit>

using namespace qpf;
using namespace qpf::runtime::cuda;

Result<std::shared_ptr<Device>> Device::open(const Module &module) {
  Result<Driver> driver = Driver::open();
  if (!driver)
    return driver.getFailure();
  std::shared_ptr<Device> device(new Device(*driver));
  QPF_TRY(driver->check(driver->getDevice(&device->ordinal, 0)));
  QPF_TRY(device->checkChip(module.getManifest().chip));
  QPF_TRY(
      driver->check(driver->retainContext(&device->context, device->ordinal)));
  QPF_TRY(device->enter([&] { return device->load(module); }));
  return device;
}

Status Device::checkChip(const std::string &chip) {
  int major = 0, minor = 0;
  std::array<char, 256> name = {};
  QPF_TRY(driver.check(
      driver.getDeviceAttribute(&major, ComputeCapabilityMajor, ordinal)));
  QPF_TRY(driver.check(
      driver.getDeviceAttribute(&minor, ComputeCapabilityMinor, ordinal)));
  QPF_TRY(driver.check(
      driver.getDeviceName(name.data(), name.size() - 1, ordinal)));
  auto runs = [&](std::string_view candidate) {
    return format::GpuArchitecture(candidate).runsOn(10 * major + minor);
  };
  auto best =
      std::find_if(format::gpuNames.rbegin(), format::gpuNames.rend(), runs);
  if (best == format::gpuNames.rend())
    return fail("the GPU (", name.data(), ") is sm_", major, minor,
                ", older than sm_80; use an Ampere or later, or compile with "
                "--target cpu");
  if (!runs(chip))
    return fail("the model is for ", chip, ", but the GPU (", name.data(),
                ") is sm_", major, minor, "; compile with --gpu ", *best);
  // Graphs take such launches from CUDA 12.3 on.
  overlaps = format::GpuArchitecture(chip).overlapsLaunches() &&
             driver.version >= 12030;
  return ok();
}

Status Device::load(const Module &module) {
  // A cubin serves only one family of chips and recent drivers. PTX serves all.
  Handle loaded = nullptr;
  const void *cubin = module.findSymbol(format::cubinSymbol),
             *ptx = module.findSymbol(format::ptxSymbol);
  if (!ptx)
    return fail("the model has no PTX");
  if (!cubin ||
      driver.loadModule(&loaded, cubin, 0, nullptr, nullptr).code != Success) {
    std::array<char, 4096> log = {};
    std::array<int, 2> options = {JitErrorLog, JitErrorLogSize};
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver takes sizes so.
    void *size = reinterpret_cast<void *>(log.size() - 1);
    std::array<void *, 2> values = {log.data(), size};
    Outcome outcome = driver.loadModule(&loaded, ptx, options.size(),
                                        options.data(), values.data());
    QPF_TRY(driver.check(outcome,
                         std::string("a newer driver may load the kernels. ") +
                             log.data()));
  }
  code = own(loaded, driver.unloadModule);

  Bytes stored = module.getWeights();
  QPF_TRY(reserve(weights, stored.size(), "the weights"));
  return copy(weights.getData(), stored.data(), stored.size());
}

Status Device::enter(const std::function<Status()> &body) const {
  QPF_TRY(driver.check(driver.pushContext(context)));
  Status status = body();
  Handle popped = nullptr;
  Status left = driver.check(driver.popContext(&popped));
  return status ? left : status;
}

Resource Device::own(Handle handle, const Call<Handle> &release) const {
  return {handle, [this, release](Handle owned) {
            Outcome entered = driver.pushContext(context);
            driver.warnOnFailure(entered.code == Success ? release(owned)
                                                         : entered);
            if (Handle popped = nullptr; entered.code == Success)
              driver.warnOnFailure(driver.popContext(&popped));
          }};
}

Status Device::reserve(Pool &pool, uint64_t size, const char *purpose) const {
  if (size <= pool.size)
    return ok();
  pool = {};
  void *memory = nullptr;
  Outcome outcome = driver.allocate(&memory, size);
  size_t free = 0, total = 0;
  if (outcome.code == OutOfMemory &&
      driver.getMemoryInfo(&free, &total).code == Success)
    return fail("the GPU has too little memory: ", size,
                " bytes are needed for ", purpose, ", and ", free, " of ",
                total,
                " are free; stop other programs that use it, quantize more "
                "layers, or use smaller inputs");
  QPF_TRY(driver.check(outcome));
  pool = {own(memory, driver.free), size};
  return ok();
}

Status Device::reservePinned(Pool &pool, uint64_t size) const {
  if (size <= pool.size)
    return ok();
  // Pinning is slow, so it should be rare.
  size = std::bit_ceil(size);
  pool = {};
  void *memory = nullptr;
  QPF_TRY(driver.check(driver.allocatePinned(&memory, size),
                       "free some of the host's memory"));
  pool = {own(memory, driver.freePinned), size};
  return ok();
}

Status Device::startCopy(void *target, const void *source, size_t size,
                         Handle stream) const {
  if (target == source || size == 0)
    return ok();
  return driver.check(driver.copy(target, source, size, stream), failureAdvice);
}

Status Device::copy(void *target, const void *source, size_t size) const {
  QPF_TRY(startCopy(target, source, size, nullptr));
  return wait(nullptr);
}

Result<Device::Residence> Device::locate(Bytes data, const char *name) const {
  constexpr uintptr_t widestAccess = 16;
  if (data.empty())
    return Residence::Usable;
  int type = 0, owner = -1;
  std::array<int, 2> attributes = {PointerMemoryType, PointerDeviceOrdinal};
  std::array<void *, 2> values = {&type, &owner};
  QPF_TRY(driver.check(driver.getPointerAttributes(
      attributes.size(), attributes.data(), values.data(), data.data())));
  if (type != DeviceMemoryType)
    return type ? Residence::Reachable : Residence::Host;
  if (owner != ordinal)
    return fail("'", name, "' is on GPU ", owner,
                ", but the model runs on GPU ", ordinal,
                "; move it there, or list its GPU first in "
                "CUDA_VISIBLE_DEVICES");
  return reinterpret_cast<uintptr_t>(data.data()) % widestAccess
             ? Residence::Reachable
             : Residence::Usable;
}

Result<Handle> Device::findKernel(const char *name, int64_t sharedBytes) const {
  std::scoped_lock lock(kernelsLock);
  auto &[kernel, limit] = kernels[name];
  if (!kernel) {
    Handle found = nullptr;
    QPF_TRY(driver.check(driver.getFunction(&found, code.get(), name)));
    // Kernels share a processor only if they divide its memory alike.
    if (overlaps)
      QPF_TRY(driver.check(
          driver.setFunctionAttribute(found, SharedMemoryPercent, 100)));
    kernel = found;
  }
  // It never shrinks, since graphs and other contexts rely on it.
  if (sharedBytes > limit) {
    QPF_TRY(driver.check(driver.setFunctionAttribute(
        kernel, MaxDynamicSharedBytes, static_cast<int>(sharedBytes))));
    limit = sharedBytes;
  }
  return kernel;
}

Status Device::describe(const format::DeviceTensor &tensor,
                        format::TensorMap &map) const {
  constexpr size_t rank = 3;
  std::array<uint64_t, rank> extents, strides;
  std::array<uint32_t, rank> box, steps = {1, 1, 1};
  uint64_t stride = sizeof(uint16_t);
  for (size_t axis = 0; axis < rank; ++axis) {
    if (tensor.extents[axis] > INT32_MAX)
      return fail("a matmul's operand has an extent of ", tensor.extents[axis],
                  "; use smaller inputs");
    extents[axis] = tensor.extents[axis];
    box[axis] = tensor.box[axis];
    strides[axis] = stride *= extents[axis];
  }
  return driver.check(driver.encodeTensorMap(
      &map, TensorOfUint16, rank, tensor.data, extents.data(), strides.data(),
      box.data(), steps.data(), NoInterleave, Swizzle128, Promotion128,
      FillWithZeros));
}
