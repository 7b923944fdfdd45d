//===- PackExperts.cpp - Experts as packed matmuls ------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "PackExperts.h"

#include "quant-peft/Analysis/Remarks.h"
#include "quant-peft/Codegen/Builders/Codes.h"
#include "quant-peft/Codegen/Builders/Experts.h"

using namespace mlir;
using namespace mlir::quant_peft;
using namespace mlir::quant_peft::exec;

struct ExpertsPacker::Stack {
  Matrix matrix;
  std::optional<MatrixLayout> layout = std::nullopt;
  /// Whether the layer sums over the layout's columns, as a gradient does.
  bool transposed = false;
  bool int8Activations = false;

  Value pack(TensorBuilder &b) const {
    return matrix.getKey() ? packConstant(b, matrix, layout.value())
                           : packAtRunTime(b, matrix, layout.value());
  }
};

ExpertsPacker::Stack ExpertsPacker::findStack(TensorBuilder &b,
                                              LayerOpInterface layer) const {
  Contraction contraction = layer.getContraction();
  SmallVector<int64_t> columns = contraction.getFeatureAxes(),
                       depth = contraction.getContractedAxes();
  Stack stack{getNarrowest(b, layer.getKernel())};
  if (auto quantized = dyn_cast<IntLayerOpInterface>(*layer)) {
    stack.matrix = {layer.getKernel(), quantized.getScale(),
                    quantized.getScheme()};
    stack.int8Activations = quantized.getInt8Activations();
  } else if (auto restored = layer.getKernel().getDefiningOp<DequantizeOp>()) {
    // Packing its values would make a float copy of them.
    stack.matrix = {restored.getCodes(), restored.getScale(),
                    restored.getScheme()};
    stack.transposed = restored.getAxes() == ArrayRef(columns);
    if (!restored.getType().getElementType().isF32() ||
        (!stack.transposed && restored.getAxes() != ArrayRef(depth)))
      return {{layer.getKernel()}};
    stack.int8Activations = restored->hasAttr(roundedProductsAttrName);
  }
  if (stack.transposed)
    std::swap(columns, depth);
  if (stack.matrix.getKey() || !stack.matrix.scheme ||
      target.traits.packsCodesAtRunTime)
    stack.layout =
        MatrixLayout::choose(target, stack.matrix, 0, columns, depth);
  return stack;
}

Value ExpertsPacker::multiplyInPlace(TensorBuilder &b, const Stack &stack,
                                     Value input, Value experts) const {
  PackedLayout panels = stack.layout.value().panels,
               operand = stack.transposed ? cast<PanelsAttr>(panels).transpose()
                                          : panels;
  Type type = stack.int8Activations ? Type(b.getI8Type()) : b.getF32Type();
  auto fit = [&](int64_t height) {
    TilesAttr tiles = TilesAttr::fit(operand, height, type);
    return TilesAttr::get(b.getContext(), /*batches=*/1, height,
                          tiles.getDepth(), type, tiles.getCorrections());
  };
  SmallVector<int64_t> bytes(getTensorType(input).getShape()),
      shape(getTensorType(experts).getShape());
  bytes.back() = fit(1).getRowBytes();
  shape.push_back(operand.getColumns());
  Value rows =
      TileRowsOp::create(b, RankedTensorType::get(bytes, b.getI8Type()),
                         b.convert(input, b.getF32Type()), fit(1));
  return MatmulOp::create(
      b, RankedTensorType::get(shape, b.getF32Type()), rows, stack.pack(b),
      experts,
      fit(target.traits.looseTileHeights.value()[stack.int8Activations]),
      panels, stack.transposed,
      /*windows=*/false);
}

Value ExpertsPacker::multiplyBlocks(TensorBuilder &b, const Stack &stack,
                                    LayerOpInterface layer,
                                    Value experts) const {
  ExpertBlocks blocks(b, experts, layer.getKernel().getType().getDimSize(0));
  Value rows = blocks.gather(layer.getInput());
  Type f32 = b.getF32Type();
  if (stack.layout &&
      target.canMultiply(stack.layout->panels, stack.transposed)) {
    PackedLayout panels = stack.layout->panels;
    ArrayRef<int64_t> shape = getTensorType(rows).getShape();
    return blocks.restore(MatmulOp::create(
        b,
        RankedTensorType::get({shape[0], shape[1], panels.getColumns()}, f32),
        target.prepareRows(b, rows, /*numLeading=*/2, panels,
                           {stack.int8Activations, rounded}),
        stack.pack(b), blocks.getOwners(), TilesAttr(), panels,
        /*transposed=*/false, /*windows=*/false));
  }

  Value kernel = layer.getKernel();
  Contraction contraction = layer.getContraction();
  auto quantized = dyn_cast<IntLayerOpInterface>(*layer);
  if (quantized)
    kernel = DequantizeOp::create(b, getTensorType(kernel).clone(f32), kernel,
                                  quantized.getScale(), quantized.getScheme(),
                                  contraction.getContractedAxes());
  if (quantized && stack.int8Activations)
    rows = roundToInt8(b, rows);
  kernel = b.lookUp(kernel, blocks.getOwners());
  kernel.getDefiningOp()->setDiscardableAttr(unstoredAttrName, b.getUnitAttr());
  return blocks.restore(b.contract(contraction, rows, kernel, f32));
}

void ExpertsPacker::rewrite(LayerOpInterface layer) {
  Value result = layer->getResult(0);
  if (!getSumType({layer.getInput().getType(), layer.getKernel().getType(),
                   result.getType()})
           .isF32())
    return;
  TensorBuilder b(getLoweredLoc(layer), layer);
  requireExpertsForRows(b, layer);
  Value &experts =
      checked[{layer.getExperts(), layer.getKernel().getType().getDimSize(0)}];
  if (!experts || experts.getParentBlock() != layer->getBlock())
    experts = checkExperts(b, layer);

  b.setLoc(layer.getLoc());
  Stack stack = findStack(b, layer);
  if (Attribute key = stack.matrix.getKey(); key && stack.layout)
    layouts.try_emplace(key, *stack.layout);
  bool isInPlace = target.traits.looseTileHeights && stack.layout &&
                   target.canMultiply(stack.layout->panels, stack.transposed);
  explain(b.getLoc(), Choice::Pack, "the experts {0}",
          isInPlace ? "read their rows in place"
                    : "take their rows in sorted blocks");
  Value sums = isInPlace ? multiplyInPlace(b, stack, layer.getInput(), experts)
                         : multiplyBlocks(b, stack, layer, experts);
  result.replaceAllUsesWith(b.castTo(
      b.convert(sums, getElementTypeOrSelf(result)), result.getType()));
  layer.erase();
}
