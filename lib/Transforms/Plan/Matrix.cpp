//===- Matrix.cpp - The right operand of a matmul -------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Matrix.h"
#include "Packing.h"

#include "quant-peft/Analysis/WeightPath.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;
using namespace mlir::quant_peft;
using namespace mlir::quant_peft::exec;

int64_t quant_peft::multiplyExtents(Value tensor, ArrayRef<int64_t> axes) {
  int64_t product = 1;
  for (int64_t axis : axes) {
    if (getTensorType(tensor).isDynamicDim(axis))
      return ShapedType::kDynamic;
    product *= getTensorType(tensor).getDimSize(axis);
  }
  return product;
}

std::optional<MatrixLayout> MatrixLayout::choose(const TargetInfo &target,
                                                 const Matrix &matrix,
                                                 ArrayRef<int64_t> batchAxes,
                                                 ArrayRef<int64_t> columnAxes,
                                                 ArrayRef<int64_t> depthAxes) {
  RankedTensorType type = getTensorType(matrix.values);
  if (!type.hasStaticShape() || type.getNumElements() == 0 ||
      type.getElementType().isF64() || depthAxes.empty())
    return std::nullopt;
  int64_t depth = multiplyExtents(matrix.values, depthAxes), group = depth;
  if (matrix.scheme && matrix.scheme.isGrouped())
    group = std::min(matrix.scheme.getGroupSize(), depth);
  else if (matrix.scheme && multiplyExtents(matrix.scale, depthAxes) != 1)
    return std::nullopt;

  MLIRContext *context = type.getContext();
  Attribute content = matrix.scheme ? Attribute(matrix.scheme)
                                    : TypeAttr::get(type.getElementType());
  PackedLayout packed =
      target.chooseLayout({multiplyExtents(matrix.values, batchAxes),
                           multiplyExtents(matrix.values, columnAxes),
                           DepthAttr::get(context, depth, group), content});
  if (!packed)
    return std::nullopt;
  return MatrixLayout{packed,
                      llvm::to_vector_of<int64_t>(llvm::concat<const int64_t>(
                          batchAxes, columnAxes, depthAxes))};
}

Matrix quant_peft::getNarrowest(TensorBuilder &b, Value values) {
  std::optional<WeightPath> path = WeightPath::trace(values);
  if (!path || path->conversions.empty())
    return {values};
  path->dropExactConversions();
  return {path->materialize(b)};
}

Value quant_peft::packConstant(TensorBuilder &b, const Matrix &matrix,
                               const MatrixLayout &layout) {
  return PackOp::create(b, layout.panels.getPackedType(), matrix.values,
                        matrix.scale, layout.panels, layout.order);
}

Value quant_peft::packAtRunTime(TensorBuilder &b, const Matrix &matrix,
                                const MatrixLayout &layout) {
  Value values = matrix.values;
  if (matrix.scheme)
    return buildPacking(b, values, matrix.scale, layout.panels, layout.order);
  // Panels of floats are a padded transpose, which fuses with its producer.
  auto panels = cast<PanelsAttr>(layout.panels);
  int64_t batches = panels.getBatches(), count = panels.getPanelsPerBatch();
  int64_t depth = panels.getDepth().getSize(),
          slots = panels.getDepth().getNumSlots();
  values = b.reshape(b.transpose(values, layout.order),
                     {batches, panels.getColumns(), depth});
  values = b.pad(
      values, b.constant(panels.getElementType(), 0), {0, 0, 0},
      {0, count * PanelsAttr::width - panels.getColumns(), slots - depth});
  return b.transpose(
      b.reshape(values, {batches, count, PanelsAttr::width, slots}),
      {0, 1, 3, 2});
}

Value quant_peft::unpackConstant(TensorBuilder &b, const Matrix &matrix,
                                 const MatrixLayout &layout, Type elementType) {
  PackedLayout panels = layout.panels;
  auto type = RankedTensorType::get(
      {panels.getBatches(), panels.getColumns(), panels.getDepth().getSize()},
      b.getF32Type());
  Value values =
      UnpackOp::create(b, type, packConstant(b, matrix, layout), panels);
  values = b.reshape(
      values,
      applyPermutation(getTensorType(matrix.values).getShape(), layout.order));
  return b.convert(b.transpose(values, invertPermutationVector(layout.order)),
                   elementType);
}
