//===- PackExperts.h - Experts as packed matmuls ----------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_TRANSFORMS_PLAN_PACKEXPERTS_H
#define QUANT_PEFT_LIB_TRANSFORMS_PLAN_PACKEXPERTS_H

#include "Matrix.h"

namespace mlir::quant_peft {

/// Rewrites the `experts` and `int_experts` of a module.
class ExpertsPacker {
public:
  /// `rounded` is the type that f32 activations are rounded to, or null.
  ExpertsPacker(const TargetInfo &target, Type rounded, KnownLayouts &layouts)
      : target(target), rounded(rounded), layouts(layouts) {}

  /// Leaves a layer in f64 to the plain lowering.
  void rewrite(LayerOpInterface layer);

private:
  struct Stack;

  Stack findStack(TensorBuilder &b, LayerOpInterface layer) const;
  Value multiplyInPlace(TensorBuilder &b, const Stack &stack, Value input,
                        Value experts) const;
  Value multiplyBlocks(TensorBuilder &b, const Stack &stack,
                       LayerOpInterface layer, Value experts) const;

  const TargetInfo &target;
  Type rounded;
  KnownLayouts &layouts;
  /// Checked experts, by the numbers and the height of their stack. Layers that
  /// share them then share the kernels that sort their rows.
  DenseMap<std::pair<Value, int64_t>, Value> checked;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_TRANSFORMS_PLAN_PACKEXPERTS_H
