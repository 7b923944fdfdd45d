//===- MlirWrappers.cpp - What mlir-runner calls for the gpu dialect ------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "../../runtime/Cuda/Driver.h"

#include <cstdio>
#include <cstdlib>

using qpf::runtime::cuda::Code;
using qpf::runtime::cuda::Handle;
using qpf::runtime::cuda::LaunchConfig;

extern "C" {
#define DECLARE(member, symbol, ...)                                           \
  [[gnu::visibility("default")]] Code symbol(__VA_ARGS__);
QPF_CUDA_CALLS(DECLARE)
}

static void check(Code code) {
  if (!code)
    return;
  std::fprintf(stderr, "emulator: a call failed with %d\n", code);
  std::abort();
}

#pragma GCC visibility push(default)
extern "C" {
Handle mgpuModuleLoadJIT(const void *ptx, int) {
  Handle module = nullptr;
  check(cuCtxPushCurrent_v2(nullptr));
  check(cuModuleLoadDataEx(&module, ptx, 0, nullptr, nullptr));
  return module;
}
void mgpuModuleUnload(Handle module) { check(cuModuleUnload(module)); }
Handle mgpuModuleGetFunction(Handle module, const char *name) {
  Handle function = nullptr;
  check(cuModuleGetFunction(&function, module, name));
  return function;
}

// Work is done at once, so one stream serves all.
Handle mgpuStreamCreate() { return nullptr; }
void mgpuStreamSynchronize(Handle) {}
void mgpuStreamDestroy(Handle) {}

void *mgpuMemAlloc(size_t size, Handle, bool) {
  void *memory = nullptr;
  if (size)
    check(cuMemAlloc_v2(&memory, size));
  return memory;
}
void mgpuMemFree(void *memory, Handle) {
  if (memory)
    check(cuMemFree_v2(memory));
}
void mgpuMemcpy(void *target, const void *source, size_t size, Handle) {
  if (size)
    check(cuMemcpyAsync(target, source, size, nullptr));
}
/// Only for words of four equal bytes.
void mgpuMemset32(void *target, unsigned value, size_t count, Handle) {
  check(cuMemsetD8Async(target, value & 255, count * sizeof(value), nullptr));
}

void mgpuLaunchKernel(Handle function, unsigned gridX, unsigned gridY,
                      unsigned gridZ, unsigned blockX, unsigned blockY,
                      unsigned blockZ, int sharedBytes, Handle,
                      void **arguments, void **, size_t) {
  check(cuFuncSetAttribute(function, qpf::runtime::cuda::MaxDynamicSharedBytes,
                           sharedBytes));
  LaunchConfig config = {{gridX, gridY, gridZ},
                         {blockX, blockY, blockZ},
                         static_cast<unsigned>(sharedBytes),
                         nullptr,
                         nullptr,
                         0};
  check(cuLaunchKernelEx(&config, function, arguments, nullptr));
}
}
#pragma GCC visibility pop
