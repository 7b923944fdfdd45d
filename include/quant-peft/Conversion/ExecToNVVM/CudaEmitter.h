//===- CudaEmitter.h - Elements on a GPU ------------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_CONVERSION_EXECTONVVM_CUDAEMITTER_H
#define QUANT_PEFT_CONVERSION_EXECTONVVM_CUDAEMITTER_H

#include "quant-peft/Codegen/Emitters/ElementEmitter.h"
#include "quant-peft/Conversion/ExecToNVVM/CudaBuilder.h"

namespace mlir::quant_peft {

/// What a thread knows besides the kernel's arguments.
struct ThreadState {
  /// A `DeviceStatus`, and the scratch memory that the launch asked for.
  Address status, workspace;
  Term launchNumber, block, thread;
  /// The first of the status's counters that are this kernel's.
  int64_t firstCounter = 0;
  /// Describes the grid's mapped tensor, if it has one.
  Address tensorMap = {};
};

class CudaEmitter : public ElementEmitter {
public:
  CudaEmitter(CudaBuilder &builder, func::FuncOp kernel,
              const KernelArguments &arguments)
      : ElementEmitter(builder, kernel, arguments), b(builder) {}

  /// Null on the host, where only the sizes of launches are computed.
  ThreadState state;

  /// Lanes, at most `limit`, for a last axis of `extent` elements of `tensor`.
  int64_t chooseLanes(Value tensor, Term extent, int64_t limit = 8);

  /// Stores the result at `position`, given what `anchor` holds there.
  void finish(Value anchor, Term value, ArrayRef<LaneIndex> position);

  /// Shares out the numbers below `count` among the block's `threads`.
  void forEachShare(Term count, int64_t threads,
                    function_ref<void(Term)> body) {
    b.forEachShare(count, state.thread, threads, body);
  }
  /// The same with a constant count, unrolled.
  void forEachShareUnrolled(int64_t count, int64_t threads,
                            function_ref<void(Term)> body);

  /// Counts this block as done with `counter`. Tells all its threads whether it
  /// is the last of `blocks`, and so can loadFresh() what the others stored.
  Term isLastToArrive(Term counter, Term blocks);
  /// The same for one thread, after a barrier with those that stored.
  Term arrive(Term counter, Term blocks);
  /// How many counters it has.
  int64_t maxCounters = 0;

private:
  Term emitUnpack(exec::UnpackOp op, ArrayRef<LaneIndex> position) override;
  void recordFailure(int64_t number) override;
  bool runsInLockstep() const override { return true; }
  SmallVector<int64_t> getReductionWidths() const override { return {4, 1}; }

  CudaBuilder &b;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_CONVERSION_EXECTONVVM_CUDAEMITTER_H
