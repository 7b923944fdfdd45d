//===- ScatterOps.cpp - Scatter -------------------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Dialect/QuantPeft/QuantPeft.h"

using namespace mlir;
using namespace mlir::quant_peft;

/// Rank 0 counts as `[1]`.
static SmallVector<int64_t> getExtents(Value tensor) {
  SmallVector<int64_t> extents(getTensorType(tensor).getShape());
  if (extents.empty())
    extents.push_back(1);
  return extents;
}

LogicalResult ScatterOp::verify() {
  SmallVector<int64_t> data = getExtents(getData()),
                       indices = getExtents(getIndices()),
                       updates = getExtents(getUpdates());
  if (failed(verifyAxis(*this, getAxis(), std::ssize(data))))
    return failure();
  Type element = getType().getElementType();
  if (Type found = getUpdates().getType().getElementType(); found != element)
    return emitOpError("has updates of ") << found << ", expected " << element;
  bool needsIntegers =
      getKind() == ScatterKind::UMin || getKind() == ScatterKind::UMax;
  if ((needsIntegers && !element.isInteger()) ||
      (element.isInteger(1) && getKind() != ScatterKind::Replace))
    return emitOpError("cannot combine ")
           << element << " by '" << stringifyEnum(getKind()) << "'";
  if (hasNoIndices())
    return success();

  if (indices.size() != data.size() || updates.size() != data.size())
    return emitOpError("has indices of rank ")
           << indices.size() << " and updates of rank " << updates.size()
           << ", expected the data's rank " << data.size();
  for (int64_t axis : llvm::seq<int64_t>(std::ssize(data))) {
    auto exceeds = [&](ArrayRef<int64_t> limits) {
      return !mayBeEqual(indices[axis], limits[axis]) &&
             indices[axis] > limits[axis];
    };
    bool exceedsUpdates = exceeds(updates);
    if (exceedsUpdates || (axis != getPositiveAxis() && exceeds(data)))
      return emitOpError("has ")
             << indices[axis] << " indices on axis " << axis
             << ", expected at most the "
             << (exceedsUpdates ? updates : data)[axis] << " of the "
             << (exceedsUpdates ? "updates" : "data");
  }
  return success();
}

OpFoldResult ScatterOp::fold(FoldAdaptor) {
  return hasNoIndices() ? getData() : OpFoldResult();
}
