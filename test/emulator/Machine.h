//===- Machine.h - Threads, blocks and memory -------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// A thread is a fiber without a stack: registers and a place in its kernel. It
// runs until it must wait for others.
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_TEST_EMULATOR_MACHINE_H
#define QUANT_PEFT_TEST_EMULATOR_MACHINE_H

#include "Ptx.h"

#include <array>
#include <deque>
#include <functional>
#include <optional>
#include <span>

namespace emulator {

inline constexpr size_t warpSize = 32;
/// Fills memory that holds nothing yet. As any float, it is NaN.
inline constexpr uint8_t poison = 0xff;

/// Global memory. Its addresses mean nothing to the host, and each access is
/// checked against its allocation.
namespace memory {
uint64_t allocate(size_t size);
bool release(uint64_t address);
size_t countAllocatedBytes();
inline bool isOnDevice(uint64_t address) { return address >> 62 == 1; }
uint8_t *resolve(uint64_t address, size_t size);
/// Says that all launches so far have ended.
void settle();
} // namespace memory

/// An asynchronous copy, which lands as late as the kernel allows.
struct Copy {
  uint8_t *target;
  std::vector<uint8_t> bytes;
};

struct MemoryBarrier {
  int64_t count = 0, pending = 0, expectedBytes = 0;
  bool parity = false;
  std::vector<Copy> copies;
};

/// What the emulated driver puts in a tensor map.
struct TensorMap {
  uint64_t address;
  std::array<uint64_t, 3> extents, strides, box;
};

/// A barrier that threads reach at different statements.
struct CountingBarrier {
  size_t arrived = 0;
  uint64_t phase = 0;
};

struct Cluster;

struct Block {
  Cluster *cluster;
  size_t liveThreads;
  std::vector<uint8_t> shared;
  std::map<uint64_t, MemoryBarrier> barriers = {};
  std::array<CountingBarrier, 16> namedBarriers = {};
};

struct Cluster {
  std::span<uint8_t> parameters;
  std::vector<Block> blocks = {};
  CountingBarrier barrier = {};
};

struct Thread {
  uint64_t *registers;
  Block *block;
  size_t next = 0;
  enum class State : uint8_t {
    Running,
    Meeting,
    Polling,
    Done
  } state = State::Running;
  /// Until then, the launch before may still be writing global memory.
  bool hasWaitedForLaunch = true;
  /// Of the CountingBarrier at which it waits.
  std::optional<uint64_t> awaitedPhase = {};
  std::vector<uint8_t> local = {};
  /// The committed groups, and then the open one.
  std::deque<std::vector<Copy>> copies = {};

  uint64_t get(Operand operand) const {
    return registers[operand.reg] + operand.offset;
  }
  void set(Operand operand, uint64_t value) const {
    registers[operand.reg] = value;
  }
};

/// A statement, ready to run: in one thread, or in `scope` neighbours together.
struct Instruction {
  std::function<void(Thread &)> run = {};
  std::function<void(std::span<Thread>)> runTogether = {};
  size_t scope = 0;
};
inline constexpr size_t wholeBlock = 1024;

/// Each returns an empty instruction for a statement that is not its kind.
Instruction decodeArithmetic(const Statement &statement);
Instruction decodeMemory(const Statement &statement);
Instruction decodeAsynchronous(const Statement &statement);
Instruction decodeCollective(const Statement &statement);

/// A type such as `s32` or `bf16x2`. Registers may hold anything above its
/// bits.
struct Type {
  /// 'u' (also for bits and predicates), 's', 'f', or 'b' for bf16.
  char kind;
  unsigned bits, count = 1;

  bool isFloat() const { return kind == 'f' || kind == 'b'; }
  uint64_t mask() const { return ~uint64_t(0) >> (64 - bits); }
  /// With the sign, or with zeros.
  uint64_t extend(uint64_t value) const {
    return kind == 's'
               ? static_cast<int64_t>(value << (64 - bits)) >> (64 - bits)
               : value & mask();
  }
  double toReal(uint64_t value) const;
  /// In the current rounding mode.
  uint64_t fromReal(double value) const;
};
std::vector<Type> findTypes(const Statement &statement);

/// The bytes at `address` in the space that starts with the letter `space`, or
/// with 0 at a generic address. Fails unless they exist and are aligned.
uint8_t *access(Thread &thread, char space, uint64_t address, size_t size,
                size_t alignment, bool writes = false);

struct Launch {
  unsigned blocks, threads, sharedBytes;
  std::vector<uint8_t> parameters;
  bool overlapsPrevious;
};

class Executable {
public:
  explicit Executable(const Kernel &kernel);
  void run(Launch launch) const;

  const Kernel &kernel;

private:
  bool advance(Thread &thread) const;
  bool meet(std::span<Thread> threads, size_t first) const;
  bool advanceBlock(std::span<Thread> threads, bool backwards) const;
  void runCluster(std::span<Thread> threads, bool backwards) const;

  std::vector<Instruction> instructions;
};

} // namespace emulator

#endif // QUANT_PEFT_TEST_EMULATOR_MACHINE_H
