//===- Rearranging.cpp - StableHLO that makes or moves data ---------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "SourceOp.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/DialectResourceBlobManager.h"
#include "mlir/IR/Matchers.h"
#include "llvm/ADT/StringSwitch.h"

using namespace mlir;
using namespace mlir::quant_peft;

using Values = SmallVector<Value>;

static Value copyElement(ArrayRef<Term> x) { return x[0]; }

static Values convertConstant(TensorBuilder &b, SourceOp &op) {
  if (!op.expectOperands(0))
    return {};
  RankedTensorType type = op.getResultType();
  auto value = op->getAttrOfType<ElementsAttr>("value");
  if (!op.expect(value && getSignless(value.getType()) == type,
                 "a value of its result's type"))
    return {};
  if (auto dense = dyn_cast<DenseElementsAttr>(value))
    value = dense.bitcast(type.getElementType());
  else if (auto resource = dyn_cast<DenseResourceElementsAttr>(value))
    value = DenseResourceElementsAttr::get(type, resource.getRawHandle());
  return {arith::ConstantOp::create(b, value)};
}

static Values convertIota(TensorBuilder &b, SourceOp &op) {
  int64_t axis = op.readInteger("iota_dimension");
  if (!op.expectOperands(0) ||
      !op.expectAxes({axis}, op.getResultType().getRank()))
    return {};
  return {b.generate(
      b.getShape(op.getResultType().getShape()), {}, [&](ArrayRef<Term>) {
        return b.loopIndex(axis).to(op.getResultType().getElementType());
      })};
}

static Values convertBroadcast(TensorBuilder &b, SourceOp &op) {
  SmallVector<int64_t> axes = op.readList("broadcast_dimensions");
  if (!op.expectOperands(1))
    return {};
  ArrayRef<int64_t> shape = op.getResultType().getShape();
  if (!op.expectAxes({axes}, std::ssize(shape)) ||
      !op.expect(std::ssize(axes) == op.getRank(0),
                 "one result axis per operand axis"))
    return {};
  TensorBuilder::Access source = b.along(op.getOperand(0), axes);
  for (auto [index, axis, extent] :
       llvm::zip(source.indices, axes, op.getShape(0)))
    if (extent != shape[axis] &&
        op.expect(extent == 1, "to stretch only axes of extent 1"))
      index = b.getAffineConstantExpr(0);

  SplatElementsAttr splat;
  if (matchPattern(op.getOperand(0), m_Constant(&splat)))
    return {arith::ConstantOp::create(
        b, splat.resizeSplat(splat.getType().clone(shape)))};
  return {b.generate(b.getShape(shape), source, copyElement)};
}

static Values convertReshape(TensorBuilder &b, SourceOp &op) {
  if (!op.expectOperands(1) ||
      !op.expect(op.getResultType().getNumElements() ==
                     ShapedType::getNumElements(op.getShape(0)),
                 "as many elements in the result as in the operand"))
    return {};
  return {b.reshape(op.getOperand(0), op.getResultType().getShape())};
}

static Values convertTranspose(TensorBuilder &b, SourceOp &op) {
  SmallVector<int64_t> permutation = op.readList("permutation");
  if (!op.expectOperands(1) || !op.expectAxes({permutation}, op.getRank(0)) ||
      !op.expect(std::ssize(permutation) == op.getRank(0),
                 "a permutation of all axes"))
    return {};
  return {b.transpose(op.getOperand(0), permutation)};
}

static Values convertReverse(TensorBuilder &b, SourceOp &op) {
  SmallVector<int64_t> axes = op.readList("dimensions");
  if (!op.expectOperands(1) || !op.expectAxes({axes}, op.getRank(0)))
    return {};
  TensorBuilder::Access source = b.whole(op.getOperand(0));
  for (int64_t axis : axes)
    source.indices[axis] = op.getShape(0)[axis] - 1 - source.indices[axis];
  return {b.generate(b.getShape(op.getShape(0)), source, copyElement)};
}

static Values convertConcatenate(TensorBuilder &b, SourceOp &op) {
  int64_t axis = op.readInteger("dimension");
  if (!op.expect(!op.getOperands().empty() && op->getNumResults() == 1,
                 "operands and one result") ||
      !op.expectAxes({axis}, op.getResultType().getRank()))
    return {};
  return {
      tensor::ConcatOp::create(b, op.getResultType(), axis, op.getOperands())};
}

TensorRule quant_peft::findRearrangingRule(StringRef kind) {
  return llvm::StringSwitch<TensorRule>(kind)
      .Case("broadcast_in_dim", convertBroadcast)
      .Case("concatenate", convertConcatenate)
      .Case("constant", convertConstant)
      .Case("iota", convertIota)
      .Case(
          "optimization_barrier",
          +[](TensorBuilder &, SourceOp &op) {
            return Values(op.getOperands());
          })
      .Case("reshape", convertReshape)
      .Case("reverse", convertReverse)
      .Case("transpose", convertTranspose)
      .Default(nullptr);
}
