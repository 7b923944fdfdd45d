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

#include "quant-peft/Builders/Codes.h"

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

Value PlainQuantizer::mapWithScale(Value values, ArrayRef<Value> scale,
                                   TensorBuilder::Body body) {
  SmallVector<TensorBuilder::Access> inputs = {b.whole(values)};
  for (Value part : scale)
    inputs.push_back(accessScale(part, values));
  return b.generate(b.getShape(values), inputs, body);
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

Value PlainQuantizer::reduceGroups(Value input, double initial,
                                   Combiner combine) {
  RankedTensorType type = getTensorType(input);
  SmallVector<int64_t> scaleShape =
      scheme.getGroupsShape(type.getShape(), axes);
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
  Value start = b.fill(shape, b.constant(type.getElementType(), initial));
  return b
      .reduce(memberLoop + 1, b.along(members, memberLoop), b.whole(start),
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
                return {combine(b.extract(input, position), x[1])};
              })
      .front();
}

/// Combines the elements that share a scale, in the shape of the scales.
Value PlainQuantizer::reduceShared(Value input, double initial,
                                   Combiner combine) {
  if (scheme.isGrouped())
    return reduceGroups(input, initial, combine);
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
  Value start = b.fill(
      keptShape, b.constant(getTensorType(input).getElementType(), initial));
  Value combined =
      b.reduce(std::ssize(shape), b.whole(input), b.along(start, kept),
               [&](ArrayRef<Term> x) -> SmallVector<Value> {
                 return {combine(x[0], x[1])};
               })
          .front();
  return b.generate(shape, b.along(combined, kept),
                    [](ArrayRef<Term> x) { return x[0]; });
}

Value PlainQuantizer::findExtremes(Value input) {
  return reduceShared(input, 0, [&](Term value, Term best) -> Value {
    return scheme.isGrouped() ? keepExtreme(value, best)
                              : Value(best.max(value.abs()));
  });
}

/// A range with a zero point includes 0, which so stays exact.
SmallVector<Value, 2> PlainQuantizer::findScaleAndOffset(Value input) {
  bool fromZero = scheme.hasZeroPoint();
  Value lowest =
      reduceShared(input, fromZero ? 0 : INFINITY, [](Term value, Term best) {
        return ((value < best) | value.isNaN()).select(value, best);
      });
  Value highest =
      reduceShared(input, fromZero ? 0 : -INFINITY, [](Term value, Term best) {
        return ((value > best) | value.isNaN()).select(value, best);
      });
  Value step = b.map({lowest, highest}, [&](ArrayRef<Term> x) {
    return narrow((x[1] - x[0]) / (scheme.getMaxCode() - scheme.getMinCode()));
  });
  if (scheme.hasMinimum())
    return {step, lowest};
  return {step, b.map({lowest, step}, [&](ArrayRef<Term> x) {
            return round(x[0].like(scheme.getMinCode()) -
                         x[0] * getMultiplier(x[1])) +
                   0.0;
          })};
}

Type PlainQuantizer::getComputeType() {
  return scheme.dividesByScale() ? Type(scheme.getScaleType()) : b.getF32Type();
}

/// The step that codes are found with.
Term PlainQuantizer::narrow(Term scale) {
  return scheme.isFromGgml()
             ? scale
             : scale.to(scheme.getScaleType()).to(scale.getType());
}

