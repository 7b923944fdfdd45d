//===- LayerSelection.h - Which layer gets which scheme ---------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_TRANSFORMS_LAYERSELECTION_H
#define QUANT_PEFT_LIB_TRANSFORMS_LAYERSELECTION_H

#include "quant-peft/Analysis/WeightPath.h"

#include "mlir/IR/BuiltinOps.h"

namespace mlir::quant_peft {

/// One use of a weight by a float layer or a lookup.
struct SelectedLayer {
  /// The kernel or the table.
  OpOperand *operand;
  /// The stored values, without conversions.
  WeightPath weight;
  /// Null if the layer stays in float.
  SchemeAttr scheme;
  /// The axes to quantize along, which all uses of the weight share.
  SmallVector<int64_t> axes;
  /// Whether those axes were chosen for this layer's contraction.
  bool fitsContraction = true;
  /// Set if the operand is already simulated. `weight` is then its input.
  SimulateQuantOp simulation = {};
};

/// Applies `rules` and then `defaultScheme` to every float layer, and gives the
/// reason to those that stay in float. A rule that selects nothing is an error.
/// Every scheme must have codes if `needsCodes`.
FailureOr<std::vector<SelectedLayer>> selectLayers(ModuleOp module,
                                                   StringRef defaultScheme,
                                                   ArrayRef<std::string> rules,
                                                   bool needsCodes);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_TRANSFORMS_LAYERSELECTION_H
