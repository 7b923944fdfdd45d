//===- Machine.cpp - Schedules the threads of a launch --------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// Clusters run one after another, and so do their blocks and warps, each as far
// as it can get. The order is reversed from time to time. So a missing barrier
// changes results.
//
//===----------------------------------------------------------------------===//

#include "Machine.h"

#include <algorithm>

#include <utility>

using namespace emulator;
using State = Thread::State;

Executable::Executable(const Kernel &kernel) : kernel(kernel) {
  for (const Statement &statement : kernel.statements) {
    Instruction instruction;
    if (const std::string &name = statement.words.front(); name == "bra")
      instruction.run = [target = statement.operands[0][0].offset](
                            Thread &thread) { thread.next = target; };
    else if (name == "brx")
      instruction.run =
          [index = statement.operands[0][0],
           &targets =
               kernel.statements[statement.operands[1][0].offset].operands](
              Thread &thread) {
            thread.next =
                targets.at(static_cast<uint32_t>(thread.get(index)))[0].offset;
          };
    else if (name == "branchtargets")
      instruction.run = [](Thread &) {};
    else if (name == "ret" || name == "exit")
      instruction.run = [](Thread &thread) {
        thread.state = State::Done;
        --thread.block->liveThreads;
      };
    for (auto decode :
         {decodeCollective, decodeAsynchronous, decodeMemory, decodeArithmetic})
      if (!instruction.run && !instruction.runTogether)
        instruction = decode(statement);
    if (!instruction.run && !instruction.runTogether)
      throw Fault("cannot emulate " + statement.text);
    instructions.push_back(std::move(instruction));
  }
}

/// Returns whether the thread got anywhere.
bool Executable::advance(Thread &thread) const {
  bool wasPolling = thread.state == State::Polling;
  if (wasPolling)
    thread.state = State::Running;
  size_t steps = 0, current = 0;
  try {
    for (; thread.state == State::Running; ++steps) {
      current = thread.next++;
      const Statement &statement = kernel.statements[current];
      if ((thread.get(statement.guard) & 1) == statement.guardIsNegated)
        continue;
      if (instructions[current].run)
        instructions[current].run(thread);
      else
        thread.state = State::Meeting;
    }
  } catch (const Fault &fault) {
    throw Fault(std::string(fault.what()) + " in thread " +
                std::to_string(thread.registers[ThreadRegister]) +
                " of block " + std::to_string(thread.registers[BlockRegister]) +
                " at " + kernel.statements[current].text);
  }
  if (thread.state == State::Polling)
    --thread.next;
  return steps > (wasPolling && thread.state == State::Polling);
}

/// Runs what the warp at `first` waits for, if all who take part are there.
bool Executable::meet(std::span<Thread> threads, size_t first) const {
  auto warp =
      threads.subspan(first, std::min(warpSize, threads.size() - first));
  auto waiting = std::ranges::find(warp, State::Meeting, &Thread::state);
  if (waiting == warp.end())
    return false;
  size_t next = waiting->next;
  const Instruction &instruction = instructions[next - 1];
  first -= first % instruction.scope;
  auto party = threads.subspan(
      first, std::min(instruction.scope, threads.size() - first));
  if (!std::ranges::all_of(party, [&](const Thread &thread) {
        return thread.state == State::Done ||
               (thread.state == State::Meeting && thread.next == next);
      }))
    return false;
  instruction.runTogether(party);
  for (Thread &thread : party)
    if (thread.state == State::Meeting)
      thread.state = State::Running;
  return true;
}

static size_t order(size_t turn, size_t count, bool backwards) {
  return backwards ? count - 1 - turn : turn;
}

/// Gives each warp a turn. Returns whether any got anywhere.
bool Executable::advanceBlock(std::span<Thread> threads, bool backwards) const {
  size_t warps = (threads.size() + warpSize - 1) / warpSize;
  bool hasMoved = false;
  for (size_t turn = 0; turn < warps; ++turn) {
    size_t first = order(turn, warps, backwards) * warpSize,
           count = std::min(warpSize, threads.size() - first);
    for (bool hasMet = true; hasMet; hasMoved |= hasMet = meet(threads, first))
      for (size_t lane = 0; lane < count; ++lane)
        hasMoved |= advance(threads[first + order(lane, count, backwards)]);
  }
  return hasMoved;
}

void Executable::runCluster(std::span<Thread> threads, bool backwards) const {
  size_t blocks = kernel.clusterSize, size = threads.size() / blocks;
  for (bool hasMoved = true; std::exchange(hasMoved, false);)
    for (size_t turn = 0; turn < blocks; ++turn)
      while (advanceBlock(
          threads.subspan(order(turn, blocks, backwards) * size, size),
          backwards))
        hasMoved = true;
  for (const Thread &thread : threads) {
    if (thread.state != State::Done)
      throw Fault(
          "threads wait forever at " +
          kernel.statements[thread.next - (thread.state == State::Meeting)]
              .text);
  }
  for (const Block &block : threads.front().block->cluster->blocks)
    for (const auto &[address, barrier] : block.barriers)
      if (!barrier.copies.empty())
        throw Fault("a block ends before a copy into it");
}

void Executable::run(Launch launch) const {
  static unsigned numLaunches = 0;
  ++numLaunches;
  if (!launch.overlapsPrevious)
    memory::settle();
  size_t size = kernel.clusterSize, clusters = launch.blocks / size;
  std::vector<Thread> threads(launch.threads * size);
  std::vector<uint64_t> registers(threads.size() * kernel.numRegisters);
  for (size_t turn = 0; turn < clusters; ++turn) {
    Cluster cluster{launch.parameters};
    cluster.blocks.assign(size, {&cluster, launch.threads,
                                 std::vector(launch.sharedBytes, poison)});
    for (size_t index = 0; index < threads.size(); ++index) {
      Thread &thread = threads[index];
      thread.registers = &registers[index * kernel.numRegisters];
      thread.registers[ThreadRegister] = index % launch.threads;
      thread.registers[BlockRegister] =
          order(turn, clusters, numLaunches / 2 % 2) * size +
          index / launch.threads;
      thread.block = &cluster.blocks[index / launch.threads];
      thread.next = 0;
      thread.state = State::Running;
      thread.hasWaitedForLaunch = !launch.overlapsPrevious;
      thread.local.assign(kernel.localBytes, poison);
      thread.copies.assign(1, {});
    }
    runCluster(threads, (numLaunches + turn) % 2);
  }
}
