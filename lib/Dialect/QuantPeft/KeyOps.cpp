//===- KeyOps.cpp - Keys of random number generators ----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Dialect/QuantPeft/QuantPeft.h"

using namespace mlir;
using namespace mlir::quant_peft;

SmallVector<int64_t> KeyType::getDataShape() const {
  if (!isPallas())
    return {2};
  return {1, getGenerator() == Generator::Pallas ? 2 : 1};
}

RankedTensorType KeyType::getDataType(RankedTensorType keys) {
  SmallVector<int64_t> shape(keys.getShape());
  shape.append(cast<KeyType>(keys.getElementType()).getDataShape());
  return RankedTensorType::get(shape, IntegerType::get(keys.getContext(), 32));
}

LogicalResult KeyOp::verify() {
  Type seed = getInput().getType().getElementType();
  if (getKeyType(getResult()).isPallas() && !seed.isInteger(32))
    return emitOpError("has a seed of ")
           << seed << ", but a Pallas key takes 'i32'";
  return success();
}

static LogicalResult verifyWords(Operation *op, Value keys, Value words) {
  RankedTensorType expected = KeyType::getDataType(getTensorType(keys));
  if (words.getType() != expected)
    return op->emitOpError("has words of type ")
           << words.getType() << ", expected " << expected;
  return success();
}

LogicalResult WrapKeyOp::verify() {
  return verifyWords(*this, getResult(), getInput());
}

OpFoldResult WrapKeyOp::fold(FoldAdaptor) {
  auto words = getInput().getDefiningOp<KeyDataOp>();
  return words && words.getInput().getType() == getType() ? words.getInput()
                                                          : OpFoldResult();
}

LogicalResult KeyDataOp::verify() {
  return verifyWords(*this, getInput(), getResult());
}

OpFoldResult KeyDataOp::fold(FoldAdaptor) {
  auto keys = getInput().getDefiningOp<WrapKeyOp>();
  return keys ? keys.getInput() : OpFoldResult();
}

LogicalResult ToPallasKeyOp::verify() {
  KeyType from = getKeyType(getInput()), to = getKeyType(getResult());
  if (from.isPallas() || !to.isPallas())
    return emitOpError("converts ")
           << from << " to " << to
           << ", expected a threefry or philox key to a Pallas key";
  return success();
}

LogicalResult SplitOp::verify() {
  RankedTensorType keys = getKey().getType();
  if (getKeyType(getKey()).isPallas())
    return emitOpError("cannot split ")
           << keys.getElementType()
           << "; split before to_pallas_key, or use fold_in";
  ArrayRef<int64_t> shape = getType().getShape();
  if (getType().clone(shape.take_front(keys.getRank())) != keys)
    return emitOpError("returns ") << getType() << ", expected " << keys
                                   << " with more axes at the end";
  return verifySizes(*this, shape.drop_front(keys.getRank()), getSizes());
}

LogicalResult FoldInOp::inferReturnTypes(MLIRContext *,
                                         std::optional<Location> location,
                                         Adaptor adaptor,
                                         SmallVectorImpl<Type> &types) {
  RankedTensorType keys = getTensorType(adaptor.getKey()),
                   data = getTensorType(adaptor.getData());
  if (keys.getRank() && data.getRank() && keys.getShape() != data.getShape())
    return emitOptionalError(location, "has data of type ", data,
                             ", expected rank 0 or ",
                             data.clone(keys.getShape()));
  types.push_back(keys.getRank() ? keys : keys.clone(data.getShape()));
  return success();
}

template <typename Op>
static LogicalResult verifyBlockFunction(Op op, int64_t counterWords) {
  RankedTensorType key = op.getKey().getType(), counter = op.getType();
  SmallVector<int64_t> shape(counter.getShape());
  if (shape.empty() || shape.back() != counterWords)
    return op.emitOpError("has counters of type ")
           << counter << ", expected " << counterWords
           << " words on the last axis";
  shape.back() = 2;
  if (key != key.clone({2}) && key != key.clone(shape))
    return op.emitOpError("has a key of type ")
           << key << ", expected " << key.clone({2}) << " or "
           << key.clone(shape);
  return success();
}

LogicalResult Threefry2x32Op::verify() { return verifyBlockFunction(*this, 2); }
LogicalResult Philox4x32Op::verify() { return verifyBlockFunction(*this, 4); }
