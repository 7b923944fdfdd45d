//===- Asynchronous.cpp - Copies and barriers that outlast a step ---------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Machine.h"

#include <algorithm>
#include <cstring>
#include <utility>

using namespace emulator;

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

/// Of 16-bit elements, with the 128-byte swizzle.
static void startBoxCopy(const std::vector<std::vector<Operand>> &operands,
                         Thread &thread) {
  constexpr size_t rowBytes = 128, patternBytes = 1024;
  TensorMap map;
  std::memcpy(&map,
              access(thread, 'p', thread.get(operands[1][0]), sizeof(map), 64),
              sizeof(map));
  size_t size = rowBytes * map.box[1] * map.box[2];
  Copy copy{access(thread, 's', thread.get(operands[0][0]), size, patternBytes),
            std::vector<uint8_t>(size)};
  for (size_t offset = 0; offset < size; offset += 2) {
    uint64_t address = map.address, rest = offset / 2;
    bool isInside = true;
    for (size_t axis = 0; axis < map.box.size(); rest /= map.box[axis++]) {
      uint64_t index =
          static_cast<uint32_t>(thread.get(operands[1][1 + axis])) +
          rest % map.box[axis];
      isInside &= index < map.extents[axis];
      address += index * map.strides[axis];
    }
    if (isInside)
      std::copy_n(access(thread, 'g', address, 2, 2), 2,
                  &copy.bytes[offset ^ (offset >> 7 & 7) << 4]);
  }
  std::fill_n(copy.target, size, poison);
  findBarrier(thread, operands[2][0]).copies.push_back(std::move(copy));
}

static Instruction decodeCopy(const Statement &statement) {
  auto at = [operands = statement.operands](size_t index) {
    return operands[std::min(index, operands.size() - 1)][0];
  };
  if (statement.has("tensor"))
    return {std::bind_front(startBoxCopy, statement.operands)};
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
  if (kind == "arrive")
    return {[=, expects = statement.has("expect_tx"),
             hasNumber = statement.operands.size() > 2](Thread &thread) {
      MemoryBarrier &barrier = findBarrier(thread, at(1));
      uint32_t number = hasNumber ? thread.get(at(2)) : 1;
      barrier.expectedBytes += expects ? number : 0;
      barrier.pending -= expects ? 1 : number;
      if (barrier.pending < 0)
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

static void arrive(Thread &thread, CountingBarrier &barrier, size_t expected,
                   bool waits) {
  if (!thread.awaitedPhase) {
    thread.awaitedPhase = barrier.phase;
    ++barrier.arrived;
  }
  if (barrier.arrived >= expected)
    barrier = {0, barrier.phase + 1};
  if (waits && thread.awaitedPhase == barrier.phase)
    thread.state = Thread::State::Polling;
  else
    thread.awaitedPhase.reset();
}

/// A thread arrives only when it waits, which must follow at once.
static void waitForCluster(Thread &thread) {
  Cluster &cluster = *thread.block->cluster;
  size_t expected = 0;
  for (const Block &block : cluster.blocks)
    expected += block.liveThreads;
  arrive(thread, cluster.barrier, expected, /*waits=*/true);
}

Instruction emulator::decodeAsynchronous(const Statement &statement) {
  const std::string &name = statement.words.front();
  if (name == "cp")
    return decodeCopy(statement);
  if (name == "mbarrier")
    return decodeBarrier(statement);
  if (name == "barrier" && statement.has("cluster"))
    return {statement.has("wait") ? waitForCluster : [](Thread &) {}};
  if (name == "bar" && statement.operands.size() == 2)
    return {[operands = statement.operands,
             waits = statement.has("sync")](Thread &thread) {
      auto read = [&](size_t index) {
        return static_cast<uint32_t>(thread.get(operands[index][0]));
      };
      arrive(thread, thread.block->namedBarriers.at(read(0)), read(1), waits);
    }};
  return {};
}
