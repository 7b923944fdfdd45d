//===- Memory.cpp - Loads, stores, copies and mbarriers -------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Machine.h"

#include <algorithm>
#include <cstring>

#include <utility>

using namespace emulator;

/// An address has the number of its allocation above its offset. Generic
/// addresses of other memories have a tag instead.
static constexpr unsigned offsetBits = 36;
static constexpr uint64_t deviceTag = uint64_t(1) << 62,
                          localTag = uint64_t(1) << 61,
                          sharedTag = uint64_t(1) << 60;
static std::vector<std::vector<uint8_t>> allocations;

uint64_t memory::allocate(size_t size) {
  allocations.emplace_back(size, poison);
  return deviceTag | (allocations.size() - 1) << offsetBits;
}

bool memory::release(uint64_t address) {
  uint64_t number = (address ^ deviceTag) >> offsetBits;
  return number < allocations.size() &&
         !std::exchange(allocations[number], {}).empty();
}

size_t memory::countAllocatedBytes() {
  size_t total = 0;
  for (const std::vector<uint8_t> &allocation : allocations)
    total += allocation.size();
  return total;
}

static uint8_t *checkBounds(std::span<uint8_t> bytes, uint64_t offset,
                            size_t size) {
  if (offset > bytes.size() || size > bytes.size() - offset)
    throw Fault("an access of " + std::to_string(size) + " bytes at " +
                std::to_string(static_cast<int64_t>(offset)) + " of " +
                std::to_string(bytes.size()));
  return bytes.data() + offset;
}

uint8_t *memory::resolve(uint64_t address, size_t size) {
  uint64_t number = (address ^ deviceTag) >> offsetBits;
  if (number >= allocations.size())
    throw Fault("an address outside device memory");
  return checkBounds(allocations[number], address % (uint64_t(1) << offsetBits),
                     size);
}

uint8_t *emulator::access(Thread &thread, char space, uint64_t address,
                          size_t size, size_t alignment) {
  if (address % alignment)
    throw Fault("a misaligned address");
  if (!space && !memory::isOnDevice(address)) {
    space = address & localTag ? 'l' : 's';
    address ^= space == 'l' ? localTag : sharedTag;
  }
  if (space == 's')
    return checkBounds(thread.block->shared, address - sharedBase, size);
  if (space == 'l' || space == 'p')
    return checkBounds(space == 'l' ? thread.local : thread.block->parameters,
                       address, size);
  if (!thread.hasWaitedForLaunch)
    throw Fault("an access to global memory before griddepcontrol.wait");
  return memory::resolve(address, size);
}

static char findSpace(const Statement &statement) {
  for (const std::string &word : statement.words)
    for (const char *space : {"global", "const", "shared", "local", "param"})
      if (word.starts_with(space))
        return word.front();
  return 0;
}

static Instruction decodeTransfer(const Statement &statement, bool isLoad) {
  Type type = findTypes(statement).front();
  size_t size = type.bits * type.count / 8;
  std::vector<Operand> values = statement.operands[isLoad ? 0 : 1];
  return {[=, space = findSpace(statement),
           address = statement.operands[isLoad][0]](Thread &thread) {
    uint8_t *bytes = access(thread, space, thread.get(address),
                            size * values.size(), size * values.size());
    for (Operand operand : values) {
      uint64_t value = isLoad ? 0 : thread.get(operand);
      std::memcpy(isLoad ? static_cast<void *>(&value) : bytes,
                  isLoad ? static_cast<void *>(bytes) : &value, size);
      if (isLoad)
        thread.set(operand, type.kind == 's' ? type.extend(value) : value);
      bytes += size;
    }
  }};
}

static Instruction decodeAtomic(const Statement &statement) {
  Type type = findTypes(statement).front();
  uint64_t (*combine)(uint64_t, uint64_t) = nullptr;
  if (statement.has("add"))
    combine = [](uint64_t old, uint64_t value) { return old + value; };
  else if (statement.has("or"))
    combine = [](uint64_t old, uint64_t value) { return old | value; };
  else if (statement.has("exch"))
    combine = [](uint64_t, uint64_t value) { return value; };
  else if (statement.has("min"))
    combine = [](uint64_t old, uint64_t value) { return std::min(old, value); };
  else if (statement.has("max"))
    combine = [](uint64_t old, uint64_t value) { return std::max(old, value); };
  if (!combine || type.kind != 'u' || statement.operands.size() != 3)
    return {};
  return {[=, space = findSpace(statement),
           operands = statement.operands](Thread &thread) {
    uint8_t *bytes = access(thread, space, thread.get(operands[1][0]),
                            type.bits / 8, type.bits / 8);
    uint64_t old = 0;
    std::memcpy(&old, bytes, type.bits / 8);
    uint64_t updated = combine(old, type.extend(thread.get(operands[2][0])));
    std::memcpy(bytes, &updated, type.bits / 8);
    thread.set(operands[0][0], old);
  }};
}

