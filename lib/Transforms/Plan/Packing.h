//===- Packing.h - Layouts built by kernels ---------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_TRANSFORMS_PLAN_PACKING_H
#define QUANT_PEFT_LIB_TRANSFORMS_PLAN_PACKING_H

#include "quant-peft/Builders/TensorBuilder.h"
#include "quant-peft/Dialect/Exec/Exec.h"

namespace mlir::quant_peft {

/// Computes `exec.pack` with linalg ops. The result has its bytes, in any
/// shape. `scale` is null for floats.
Value buildPacking(TensorBuilder &b, Value values, Value scale,
                   exec::PackedLayout layout, ArrayRef<int64_t> order);

/// How activations become the 16-bit operand of tensor cores.
struct Staging {
  /// Round them as `int8_activations` does first.
  bool toInt8 = false;
  /// What f32 is rounded to, or null to split it without loss.
  Type rounded;
};

/// The rows of an `exec.matmul` with `layout`. The axes of `input` after its
/// first `numLeading` make up the depth.
Value stageActivations(TensorBuilder &b, Value input, int64_t numLeading,
                       exec::FragmentsAttr layout, Staging staging);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_TRANSFORMS_PLAN_PACKING_H
