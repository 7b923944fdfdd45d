//===- RecurrenceOps.cpp - Recurrent layers -------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Dialect/QuantPeft/QuantPeft.h"

#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace mlir::quant_peft;

LogicalResult quant_peft::verifyRecurrence(Operation *op, ValueRange operands) {
  ArrayRef<int64_t> query = getTensorType(operands[0]).getShape(),
                    decay = getTensorType(operands[3]).getShape();
  int64_t sequences = query[0], tokens = query[1], heads = query[2],
          depth = query[3], features = getTensorType(operands[2]).getDimSize(3);
  if (heads < 0 || depth <= 0 || features <= 0)
    return op->emitOpError("needs static heads, and a static depth and "
                           "features that are not empty");
  const std::array<std::pair<StringRef, SmallVector<int64_t>>, 5> expected = {
      {{"key", {sequences, tokens, heads, depth}},
       {"value", {sequences, tokens, heads, features}},
       {"decay",
        {sequences, tokens, heads, decay[3] == 1 ? 1 : depth,
         decay[4] == 1 ? 1 : features}},
       {"state", {sequences, heads, depth, features}},
       {"erasure", {sequences, tokens, heads}}}};
  for (auto [operand, wanted] : llvm::zip(operands.drop_front(), expected)) {
    RankedTensorType type = getTensorType(operand);
    size_t varying = wanted.first == "state" ? 1 : 2;
    if (failed(verifyCompatibleShape(type.getShape(), wanted.second)) ||
        ShapedType::isDynamicShape(type.getShape().drop_front(varying)))
      return op->emitOpError("has the ")
             << wanted.first << " " << type << ", expected "
             << type.clone(wanted.second);
  }
  return success();
}

LogicalResult RecurrenceOp::verify() {
  if (getMixed().getType() != getValue().getType() ||
      getLast().getType() != getState().getType())
    return emitOpError("needs results of the types of its value and its state");
  return verifyRecurrence(*this, getOperands());
}
