//===- QuantizationOps.cpp - Codes and scales -----------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Dialect/QuantPeft/QuantPeft.h"

#include "mlir/IR/Matchers.h"
#include "mlir/IR/PatternMatch.h"

using namespace mlir;
using namespace mlir::quant_peft;

static LogicalResult verifyAxes(std::optional<Location> location,
                                SchemeAttr scheme, RankedTensorType type,
                                ArrayRef<int64_t> axes) {
  int64_t previous = -1;
  for (int64_t axis : axes) {
    if (axis <= std::exchange(previous, axis) || axis >= type.getRank())
      return emitOptionalError(location, "axes [", axes,
                               "] must ascend and lie within rank ",
                               type.getRank());
    if (type.getDimSize(axis) == 0)
      return emitOptionalError(location,
                               "cannot quantize along the empty axis ", axis);
    if (scheme.isGrouped() && type.isDynamicDim(axis))
      return emitOptionalError(
          location, "cannot form groups along the dynamic axis ", axis);
  }
  if (scheme.isGrouped() && axes.empty())
    return emitOptionalError(location, "scheme '", scheme.str(),
                             "' needs an axis to form groups along");
  return success();
}

LogicalResult quant_peft::verifyCodesAndScale(std::optional<Location> location,
                                              SchemeAttr scheme,
                                              RankedTensorType codes,
                                              RankedTensorType scale,
                                              ArrayRef<int64_t> axes) {
  if (failed(verifyAxes(location, scheme, codes, axes)))
    return failure();
  if (codes.getElementType() != scheme.getCodeType())
    return emitOptionalError(location, "scheme '", scheme.str(),
                             "' has codes of type ", scheme.getCodeType(),
                             ", not ", codes.getElementType());
  if (scale.getElementType() != scheme.getScaleType())
    return emitOptionalError(location, "scheme '", scheme.str(),
                             "' has scales of type ", scheme.getScaleType(),
                             ", not ", scale.getElementType());

  RankedTensorType full = scale.clone(
      scheme.isGrouped() ? scheme.getScaleShape(codes.getShape(), axes)
                         : SmallVector<int64_t>(codes.getShape()));
  bool fits = scale.getRank() == codes.getRank();
  for (int64_t axis = 0; fits && axis < codes.getRank(); ++axis) {
    bool countsGroups = scheme.isGrouped() && axis == axes.back();
    fits = scale.getDimSize(axis) == full.getDimSize(axis) ||
           (scale.getDimSize(axis) == 1 && !countsGroups);
  }
  if (!fits)
    return emitOptionalError(location, "scale of type ", scale,
                             " does not broadcast to ", full);
  return success();
}

LogicalResult QuantizeOp::inferReturnTypes(MLIRContext *,
                                           std::optional<Location> location,
                                           Adaptor adaptor,
                                           SmallVectorImpl<Type> &types) {
  SchemeAttr scheme = adaptor.getScheme();
  RankedTensorType codes =
      getTensorType(adaptor.getInput()).clone(scheme.getCodeType());
  if (Value given = adaptor.getGivenScale()) {
    types.append({codes, given.getType()});
    return verifyCodesAndScale(location, scheme, codes, getTensorType(given),
                               adaptor.getAxes());
  }
  if (failed(verifyAxes(location, scheme, codes, adaptor.getAxes())))
    return failure();
  types.append({codes, codes.clone(scheme.getScaleShape(codes.getShape(),
                                                        adaptor.getAxes()),
                                   scheme.getScaleType())});
  return success();
}

/// Users of the returned scale can read the given one.
LogicalResult QuantizeOp::canonicalize(QuantizeOp op,
                                       PatternRewriter &rewriter) {
  if (!op.getGivenScale() || op.getScale().use_empty())
    return failure();
  rewriter.replaceAllUsesWith(op.getScale(), op.getGivenScale());
  return success();
}

LogicalResult DequantizeOp::inferReturnTypes(MLIRContext *context,
                                             std::optional<Location> location,
                                             Adaptor adaptor,
                                             SmallVectorImpl<Type> &types) {
  RankedTensorType codes = getTensorType(adaptor.getCodes());
  types.push_back(codes.clone(Float32Type::get(context)));
  return verifyCodesAndScale(location, adaptor.getScheme(), codes,
                             getTensorType(adaptor.getScale()),
                             adaptor.getAxes());
}

bool DequantizeOp::isCompatibleReturnTypes(TypeRange inferred,
                                           TypeRange actual) {
  return cast<ShapedType>(inferred.front()).getShape() ==
         cast<ShapedType>(actual.front()).getShape();
}

LogicalResult SimulateQuantOp::verify() {
  return verifyAxes(getLoc(), getScheme(), getType(), getAxes());
}

/// Only zeros fold. In particular the op is not idempotent: a second pass finds
/// scales that may differ in the last place.
OpFoldResult SimulateQuantOp::fold(FoldAdaptor adaptor) {
  if (matchPattern(adaptor.getInput(), m_PosZeroFloat()))
    return getInput();
  return {};
}
