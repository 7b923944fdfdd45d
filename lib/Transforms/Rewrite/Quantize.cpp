//===- Quantize.cpp - Integer and fake quantization of layers -------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "../DeadOps.h"
#include "LayerQuantizer.h"

#include "quant-peft/Transforms/Passes.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"

namespace mlir::quant_peft {
#define GEN_PASS_DEF_QUANTIZEPASS
#define GEN_PASS_DEF_SIMULATEPASS
#include "quant-peft/Transforms/Passes.h.inc"
} // namespace mlir::quant_peft

using namespace mlir;
using namespace mlir::quant_peft;

/// Codes for another scheme than the layer's were surely meant for it.
static void warnOfUnusedCodes(ArrayRef<SelectedLayer> layers,
                              const WeightStore &store) {
  for (const SelectedLayer &layer : layers) {
    if (!store.hasCodes() || !layer.needsRounding())
      continue;
    ArrayRef<StoredCodes> entries =
        store.findCodes(StoredCodes::nameWeight(layer.weight));
    if (entries.empty())
      continue;
    emitWarning(UnknownLoc::get(layer.scheme.getContext()))
        << "'" << entries.front().weight << "' is rounded anew to "
        << layer.scheme.str() << " along [" << layer.axes
        << "], since its stored codes are " << entries.front().scheme.str()
        << " along [" << entries.front().axes << "]";
    return;
  }
}

namespace {
template <typename Generated>
struct RewriteLayers : Generated {
  using Generated::Generated;

  LogicalResult rewrite(bool simulates) {
    ModuleOp module = this->getOperation();
    FailureOr<WeightStore> store =
        WeightStore::open(*this->files, UnknownLoc::get(module.getContext()));
    if (failed(store))
      return failure();
    auto layers = selectLayers(module, this->scheme, *this->rules,
                               /*needsCodes=*/!simulates, *store);
    if (failed(layers))
      return failure();
    warnOfUnusedCodes(*layers, *store);
    LayerQuantizer quantizer;
    for (const SelectedLayer &layer : *layers) {
      if (layer.scheme && !simulates)
        quantizer.quantize(layer);
      else if (layer.scheme && !layer.simulation)
        quantizer.simulate(layer);
    }
    restoreStoredWeights(module, *store);
    eraseDeadOps(module);
    return success();
  }
};

struct Quantize : RewriteLayers<quant_peft::impl::QuantizePassBase<Quantize>> {
  using RewriteLayers::RewriteLayers;

  void runOnOperation() override {
    if (failed(rewrite(/*simulates=*/false)))
      return signalPassFailure();
    if (int8Activations)
      getOperation().walk([](IntLayerOpInterface layer) {
        if (allowsInt8Activations(layer))
          layer.setInt8Activations(true);
      });
  }
};

struct Simulate : RewriteLayers<quant_peft::impl::SimulatePassBase<Simulate>> {
  using RewriteLayers::RewriteLayers;

  void runOnOperation() override {
    if (failed(rewrite(/*simulates=*/true)))
      signalPassFailure();
  }
};
} // namespace
