//===- Format.h - Where compiler and runtime meet ---------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// The layout of a .qpf file and the calling convention of the code in it. A
// change to either needs a new formatVersion, and the runtime must go on
// reading the released ones, of which 5 is the first. See docs/runtime.md.
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_RUNTIME_FORMAT_H
#define QUANT_PEFT_RUNTIME_FORMAT_H

#include <array>
#include <cstdint>
#include <string_view>

namespace qpf::format {

inline constexpr std::array<char, 8> magic = {'\x89', 'Q',  'P',    'F',
                                              '\r',   '\n', '\x1a', '\n'};
inline constexpr uint64_t formatVersion = 5;

/// The weights section starts on a page boundary.
inline constexpr uint64_t sectionAlignment = 4096;
/// Each weight, and each buffer in the arena, starts on a cache line.
inline constexpr uint64_t bufferAlignment = 64;

struct Section {
  uint64_t offset;
  uint64_t size;
  /// XXH3-64 of the bytes.
  uint64_t checksum;
};

/// The start of the file, little-endian. The sections follow in this order.
struct Header {
  std::array<char, 8> magic;
  uint64_t version;
  /// JSON: the target, the CPU features needed, and each function's signature.
  Section manifest;
  /// An ELF shared object with the plans, and with the kernels as functions or,
  /// for a GPU, as data.
  Section code;
  Section weights;
};

struct Frame;

/// Does the work items in [begin, end), which are independent of all others.
using Kernel = void (*)(const void *arguments, int64_t begin, int64_t end);

/// A grid of threads for the GPU to run. Generated code writes it as words.
struct DeviceLaunch {
  const char *kernel;
  /// Without blocks there is nothing to do.
  int64_t blocks, threads, sharedBytes;
  /// Scratch memory, which keeps its contents from one launch to the next.
  int64_t workspaceBytes;
  /// A kernel takes the DeviceStatus, the workspace, the number of the launch
  /// within the call, and then these words.
  const uint64_t *arguments;
  int64_t numArguments;
};

/// A dense tensor of 16-bit elements, and the boxes in which Hopper's bulk
/// copies take it to shared memory. The innermost axis is first, and its box is
/// 128 bytes, which are swizzled. What lies outside the tensor reads as zero.
struct DeviceTensor {
  void *data;
  std::array<int64_t, 3> extents, box;
};

/// The driver's description of a DeviceTensor.
struct TensorMap {
  alignas(64) std::array<uint64_t, 16> words;
};

/// What the kernels of one context share in device memory.
struct DeviceStatus {
  /// 0, or the complement of `launch << 32 | check` for the first check that
  /// failed, counted from 1 in its kernel. Later launches then do nothing.
  uint64_t failure;
  /// For blocks to count how many of them are done. 0 between launches.
  std::array<uint32_t, 1022> arrivals;
};

/// The state of one call. Generated code reads it as an array of pointers.
struct Frame {
  /// Runs `kernel` over [0, items), on several threads if there are more than
  /// `grain` items, and returns when all are done.
  void (*launch)(const Frame *frame, Kernel kernel, const void *arguments,
                 int64_t items, int64_t grain);
  const void *weights;
  void *arena;
  /// The inputs, then the results.
  void *const *bindings;
  /// The dynamic extents of the inputs, in order.
  const int64_t *extents;
  void *threadPool;
  /// A kernel may split its work by this, but its result never depends on it.
  int64_t threads;
  /// Starts at 0. A call whose data break the function's requirement `i` ends
  /// early, and leaves `1 + i` here.
  int64_t *failure;

  /// For a GPU, all buffers are device memory, and the plan only lists its
  /// work.
  void (*launchOnDevice)(const Frame *frame, const DeviceLaunch *launch);

  /// Says that the checks of the kernel that was just launched follow so many
  /// of the function's requirements.
  void (*placeChecks)(const Frame *frame, int64_t numEarlier);
  void *workList;

  /// launchOnDevice() for a kernel that takes a TensorMap after all words.
  void (*launchWithTensor)(const Frame *frame, const DeviceLaunch *launch,
                           const DeviceTensor *tensor);

  /// For the tiled target: that of each of the `threads`, which starts on a
  /// page and has the size in the manifest.
  void *const *localMemories;

