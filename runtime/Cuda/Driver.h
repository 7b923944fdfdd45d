//===- Driver.h - The CUDA driver, opened at run time -----------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// The few declarations that we need, so that building takes no CUDA Toolkit.
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_RUNTIME_CUDA_DRIVER_H
#define QUANT_PEFT_RUNTIME_CUDA_DRIVER_H

#include "quant-peft/Support/Result.h"

#include <array>
#include <cstdint>
#include <string_view>

namespace qpf::runtime::cuda {

/// A context, module, function, stream or graph.
using Handle = void *;
using Code = int;

enum : Code { Success = 0, OutOfMemory = 2 };
enum : int {
  ComputeCapabilityMajor = 75,
  ComputeCapabilityMinor = 76,
  MaxDynamicSharedBytes = 8,
  SharedMemoryPercent = 9,
  PointerMemoryType = 2,
  PointerDeviceOrdinal = 9,
  DeviceMemoryType = 2,
  JitErrorLog = 5,
  JitErrorLogSize = 6,
  NonBlockingStream = 1,
  EventWithoutTiming = 2,
  RelaxedCapture = 2,
  ProgrammaticStreamSerialization = 6,
  TensorOfUint16 = 1,
  NoInterleave = 0,
  Swizzle128 = 3,
  Promotion128 = 2,
  FillWithZeros = 0,
};

struct LaunchAttribute {
  int id;
  alignas(8) std::array<int, 16> value;
};

struct LaunchConfig {
  std::array<unsigned, 3> grid, block;
  unsigned sharedBytes;
  Handle stream;
  LaunchAttribute *attributes;
  unsigned numAttributes;
};

/// CALL(member, symbol, parameters...)
#define QPF_CUDA_CALLS(CALL)                                                   \
  CALL(getErrorName, cuGetErrorName, Code, const char **)                      \
  CALL(getVersion, cuDriverGetVersion, int *)                                  \
  CALL(init, cuInit, unsigned)                                                 \
  CALL(getDevice, cuDeviceGet, int *, int)                                     \
  CALL(getDeviceName, cuDeviceGetName, char *, int, int)                       \
  CALL(getDeviceAttribute, cuDeviceGetAttribute, int *, int, int)              \
  CALL(retainContext, cuDevicePrimaryCtxRetain, Handle *, int)                 \
  CALL(pushContext, cuCtxPushCurrent_v2, Handle)                               \
  CALL(popContext, cuCtxPopCurrent_v2, Handle *)                               \
  CALL(loadModule, cuModuleLoadDataEx, Handle *, const void *, unsigned,       \
       int *, void **)                                                         \
  CALL(unloadModule, cuModuleUnload, Handle)                                   \
  CALL(getFunction, cuModuleGetFunction, Handle *, Handle, const char *)       \
  CALL(setFunctionAttribute, cuFuncSetAttribute, Handle, int, int)             \
  CALL(allocate, cuMemAlloc_v2, void **, size_t)                               \
  CALL(free, cuMemFree_v2, void *)                                             \
  CALL(allocatePinned, cuMemAllocHost_v2, void **, size_t)                     \
  CALL(freePinned, cuMemFreeHost, void *)                                      \
  CALL(getMemoryInfo, cuMemGetInfo_v2, size_t *, size_t *)                     \
  CALL(getPointerAttributes, cuPointerGetAttributes, unsigned, int *, void **, \
       const void *)                                                           \
  CALL(copy, cuMemcpyAsync, void *, const void *, size_t, Handle)              \
  CALL(fill, cuMemsetD8Async, void *, unsigned char, size_t, Handle)           \
  CALL(encodeTensorMap, cuTensorMapEncodeTiled, void *, int, uint32_t, void *, \
       const uint64_t *, const uint64_t *, const uint32_t *, const uint32_t *, \
       int, int, int, int)                                                     \
  CALL(createStream, cuStreamCreate, Handle *, unsigned)                       \
  CALL(destroyStream, cuStreamDestroy_v2, Handle)                              \
  CALL(synchronize, cuStreamSynchronize, Handle)                               \
  CALL(createEvent, cuEventCreate, Handle *, unsigned)                         \
  CALL(destroyEvent, cuEventDestroy_v2, Handle)                                \
  CALL(recordEvent, cuEventRecord, Handle, Handle)                             \
  CALL(awaitEvent, cuEventSynchronize, Handle)                                 \
  CALL(followEvent, cuStreamWaitEvent, Handle, Handle, unsigned)               \
  CALL(isCapturing, cuStreamIsCapturing, Handle, int *)                        \
  CALL(beginCapture, cuStreamBeginCapture_v2, Handle, int)                     \
  CALL(endCapture, cuStreamEndCapture, Handle, Handle *)                       \
  CALL(launchKernel, cuLaunchKernelEx, const LaunchConfig *, Handle, void **,  \
       void **)                                                                \
  CALL(instantiateGraph, cuGraphInstantiateWithFlags, Handle *, Handle,        \
       unsigned long long)                                                     \
  CALL(destroyGraph, cuGraphDestroy, Handle)                                   \
  CALL(launchGraph, cuGraphLaunch, Handle, Handle)                             \
  CALL(destroyInstance, cuGraphExecDestroy, Handle)

/// A call's code, which the compiler does not let us drop, and its name.
struct [[nodiscard]] Outcome {
  Code code;
  const char *call;
};

template <typename... Parameters>
struct Call {
  const char *name;
  Code (*address)(Parameters...) = nullptr;
  Outcome operator()(Parameters... arguments) const {
    return {address(arguments...), name};
  }
};

struct Driver {
#define QPF_DECLARE(member, symbol, ...) Call<__VA_ARGS__> member = {#symbol};
  QPF_CUDA_CALLS(QPF_DECLARE)
#undef QPF_DECLARE

  /// 12030 for CUDA 12.3.
  int version = 0;

  /// Opens and initializes `libcuda.so.1`, or $QUANT_PEFT_CUDA_DRIVER. It then
  /// stays loaded.
  static Result<Driver> open();

  /// A failure names the call and the error, and then gives `advice`.
  Status check(Outcome outcome, std::string_view advice = "") const;
  /// For cleaning up, where no caller is left to tell.
  void warnOnFailure(Outcome outcome) const;
};

} // namespace qpf::runtime::cuda

#endif // QUANT_PEFT_RUNTIME_CUDA_DRIVER_H
