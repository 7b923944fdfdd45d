//===- TiledQuantization.cpp - Quantization for a tiled kernel ------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "TiledLowerings.h"
#include "quant-peft/Codegen/Builders/PlainQuantizer.h"
#include "quant-peft/Conversion/QuantPeftToLinalg/Affine.h"
#include "quant-peft/Conversion/QuantPeftToLinalg/Lowerings.h"

#include "quant-peft/Dialect/Tiled/Tiled.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;
using namespace mlir::quant_peft;

namespace {
/// A group can span blocks only along one axis. So where groups run over
/// several, this quantizer works on tensors that have those merged into a last.
class TiledQuantizer : public PlainQuantizer {
public:
  TiledQuantizer(TensorBuilder &builder, SchemeAttr scheme,
                 ArrayRef<int64_t> axes, int64_t rank);

  /// Both pass null, and most tensors, through.
  Value merge(Value tensor);
  Value split(Value tensor, ArrayRef<OpFoldResult> shape);
  Value splitScale(Value scale);

private:
  Value findExtremes(Value input) override;

  /// Puts the grouped axes last. Empty if they need no merging.
  SmallVector<int64_t> order;
};
} // namespace

TiledQuantizer::TiledQuantizer(TensorBuilder &builder, SchemeAttr scheme,
                               ArrayRef<int64_t> grouped, int64_t rank)
    : PlainQuantizer(builder, scheme, grouped) {
  if (!scheme.isGrouped() || grouped.size() < 2)
    return;
  order = llvm::filter_to_vector(llvm::seq(rank), [&](int64_t axis) {
    return !llvm::is_contained(grouped, axis);
  });
  axes = {std::ssize(order)};
  order.append(grouped.begin(), grouped.end());
}

Value TiledQuantizer::merge(Value tensor) {
  if (order.empty() || !tensor)
    return tensor;
  // Scales may have one more axis, for their parts.
  TensorBuilder::Shape shape = b.getShape(tensor);
  SmallVector<int64_t> all = order;
  if (shape.size() == order.size())
    return b.mergeAxes(b.transpose(tensor, order), axes.front());
  all.push_back(std::ssize(order));
  tensor = b.transpose(tensor, all);
  shape = b.getShape(tensor);
  shape.erase(shape.begin() + axes.front(), shape.end() - 2);
  return b.reshape(tensor, shape);
}

Value TiledQuantizer::split(Value tensor, ArrayRef<OpFoldResult> shape) {
  if (order.empty())
    return tensor;
  return b.transpose(
      b.splitLastAxis(
          tensor,
          ArrayRef(applyPermutation(shape, order)).drop_front(axes.front())),
      invertPermutationVector(order));
}

Value TiledQuantizer::splitScale(Value scale) {
  if (order.empty())
    return scale;
  TensorBuilder::Shape shape = b.getShape(scale);
  shape.insert(shape.begin() + axes.front(), order.size() - axes.front() - 1,
               b.getIndexAttr(1));
  SmallVector<int64_t> back = invertPermutationVector(order);
  if (shape.size() > order.size())
    back.push_back(std::ssize(order));
  return b.transpose(b.reshape(scale, shape), back);
}

Value TiledQuantizer::findExtremes(Value input) {
  RankedTensorType type = getTensorType(input);
  if (axes.empty())
    return PlainQuantizer::findExtremes(input);
  Type f32 = b.getF32Type();
  auto op = exec::MapGroupsOp::create(
      b, type.clone(scheme.getScaleShape(type.getShape(), axes), f32),
      b.convert(input, f32), axes,
      scheme.isGrouped() ? b.getI64IntegerAttr(scheme.getGroupSize()) : nullptr,
      /*is_signed=*/!scheme.dividesByScale() && axes.size() == 1);
  b.buildScalarRegion(op.getPrepare(), f32,
                      [](ArrayRef<Term> extreme) -> SmallVector<Value> {
                        return {extreme[0]};
                      });
  return b.convert(op, type.getElementType());
}

SmallVector<Value> quant_peft::lowerForTiles(TensorBuilder &b, QuantizeOp op) {
  if (op.getGivenScale())
    PlainQuantizer(b, op.getScheme(), op.getAxes())
        .requireScaleFits(op, op.getGivenScale(), op.getInput());
  TiledQuantizer quantizer(b, op.getScheme(), op.getAxes(),
                           op.getInput().getType().getRank());
  auto [codes, scale] = quantizer.quantize(quantizer.merge(op.getInput()),
                                           quantizer.merge(op.getGivenScale()));
  return {quantizer.split(codes, b.getShape(op.getInput())),
          quantizer.splitScale(scale)};
}

Value quant_peft::lowerForTiles(TensorBuilder &b, DequantizeOp op) {
  PlainQuantizer(b, op.getScheme(), op.getAxes())
      .requireScaleFits(op, op.getScale(), op.getCodes());
  TiledQuantizer quantizer(b, op.getScheme(), op.getAxes(),
                           op.getType().getRank());
  return quantizer.split(quantizer.dequantize(quantizer.merge(op.getCodes()),
                                              quantizer.merge(op.getScale()),
                                              op.getType().getElementType()),
                         b.getShape(op.getCodes()));
}

Value quant_peft::decodeForTiles(TensorBuilder &b, SchemeAttr scheme,
                                 Value codes, Value scale,
                                 ArrayRef<int64_t> axes) {
  Value values =
      PlainQuantizer(b, scheme, axes).dequantize(codes, scale, b.getF32Type());
  SmallVector<Value> pending = {values};
  while (!pending.empty()) {
    Value next = pending.pop_back_val();
    auto op = next.getDefiningOp<linalg::GenericOp>();
    if (!op || next == codes || next == scale)
      continue;
    op->setDiscardableAttr(tiled::decodesAttrName, b.getUnitAttr());
    llvm::append_range(pending, op.getInputs());
  }
  return values;
}

Value quant_peft::lowerForTiles(TensorBuilder &b, SimulateQuantOp op) {
  SchemeAttr scheme = op.resolveScheme();
  if (!scheme)
    return op.getInput();
  SmallVector<int64_t> axes = op.resolveAxes();
  if (op.needsWholeBlocks())
    requireWholeBlocks(b, op, op.getInput(), axes.front());
  TiledQuantizer quantizer(b, scheme, axes, op.getType().getRank());
  return quantizer.split(quantizer.simulate(quantizer.merge(op.getInput())),
                         b.getShape(op.getInput()));
}

Value quant_peft::roundActivationsForTiles(TensorBuilder &b, Value input,
                                           int64_t axis) {
  auto blocks = SchemeAttr::getBuiltIn(b.getContext(), "int8")
                    .withGroups(activationBlockSize);
  return TiledQuantizer(b, blocks, axis, getTensorType(input).getRank())
      .roundActivations(input);
}

/// As on Ascend, the shifted values pass through scratch memory.
Value quant_peft::lowerForTiles(TensorBuilder &b, AffineQuantizeOp op) {
  Value shifted = mapAffine(b, op, [](Term x, Term scale, Term offset) {
    return x * scale + offset;
  });
  shifted.getDefiningOp()->setDiscardableAttr(tiled::stagedAttrName,
                                              b.getUnitAttr());
  return b.map(shifted, [&](ArrayRef<Term> x) {
    return findAffineCode(b, x[0]).to(b.getI8Type());
  });
}
