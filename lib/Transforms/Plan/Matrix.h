//===- Matrix.h - The right operand of a matmul -----------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_TRANSFORMS_PLAN_MATRIX_H
#define QUANT_PEFT_LIB_TRANSFORMS_PLAN_MATRIX_H

#include "quant-peft/Codegen/Builders/TensorBuilder.h"
#include "quant-peft/Target/TargetInfo.h"
#include "quant-peft/Weights/Evaluator.h"

namespace mlir::quant_peft {

/// Dynamic if one of them is.
int64_t multiplyExtents(Value tensor, ArrayRef<int64_t> axes);

/// A matrix of floats, or of codes with their scale and scheme.
struct Matrix {
  Value values, scale = {};
  SchemeAttr scheme = {};

  /// Null unless the matrix is known at compile time.
  Attribute getKey() const {
    Attribute valuesKey = getConstantKey(values);
    if (!scale || !valuesKey)
      return valuesKey;
    Attribute scaleKey = getConstantKey(scale);
    return scaleKey ? ArrayAttr::get(values.getContext(),
                                     {valuesKey, scaleKey, scheme})
                    : Attribute();
  }
};

struct MatrixLayout {
  exec::PackedLayout panels;
  SmallVector<int64_t> order;

  static std::optional<MatrixLayout> choose(const TargetInfo &target,
                                            const Matrix &matrix,
                                            ArrayRef<int64_t> batchAxes,
                                            ArrayRef<int64_t> columnAxes,
                                            ArrayRef<int64_t> depthAxes);
};

/// The layout of each constant matrix, by its key.
using KnownLayouts = DenseMap<Attribute, MatrixLayout>;

/// A float matrix without the widening that would only double its size.
Matrix getNarrowest(TensorBuilder &b, Value values);

Value packConstant(TensorBuilder &b, const Matrix &matrix,
                   const MatrixLayout &layout);
Value packAtRunTime(TensorBuilder &b, const Matrix &matrix,
                    const MatrixLayout &layout);
/// The values of `matrix`, read from its packed form.
Value unpackConstant(TensorBuilder &b, const Matrix &matrix,
                     const MatrixLayout &layout, Type elementType);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_TRANSFORMS_PLAN_MATRIX_H
