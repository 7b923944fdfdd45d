//===- CudaBuilder.h - Threads, and how they talk ---------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_CONVERSION_EXECTONVVM_CUDABUILDER_H
#define QUANT_PEFT_CONVERSION_EXECTONVVM_CUDABUILDER_H

#include "quant-peft/Codegen/Emitters/KernelBuilder.h"

#include "quant-peft/Target/Cuda/CudaChip.h"

namespace mlir::quant_peft {

inline constexpr int64_t warpSize = 32, warpGroupSize = 4 * warpSize;
/// The widest access of one thread.
inline constexpr int64_t vectorBytes = 16;

/// The vocabulary of GPU kernels. Code is that of one thread, and its lanes are
/// the elements that the thread handles at once.
class CudaBuilder : public KernelBuilder {
public:
  CudaBuilder(Location location, const CudaChip &chip)
      : KernelBuilder(location), chip(chip) {}

  const CudaChip &chip;

  /// Unrolled, since registers cannot be indexed.
  Term fillLanes(Type scalar, int64_t lanes,
                 function_ref<Term(Term)> getLane) override;

  /// What `body` gives if `condition` holds, and otherwise `state`.
  Terms onlyIf(Term condition, ArrayRef<Term> state,
               function_ref<Terms()> body);
  /// What one of two bodies gives, in the types of `models`.
  Terms chooseAll(Term condition, ArrayRef<Term> models,
                  function_ref<Terms()> thenBody,
                  function_ref<Terms()> elseBody);
  /// For the loop whose body this is.
  void forbidUnrolling();
  /// `body` gives whether to run again, and then the next state.
  Terms repeat(ArrayRef<Term> state, function_ref<Terms(ArrayRef<Term>)> body);

  /// Runs `body` for `thread`, `thread + threads` and so on below `count`.
  void forEachShare(Term count, Term thread, int64_t threads,
                    function_ref<void(Term)> body);

  Type getGlobalPointerType();
  /// `count` bounds the index, which lets LLVM compute in 32 bits.
  Term getThreadIndex(int64_t count);
  Term getBlockIndex(std::optional<int64_t> count);
  /// In a way that tells ptxas that the whole warp agrees.
  Term getWarpIndex(Term thread);
  /// The start of the block's shared memory, at a multiple of 1,024 bytes.
  Address getSharedMemory();

  void syncThreads();
  /// syncThreads() that also tells whether `condition` holds in any thread.
  Term syncThreadsAny(Term condition);
  /// Waits at one of the hardware's barriers until `threads` have arrived.
  void syncSome(Term barrier, int64_t threads);
  void arriveWithSome(Term barrier, int64_t threads);
  void syncWarp();
  /// The value of the thread whose index differs by the bits of `distance`.
  Term exchange(Term value, int64_t distance);
  /// The `i32` of the thread that the low five bits of `lane` number.
  Term readLane(Term word, Term lane);
  /// Combines the values of each `count` neighbouring threads of a warp.
  Term reduceThreads(Term value, int64_t count,
                     function_ref<Term(Term, Term)> combine);
  Term uniteBitsInWarp(Term bits);

  enum class Atomic : uint8_t { Add, Exchange, Min, Max };
  /// On unsigned integers. Returns the old value.
  Term atomic(Atomic kind, Address address, Term value);
  /// Adds 1 to a word, and returns its old value. Whoever sees the new one also
  /// sees all that this thread has seen.
  Term countInOrder(Address counter);
  void prefetchToL2(Address address);
  /// A load() of what another block wrote during this launch.
  Term loadFresh(Type element, int64_t lanes, Address from);

  /// Starts copying 16 bytes to shared memory, or zeros unless `isReal`, which
  /// may be null.
  void copyAsync(Address to, Address from, Term isReal = {});
  /// How soon what a bulk copy reads leaves the L2 cache. Given to copyAsync(),
  /// ptxas 13.0 makes an illegal instruction of it.
  Term getCachePolicy(bool isReadOnce);
  /// Makes one group of the copies that this thread has started.
  void commitCopies();
  void waitForCopies(int64_t groupsLeft);

  // The following need Hopper.

  /// Until then, the launch before may still be at work.
  void awaitEarlierLaunches();
  /// The next launch may start once a thread of each block has said so.
  void admitNextLaunch();
  /// True in one thread of the warp.
  Term electOne();
  /// For a whole warp group. Growing waits until others have given some back.
  void resizeRegisters(int64_t count, bool grows);
  /// Unless it `fences`, this thread's loads and stores may still be under way.
  void syncCluster(bool fences);
  /// getSharedMemory() of a block of the cluster.
  Address getSharedMemoryOf(int64_t rank);
  /// Orders this thread's loads and stores of shared memory before bulk copies.
  void fenceCopies();
  void prefetchTensorMap(Address map);

  /// Inline PTX, for what NVVM has no op for. `$0` is the first result.
  Terms emitPtx(const Twine &text, const Twine &constraints, TypeRange results,
                ValueRange operands, bool hasEffects = true);
  /// The nearest `i32` to an `f32`, and 0 for NaN.
  Term roundToInteger(Term value);
  Term approximateReciprocal(Term value);
  Term approximateExp(Term value);

private:
  /// A GPU faults on an access that is not aligned, and buffers are.
  int64_t getAlignment(Type element, int64_t ofOffset) const override;
  Term getWholeWarp() { return constant(getI32Type(), -1); }
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_CONVERSION_EXECTONVVM_CUDABUILDER_H
