//===- CheckDeclarations.cpp - Our driver API against NVIDIA's ------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// The runtime and the emulator share their declarations, so only the real
// header can show a mistake in them. This file has nothing to run.
//
//===----------------------------------------------------------------------===//

#include "../../runtime/Cuda/Driver.h"

#include <cstddef>
#include <cuda.h>

using namespace qpf::runtime::cuda;

template <typename... Ours, typename... Theirs>
static constexpr bool haveEqualSizes(Code (*)(Ours...),
                                     CUresult (*)(Theirs...)) {
  return ((sizeof(Ours) == sizeof(Theirs)) && ...);
}

// The header renames a call that has a newer version, such as cuMemAlloc.
#define SPELL(name) #name
#define CHECK(member, symbol, ...)                                             \
  static_assert(                                                               \
      haveEqualSizes(decltype(Call<__VA_ARGS__>::address)(), &::symbol));      \
  static_assert(Driver().member.name == std::string_view(SPELL(symbol)));
QPF_CUDA_CALLS(CHECK)

static_assert(sizeof(LaunchAttribute) == sizeof(CUlaunchAttribute));
static_assert(offsetof(LaunchAttribute, value) ==
              offsetof(CUlaunchAttribute, value));
static_assert(sizeof(LaunchConfig) == sizeof(CUlaunchConfig));
static_assert(offsetof(LaunchConfig, block) ==
              offsetof(CUlaunchConfig, blockDimX));
static_assert(offsetof(LaunchConfig, sharedBytes) ==
              offsetof(CUlaunchConfig, sharedMemBytes));
static_assert(offsetof(LaunchConfig, stream) ==
              offsetof(CUlaunchConfig, hStream));
static_assert(offsetof(LaunchConfig, attributes) ==
              offsetof(CUlaunchConfig, attrs));

static_assert(int{OutOfMemory} == CUDA_ERROR_OUT_OF_MEMORY);
static_assert(int{ComputeCapabilityMajor} ==
              CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
static_assert(int{ComputeCapabilityMinor} ==
              CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
static_assert(int{MaxDynamicSharedBytes} ==
              CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
static_assert(int{SharedMemoryPercent} ==
              CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT);
static_assert(int{PointerMemoryType} == CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
static_assert(int{PointerDeviceOrdinal} == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
static_assert(int{DeviceMemoryType} == CU_MEMORYTYPE_DEVICE);
static_assert(int{JitErrorLog} == CU_JIT_ERROR_LOG_BUFFER);
static_assert(int{JitErrorLogSize} == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES);
static_assert(int{NonBlockingStream} == CU_STREAM_NON_BLOCKING);
static_assert(int{EventWithoutTiming} == CU_EVENT_DISABLE_TIMING);
static_assert(int{RelaxedCapture} == CU_STREAM_CAPTURE_MODE_RELAXED);
static_assert(int{ProgrammaticStreamSerialization} ==
              CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
static_assert(int{TensorOfUint16} == CU_TENSOR_MAP_DATA_TYPE_UINT16);
static_assert(int{NoInterleave} == CU_TENSOR_MAP_INTERLEAVE_NONE);
static_assert(int{Swizzle128} == CU_TENSOR_MAP_SWIZZLE_128B);
static_assert(int{Promotion128} == CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
static_assert(int{FillWithZeros} == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
