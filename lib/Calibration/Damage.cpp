//===- Damage.cpp - Measured damage of layers -----------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Damage.h"

#include "quant-peft/Transforms/Instrumentation.h"
#include "quant-peft/Transforms/Passes.h"

using namespace mlir;
using namespace mlir::quant_peft;

/// With fewer, the random part of the estimate would decide between layers.
static constexpr int64_t minRowsOfNoise = 256;

/// How often to run each sample, with other noise.
static int64_t countDraws(func::FuncOp function, int64_t samples) {
  int64_t rows = minRowsOfNoise;
  function.walk([&](LayerOpInterface op) {
    // The layer that chooses them has as many rows.
    if (op.getExperts())
      return;
    Contraction contraction = op.getContraction();
    int64_t own = 1;
    for (int64_t axis :
         Contraction::findAxes(contraction.getRowLabels(), contraction.input))
      own *=
          std::max<int64_t>(getTensorType(op.getInput()).getDimSize(axis), 1);
    rows = std::min(rows, own);
  });
  return llvm::divideCeilSigned(minRowsOfNoise, rows * samples);
}

FailureOr<DamageTable>
DamageTable::measure(ModuleOp model, const CompileOptions &options,
                     ArrayRef<std::string> schemes,
                     const CalibrationOptions &calibration,
                     bool includesTables) {
  Location nowhere = UnknownLoc::get(model.getContext());
  OwningOpRef<ModuleOp> raised = raiseCopy(model, options, /*isRun=*/true);
  if (!raised)
    return failure();
  FailureOr<WeightStore> store = WeightStore::open(options.weights, nowhere);
  FailureOr<Samples> samples = Samples::open(calibration.samples, *raised);
  if (failed(store) || failed(samples))
    return failure();
  DamageTable table{std::move(raised), std::move(*store)};
  for (const std::string &scheme : schemes) {
    auto layers = selectForTrial(*table.raised, scheme, options.rules,
                                 includesTables, table.store);
    if (failed(layers))
      return failure();
    table.columns.push_back(
        {*layers, std::vector<std::optional<double>>(layers->size())});
  }
  OwningOpRef<ModuleOp> instrumented = instrumentCopy(
      *table.raised,
      createInstrumentDamagePass({llvm::to_vector(schemes),
                                  llvm::to_vector(options.rules),
                                  llvm::to_vector(options.weights),
                                  calibration.logits, includesTables}));
  if (!instrumented)
    return failure();
  func::FuncOp function = *instrumented->getOps<func::FuncOp>().begin();
  if (function.getNumResults() == 0)
    return table;
  int64_t calls =
      samples->size() *
      countDraws(*findCalibratedFunction(*table.raised), samples->size());
  FailureOr<Executable> executable =
      Executable::compile(function, options.weights);
  if (failed(executable))
    return failure();

  Progress progress(calibration);
  progress.expect(calls);
  llvm::StringMap<Output> outputs;
  for (int64_t call : llvm::seq(calls)) {
    if (failed(executable->callWithNoise(*samples, call, outputs)))
      return failure();
    for (auto [scheme, column] : llvm::enumerate(table.columns)) {
      for (auto [layer, damage] : llvm::enumerate(column.damages)) {
        auto found = outputs.find(nameDamage(layer, scheme));
        if (found == outputs.end())
          continue;
        double term = found->second.getFloats().front();
        if (!std::isfinite(term))
          return emitError(nowhere)
                 << "on calibration sample " << call % samples->size()
                 << ", the model or its gradient is NaN or infinite";
        damage = damage.value_or(0) + term / static_cast<double>(calls);
      }
    }
    progress.advance("measuring the damage of layers");
  }
  return table;
}

FailureOr<LayerDamages>
quant_peft::measureDamage(ModuleOp model, const CompileOptions &options,
                          const CalibrationOptions &calibration) {
  FailureOr<DamageTable> table =
      DamageTable::measure(model, options, options.scheme, calibration);
  if (failed(table))
    return failure();
  LayerDamages damages;
  const DamageTable::Column &column = table->columns.front();
  for (auto [layer, damage] : llvm::zip(column.layers, column.damages)) {
    StringAttr path = getLayerPath(layer.getOp());
    // Without its floats, a weight has nothing to differ from.
    if (damage && !table->store.findSubstitute(layer.weight.getName()))
      damages[{path ? path.str() : "", StoredCodes::identify(layer.weight)}] +=
          *damage;
  }
  return damages;
}
