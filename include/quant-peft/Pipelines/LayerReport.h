//===- LayerReport.h - What became of each weight ---------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_PIPELINES_LAYERREPORT_H
#define QUANT_PEFT_PIPELINES_LAYERREPORT_H

#include "quant-peft/Pipelines/MemoryReport.h"
#include "quant-peft/Weights/Evaluator.h"

#include "mlir/IR/BuiltinOps.h"

#include <map>

namespace mlir::quant_peft {

/// By a layer's path, and what StoredCodes::identify() gives for its weight.
using LayerDamages = std::map<std::pair<std::string, std::string>, double>;

/// One row for each layer, and for each float weight that belongs to none.
class LayerReport {
public:
  /// Reads a module after its rewrite stage.
  explicit LayerReport(ModuleOp module);

  /// Adds what is known only once the weights have been written.
  void complete(const QuantizationErrors &errors, uint64_t weightsSize);

  void addDamages(const LayerDamages &damages);

  bool hasRoundedLayer() const;

  /// Printed with the layers, if there are tiled kernels.
  MemoryReport memory;

  void printTable(raw_ostream &stream) const;
  void printJson(raw_ostream &stream) const;

private:
  struct Row {
    std::string layer, weight;
    StringRef kind;
    SmallVector<int64_t> shape = {};
    /// A scheme, or a float type.
    std::string scheme = {};
    bool isSimulated = false, hasInt8Activations = false;
    /// Codes and scales, without padding.
    double bitsPerWeight = 0;
    std::optional<double> error = {};
    /// Why the weight stays in float; empty if it does not.
    std::string reason = {};
    std::string note = {};
    Attribute quantization = {};
    LayerDamages::key_type identity = {};
    std::optional<double> damage = {};
  };

  static Row describeLayer(Operation *op, DenseSet<Value> &sources);

  std::vector<Row> rows;
  /// As `quant-peft-lora` describes them, or null.
  ArrayAttr adapters;
  uint64_t sourceSize = 0, packedSize = 0;
  bool isComplete = false;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_PIPELINES_LAYERREPORT_H
