//===- Affine.cpp - Lowering of affine quantization -----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Lowerings.h"

#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;
using namespace mlir::quant_peft;

/// Maps each element with its scale and offset, all three in the compute type.
template <typename Op>
static Value mapAffine(TensorBuilder &b, Op op, Value floats,
                       function_ref<Term(Term, Term, Term)> body) {
  RankedTensorType type = getTensorType(floats);
  Type computeType = op.getComputeType().value_or(type.getElementType());
  int64_t axis = op.getAxis().value_or(0);
  auto access = [&](Value coefficient) -> TensorBuilder::Access {
    auto tensor = dyn_cast<RankedTensorType>(coefficient.getType());
    if (!tensor || tensor.getRank() == 0)
      return {coefficient, {}};
    return b.along(coefficient, axis < 0 ? axis + type.getRank() : axis);
  };
  return b.generate(
      b.getShape(op.getInput()),
      {b.whole(op.getInput()), access(op.getScale()), access(op.getOffset())},
      [&](ArrayRef<Term> x) {
        return body(x[0].to(computeType), x[1].to(computeType),
                    x[2].to(computeType));
      });
}

Value quant_peft::lower(TensorBuilder &b, AffineQuantizeOp op) {
  return mapAffine(b, op, op.getInput(), [&](Term x, Term scale, Term offset) {
    Term shifted = (x * scale + offset).to(b.getF32Type());
    shifted = shifted.isNaN().select(0, shifted).clamp(-128, 127);
    return shifted.apply<math::RoundEvenOp>().to(b.getI8Type());
  });
}

Value quant_peft::lower(TensorBuilder &b, AffineDequantizeOp op) {
  return mapAffine(
      b, op, op.getResult(), [&](Term code, Term scale, Term offset) {
        return ((code - offset) / scale).to(op.getType().getElementType());
      });
}
