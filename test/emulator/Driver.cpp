//===- Driver.cpp - A stand-in for libcuda --------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// For tests alone: it interprets PTX on the host. The environment sets it up:
//
//   QUANT_PEFT_EMULATED_CHIP     the compute capability, by default 90
//   QUANT_PEFT_EMULATED_MEMORY   the bytes of device memory
//   QUANT_PEFT_EMULATED_OWNER    the GPU that device memory seems to be on
//   QUANT_PEFT_EMULATED_FAILURE  NAME=CODE makes that call return that code
//   QUANT_PEFT_EMULATED_TRACE    if set, each call and each kernel is printed
//
//===----------------------------------------------------------------------===//

#include "Machine.h"

#include "../../runtime/Cuda/Driver.h"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <memory>
#include <mutex>
#include <set>
#include <system_error>
#include <utility>

using namespace emulator;
using qpf::runtime::cuda::Code;
using qpf::runtime::cuda::Handle;
using qpf::runtime::cuda::LaunchConfig;
namespace cuda = qpf::runtime::cuda;

namespace {
enum : Code {
  InvalidValue = 1,
  InvalidContext = 201,
  NoBinaryForGpu = 209,
  InvalidPtx = 218,
  NotFound = 500,
  LaunchFailed = 719
};

struct Function {
  Executable executable;
  /// What it may ask for on every chip that its code runs on, and what it has.
  int sharedLimit;
  unsigned maxSharedBytes = 48 << 10;
};

struct Module {
  Program program;
  std::map<std::string, Function> functions = {};
};

using Graph = std::vector<std::function<void()>>;

/// The work that a non-blocking stream puts off until something waits for it.
using Backlog = std::shared_ptr<Graph>;

struct Stream {
  Backlog backlog;
  /// Set while it captures.
  std::unique_ptr<Graph> captured;
};
} // namespace

static thread_local int contextDepth = 0;

static int64_t getSetting(const char *name, int64_t usual) {
  const char *text = std::getenv(name);
  return text ? std::strtoll(text, nullptr, 10) : usual;
}

static int getChip() {
  return static_cast<int>(getSetting("QUANT_PEFT_EMULATED_CHIP", 90));
}
static size_t getMemorySize() {
  return getSetting("QUANT_PEFT_EMULATED_MEMORY", int64_t(16) << 30);
}
static uint64_t toAddress(const void *pointer) {
  return reinterpret_cast<uint64_t>(pointer);
}

static void trace(const std::string &line) {
  if (std::getenv("QUANT_PEFT_EMULATED_TRACE"))
    std::fprintf(stderr, "emulator: %s\n", line.c_str());
}

/// What every call goes through. `body` fails by throwing.
template <typename Body>
static Code serve(std::string_view name, bool needsContext, Body body) {
  static std::mutex lock;
  std::scoped_lock guard(lock);
  trace(std::string(name));
  const char *failure = std::getenv("QUANT_PEFT_EMULATED_FAILURE");
  if (failure && std::string_view(failure).starts_with(std::string(name) + "="))
    return static_cast<Code>(
        std::strtol(failure + name.size() + 1, nullptr, 10));
  if (needsContext && contextDepth == 0)
    return InvalidContext;
  try {
    body();
    return cuda::Success;
  } catch (const std::system_error &refusal) {
    return refusal.code().value();
  } catch (const std::exception &fault) {
    std::fprintf(stderr, "emulator: %s\n", fault.what());
    return name == "cuModuleLoadDataEx" || name == "cuModuleGetFunction"
               ? InvalidPtx
               : LaunchFailed;
  }
}

static void require(bool condition, Code code) {
  if (!condition)
    throw std::system_error(code, std::generic_category());
}

static void enqueue(Handle handle, const std::function<void()> &work) {
  auto *stream = static_cast<Stream *>(handle);
  if (stream && stream->captured)
    stream->captured->push_back(work);
  else if (stream && stream->backlog)
    stream->backlog->push_back(work);
  else
    work();
}

/// The starts of the host's pinned allocations.
static std::set<const void *> pinned;

static void catchUp(const Backlog &backlog) {
  if (backlog)
    for (const auto &work : std::exchange(*backlog, {}))
      work();
}

static Backlog getBacklog(Handle stream) {
  return stream ? static_cast<Stream *>(stream)->backlog : nullptr;
}

static uint8_t *resolveAny(const void *pointer, size_t size) {
  return memory::isOnDevice(toAddress(pointer))
             ? memory::resolve(toAddress(pointer), size)
             : static_cast<uint8_t *>(const_cast<void *>(pointer));
}

