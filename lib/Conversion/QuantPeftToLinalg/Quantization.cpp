//===- Quantization.cpp - Plain quantization ------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// The order of operations is that of gemma.peft and ggml, rounding for
// rounding. lib/Weights/Quantizer.cpp does the same on the host.
//
//===----------------------------------------------------------------------===//

#include "Quantization.h"

#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;
using namespace mlir::quant_peft;

static double getLargest(Type type) {
  return APFloat::getLargest(cast<FloatType>(type).getFloatSemantics())
      .convertToDouble();
}

/// The first value of largest magnitude, or a NaN.
static Value keepExtreme(Term value, Term best) {
  return ((value.abs() > best.abs()) | value.isNaN()).select(value, best);
}

TensorBuilder::Access PlainQuantizer::accessScale(Value scale, Value values) {
  TensorBuilder::Access access = b.broadcasting(scale);
  if (scheme.isGrouped()) {
    AffineExpr position = b.getAffineConstantExpr(0);
    for (int64_t axis : axes)
      position = position * getTensorType(values).getDimSize(axis) +
                 b.getAffineDimExpr(axis);
    access.indices[axes.back()] = position.floorDiv(scheme.getGroupSize());
  }
  return access;
}

Value PlainQuantizer::findGroupExtremes(Value input) {
  RankedTensorType type = getTensorType(input);
  SmallVector<int64_t> scaleShape = scheme.getScaleShape(type.getShape(), axes);
  TensorBuilder::Shape shape = b.getShape(input);
  int64_t depth = 1;
  for (int64_t axis : axes) {
    shape[axis] = b.getIndexAttr(scaleShape[axis]);
    depth *= type.getDimSize(axis);
  }
  // linalg takes the length of a loop from an operand, though none is read.
  int64_t memberLoop = type.getRank();
  Value members = b.empty(b.getShape(std::min(scheme.getGroupSize(), depth)),
                          b.getI1Type());
  Value zeros = b.fill(shape, b.constant(type.getElementType(), 0));
  return b
      .reduce(memberLoop + 1, b.along(members, memberLoop), b.whole(zeros),
              [&](ArrayRef<Term> x) -> SmallVector<Value> {
                SmallVector<Value> position;
                for (int64_t axis : llvm::seq(type.getRank()))
                  position.push_back(b.loopIndex(axis));
                // A short group repeats its last element, which changes no
                // extreme.
                Term flat =
                    (b.term(position[axes.back()]) * scheme.getGroupSize() +
                     b.loopIndex(memberLoop))
                        .min(depth - 1);
                for (int64_t axis : llvm::reverse(axes)) {
                  position[axis] = flat % type.getDimSize(axis);
                  flat = flat / type.getDimSize(axis);
                }
                return {keepExtreme(b.extract(input, position), x[1])};
              })
      .front();
}

/// A tensor in the shape of the scales. Signs are kept only within groups.
Value PlainQuantizer::findExtremes(Value input) {
  if (scheme.isGrouped())
    return findGroupExtremes(input);
  TensorBuilder::Shape shape = b.getShape(input), keptShape;
  SmallVector<int64_t> kept;
  for (auto [axis, extent] : llvm::enumerate(shape)) {
    if (llvm::is_contained(axes, axis)) {
      extent = b.getIndexAttr(1);
    } else {
      kept.push_back(static_cast<int64_t>(axis));
      keptShape.push_back(extent);
    }
  }
  Value zeros =
      b.fill(keptShape, b.constant(getTensorType(input).getElementType(), 0));
  Value largest =
      b.reduce(std::ssize(shape), b.whole(input), b.along(zeros, kept),
               [](ArrayRef<Term> x) -> SmallVector<Value> {
                 return {x[1].max(x[0].abs())};
               })
          .front();
  return b.generate(shape, b.along(largest, kept),
                    [](ArrayRef<Term> x) { return x[0]; });
}

/// In the type of `extreme`, so a Q4_0 scale is not yet narrowed.
Term PlainQuantizer::findScale(Term extreme) {
  if (!scheme.dividesByScale())
    return extreme / scheme.getMinCode();
  Term size = extreme.abs(), top = size.like(scheme.getMaxCode());
  Term exactSize = size.to(b.getF32Type());
  // Above 2^126 the reciprocal would be subnormal.
  Term scale =
      (exactSize > 0x1p126).select(top / size, top * (size.like(1) / size));
  return (exactSize < 0x1p-126)
      .select(1, scale.min(getLargest(scale.getType())));
}

Term PlainQuantizer::encode(Term value, Term scale) {
  Term code;
  if (scheme.dividesByScale()) {
    code = (value * scale).apply<math::RoundEvenOp>();
  } else {
    Term inverse = (scale.abs() < 0x1p-126).select(0, scale.like(1) / scale);
    code = (value * inverse + 8.5).apply<math::FloorOp>() - 8;
  }
  code = code.isNaN().select(
      0, code.clamp(scheme.getMinCode(), scheme.getMaxCode()));
  return code.to(b.getI32Type()).to(scheme.getCodeType());
}

Term PlainQuantizer::decode(Term code, Term scale, Type elementType) {
  Type type = scale.getType();
  if (type != elementType)
    type = getSumType(elementType);
  code = code.to(type);
  scale = scale.to(type);
  return (scheme.dividesByScale() ? code / scale : code * scale)
      .to(elementType);
}

std::pair<Value, Value> PlainQuantizer::quantize(Value input,
                                                 Value givenScale) {
  Type computeType =
      scheme.dividesByScale() ? Type(scheme.getScaleType()) : b.getF32Type();
  input = b.convert(input, computeType);
  Value scale = givenScale;
  if (!scale)
    scale = b.map(findExtremes(input),
                  [&](ArrayRef<Term> x) { return findScale(x[0]); });
  Value codes = b.generate(
      b.getShape(input), {b.whole(input), accessScale(scale, input)},
      [&](ArrayRef<Term> x) { return encode(x[0], x[1].to(computeType)); });
  return {codes, b.convert(scale, scheme.getScaleType())};
}

Value PlainQuantizer::dequantize(Value codes, Value scale, Type elementType) {
  return b.generate(
      b.getShape(codes), {b.whole(codes), accessScale(scale, codes)},
      [&](ArrayRef<Term> x) { return decode(x[0], x[1], elementType); });
}

Value PlainQuantizer::simulate(Value input) {
  auto [codes, scale] = quantize(input, /*givenScale=*/{});
  Type type = getTensorType(input).getElementType();
  return b.generate(b.getShape(input),
                    {b.whole(codes), accessScale(scale, input)},
                    [&](ArrayRef<Term> x) {
                      // Adding +0 clears the sign of a zero; an infinite scale
                      // adds NaN instead.
                      return decode(x[0], x[1], type) + (x[1] + -x[1]).to(type);
                    });
}

Value PlainQuantizer::roundActivations(Value input) {
  input = b.convert(input, b.getF32Type());
  return b.generate(b.getShape(input),
                    {b.whole(input), accessScale(findExtremes(input), input)},
                    [&](ArrayRef<Term> x) {
                      Term size = x[1].abs();
                      Term inverse = (size.like(scheme.getMaxCode()) / size)
                                         .min(getLargest(size.getType()));
                      return (x[0] * inverse).apply<math::RoundEvenOp>() *
                             (size / scheme.getMaxCode());
                    });
}
