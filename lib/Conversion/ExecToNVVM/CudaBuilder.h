//===- CudaBuilder.h - Threads, and how they talk ---------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_CONVERSION_EXECTONVVM_CUDABUILDER_H
#define QUANT_PEFT_LIB_CONVERSION_EXECTONVVM_CUDABUILDER_H

#include "../KernelEmission/KernelBuilder.h"

#include "quant-peft/Target/CudaTarget.h"

namespace mlir::quant_peft {

inline constexpr int64_t warpSize = 32;
/// The widest access of one thread.
inline constexpr int64_t vectorBytes = 16;

/// The vocabulary of GPU kernels. Code is that of one thread, and its lanes are
/// the elements that the thread handles at once.
class CudaBuilder : public KernelBuilder {
public:
  CudaBuilder(Location location, const CudaTarget &target)
      : KernelBuilder(location), target(target) {}

  const CudaTarget &target;

  /// Unrolled, since registers cannot be indexed.
  Term fillLanes(Type scalar, int64_t lanes,
                 function_ref<Term(Term)> getLane) override;

  /// What `body` gives if `condition` holds, and otherwise `state`.
  Terms onlyIf(Term condition, ArrayRef<Term> state,
               function_ref<Terms()> body);
  /// `body` gives whether to run again, and then the next state.
  Terms repeat(ArrayRef<Term> state, function_ref<Terms(ArrayRef<Term>)> body);

  Type getGlobalPointerType();
  /// `count` bounds the index, which lets LLVM compute in 32 bits.
  Term getThreadIndex(int64_t count);
  Term getBlockIndex(std::optional<int64_t> count);
  /// The start of the block's shared memory, at a multiple of 1,024 bytes.
  Address getSharedMemory();

  void syncThreads();
  /// syncThreads() that also tells whether `condition` holds in any thread.
  Term syncThreadsAny(Term condition);
  void syncWarp();
  /// The value of the thread whose index differs by the bits of `distance`.
  Term exchange(Term value, int64_t distance);
  /// Combines the values of each `count` neighbouring threads of a warp.
  Term reduceThreads(Term value, int64_t count,
                     function_ref<Term(Term, Term)> combine);
  Term uniteBitsInWarp(Term bits);

  enum class Atomic : uint8_t { Add, Exchange, Min, Max };
  /// On unsigned integers. Returns the old value.
  Term atomic(Atomic kind, Address address, Term value);
  /// Orders this thread's accesses to memory as other blocks see them.
  void fenceDevice();
  /// A load() of what another block wrote during this launch.
  Term loadFresh(Type element, int64_t lanes, Address from);
  /// A hint, which is harmless whoever writes there.
  void prefetchToL2(Address address);

  /// Starts copying 16 bytes to shared memory, or zeros unless `isReal`, which
  /// may be null.
  void copyAsync(Address to, Address from, Term isReal = {});
  /// Makes one group of the copies that this thread has started.
  void commitCopies();
  void waitForCopies(int64_t groupsLeft);

  /// Inline PTX, for what NVVM has no op for. `$0` is the first result.
  Terms emitPtx(const Twine &text, const Twine &constraints, TypeRange results,
                ValueRange operands, bool hasEffects = true);
  Term approximateReciprocal(Term value);
  Term approximateExp(Term value);

private:
  /// A GPU faults on an access that is not aligned, and buffers are.
  int64_t getAlignment(Type element, int64_t ofOffset) const override;
  Term getWholeWarp() { return constant(getI32Type(), -1); }
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_CONVERSION_EXECTONVVM_CUDABUILDER_H