static Handle loadModule(const char *image) {
  // Machine code is refused, as on a GPU of another family.
  require(std::strncmp(image, "\177ELF", 4) != 0, NoBinaryForGpu);
  Program program = parse(image, [](const std::vector<uint8_t> &bytes) {
    uint64_t address = memory::allocate(bytes.size());
    std::ranges::copy(bytes, memory::resolve(address, bytes.size()));
    return address;
  });
  int needed = std::stoi(program.target.substr(std::strlen("sm_")));
  require(program.target.ends_with('a') ? getChip() == needed
                                        : getChip() >= needed,
          NoBinaryForGpu);
  return new Module{std::move(program)};
}

static void launchKernel(const LaunchConfig &config, const Function &function,
                         void **arguments) {
  const Kernel &kernel = function.executable.kernel;
  Launch launch{config.grid[0],
                config.block[0],
                config.sharedBytes,
                {},
                config.numAttributes > 0};
  require(launch.blocks > 0 && launch.blocks % kernel.clusterSize == 0 &&
              launch.threads > 0 && launch.threads <= kernel.maxThreads &&
              launch.sharedBytes <= function.maxSharedBytes,
          InvalidValue);
  launch.parameters.resize(kernel.countParameterBytes());
  for (auto [offset, size] : kernel.parameters)
    std::memcpy(&launch.parameters[offset], *arguments++, size);
  enqueue(config.stream, [launch, &function, &kernel] {
    trace("runs " + kernel.name + " in " + std::to_string(launch.blocks) +
          " blocks");
    try {
      function.executable.run(launch);
    } catch (const Fault &fault) {
      throw Fault(kernel.name + ": " + fault.what());
    }
  });
}

static void encodeTensorMap(void *encoded, const void *data,
                            const uint64_t *extents, const uint64_t *strides,
                            const uint32_t *box) {
  TensorMap map{toAddress(data),
                {extents[0], extents[1], extents[2]},
                {2, strides[0], strides[1]},
                {box[0], box[1], box[2]}};
  require((map.address | strides[0] | strides[1]) % 16 == 0 && box[0] == 64 &&
              std::ranges::min(map.extents) > 0 &&
              std::ranges::min(map.box) > 0 && std::ranges::max(map.box) <= 256,
          InvalidValue);
  std::memcpy(encoded, &map, sizeof(map));
}

#define ANYWHERE(...)                                                          \
  {                                                                            \
    return serve(__func__, false, [&] { __VA_ARGS__; });                       \
  }
#define IN_CONTEXT(...)                                                        \
  {                                                                            \
    return serve(__func__, true, [&] { __VA_ARGS__; });                        \
  }

