//===- Quantize.cpp - Integer and fake quantization of layers -------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Outliers.h"

#include "quant-peft/Transforms/DeadOps.h"
#include "quant-peft/Transforms/Rewrite/LayerQuantizer.h"

#include "quant-peft/Transforms/Passes.h"
#include "quant-peft/Weights/Evaluator.h"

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

/// Codes without a digest are known by their error, which other floats change.
static bool hasItsError(const SelectedLayer &layer, const WeightStore &store) {
  const StoredCodes &entry = *layer.stored;
  if (!entry.error || entry.hasOrder)
    return true;
  QuantizationErrors errors;
  Evaluator evaluator(store, errors);
  auto nearest =
      evaluator.quantizeWeight(layer.weight, entry.getScheme(), entry.axes);
  if (failed(nearest))
    return false;
  auto read = [&](RankedTensorType type, StringRef suffix) {
    std::string name = (entry.name + suffix).str();
    return store.unpack(name).value_or(
        HostTensor(type, store.find(name)->bytes));
  };
  double error =
      measureError(nearest->first,
                   {read(entry.getCodesType(), StoredCodes::codesSuffix),
                    read(entry.getScaleType(), StoredCodes::scaleSuffix)},
                   entry.getScheme(), entry.axes);
  return std::abs(error - *entry.error) <= 1e-4 * *entry.error + 1e-7;
}

/// Codes would silently stand in for floats that have changed since.
static LogicalResult checkCodesAreCurrent(ArrayRef<SelectedLayer> layers,
                                          const WeightStore &store) {
  DenseSet<const StoredCodes *> checked;
  llvm::StringMap<std::string> digests;
  for (const SelectedLayer &layer : layers) {
    const StoredCodes *entry = layer.stored;
    const qpf::TensorData *floats = entry ? store.find(entry->weight) : nullptr;
    if (!floats || !checked.insert(entry).second)
      continue;
    std::string &digest = digests[entry->weight];
    if (digest.empty() && !entry->floats.empty())
      digest = store.digest(entry->weight);
    if (entry->floats.empty() ? !hasItsError(layer, store)
                              : entry->floats != digest)
      return emitError(UnknownLoc::get(entry->context))
             << "the stored codes of '" << entry->weight
             << "' were made from other floats than the weights files have; "
                "make the codes again, or leave one of the two out";
  }
  return success();
}

namespace {
template <typename Generated>
struct RewriteLayers : Generated {
  using Generated::Generated;

  LogicalResult rewrite(bool simulates, bool int8Activations = false) {
    ModuleOp module = this->getOperation();
    FailureOr<WeightStore> store =
        WeightStore::open(*this->files, UnknownLoc::get(module.getContext()));
    if (failed(store))
      return failure();
    auto layers = selectLayers(module, this->scheme, *this->rules,
                               /*needsCodes=*/!simulates, *store);
    if (failed(layers) || failed(checkCodesAreCurrent(*layers, *store)))
      return failure();
    warnOfUnusedCodes(*layers, *store);
    LayerQuantizer quantizer;
    // Nothing after a head averages its errors away.
    DenseSet<Operation *> heads;
    for (const SelectedLayer &layer : *layers) {
      if (layer.scheme && !simulates) {
        Value result = quantizer.quantize(layer);
        if (layer.usesTable)
          heads.insert(result.getDefiningOp());
      } else if (layer.scheme && !layer.simulation) {
        quantizer.simulate(layer);
      }
    }
    module.walk([&](IntLayerOpInterface layer) {
      if (!int8Activations || !allowsInt8Activations(layer))
        return;
      if (heads.contains(layer) && hasOutliers(layer.getInput(), *store))
        layer->setDiscardableAttr(
            floatReasonAttrName,
            StringAttr::get(module.getContext(), "its input has outliers"));
      else
        layer.setInt8Activations(true);
    });
    restoreStoredWeights(module, *store);
    eraseDeadOps(module);
    return success();
  }
};

struct Quantize : RewriteLayers<quant_peft::impl::QuantizePassBase<Quantize>> {
  using RewriteLayers::RewriteLayers;

  void runOnOperation() override {
    if (failed(rewrite(/*simulates=*/false, int8Activations)))
      signalPassFailure();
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
