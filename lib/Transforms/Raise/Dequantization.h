//===- Dequantization.h - Finds the codes behind floats ---------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_TRANSFORMS_RAISE_DEQUANTIZATION_H
#define QUANT_PEFT_LIB_TRANSFORMS_RAISE_DEQUANTIZATION_H

#include "quant-peft/Codegen/Builders/TensorBuilder.h"
#include "quant-peft/Weights/WeightStore.h"

namespace mlir::quant_peft {

/// If `values` is the plain lowering of a `dequantize` of weights, with any
/// groups along `axes`, its operands.
std::optional<QuantizedKernel>
matchPlainLowering(TensorBuilder &b, Value values, ArrayRef<int64_t> axes);

/// The same for anybody's `(codes - zero) * scale` or `codes / scale`, however
/// it is reshaped and broadcast. Where the types allow other numbers than a
/// scheme has, it takes the data in `store` to rule them out.
std::optional<QuantizedKernel> matchDequantization(TensorBuilder &b,
                                                   Value values,
                                                   ArrayRef<int64_t> axes,
                                                   const WeightStore &store);

/// Whether `rows` are scales or zero points: they meet integer weights in
/// elementwise arithmetic. They must not be rounded as a table's rows are.
bool decodesWeights(Value rows);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_TRANSFORMS_RAISE_DEQUANTIZATION_H