// clang-format off
// NOLINTBEGIN(performance-no-int-to-ptr)
extern "C" {
#define DECLARE(member, symbol, ...) [[gnu::visibility("default")]] Code symbol(__VA_ARGS__);
QPF_CUDA_CALLS(DECLARE)

Code cuInit(unsigned) ANYWHERE(
    static std::once_flag announced;
    std::call_once(announced, [] { std::fputs("note: emulating a GPU on the host\n", stderr); }))
Code cuGetErrorName(Code code, const char **name) ANYWHERE(
    static const std::map<Code, const char *> names = {
        {cuda::OutOfMemory, "CUDA_ERROR_OUT_OF_MEMORY"}, {LaunchFailed, "CUDA_ERROR_LAUNCH_FAILED"}};
    require(names.contains(code), InvalidValue);
    *name = names.at(code))
Code cuDriverGetVersion(int *version) ANYWHERE(*version = 13000)
Code cuDeviceGet(int *device, int ordinal) ANYWHERE(*device = ordinal)
Code cuDeviceGetName(char *name, int size, int) ANYWHERE(std::snprintf(name, size, "emulator"))
Code cuDeviceGetAttribute(int *value, int attribute, int) ANYWHERE(
    *value = attribute == cuda::ComputeCapabilityMajor ? getChip() / 10 : getChip() % 10)
Code cuDevicePrimaryCtxRetain(Handle *context, int) ANYWHERE(*context = &contextDepth)

Code cuCtxPushCurrent_v2(Handle) ANYWHERE(++contextDepth)
Code cuCtxPopCurrent_v2(Handle *) IN_CONTEXT(--contextDepth)

Code cuModuleLoadDataEx(Handle *module, const void *image, unsigned, int *, void **) IN_CONTEXT(
    *module = loadModule(static_cast<const char *>(image)))
Code cuModuleUnload(Handle module) IN_CONTEXT(delete static_cast<Module *>(module))
Code cuModuleGetFunction(Handle *function, Handle handle, const char *name) IN_CONTEXT(
    auto &[program, functions] = *static_cast<Module *>(handle);
    require(program.kernels.contains(name), NotFound);
    if (!functions.contains(name))
      functions.emplace(name, Function{Executable(program.kernels.at(name)), (program.target == "sm_90a" ? 227 : 99) << 10});
    *function = &functions.at(name))
Code cuFuncSetAttribute(Handle function, int attribute, int bytes) IN_CONTEXT(
    if (attribute != cuda::MaxDynamicSharedBytes)
      return;
    require(bytes <= static_cast<Function *>(function)->sharedLimit, InvalidValue);
    static_cast<Function *>(function)->maxSharedBytes = bytes)

Code cuMemAlloc_v2(void **memory, size_t size) IN_CONTEXT(
    require(size > 0, InvalidValue);
    require(size <= getMemorySize() - memory::countAllocatedBytes(), cuda::OutOfMemory);
    *memory = reinterpret_cast<void *>(memory::allocate(size)))
Code cuMemFree_v2(void *memory) IN_CONTEXT(require(memory::release(toAddress(memory)), InvalidValue))
Code cuMemAllocHost_v2(void **memory, size_t size) IN_CONTEXT(pinned.insert(*memory = new char[size]))
Code cuMemFreeHost(void *memory) IN_CONTEXT(pinned.erase(memory); delete[] static_cast<char *>(memory))
Code cuMemGetInfo_v2(size_t *free, size_t *total) IN_CONTEXT(
    *total = getMemorySize();
    *free = *total - memory::countAllocatedBytes())
Code cuPointerGetAttributes(unsigned count, int *attributes, void **values, const void *pointer) ANYWHERE(
    bool isOnDevice = memory::isOnDevice(toAddress(pointer));
    for (unsigned i = 0; i < count; ++i)
      *static_cast<int *>(values[i]) = attributes[i] == cuda::PointerMemoryType
          ? isOnDevice ? cuda::DeviceMemoryType : int{pinned.contains(pointer)} : getSetting("QUANT_PEFT_EMULATED_OWNER", 0))
Code cuMemcpyAsync(void *target, const void *source, size_t size, Handle stream) IN_CONTEXT(
    enqueue(stream, [=] { std::memcpy(resolveAny(target, size), resolveAny(source, size), size); }))
Code cuMemsetD8Async(void *target, unsigned char value, size_t size, Handle stream) IN_CONTEXT(
    enqueue(stream, [=] { std::memset(memory::resolve(toAddress(target), size), value, size); }))
Code cuTensorMapEncodeTiled(void *map, int, uint32_t, void *data, const uint64_t *extents, const uint64_t *strides,
                            const uint32_t *box, const uint32_t *, int, int, int, int) IN_CONTEXT(
    encodeTensorMap(map, data, extents, strides, box))

Code cuStreamCreate(Handle *stream, unsigned flags) IN_CONTEXT(
    *stream = new Stream{flags == cuda::NonBlockingStream ? std::make_shared<Graph>() : nullptr, nullptr})
Code cuStreamDestroy_v2(Handle stream) IN_CONTEXT(delete static_cast<Stream *>(stream))
Code cuStreamSynchronize(Handle stream) IN_CONTEXT(
    require(!stream || !static_cast<Stream *>(stream)->captured, InvalidValue);
    catchUp(getBacklog(stream)))
Code cuEventCreate(Handle *event, unsigned) IN_CONTEXT(*event = new Backlog)
Code cuEventDestroy_v2(Handle event) IN_CONTEXT(delete static_cast<Backlog *>(event))
Code cuEventRecord(Handle event, Handle stream) IN_CONTEXT(*static_cast<Backlog *>(event) = getBacklog(stream))
Code cuEventSynchronize(Handle event) ANYWHERE(catchUp(*static_cast<Backlog *>(event)))
Code cuStreamWaitEvent(Handle stream, Handle event, unsigned) IN_CONTEXT(
    enqueue(stream, [earlier = *static_cast<Backlog *>(event)] { catchUp(earlier); }))
Code cuStreamIsCapturing(Handle stream, int *status) IN_CONTEXT(
    *status = stream && static_cast<Stream *>(stream)->captured)
Code cuStreamBeginCapture_v2(Handle stream, int) IN_CONTEXT(
    require(!std::exchange(static_cast<Stream *>(stream)->captured, std::make_unique<Graph>()), InvalidValue))
Code cuStreamEndCapture(Handle stream, Handle *graph) IN_CONTEXT(
    *graph = static_cast<Stream *>(stream)->captured.release())
Code cuLaunchKernelEx(const LaunchConfig *config, Handle function, void **arguments, void **) IN_CONTEXT(
    launchKernel(*config, *static_cast<Function *>(function), arguments))
Code cuGraphInstantiateWithFlags(Handle *instance, Handle graph, unsigned long long) IN_CONTEXT(
    *instance = new Graph(*static_cast<Graph *>(graph)))
Code cuGraphLaunch(Handle instance, Handle stream) IN_CONTEXT(
    for (const auto &work : *static_cast<Graph *>(instance))
      enqueue(stream, work))
Code cuGraphDestroy(Handle graph) IN_CONTEXT(delete static_cast<Graph *>(graph))
Code cuGraphExecDestroy(Handle instance) IN_CONTEXT(delete static_cast<Graph *>(instance))
}
// NOLINTEND(performance-no-int-to-ptr)
// clang-format on
