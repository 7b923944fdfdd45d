//===- KernelInterface.h - What an op tells the planner ---------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_DIALECT_EXEC_KERNELINTERFACE_H
#define QUANT_PEFT_DIALECT_EXEC_KERNELINTERFACE_H

#include "mlir/IR/OpDefinition.h"

namespace mlir::quant_peft::exec {

enum class Placement : uint8_t {
  /// Its result is that of a kernel.
  Alone,
  /// Elementwise ops on its result may follow in its kernel, as an epilogue.
  Anchor,
  /// Each kernel that needs an element computes it, as cheaply as a load.
  Inline
};

struct OperandRead {
  /// Whether the op needs the operand in memory. Otherwise its kernel may
  /// compute the elements where it reads them.
  bool isStored = true;
  /// Whether it may read an element twice, and whether it may leave one out.
  bool repeatsElements = true, skipsElements = true;
  /// Whether a transposed operand should be stored first.
  bool wantsContiguousRows = false;
  /// Whether a work item reads all of its part before it writes the same part
  /// of the result, which may then replace the operand.
  bool precedesWrites = false;

  /// Whether the kernel takes the operand row by row, and so can first compute
  /// what a row shares. The rows are all axes of the result but the last.
  bool goesByRows = false;
  /// How much of the operand a profile counts.
  enum Demand : uint8_t { All, LikeResult, None } demand = All;

  /// Each element once, computed on the spot.
  static OperandRead once(Demand demand) {
    return {.isStored = false,
            .repeatsElements = false,
            .skipsElements = false,
            .demand = demand};
  }
};

/// `value` if it is an index, and otherwise its extent on `axis`, divided by
/// `divisor` and rounded up. A null `value` says that the extent is unknown.
struct ExtentSource {
  Value value = {};
  int64_t axis = 0, divisor = 1;
};

struct KernelCost {
  /// The multiply-adds, and whether they are on 8-bit integers.
  int64_t products = 0;
  bool multipliesBytes = false;
  /// If the op writes only a part of its result, a tensor of that size.
  Value written = {};
};

template <typename ConcreteOp>
struct ScalarOp : OpTrait::TraitBase<ConcreteOp, ScalarOp> {};

/// Whether `op` may stand among the scalar ops of a kernel.
bool isScalarOp(Operation *op);

/// Whether `op` gives its operand's bytes another shape.
bool isBufferView(Operation *op);

/// The tensor whose bytes `tensor` is a view of, perhaps itself.
Value getViewedTensor(Value tensor);

} // namespace mlir::quant_peft::exec

#include "quant-peft/Dialect/Exec/KernelInterface.h.inc"

#endif // QUANT_PEFT_DIALECT_EXEC_KERNELINTERFACE_H
