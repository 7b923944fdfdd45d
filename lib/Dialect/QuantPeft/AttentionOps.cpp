//===- AttentionOps.cpp - Attention ---------------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Dialect/QuantPeft/QuantPeft.h"

#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace mlir::quant_peft;

LogicalResult quant_peft::verifyAttention(AttentionOpInterface op,
                                          Value mixed) {
  std::optional<APFloat> cap = op.getSoftCap(), hidden = op.getHiddenScore();
  if (!op.getScale().isFinite() || (cap && !cap->isFiniteNonZero()))
    return op.emitOpError(
        "needs a finite scale, and a soft cap that is finite and not zero");
  if (hidden && (!op.getMask() || hidden->isNaN() || hidden->isPosInfinity()))
    return op.emitOpError("needs a mask for its hidden score, which must be "
                          "finite or minus infinity");
  RankedTensorType query = op.getQuery().getType(), key = op.getKey().getType(),
                   value = op.getValue().getType();
  if (key.getRank() < 2 || value.getRank() != key.getRank() ||
      query.getRank() < key.getRank() - 1)
    return op->emitOpError("needs keys and values of one rank, at least 2, and "
                           "queries with their batch axes");
  int64_t depth = key.getShape().back(), features = value.getShape().back(),
          keys = key.getDimSize(key.getRank() - 2);
  if (ShapedType::isDynamicShape({depth, features, query.getShape().back()}))
    return op->emitOpError("needs a static depth and static features");

  auto expect = [&](StringRef role, Value tensor, ArrayRef<int64_t> leading,
                    ArrayRef<int64_t> last) -> LogicalResult {
    auto shape =
        llvm::to_vector_of<int64_t>(llvm::concat<const int64_t>(leading, last));
    if (!tensor || succeeded(verifyCompatibleShape(
                       getTensorType(tensor).getShape(), shape)))
      return success();
    return op->emitOpError("has the ")
           << role << " " << tensor.getType() << ", expected "
           << getTensorType(tensor).clone(shape);
  };
  ArrayRef<int64_t> rows = query.getShape().drop_back(),
                    batches = rows.take_front(key.getRank() - 2);
  if (failed(expect("key", op.getKey(), batches,
                    {keys, query.getShape().back()})) ||
      failed(expect("value", op.getValue(), batches, {keys, features})) ||
      failed(expect("mask", op.getMask(), rows, keys)) ||
      failed(expect("bias", op.getBias(), rows, keys)) ||
      failed(expect("result", mixed, rows, features)))
    return failure();
  return success();
}

LogicalResult AttentionOp::verify() {
  return verifyAttention(*this, getResult());
}

LogicalResult AttentionGradientOp::verify() {
  if (failed(verifyAttention(*this, getMixed())))
    return failure();
  if (failed(verifyCompatibleShape(getCotangent().getType(),
                                   getMixed().getType())) ||
      failed(verifyCompatibleShapes(getResultTypes(),
                                    getOperands().take_front(3).getTypes())))
    return emitOpError("needs each gradient in the shape of its tensor");
  return success();
}
