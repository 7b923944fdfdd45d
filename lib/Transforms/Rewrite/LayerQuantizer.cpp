//===- LayerQuantizer.cpp - Gives a layer its codes -----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Transforms/Rewrite/LayerQuantizer.h"

#include "quant-peft/Codegen/Builders/Codes.h"
#include "quant-peft/Dialect/Exec/Exec.h"

using namespace mlir;
using namespace mlir::quant_peft;

/// The codes, their scale and any order. `source` is the weight.
static SmallVector<Value, 3> readCodes(TensorBuilder &b, Value source,
                                       const StoredCodes &entry) {
  auto read = [&](Type type, StringRef suffix) {
    auto part = WeightOp::create(b, type, (entry.name + suffix).str());
    part->setDiscardableAttr(storedSchemeAttrName, entry.getScheme());
    return part;
  };
  NamedAttrList origin;
  auto named = source.getDefiningOp<WeightOp>();
  origin.set("weight", b.getStringAttr(named ? named.getName() : ""));
  origin.set("identity", b.getStringAttr(entry.identify()));
  origin.set("bytes", b.getI64IntegerAttr(exec::getByteSize(source.getType())));
  if (entry.error)
    origin.set("error", b.getF64FloatAttr(*entry.error));
  WeightOp codes = read(entry.getCodesType(), StoredCodes::codesSuffix);
  codes->setDiscardableAttr(originAttrName,
                            origin.getDictionary(b.getContext()));
  SmallVector<Value, 3> parts = {
      codes, read(entry.getScaleType(), StoredCodes::scaleSuffix)};
  if (entry.hasOrder)
    parts.push_back(read(RankedTensorType::get(entry.getCodesType().getDimSize(
                                                   entry.axes.front()),
                                               b.getI32Type()),
                         StoredCodes::orderSuffix));
  return parts;
}

/// Takes index `order[i]` of `tensor` for index `i` along `axis`.
static Value gather(TensorBuilder &b, Value tensor, int64_t axis, Value order,
                    StringRef what) {
  TensorBuilder::Shape shape = b.getShape(tensor);
  int64_t extent = getTensorType(order).getDimSize(0);
  shape[axis] = b.getIndexAttr(extent);
  Value gathered =
      b.generate(shape, b.along(order, axis), [&](ArrayRef<Term> x) {
        SmallVector<Value> position = b.loopIndices(shape.size());
        position[axis] = x[0].to(b.getIndexType()).clamp(0, extent - 1);
        return b.extract(tensor, position);
      });
  gathered.getDefiningOp()->setDiscardableAttr(reorderAttrName,
                                               b.getStringAttr(what));
  return gathered;
}

/// `parts` are codes, their scale and any order.
static Value dequantize(TensorBuilder &b, Type type, ArrayRef<Value> parts,
                        SchemeAttr scheme, ArrayRef<int64_t> axes) {
  Value values =
      DequantizeOp::create(b, type, parts[0], parts[1], scheme, axes);
  return parts.size() > 2 ? gather(b, values, axes.front(),
                                   invertOrder(b, parts[2]), "kernel")
                          : values;
}

ArrayRef<Value> LayerQuantizer::getShared(const SelectedLayer &layer,
                                          bool simulates) {
  SimulateQuantOp simulation = layer.simulation;
  Value source = simulation ? simulation.getResult() : layer.weight.source;
  SmallVector<Value, 3> &parts =
      shared[{source, simulation ? Attribute() : layer.getCodesKey()}];
  if (!parts.empty())
    return parts;
  TensorBuilder b(source.getLoc(), source.getContext());
  b.setInsertionPointAfterValue(source);
  if (layer.stored)
    return parts = readCodes(b, source, *layer.stored);
  Value weight =
      simulation ? simulation.getInput() : layer.weight.materialize(b);
  // Simulated values are in f32, as an integer layer restores them.
  if (getTensorType(weight).getElementType().isF64() || simulates)
    weight = b.convert(weight, b.getF32Type());
  if (simulates)
    return parts = {
               SimulateQuantOp::create(b, weight, layer.scheme, layer.axes)};
  return parts = QuantizeOp::create(b, weight, /*givenScale=*/Value(),
                                    layer.scheme, layer.axes)
                     .getResults();
}

Value LayerQuantizer::quantize(const SelectedLayer &layer) {
  ArrayRef<Value> parts = getShared(layer, /*simulates=*/false);
  Operation *op = layer.getOp();
  TensorBuilder b(op->getLoc(), op);
  auto old = dyn_cast<LayerOpInterface>(op);
  if (!old || !layer.fitsContraction) {
    layer.operand->set(dequantize(b, layer.operand->get().getType(), parts,
                                  layer.scheme, layer.axes));
    return op->getResult(0);
  }
  Contraction contraction = old.getContraction();
  Value input = old.getInput();
  // The gather joins the kernel that packs the rows.
  if (parts.size() > 2)
    input = gather(
        b, input,
        old.getExperts()
            ? getTensorType(input).getRank() - 1
            : Contraction::findAxes(contraction.getKernelLabels(layer.axes),
                                    contraction.input)
                  .front(),
        parts[2], "input");
  Value result =
      createLayerLike(b, old, input, {parts[0], parts[1], layer.scheme});
  op->getResult(0).replaceAllUsesWith(result);
  return result;
}

void LayerQuantizer::simulate(const SelectedLayer &layer) {
  if (layer.stored) {
    quantize(layer);
    return;
  }
  Value simulated = getShared(layer, /*simulates=*/true).front();
  layer.operand->set(simulated);
  // A lookup gives the type of its table, which may now be another.
  auto lookup = dyn_cast<EmbedOp>(layer.getOp());
  if (!lookup)
    return;
  TensorBuilder b(lookup.getLoc(), lookup);
  Value rows =
      EmbedOp::create(b, simulated, lookup.getIds(), lookup.getPathAttr());
  lookup.replaceAllUsesWith(b.convert(rows, lookup.getType().getElementType()));
}

void quant_peft::restoreStoredWeights(ModuleOp module,
                                      const WeightStore &store) {
  module.walk([&](WeightOp op) {
    const StoredCodes *entry = store.findSubstitute(op.getName());
    if (!entry)
      return;
    TensorBuilder b(op.getLoc(), op);
    op.replaceAllUsesWith(dequantize(b, op.getType(), readCodes(b, op, *entry),
                                     entry->getScheme(), entry->axes));
  });
}