/// In the type of `extreme`.
Term PlainQuantizer::findScale(Term extreme) {
  if (!scheme.hasCodes())
    return extreme.like(sfp8::largest) / extreme.abs().max(sfp8::floor);
  if (scheme.getFormat() == CodeFormat::Q4_0)
    return extreme / scheme.getMinCode();
  if (scheme.isNormalFloat())
    return narrow(extreme.abs());
  if (!scheme.dividesByScale())
    return narrow(extreme.abs() / scheme.getMaxCode());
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

static Term roundToNormalFloat(Term scaled) {
  Term code = scaled.like(-8);
  for (size_t index : llvm::seq(nf4::values.size() - 1))
    code = (scaled > nf4::getThreshold(index))
               .select(static_cast<double>(index) - 7, code);
  return scaled.isNaN().select(scaled, code);
}

/// Not `floor(size + 0.5)`, whose sum would round too.
static Term roundAwayFromZero(Term scaled) {
  Term size = scaled.abs(), whole = size.apply<math::FloorOp>();
  return (size - whole >= 0.5)
      .select(whole + 1, whole)
      .apply<math::CopySignOp>(scaled);
}

Term PlainQuantizer::round(Term scaled) {
  auto saturate = [&](Term code) {
    return code.clamp(scheme.getMinCode(), scheme.getMaxCode());
  };
  switch (scheme.getFormat()) {
  case CodeFormat::Int4:
  case CodeFormat::Int8:
    return saturate(scaled.apply<math::RoundEvenOp>());
  case CodeFormat::Q4_0:
    return saturate((scaled + 8.5).apply<math::FloorOp>() - 8);
  case CodeFormat::Q4_1:
    return saturate((scaled + 0.5).apply<math::FloorOp>() - 8);
  case CodeFormat::Q8_0:
    return saturate(roundAwayFromZero(scaled));
  case CodeFormat::Nf4:
    return roundToNormalFloat(scaled);
  case CodeFormat::Sfp8:
    return roundToSfp8(b, scaled);
  }
  llvm_unreachable("unknown code format");
}

Term PlainQuantizer::encode(Term value, ArrayRef<Term> scale) {
  if (scheme.hasMinimum())
    value = value - scale[1];
  Term scaled = value * getMultiplier(scale[0]);
  if (scheme.hasZeroPoint())
    scaled = scaled.apply<math::RoundEvenOp>() + scale[1];
  Term code = round(scaled);
  return code.isNaN()
      .select(0, code)
      .to(b.getI32Type())
      .to(scheme.getCodeType());
}

Term PlainQuantizer::decode(Term code, ArrayRef<Term> scale, Type elementType) {
  Type type = scale.front().getType();
  if (type != elementType || scheme.hasOffsets() || scheme.isNormalFloat())
    type = getSumType(elementType);
  auto widen = [&](Term part) { return part.to(type); };
  return restoreCode(b, scheme, widen(code), llvm::map_to_vector(scale, widen))
      .to(elementType);
}

Value PlainQuantizer::findCodes(Value input, ArrayRef<Value> scale) {
  return mapWithScale(input, scale, [&](ArrayRef<Term> x) {
    return encode(x[0], x.drop_front());
  });
}

std::pair<Value, Value> PlainQuantizer::quantize(Value input,
                                                 Value givenScale) {
  input = b.convert(input, getComputeType());
  if (givenScale)
    return {
        findCodes(input, splitScale(b, scheme,
                                    b.convert(givenScale, getComputeType()))),
        givenScale};
  if (!scheme.hasOffsets())
    return quantizeBy(input, b.map(findExtremes(input), [&](ArrayRef<Term> x) {
      return findScale(x[0]);
    }));
  SmallVector<Value, 2> scale = findScaleAndOffset(input);
  return {findCodes(input, scale),
          b.convert(joinScale(b, scale), scheme.getScaleType())};
}

std::pair<Value, Value> PlainQuantizer::quantizeBy(Value input, Value scale) {
  return {findCodes(input, scale), b.convert(scale, scheme.getScaleType())};
}

Value PlainQuantizer::dequantize(Value codes, Value scale, Type elementType) {
  return mapWithScale(codes, splitScale(b, scheme, scale),
                      [&](ArrayRef<Term> x) {
                        return decode(x[0], x.drop_front(), elementType);
                      });
}

Value PlainQuantizer::simulate(Value input) {
  Type type = getTensorType(input).getElementType();
  if (!scheme.hasCodes()) {
    input = b.convert(input, getComputeType());
    Value scale = b.map(findExtremes(input),
                        [&](ArrayRef<Term> x) { return findScale(x[0]); });
    return mapWithScale(input, scale, [&](ArrayRef<Term> x) {
      return decode(round(x[0] * x[1]), x[1], type) + 0.0;
    });
  }
  auto [codes, scale] = quantize(input, /*givenScale=*/{});
  return mapWithScale(
      codes, splitScale(b, scheme, scale), [&](ArrayRef<Term> x) {
        // Adding +0 clears the sign of a zero; an infinite scale
        // adds NaN instead.
        return decode(x[0], x.drop_front(), type) + (x[1] + -x[1]).to(type);
      });
}

Value PlainQuantizer::roundActivations(Value input) {
  input = b.convert(input, b.getF32Type());
  return mapWithScale(input, findExtremes(input), [&](ArrayRef<Term> x) {
    Term size = x[1].abs();
    Term inverse =
        (size.like(scheme.getMaxCode()) / size).min(getLargest(size.getType()));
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
