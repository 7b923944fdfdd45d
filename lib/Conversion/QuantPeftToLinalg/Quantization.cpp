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
#include "Lowerings.h"

#include "mlir/Dialect/Math/IR/Math.h"

#include <bit>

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

/// The elements along the axes.
Term PlainQuantizer::countDepth(Value values) {
  TensorBuilder::Shape shape = b.getShape(values);
  return b.countElements(
      llvm::map_to_vector(axes, [&](int64_t axis) { return shape[axis]; }));
}

void PlainQuantizer::requireScaleFits(Operation *op, Value scale,
                                      Value values) {
  if (!scheme.isGrouped() || !getTensorType(scale).isDynamicDim(axes.back()))
    return;
  Term groups = countDepth(values).divideCeil(scheme.getGroupSize());
  b.require(op, groups.equals(b.term(b.getShape(scale)[axes.back()])),
            "one scale for each group");
}

Value PlainQuantizer::findGroupExtremes(Value input) {
  RankedTensorType type = getTensorType(input);
  SmallVector<int64_t> scaleShape = scheme.getScaleShape(type.getShape(), axes);
  TensorBuilder::Shape shape = b.getShape(input);
  Term depth = countDepth(input);
  for (int64_t axis : axes)
    shape[axis] = b.getIndexAttr(1);
  shape[axes.back()] =
      b.toExtent(depth.divideCeil(scheme.getGroupSize()),
                 ShapedType::isStatic(scaleShape[axes.back()]));
  // linalg takes the length of a loop from an operand, though none is read.
  int64_t memberLoop = type.getRank();
  Value members =
      b.empty(b.getShape(std::min(scheme.getGroupSize(),
                                  depth.getConstant().value_or(INT64_MAX))),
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
                for (int64_t axis : llvm::reverse(llvm::drop_begin(axes))) {
                  position[axis] = flat % type.getDimSize(axis);
                  flat = flat / type.getDimSize(axis);
                }
                position[axes.front()] = flat;
                return {keepExtreme(b.extract(input, position), x[1])};
              })
      .front();
}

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

Type PlainQuantizer::getComputeType() {
  return scheme.dividesByScale() ? Type(scheme.getScaleType()) : b.getF32Type();
}

/// In the type of `extreme`, so a Q4_0 scale is not yet narrowed.
Term PlainQuantizer::findScale(Term extreme) {
  if (!scheme.hasCodes())
    return extreme.like(sfp8::largest) / extreme.abs().max(sfp8::floor);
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

Term PlainQuantizer::getMultiplier(Term scale) {
  if (scheme.dividesByScale())
    return scale;
  return (scale.abs() < 0x1p-126).select(0, scale.like(1) / scale);
}

/// Adding and removing a large number rounds to the last place of that.
static Term roundToSfp8(TensorBuilder &b, Term value) {
  constexpr int32_t exponentOne = 1 << 23, exponentMask = 0x7f800000;
  constexpr int32_t lowest = std::bit_cast<int32_t>(sfp8::floor) & exponentMask;
  Term exponent = value.bitcast(b.getI32Type()) & exponentMask;
  // A small value has the step that a fine one of twice its size would have.
  Term coarse = exponent.max(
      (exponent + exponentOne).min(std::bit_cast<int32_t>(sfp8::finePower)));
  Term shifter =
      (coarse + (20 * exponentOne + exponentOne / 2)).bitcast(value.getType());
  return b.unless(exponent < lowest, value + shifter - shifter, [&] {
    constexpr float lowestShifter = std::bit_cast<float>(lowest) * 0x1p21f;
    Term size = value.abs();
    Term rounded =
        (size < sfp8::smallest)
            .select(sfp8::smallest, size + lowestShifter - lowestShifter);
    return (size < sfp8::underflow)
        .select(0, rounded)
        .apply<math::CopySignOp>(value);
  });
}

Term PlainQuantizer::round(Term scaled) {
  if (!scheme.hasCodes())
    return roundToSfp8(b, scaled);
  Term code = scheme.dividesByScale()
                  ? scaled.apply<math::RoundEvenOp>()
                  : (scaled + 8.5).apply<math::FloorOp>() - 8;
  return code.clamp(scheme.getMinCode(), scheme.getMaxCode());
}

Term PlainQuantizer::encode(Term value, Term multiplier) {
  Term code = round(value * multiplier);
  return code.isNaN()
      .select(0, code)
      .to(b.getI32Type())
      .to(scheme.getCodeType());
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
  input = b.convert(input, getComputeType());
  Value scale = givenScale;
  if (!scale)
    scale = b.map(findExtremes(input),
                  [&](ArrayRef<Term> x) { return findScale(x[0]); });
  return quantizeBy(input, b.convert(scale, getComputeType()));
}

std::pair<Value, Value> PlainQuantizer::quantizeBy(Value input, Value scale) {
  Value codes = b.generate(
      b.getShape(input), {b.whole(input), accessScale(scale, input)},
      [&](ArrayRef<Term> x) { return encode(x[0], getMultiplier(x[1])); });
  return {codes, b.convert(scale, scheme.getScaleType())};
}

Value PlainQuantizer::dequantize(Value codes, Value scale, Type elementType) {
  return b.generate(
      b.getShape(codes), {b.whole(codes), accessScale(scale, codes)},
      [&](ArrayRef<Term> x) { return decode(x[0], x[1], elementType); });
}

Value PlainQuantizer::simulate(Value input) {
  Type type = getTensorType(input).getElementType();
  if (!scheme.hasCodes()) {
    input = b.convert(input, getComputeType());
    Value scale = b.map(findExtremes(input),
                        [&](ArrayRef<Term> x) { return findScale(x[0]); });
    return b.generate(b.getShape(input),
                      {b.whole(input), accessScale(scale, input)},
                      [&](ArrayRef<Term> x) {
                        return decode(round(x[0] * x[1]), x[1], type) + 0.0;
                      });
  }
  auto [codes, scale] = quantize(input, /*givenScale=*/{});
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

SmallVector<Value> quant_peft::lower(TensorBuilder &b, QuantizeOp op) {
  PlainQuantizer quantizer(b, op.getScheme(), op.getAxes());
  if (op.getGivenScale())
    quantizer.requireScaleFits(op, op.getGivenScale(), op.getInput());
  auto [codes, scale] = quantizer.quantize(op.getInput(), op.getGivenScale());
  return {codes, scale};
}

Value quant_peft::lower(TensorBuilder &b, DequantizeOp op) {
  PlainQuantizer quantizer(b, op.getScheme(), op.getAxes());
  quantizer.requireScaleFits(op, op.getScale(), op.getCodes());
  return quantizer.dequantize(op.getCodes(), op.getScale(),
                              op.getType().getElementType());
}

Value quant_peft::lower(TensorBuilder &b, SimulateQuantOp op) {
  SchemeAttr scheme = op.resolveScheme();
  if (!scheme)
    return op.getInput();
  SmallVector<int64_t> axes = op.resolveAxes();
  if (op.needsWholeBlocks())
    requireWholeBlocks(b, op, op.getInput(), axes.front());
  return PlainQuantizer(b, scheme, axes).simulate(op.getInput());
}
