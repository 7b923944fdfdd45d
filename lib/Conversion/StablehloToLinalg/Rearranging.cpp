//===- Rearranging.cpp - StableHLO that makes or moves data ---------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Rules.h"

#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/DialectResourceBlobManager.h"
#include "mlir/IR/Matchers.h"
#include "llvm/ADT/StringSwitch.h"
#include "llvm/Support/JSON.h"
#include "llvm/Support/Regex.h"

using namespace mlir;
using namespace mlir::quant_peft;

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

/// For an op with `numData` operands, and one more for its result's shape if it
/// is the dynamic form. Check `op` afterwards.
static Shape readResultShape(TensorBuilder &b, SourceOp &op, size_t numData) {
  bool isDynamic = op.getKind().starts_with("dynamic_");
  if (!op.expectOperands(numData + isDynamic))
    return {};
  RankedTensorType type = op.getResultType();
  if (isDynamic)
    return op.completeShape(b, op.readIndices(b, numData, type.getRank()));
  op.expect(type.hasStaticShape(), "a result of static shape");
  return b.getShape(type.getShape());
}

static Values convertIota(TensorBuilder &b, SourceOp &op) {
  int64_t axis = op.readInteger("iota_dimension");
  Shape shape = readResultShape(b, op, 0);
  if (!op.expectAxes({axis}, std::ssize(shape)))
    return {};
  return {b.generate(shape, {}, [&](ArrayRef<Term>) {
    return b.loopIndex(axis).to(op.getResultType().getElementType());
  })};
}

/// A dynamic extent is not stretched; a call in which it would be is an error.
static Values convertBroadcast(TensorBuilder &b, SourceOp &op) {
  SmallVector<int64_t> axes = op.readList("broadcast_dimensions");
  Shape shape = readResultShape(b, op, 1);
  if (!op.expectAxes({axes}, std::ssize(shape)) ||
      !op.expect(std::ssize(axes) == op.getRank(0),
                 "one result axis per operand axis"))
    return {};

  RankedTensorType type = op.getResultType();
  TensorBuilder::Access source = b.along(op.getOperand(0), axes);
  for (auto [index, axis, extent] :
       llvm::zip(source.indices, axes, op.getShape(0))) {
    if (extent == 1 && type.getDimSize(axis) != 1)
      index = b.getAffineConstantExpr(0);
    else
      op.expect(mayEqual(extent, type.getDimSize(axis)),
                "to stretch only axes of extent 1");
  }

  SplatElementsAttr splat;
  if (!matchPattern(op.getOperand(0), m_Constant(&splat)))
    return {b.generate(shape, source, copyElement)};
  if (!type.hasStaticShape())
    return {b.fill(
        shape, arith::ConstantOp::create(b, splat.getSplatValue<TypedAttr>()))};
  return {arith::ConstantOp::create(
      b, splat.resizeSplat(splat.getType().clone(type.getShape())))};
}

static Values convertReshape(TensorBuilder &b, SourceOp &op) {
  Shape shape = readResultShape(b, op, 1);
  if (!op.isValid() ||
      !op.require(b,
                  b.countElements(shape).equals(
                      b.countElements(b.getShape(op.getOperand(0)))),
                  "as many elements in the result as in the operand"))
    return {};
  return {b.reshape(op.getOperand(0), shape)};
}

/// The last axis holds the parts of a wider element, the lowest bits first.
static Values convertBitcast(TensorBuilder &b, SourceOp &op) {
  if (!op.expectOperands(1))
    return {};
  Value source = op.getOperand(0);
  Type target = op.getResultType().getElementType();
  int64_t from = getTensorType(source).getElementTypeBitWidth(),
          to = target.getIntOrFloatBitWidth();
  if (from == to)
    return convertElementwise(b, op);
  int64_t numParts = std::max(from, to) / std::min(from, to);
  if (!op.expect(numParts * std::min(from, to) == std::max(from, to) &&
                     (from > to ||
                      (op.getRank(0) > 0 && op.getShape(0).back() == numParts)),
                 "a last axis with the parts of each wider element"))
    return {};

  Type fromBits = b.getIntegerType(from), toBits = b.getIntegerType(to);
  Shape shape = b.getShape(source);
  if (from > to) {
    shape.push_back(b.getIndexAttr(numParts));
    return {b.generate(shape, b.whole(source), [&](ArrayRef<Term> x) {
      Term shift = (b.loopIndex(op.getRank(0)) * to).to(fromBits);
      return x[0].bitcast(fromBits).shiftRightLogical(shift).to(toBits).bitcast(
          target);
    })};
  }
  shape.pop_back();
  auto parts = llvm::map_to_vector(llvm::seq(numParts), [&](int64_t part) {
    return b.selecting(source, part);
  });
  return {b.generate(shape, parts, [&](ArrayRef<Term> x) {
    Term bits = b.constant(toBits, 0);
    for (auto [part, value] : llvm::enumerate(x))
      bits = bits | value.bitcast(fromBits).zeroExtend(toBits) << part * from;
    return bits.bitcast(target);
  })};
}

