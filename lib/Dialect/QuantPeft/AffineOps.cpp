//===- AffineOps.cpp - Affine quantization --------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Dialect/QuantPeft/QuantPeft.h"

using namespace mlir;
using namespace mlir::quant_peft;

template <typename Op>
static LogicalResult verifyAffine(Op op) {
  RankedTensorType input = op.getInput().getType();
  std::optional<int64_t> axis = op.getAxis();
  if (axis && failed(verifyAxis(op, *axis, input.getRank())))
    return failure();
  for (auto [role, value] : {std::pair("a scale", op.getScale()),
                             std::pair("an offset", op.getOffset())}) {
    auto type = dyn_cast<RankedTensorType>(value.getType());
    if (!type || type.getRank() == 0)
      continue;
    if (!axis)
      return op.emitOpError("has ")
             << role << " of type " << type << ", expected rank 0 or an axis";
    int64_t channels =
        input.getDimSize(*axis < 0 ? *axis + input.getRank() : *axis);
    if (type.getRank() != 1 || !mayBeEqual(type.getDimSize(0), channels))
      return op.emitOpError("has ") << role << " of type " << type
                                    << ", expected " << type.clone({channels});
  }
  return success();
}

LogicalResult AffineQuantizeOp::verify() { return verifyAffine(*this); }
LogicalResult AffineDequantizeOp::verify() { return verifyAffine(*this); }
