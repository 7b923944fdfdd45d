//===- Machine.cpp - Schedules the threads of a launch --------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// Blocks run one after another, and so do warps, each as far as it can get. The
// order is reversed from time to time. So a missing barrier changes results.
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
      instruction.run = [](Thread &thread) { thread.state = State::Done; };
    for (auto decode : {decodeCollective, decodeMemory, decodeArithmetic})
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

void Executable::runBlock(std::span<Thread> threads, bool backwards) const {
  size_t warps = (threads.size() + warpSize - 1) / warpSize;
  auto order = [&](size_t turn, size_t count) {
    return backwards ? count - 1 - turn : turn;
  };
  for (bool hasMoved = true; std::exchange(hasMoved, false);) {
    for (size_t turn = 0; turn < warps; ++turn) {
      size_t first = order(turn, warps) * warpSize,
             count = std::min(warpSize, threads.size() - first);
      for (bool hasMet = true; hasMet;
           hasMoved |= hasMet = meet(threads, first))
        for (size_t lane = 0; lane < count; ++lane)
          hasMoved |= advance(threads[first + order(lane, count)]);
    }
  }
  for (const Thread &thread : threads)
    if (thread.state != State::Done)
      throw Fault(
          "threads wait forever at " +
          kernel.statements[thread.next - (thread.state == State::Meeting)]
              .text);
}

void Executable::run(Launch launch) const {
  static unsigned numLaunches = 0;
  ++numLaunches;
  std::vector<uint64_t> registers(launch.threads * kernel.numRegisters);
  std::vector<Thread> threads(launch.threads);
  for (unsigned turn = 0; turn < launch.blocks; ++turn) {
    Block block{launch.parameters, std::vector(launch.sharedBytes, poison), {}};
    for (unsigned index = 0; index < launch.threads; ++index) {
      Thread &thread = threads[index];
      thread.registers = &registers[index * kernel.numRegisters];
      thread.registers[ThreadRegister] = index;
      thread.registers[BlockRegister] =
          numLaunches / 2 % 2 ? launch.blocks - 1 - turn : turn;
      thread.block = &block;
      thread.next = 0;
      thread.state = State::Running;
      thread.hasWaitedForLaunch = !launch.overlapsPrevious;
      thread.local.assign(kernel.localBytes, poison);
      thread.copies.assign(1, {});
    }
    runBlock(threads, (numLaunches + turn) % 2);
  }
}
