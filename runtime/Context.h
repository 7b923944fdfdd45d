//===- Context.h - Threads and memory for calls -----------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_RUNTIME_CONTEXT_H
#define QUANT_PEFT_RUNTIME_CONTEXT_H

#include "Module.h"
#include "ThreadPool.h"

#include <cstdlib>

namespace qpf::runtime {

class Context {
public:
  static Result<std::unique_ptr<Context>> create(const Module &module,
                                                 int threads);

  Status bindWeights(Bytes replacement);
  Status call(const Function &function, const qpf_tensor *inputs,
              const qpf_tensor *results);
  uint64_t getArenaSize() const { return arenaSize; }

private:
  explicit Context(const Module &module)
      : module(module), weights(module.getWeights().data()) {}
  Status reserveArena(uint64_t size);

  ThreadPool threadPool;
  const Module &module;
  const void *weights;
  /// Shared by all functions; it only grows.
  std::unique_ptr<void, decltype(&std::free)> arena{nullptr, std::free};
  uint64_t arenaSize = 0;
};

} // namespace qpf::runtime

#endif // QUANT_PEFT_RUNTIME_CONTEXT_H