  /// For a GPU: waits for the launches so far, and returns the boolean at
  /// `flag`. After a failure it returns 0, which ends every loop.
  int64_t (*readFlag)(const Frame *frame, const void *flag);
  /// For a CPU: before each launch, a plan with loops or branches leaves that
  /// launch's number in the manifest here.
  int64_t *launchNumber;
};

/// Stores the dynamic extents of the results and returns the bytes of arena
/// needed, or `-1 - i` if the inputs break the function's requirement `i`.
using SizesFunction = int64_t (*)(const int64_t *inputExtents,
                                  int64_t *resultExtents);
using RunFunction = void (*)(const Frame *frame);

/// The symbols of the manifest's function `i` are these, followed by `i`.
inline constexpr const char *sizesSymbolPrefix = "qpf.sizes.";
inline constexpr const char *runSymbolPrefix = "qpf.run.";

/// The GPU kernels as text that ends in a zero, and perhaps as machine code.
inline constexpr const char *ptxSymbol = "qpf.ptx";
inline constexpr const char *cubinSymbol = "qpf.cubin";

/// The GPUs that the compiler knows, the oldest first.
inline constexpr std::array<std::string_view, 5> gpuNames = {
    "sm_80", "sm_86", "sm_89", "sm_90a", "sm_120"};

/// What the name of a GPU, such as "sm_90a", says.
struct GpuArchitecture {
  constexpr explicit GpuArchitecture(std::string_view name)
      : isExact(name.ends_with('a')) {
    for (char digit : name.substr(0, 8))
      if (digit >= '0' && digit <= '9')
        capability = capability * 10 + (digit - '0');
  }

  constexpr bool runsOn(int other) const {
    return isExact ? other == capability : other >= capability;
  }

  /// Whether each kernel waits for the one before by itself, so that it may be
  /// launched early.
  constexpr bool overlapsLaunches() const { return capability >= 90; }

  int capability = 0;
  /// Otherwise the code also runs on later GPUs.
  bool isExact;
};

/// In a file with external weights, the function that packs them.
inline constexpr const char *packFunctionName = "pack_weights";

/// The x86-64 extensions that generated code may use, in LLVM's spelling, and
/// where CPUID reports each.
struct CpuFeature {
  enum Register : uint8_t { Eax = 0, Ebx = 1, Ecx = 2 };
  const char *name;
  uint32_t leaf;
  Register reg;
  uint8_t bit;
  /// The register state that the operating system must save, as in XCR0.
  uint8_t savedState;
  uint32_t subleaf = 0;
};
inline constexpr CpuFeature x86Features[] = {
    {"avx512f", 7, CpuFeature::Ebx, 16, 0xe6},
    {"avx512dq", 7, CpuFeature::Ebx, 17, 0xe6},
    {"avx512bw", 7, CpuFeature::Ebx, 30, 0xe6},
    {"avx512vl", 7, CpuFeature::Ebx, 31, 0xe6},
    {"avx512vnni", 7, CpuFeature::Ecx, 11, 0xe6},
    {"avxvnni", 7, CpuFeature::Eax, 4, 0x06, 1},
    {"avx2", 7, CpuFeature::Ebx, 5, 0x06},
    {"avx", 1, CpuFeature::Ecx, 28, 0x06},
    {"fma", 1, CpuFeature::Ecx, 12, 0x06},
    {"f16c", 1, CpuFeature::Ecx, 29, 0x06},
    {"bmi", 7, CpuFeature::Ebx, 3, 0},
    {"bmi2", 7, CpuFeature::Ebx, 8, 0},
    {"popcnt", 1, CpuFeature::Ecx, 23, 0},
    {"sse4.2", 1, CpuFeature::Ecx, 20, 0},
    {"sse4.1", 1, CpuFeature::Ecx, 19, 0},
    {"ssse3", 1, CpuFeature::Ecx, 9, 0},
    {"sse3", 1, CpuFeature::Ecx, 0, 0},
};

/// The same for AArch64, with the bit in Linux's AT_HWCAP, or from 64 on in
/// AT_HWCAP2.
struct ArmFeature {
  const char *name;
  uint8_t bit;
};
inline constexpr ArmFeature armFeatures[] = {{"dotprod", 20},
                                             {"i8mm", 64 + 13}};

} // namespace qpf::format

#endif // QUANT_PEFT_RUNTIME_FORMAT_H
