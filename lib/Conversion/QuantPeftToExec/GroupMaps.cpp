//===- GroupMaps.cpp - Quantizing in one kernel ---------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "TunedLowerings.h"
#include "quant-peft/Codegen/Builders/PlainQuantizer.h"
#include "quant-peft/Conversion/QuantPeftToLinalg/Lowerings.h"
#include "quant-peft/Dialect/Exec/Exec.h"

using namespace mlir;
using namespace mlir::quant_peft;

using Values = SmallVector<Value>;

static LogicalResult matchGroups(PatternRewriter &rewriter, Operation *op,
                                 SchemeAttr scheme, ArrayRef<int64_t> axes) {
  if (!scheme || axes.empty())
    return rewriter.notifyMatchFailure(op, "no elements share a scale");
  if (scheme.hasOffsets())
    return rewriter.notifyMatchFailure(op, "it needs two extremes");
  if (scheme.hasBlockScales())
    return rewriter.notifyMatchFailure(op, "a scale depends on other groups");
  if (scheme.isGrouped() && axes.size() > 1)
    return rewriter.notifyMatchFailure(op, "groups run over several axes");
  return success();
}

/// `apply` may be null.
static Value mapGroups(TensorBuilder &b, Type resultType, Value input,
                       SchemeAttr scheme, ArrayRef<int64_t> axes,
                       TensorBuilder::MultiBody prepare,
                       TensorBuilder::MultiBody apply) {
  auto op = exec::MapGroupsOp::create(
      b, resultType, input, axes,
      scheme.isGrouped() ? b.getI64IntegerAttr(scheme.getGroupSize()) : nullptr,
      /*is_signed=*/!scheme.dividesByScale() && axes.size() == 1);
  SmallVector<Type> arguments = {getTensorType(input).getElementType()};
  arguments.append(b.buildScalarRegion(op.getPrepare(), arguments, prepare));
  if (apply)
    b.buildScalarRegion(op.getApply(), arguments, apply);
  return op;
}

/// Too few groups to share out. Returns the extremes of pieces of them, which
/// have the same extremes; or null.
static Value reduceInPieces(TensorBuilder &b, Value input, SchemeAttr scheme,
                            ArrayRef<int64_t> axes) {
  constexpr int64_t fewRows = 16, fewColumns = 256, pieceSize = 1 << 15,
                    minPieceRows = 64;
  RankedTensorType type = getTensorType(input);
  SmallVector<int64_t> shape = scheme.getScaleShape(type.getShape(), axes);
  int64_t few = axes.back() == type.getRank() - 1 ? fewRows : fewColumns;
  if (scheme.isGrouped() || ShapedType::isDynamicShape(shape) ||
      ShapedType::getNumElements(shape) > few ||
      (type.hasStaticShape() && type.getNumElements() < 4 * pieceSize))
    return {};

  shape.assign(type.getShape().begin(), type.getShape().end());
  // As an unsigned number, a dynamic extent is the longest.
  int64_t axis = *llvm::max_element(axes, [&](int64_t lhs, int64_t rhs) {
    return static_cast<uint64_t>(shape[lhs]) <
           static_cast<uint64_t>(shape[rhs]);
  });
  int64_t rows = pieceSize;
  for (int64_t extent : ArrayRef(shape).drop_front(axis + 1))
    rows = std::max(rows / (extent > 0 ? extent : pieceSize), minPieceRows);
  SchemeAttr pieces = scheme.withGroups(rows);
  return mapGroups(
      b, type.clone(pieces.getScaleShape(shape, axis)), input, pieces, axis,
      [](ArrayRef<Term> extreme) -> Values { return {extreme[0]}; }, nullptr);
}

/// In the compute type, which `input` has.
static Value findScales(TensorBuilder &b, Value input, SchemeAttr scheme,
                        ArrayRef<int64_t> axes) {
  RankedTensorType type = getTensorType(input);
  return mapGroups(
      b, type.clone(scheme.getScaleShape(type.getShape(), axes)), input, scheme,
      axes,
      [&](ArrayRef<Term> extreme) -> Values {
        return {PlainQuantizer(b, scheme, axes).findScale(extreme[0])};
      },
      nullptr);
}

static LogicalResult lowerQuantize(QuantizeOp op, PatternRewriter &rewriter) {
  SchemeAttr scheme = op.getScheme();
  if (op.getGivenScale())
    return rewriter.notifyMatchFailure(op, "it is elementwise");
  if (failed(matchGroups(rewriter, op, scheme, op.getAxes())))
    return failure();
  TensorBuilder b(getLoweredLoc(op), rewriter);
  PlainQuantizer quantizer(b, scheme, op.getAxes());
  Value input = b.convert(op.getInput(), quantizer.getComputeType());
  Value pieces = reduceInPieces(b, input, scheme, op.getAxes());
  auto [codes, scale] = quantizer.quantizeBy(
      input, findScales(b, pieces ? pieces : input, scheme, op.getAxes()));
  rewriter.replaceOp(op, {codes, scale});
  return success();
}

/// Codes stay floats, so NaN needs no care: it spreads from the scale.
static LogicalResult lowerSimulation(SimulateQuantOp op,
                                     PatternRewriter &rewriter) {
  SchemeAttr scheme = op.resolveScheme();
  SmallVector<int64_t> axes = op.resolveAxes();
  if (failed(matchGroups(rewriter, op, scheme, axes)))
    return failure();
  TensorBuilder b(getLoweredLoc(op), rewriter);
  if (op.needsWholeBlocks())
    requireWholeBlocks(b, op, op.getInput(), axes.front());
  PlainQuantizer quantizer(b, scheme, axes);
  auto prepareScale = [&](Term scale) -> Values {
    if (scheme.dividesByScale())
      return {scale};
    Term stored = scale.to(scheme.getScaleType()).to(scale.getType());
    // An infinite scale becomes NaN.
    return {quantizer.getMultiplier(scale), stored + (stored + -stored)};
  };
  auto prepare = [&](ArrayRef<Term> extreme) {
    return prepareScale(quantizer.findScale(extreme[0]));
  };
  auto apply = [&](ArrayRef<Term> x) -> Values {
    Term code = quantizer.round(x[0] * x[1]);
    return {quantizer.decode(code, x.back(), op.getType().getElementType()) +
            0.0};
  };
  Value input = b.convert(op.getInput(), quantizer.getComputeType());
  if (Value pieces = reduceInPieces(b, input, scheme, axes))
    rewriter.replaceOp(
        op, b.generate(b.getShape(input),
                       {b.whole(input),
                        b.broadcasting(findScales(b, pieces, scheme, axes))},
                       [&](ArrayRef<Term> x) {
                         SmallVector<Term> operands = {x[0]};
                         for (Value each : prepareScale(x[1]))
                           operands.push_back(b.term(each));
                         return apply(operands).front();
                       }));
  else
    rewriter.replaceOp(
        op, mapGroups(b, op.getType(), input, scheme, axes, prepare, apply));
  return success();
}

void quant_peft::populateGroupMapPatterns(RewritePatternSet &patterns) {
  patterns.add(lowerQuantize).add(lowerSimulation);
}