//===----------------------------------------------------------------------===//
// Asynchronous copies
//===----------------------------------------------------------------------===//

/// The target is spoilt at once, in case someone still reads it.
static Copy startCopy(Thread &thread, uint64_t target, uint64_t source,
                      size_t size, size_t sourceSize) {
  constexpr size_t alignment = 16;
  if (size % alignment || size == 0)
    throw Fault("a copy that is no multiple of 16 bytes");
  Copy copy{access(thread, 's', target, size, alignment),
            std::vector<uint8_t>(size)};
  std::copy_n(access(thread, 'g', source, sourceSize, alignment), sourceSize,
              copy.bytes.begin());
  std::fill_n(copy.target, size, poison);
  return copy;
}

static int64_t land(std::vector<Copy> &copies) {
  int64_t bytes = 0;
  for (const Copy &copy : std::exchange(copies, {}))
    bytes += std::ranges::copy(copy.bytes, copy.target).out - copy.target;
  return bytes;
}

static MemoryBarrier &findBarrier(Thread &thread, Operand address) {
  auto found = thread.block->barriers.find(thread.get(address));
  if (found == thread.block->barriers.end())
    throw Fault("an mbarrier that is not initialized");
  return found->second;
}

static Instruction decodeCopy(const Statement &statement) {
  auto at = [operands = statement.operands](size_t index) {
    return operands[std::min(index, operands.size() - 1)][0];
  };
  if (statement.has("commit_group"))
    return {[](Thread &thread) { thread.copies.emplace_back(); }};
  if (statement.has("wait_group"))
    return {[=](Thread &thread) {
      for (; thread.copies.size() - 1 > at(0).offset; thread.copies.pop_front())
        land(thread.copies.front());
    }};
  return {[=, isBulk = statement.has("bulk")](Thread &thread) {
    auto size = static_cast<uint32_t>(thread.get(at(2)));
    Copy copy =
        startCopy(thread, thread.get(at(0)), thread.get(at(1)), size,
                  isBulk ? size : static_cast<uint32_t>(thread.get(at(3))));
    (isBulk ? findBarrier(thread, at(3)).copies : thread.copies.back())
        .push_back(std::move(copy));
  }};
}

static Instruction decodeBarrier(const Statement &statement) {
  auto at = [operands = statement.operands](size_t index) {
    return operands[index][0];
  };
  const std::string &kind = statement.words[1];
  if (kind == "init")
    return {[=](Thread &thread) {
      access(thread, 's', thread.get(at(0)), 8, 8);
      auto count = static_cast<uint32_t>(thread.get(at(1)));
      thread.block->barriers[thread.get(at(0))] = {count, count, 0, false, {}};
    }};
  if (kind == "expect_tx")
    return {[=](Thread &thread) {
      findBarrier(thread, at(0)).expectedBytes +=
          static_cast<uint32_t>(thread.get(at(1)));
    }};
  if (kind == "arrive" && !statement.has("expect_tx"))
    return {[=, hasCount = statement.operands.size() > 2](Thread &thread) {
      int64_t &pending = findBarrier(thread, at(1)).pending;
      pending -= hasCount ? static_cast<uint32_t>(thread.get(at(2))) : 1;
      if (pending < 0)
        throw Fault("an arrival at a phase that nobody has waited for");
    }};
  if (kind != "try_wait" || !statement.has("parity"))
    return {};
  return {[=](Thread &thread) {
    MemoryBarrier &barrier = findBarrier(thread, at(1));
    if (barrier.pending == 0)
      barrier.expectedBytes -= land(barrier.copies);
    if (barrier.pending == 0 && barrier.expectedBytes == 0) {
      barrier.pending = barrier.count;
      barrier.parity = !barrier.parity;
    }
    if (barrier.parity == (thread.get(at(2)) & 1))
      thread.state = Thread::State::Polling;
    else
      thread.set(at(0), 1);
  }};
}

Instruction emulator::decodeMemory(const Statement &statement) {
  const std::string &name = statement.words.front();
  if (name == "ld" || name == "st")
    return decodeTransfer(statement, name == "ld");
  if (name == "atom")
    return decodeAtomic(statement);
  if (name == "cp")
    return decodeCopy(statement);
  if (name == "mbarrier")
    return decodeBarrier(statement);
  if (name == "cvta")
    return {[operands = statement.operands,
             tag = statement.has("local")    ? localTag
                   : statement.has("shared") ? sharedTag
                                             : 0](Thread &thread) {
      thread.set(operands[0][0], thread.get(operands[1][0]) ^ tag);
    }};
  if (name == "griddepcontrol" && statement.has("wait"))
    return {[](Thread &thread) { thread.hasWaitedForLaunch = true; }};
  // With one thread at a time, these have nothing to do.
  if (name == "membar" || name == "fence" || name == "prefetch" ||
      name == "griddepcontrol")
    return {[](Thread &) {}};
  return {};
}
