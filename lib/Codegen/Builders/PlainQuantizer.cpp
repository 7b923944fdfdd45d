//===- PlainQuantizer.cpp - Quantizing in upstream ops --------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// Formats/Arithmetic.h has the arithmetic on one value, which the host
// quantizer shares. This file applies it to tensors.
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Codegen/Builders/PlainQuantizer.h"

#include "quant-peft/Codegen/Builders/Codes.h"

#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;
using namespace mlir::quant_peft;

using qpf::Symbol;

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

/// A range that includes 0 keeps that exact, or keeps all minimums of one sign.
SmallVector<Value, 2> PlainQuantizer::findScaleAndOffset(Value input) {
  bool fromZero = scheme.getValue().spansZero();
  Value lowest =
      reduceShared(input, fromZero ? 0 : INFINITY, [](Term value, Term best) {
        return ((value < best) | value.isNaN()).select(value, best);
      });
  Value highest =
      reduceShared(input, fromZero ? 0 : -INFINITY, [](Term value, Term best) {
        return ((value > best) | value.isNaN()).select(value, best);
      });
  Value step = b.map({lowest, highest}, [&](ArrayRef<Term> x) {
    return FormatEmitter(b).call(qpf::findStep<Symbol>, scheme, x[0], x[1]);
  });
  if (scheme.hasMinimum())
    return {step, lowest};
  return {step, b.map({lowest, step}, [&](ArrayRef<Term> x) {
            return FormatEmitter(b).call(qpf::findZeroPoint<Symbol>, scheme,
                                         x[0], x[1]);
          })};
}

/// The multipliers of each part, and then the float of each group's block.
SmallVector<Value, 2> PlainQuantizer::factorIntoBlocks(ArrayRef<Value> wanted) {
  TensorBuilder::Shape shape = b.getShape(wanted.front());
  int64_t size = scheme.getValue().getBlockScales().groups;
  auto findShared = [&](Value part) {
    return b.generate(shape, {}, [&](ArrayRef<Term>) {
      SmallVector<Value> position = b.loopIndices(shape.size());
      Term first = b.term(position[axes.back()]) / size * size,
           extreme = b.constant(b.getF32Type(), 0);
      for (int64_t member : llvm::seq(size)) {
        position[axes.back()] =
            (first + member).min(b.term(shape[axes.back()]) - 1);
        extreme = b.term(keepExtreme(b.extract(part, position), extreme));
      }
      return FormatEmitter(b).call(qpf::findBlockScale<Symbol>, scheme,
                                   extreme);
    });
  };
  SmallVector<Value> shared = llvm::map_to_vector(wanted, findShared);
  SmallVector<Value, 2> parts;
  for (auto [part, block] : llvm::zip(wanted, shared))
    parts.push_back(b.map({part, block}, [&](ArrayRef<Term> x) {
      return FormatEmitter(b).call(qpf::findMultiplier<Symbol>, scheme, x[0],
                                   x[1]);
    }));
  parts.append(shared);
  return parts;
}

SmallVector<Value, 2> PlainQuantizer::applyBlockScales(ArrayRef<Value> parts) {
  if (!scheme.hasBlockScales())
    return SmallVector<Value, 2>(parts);
  int64_t size = scheme.getValue().getBlockScales().groups,
          count = scheme.getNumGroupParts();
  size_t rank = getTensorType(parts.front()).getRank();
  return llvm::map_to_vector<2>(llvm::seq(count), [&](int64_t part) {
    return b.map(parts[part], [&](ArrayRef<Term> multiplier) {
      SmallVector<Value> first = b.loopIndices(rank);
      first[axes.back()] = b.term(first[axes.back()]) / size * size;
      return multiplier[0].to(b.getF32Type()) *
             b.extract(parts[count + part], first).to(b.getF32Type());
    });
  });
}

SmallVector<Value, 2> PlainQuantizer::readScale(Value scale) {
  return applyBlockScales(splitScale(b, scheme, scale));
}

Type PlainQuantizer::getComputeType() {
  return getFloatType(b.getContext(), scheme.getValue().getComputeType());
}

Term PlainQuantizer::findScale(Term extreme) {
  return FormatEmitter(b).call(qpf::findScale<Symbol>, scheme, extreme);
}

Term PlainQuantizer::getMultiplier(Term scale) {
  return FormatEmitter(b).call(qpf::getInverseStep<Symbol>, scheme, scale);
}

Term PlainQuantizer::round(Term scaled) {
  return FormatEmitter(b).call(qpf::roundScaled<Symbol>, scheme, scaled);
}

Term PlainQuantizer::encode(Term value, ArrayRef<Term> scale) {
  Term code = round(FormatEmitter(b).call(qpf::scaleValue<Symbol>, scheme,
                                          value, scale.front(), scale.back()));
  return code.isNaN()
      .select(0, code)
      .to(b.getI32Type())
      .to(scheme.getCodeType());
}

Term PlainQuantizer::decode(Term code, ArrayRef<Term> scale, Type elementType) {
  Type type = scale.front().getType();
  if (type != elementType || scheme.hasOffsets() || scheme.hasTable())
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
        findCodes(input, readScale(b.convert(givenScale, getComputeType()))),
        givenScale};
  SmallVector<Value, 2> scale;
  if (scheme.hasOffsets())
    scale = findScaleAndOffset(input);
  else
    scale = {b.map(findExtremes(input),
                   [&](ArrayRef<Term> x) { return findScale(x[0]); })};
  if (scheme.hasBlockScales())
    scale = factorIntoBlocks(scale);
  return {findCodes(input, applyBlockScales(scale)),
          b.convert(joinScale(b, scale), scheme.getScaleType())};
}

std::pair<Value, Value> PlainQuantizer::quantizeBy(Value input, Value scale) {
  return {findCodes(input, scale), b.convert(scale, scheme.getScaleType())};
}

Value PlainQuantizer::dequantize(Value codes, Value scale, Type elementType) {
  return mapWithScale(codes, readScale(scale), [&](ArrayRef<Term> x) {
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
      return decode(round(x[0] * getMultiplier(x[1])),
                    x[1].to(scheme.getScaleType()).to(x[1].getType()), type) +
             0.0;
    });
  }
  auto [codes, scale] = quantize(input, /*givenScale=*/{});
  return mapWithScale(codes, readScale(scale), [&](ArrayRef<Term> x) {
    // Adding +0 clears the sign of a zero; an infinite scale
    // adds NaN instead.
    return decode(x[0], x.drop_front(), type) + (x[1] + -x[1]).to(type);
  });
}

Value PlainQuantizer::roundActivations(Value input) {
  input = b.convert(input, b.getF32Type());
  return mapWithScale(input, findExtremes(input), [&](ArrayRef<Term> x) {
    Term size = x[1].abs();
    Term inverse = (size.like(scheme.getMaxCode()) / size)
                       .min(qpf::getLargest(qpf::ScaleType::F32));
    return (x[0] * inverse).apply<math::RoundEvenOp>() *
           (size / scheme.getMaxCode());
  });
}
