//===- Context.h - What serves one call at a time ---------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_RUNTIME_CONTEXT_H
#define QUANT_PEFT_RUNTIME_CONTEXT_H

#include "Interruption.h"
#include "Module.h"

#include <functional>
#include <map>

namespace qpf::runtime {

/// Checks calls, and leaves running them to the module's target.
class Context {
public:
  static Result<std::unique_ptr<Context>> create(const Module &module,
                                                 int threads);
  virtual ~Context();

  const Module &getModule() const { return module; }
  Status bindWeights(Bytes replacement);
  /// The caller's CUDA stream, if it has given one.
  using Stream = std::optional<void *>;
  Status call(const Function &function, const qpf_tensor *inputs,
              const qpf_tensor *results, Stream stream);
  /// Whether the host's check ended the last call.
  bool wasInterrupted() const { return interruption.hasHappened(); }
  virtual uint64_t getArenaSize() const = 0;
  using Profiler = std::function<void(const qpf_launch &)>;
  Status setProfiler(Profiler replacement);

  /// Memory where the kernels run. Any thread may use these at any time.
  Result<void *> allocate(size_t size);
  void release(void *memory);
  virtual Status copy(void *target, const void *source, size_t size) = 0;

protected:
  using Allocation = std::unique_ptr<void, std::function<void(void *)>>;

  /// `storedWeights` are those of the file, where kernels can read them.
  Context(const Module &module, const void *storedWeights);

  virtual Result<Allocation> allocateMemory(size_t size) = 0;
  /// Sets `weights`.
  virtual Status useWeights(Bytes replacement) = 0;
  /// `tensors` are the inputs, then the results. Returns what a Frame's
  /// `failure` would hold.
  virtual Result<int64_t> run(const Function &function, const CallSizes &sizes,
                              const std::vector<Bytes> &tensors,
                              Stream stream) = 0;
  /// Waits for what the caller has enqueued.
  virtual Status await(void *) { return ok(); }

  /// In the child of a fork, which has none of the other threads.
  virtual void recoverFromFork();

  /// With the fields that all targets use.
  format::Frame createFrame(const Function &function, void *arena,
                            const std::vector<void *> &bindings,
                            const CallSizes &sizes) const;
  void releaseAll() { allocations.clear(); }

  const void *weights;
  Profiler profiler;
  /// Of the call under way.
  Interruption interruption;

private:
  const Module &module;
  const void *storedWeights;
  bool hasBoundWeights = false;
  std::mutex callLock;
  std::mutex allocationsLock;
  std::map<void *, Allocation> allocations;
};

Result<std::unique_ptr<Context>> createCpuContext(const Module &module,
                                                  int threads);
Result<std::unique_ptr<Context>> createCudaContext(const Module &module);

} // namespace qpf::runtime

#endif // QUANT_PEFT_RUNTIME_CONTEXT_H
