//===- Quantize.cpp - Integer and fake quantization of layers -------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "DeadOps.h"
#include "LayerSelection.h"

#include "quant-peft/Transforms/Passes.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"

namespace mlir::quant_peft {
#define GEN_PASS_DEF_QUANTIZEPASS
#define GEN_PASS_DEF_SIMULATEPASS
#include "quant-peft/Transforms/Passes.h.inc"
} // namespace mlir::quant_peft

using namespace mlir;
using namespace mlir::quant_peft;

namespace {
/// Creates one `Op` for each weight and scheme, next to the weight.
template <typename Op>
class SharedQuantization {
public:
  Op get(const SelectedLayer &layer) {
    SimulateQuantOp simulation = layer.simulation;
    Value source = simulation ? simulation.getResult() : layer.weight.source;
    Op &op = created[{source, simulation ? Attribute()
                                         : getQuantizationKey(layer.weight,
                                                              layer.scheme,
                                                              layer.axes)}];
    if (op)
      return op;
    TensorBuilder builder(source.getLoc(), source.getContext());
    builder.setInsertionPointAfterValue(source);
    Value weight =
        simulation ? simulation.getInput() : layer.weight.materialize(builder);
    // Simulated values are in f32, as an integer layer restores them.
    if (getTensorType(weight).getElementType().isF64() ||
        std::is_same_v<Op, SimulateQuantOp>)
      weight = builder.convert(weight, builder.getF32Type());
    if constexpr (std::is_same_v<Op, QuantizeOp>)
      op = Op::create(builder, weight, /*givenScale=*/Value(), layer.scheme,
                      layer.axes);
    else
      op = Op::create(builder, weight, layer.scheme, layer.axes);
    return op;
  }

private:
  DenseMap<std::pair<Value, Attribute>, Op> created;
};

struct Quantize : quant_peft::impl::QuantizePassBase<Quantize> {
  using Base::Base;

  void runOnOperation() override {
    auto layers =
        selectLayers(getOperation(), scheme, *rules, /*needsCodes=*/true);
    if (failed(layers))
      return signalPassFailure();
    SharedQuantization<QuantizeOp> quantizations;
    for (const SelectedLayer &layer : *layers) {
      ++(layer.scheme ? numRewritten : numLeftInFloat);
      if (layer.scheme)
        rewrite(layer, quantizations.get(layer));
    }
    eraseDeadOps(getOperation());
    if (int8Activations)
      getOperation().walk([](IntLayerOpInterface layer) {
        if (allowsInt8Activations(layer))
          layer.setInt8Activations(true);
      });
  }

  static void rewrite(const SelectedLayer &layer, QuantizeOp quantized) {
    Operation *op = layer.operand->getOwner();
    OpBuilder builder(op);
    auto old = dyn_cast<LayerOpInterface>(op);
    if (!old || !layer.fitsContraction) {
      layer.operand->set(DequantizeOp::create(
          builder, op->getLoc(), layer.operand->get().getType(),
          quantized.getCodes(), quantized.getScale(), layer.scheme,
          layer.axes));
      return;
    }
    Value result = op->getResult(0);
    result.replaceAllUsesWith(
        createLayer(builder, op->getLoc(), result.getType(),
                    old.getContraction(), old.getInput(),
                    QuantizedKernel{quantized.getCodes(), quantized.getScale(),
                                    layer.scheme},
                    old.getBias(), getLayerPath(op)));
  }
};

struct Simulate : quant_peft::impl::SimulatePassBase<Simulate> {
  using Base::Base;

  void runOnOperation() override {
    auto layers =
        selectLayers(getOperation(), scheme, *rules, /*needsCodes=*/false);
    if (failed(layers))
      return signalPassFailure();
    SharedQuantization<SimulateQuantOp> simulations;
    for (const SelectedLayer &layer : *layers) {
      ++(layer.scheme ? numRewritten : numLeftInFloat);
      if (layer.scheme && !layer.simulation)
        rewrite(layer, simulations.get(layer));
    }
    eraseDeadOps(getOperation());
  }

  static void rewrite(const SelectedLayer &layer, Value simulated) {
    layer.operand->set(simulated);
    // A lookup gives the type of its table, which may now be another.
    auto lookup = dyn_cast<EmbedOp>(layer.operand->getOwner());
    if (!lookup)
      return;
    TensorBuilder builder(lookup.getLoc(), lookup);
    Value rows = EmbedOp::create(builder, simulated, lookup.getIds(),
                                 lookup.getPathAttr());
    lookup.replaceAllUsesWith(
        builder.convert(rows, lookup.getType().getElementType()));
  }
};
} // namespace
