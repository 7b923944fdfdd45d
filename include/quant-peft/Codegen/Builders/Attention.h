//===- Attention.h - Attention as linalg ops --------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_CODEGEN_BUILDERS_ATTENTION_H
#define QUANT_PEFT_CODEGEN_BUILDERS_ATTENTION_H

#include "quant-peft/Codegen/Builders/TensorBuilder.h"

namespace mlir::quant_peft {

/// The plain lowerings.
Value decomposeAttention(TensorBuilder &b, AttentionOp op);
SmallVector<Value> decomposeAttention(TensorBuilder &b, AttentionGradientOp op);

/// The gradient of the op's bias, which is that of its scores.
Value buildBiasGradient(TensorBuilder &b, AttentionGradientOp op);

/// Checks that the dynamic extents of the operands agree.
void requireAttentionExtents(TensorBuilder &b, AttentionOpInterface op);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_CODEGEN_BUILDERS_ATTENTION_H
