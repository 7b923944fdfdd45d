//===- KnownIntegers.h - Counters and extents -------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// StableHLO computes with loop counters and with shapes in small tensors.
// Following their elements gives constant offsets, numbers of steps, and
// extents that are known before a call.
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_CONVERSION_STABLEHLOTOLINALG_KNOWNINTEGERS_H
#define QUANT_PEFT_LIB_CONVERSION_STABLEHLOTOLINALG_KNOWNINTEGERS_H

#include "SourceOp.h"

namespace mlir::quant_peft {

/// The elements of an integer tensor in row-major order, as attributes or as
/// scalars. A single one stands for all.
using Integers = SmallVector<OpFoldResult, 1>;

/// Builds the one result of `op` from scalars, if it is a small integer tensor
/// whose operands are constants or were built so. Otherwise null.
Value convertKnownIntegers(TensorBuilder &b, SourceOp &op);

/// Runs StableHLO on the integers that are known, and skips the other ops.
class IntegerInterpreter {
public:
  /// An empty one is not known.
  using State = SmallVector<Integers>;

  /// `converted` has the values that regions use from outside. The results of a
  /// loop of over `maxSteps` are not known.
  IntegerInterpreter(const IRMapping &converted, int64_t maxSteps)
      : converted(converted), maxSteps(maxSteps) {}

  /// Returns what `block` does.
  State run(Block &block, const State &arguments);
  /// The steps of a `while`, unless they are unknown or too many.
  std::optional<int64_t> countSteps(Operation *loop);

private:
  Integers lookUp(Value value) const;
  State runOp(Operation *op);
  std::optional<int64_t> runLoop(Operation *loop, State &state);

  const IRMapping &converted;
  int64_t maxSteps;
  DenseMap<Value, Integers> known;
  int64_t numVisited = 0, depth = 0;
  bool isInLoop = false;
};

/// Whether the regions of `loop` fit its operands and results.
bool isWellFormedLoop(Operation *loop);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_CONVERSION_STABLEHLOTOLINALG_KNOWNINTEGERS_H
