//===- Memory.cpp - Loads, stores, copies and mbarriers -------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Machine.h"

#include <algorithm>
#include <cstring>

#include <set>
#include <utility>

using namespace emulator;

/// An address has the number of its allocation above its offset. Generic
/// addresses of other memories have a tag instead.
static constexpr unsigned offsetBits = 36;
static constexpr uint64_t deviceTag = uint64_t(1) << 62,
                          localTag = uint64_t(1) << 61,
                          sharedTag = uint64_t(1) << 60;
/// An address in another block's shared memory has 1 plus its rank here.
static constexpr unsigned rankShift = 24;
static std::vector<std::vector<uint8_t>> allocations;
/// Those that launches which may still run have written to.
static std::set<uint64_t> unsettled;

void memory::settle() { unsettled.clear(); }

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
                          size_t size, size_t alignment, bool writes) {
  if (address % alignment)
    throw Fault("a misaligned address");
  if (!space && !memory::isOnDevice(address)) {
    space = address & localTag ? 'l' : 's';
    address ^= space == 'l' ? localTag : sharedTag;
  }
  if (space == 's') {
    uint64_t rank = address >> rankShift & 0xff;
    Block &block =
        rank ? thread.block->cluster->blocks.at(rank - 1) : *thread.block;
    if (block.liveThreads == 0)
      throw Fault("an access to a block that has ended");
    return checkBounds(block.shared, (address ^ rank << rankShift) - sharedBase,
                       size);
  }
  if (space == 'l' || space == 'p')
    return checkBounds(space == 'l' ? thread.local
                                    : thread.block->cluster->parameters,
                       address, size);
  if (writes)
    unsettled.insert(address >> offsetBits);
  if (!thread.hasWaitedForLaunch && unsettled.contains(address >> offsetBits))
    throw Fault("an access to changing memory before griddepcontrol.wait");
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
    uint8_t *bytes =
        access(thread, space, thread.get(address), size * values.size(),
               size * values.size(), !isLoad);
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
                            type.bits / 8, type.bits / 8, /*writes=*/true);
    uint64_t old = 0;
    std::memcpy(&old, bytes, type.bits / 8);
    uint64_t updated = combine(old, type.extend(thread.get(operands[2][0])));
    std::memcpy(bytes, &updated, type.bits / 8);
    thread.set(operands[0][0], old);
  }};
}

Instruction emulator::decodeMemory(const Statement &statement) {
  const std::string &name = statement.words.front();
  if (name == "ld" || name == "st")
    return decodeTransfer(statement, name == "ld");
  if (name == "atom")
    return decodeAtomic(statement);
  if (name == "mapa")
    return {[operands = statement.operands](Thread &thread) {
      thread.set(operands[0][0], thread.get(operands[1][0]) |
                                     (thread.get(operands[2][0]) % 256 + 1)
                                         << rankShift);
    }};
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
      name == "griddepcontrol" || name == "setmaxnreg" ||
      name == "createpolicy")
    return {[](Thread &) {}};
  return {};
}