static Values convertTranspose(TensorBuilder &b, SourceOp &op) {
  SmallVector<int64_t> permutation = op.readList("permutation");
  if (!op.expectOperands(1) || !op.expectAxes({permutation}, op.getRank(0)) ||
      !op.expect(std::ssize(permutation) == op.getRank(0),
                 "a permutation of all axes"))
    return {};
  return {b.transpose(op.getOperand(0), permutation)};
}

Value quant_peft::reverse(TensorBuilder &b, Value tensor,
                          ArrayRef<int64_t> axes) {
  Shape shape = b.getShape(tensor);
  // An affine map cannot hold a dynamic extent.
  if (llvm::any_of(axes, [&](int64_t axis) { return isa<Value>(shape[axis]); }))
    return b.generate(shape, {}, [&](ArrayRef<Term>) {
      Values position = b.loopIndices(shape.size());
      for (int64_t axis : axes)
        position[axis] = b.term(shape[axis]) - 1 - position[axis];
      return b.extract(tensor, position);
    });
  TensorBuilder::Access source = b.whole(tensor);
  for (int64_t axis : axes)
    source.indices[axis] =
        getTensorType(tensor).getDimSize(axis) - 1 - source.indices[axis];
  return b.generate(shape, source, copyElement);
}

static Values convertReverse(TensorBuilder &b, SourceOp &op) {
  SmallVector<int64_t> axes = op.readList("dimensions");
  if (!op.expectOperands(1) || !op.expectAxes({axes}, op.getRank(0)))
    return {};
  return {reverse(b, op.getOperand(0), axes)};
}

static Values convertDimensionSize(TensorBuilder &b, SourceOp &op) {
  int64_t axis = op.readInteger("dimension");
  if (!op.expectOperands(1) || !op.expectAxes({axis}, op.getRank(0)))
    return {};
  Term extent = b.term(b.getShape(op.getOperand(0))[axis]);
  op.require(b, extent <= INT32_MAX, "an extent that fits in 32 bits");
  auto type = RankedTensorType::get({}, b.getI32Type());
  return {b.createOrFold<tensor::FromElementsOp>(
      type, b.createOrFold<arith::IndexCastOp>(b.getI32Type(), extent))};
}

/// The message has places for extents, which a plan's messages cannot fill.
static Values convertShapeAssertion(TensorBuilder &b, SourceOp &op) {
  auto text = op->getAttrOfType<StringAttr>("error_message");
  if (!op.expect(
          text && !op.getOperands().empty() && op.getRank(0) == 0 &&
              getTensorType(op.getOperand(0)).getElementType().isInteger(1),
          "a boolean scalar and an error message"))
    return {};
  std::string message =
      llvm::json::fixUTF8(text.getValue().split(" Obtained dimension").first);
  llvm::Regex place(R"( \(= \{[0-9]+\}\))");
  while (place.match(message))
    message = place.sub("", message);
  cf::AssertOp::create(b, getScalar(b, op.getOperand(0)), message);
  return {};
}

static Values convertConcatenate(TensorBuilder &b, SourceOp &op) {
  int64_t axis = op.readInteger("dimension");
  if (!op.expect(!op.getOperands().empty() && op->getNumResults() == 1,
                 "operands and one result") ||
      !op.expectAxes({axis}, op.getResultType().getRank()))
    return {};
  for (size_t part : llvm::seq(op.getOperands().size()))
    if (!op.expect(op.getRank(part) == op.getResultType().getRank(),
                   "operands of its result's rank"))
      return {};
  return {
      tensor::ConcatOp::create(b, op.getResultType(), axis, op.getOperands())};
}

TensorRule quant_peft::findRearrangingRule(StringRef kind) {
  return llvm::StringSwitch<TensorRule>(kind)
      .Case("bitcast_convert", convertBitcast)
      .Cases({"broadcast_in_dim", "dynamic_broadcast_in_dim"}, convertBroadcast)
      .Case("concatenate", convertConcatenate)
      .Case("constant", convertConstant)
      .Case("get_dimension_size", convertDimensionSize)
      .Cases({"iota", "dynamic_iota"}, convertIota)
      .Cases({"reshape", "dynamic_reshape"}, convertReshape)
      .Case("reverse", convertReverse)
      .Case("shape_assertion", convertShapeAssertion)
      .Case("transpose", convertTranspose)
      .Default(nullptr);
}
