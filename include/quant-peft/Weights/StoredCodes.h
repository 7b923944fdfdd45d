//===- StoredCodes.h - Stored codes, and their weights ----------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_WEIGHTS_STOREDCODES_H
#define QUANT_PEFT_WEIGHTS_STOREDCODES_H

#include "quant-peft/Analysis/WeightPath.h"
#include "quant-peft/Formats/CodesEntry.h"

namespace mlir::quant_peft {

/// An entry of a weights file, in the compiler's terms.
struct StoredCodes : qpf::CodesEntry {
  /// The start of the name that a constant gets.
  static constexpr StringLiteral constantPrefix = "constant ";

  /// The view of an entry that is joined from those of a stack's matrices.
  static constexpr StringLiteral stackedView = "each slice";

  /// What an entry calls the weight of `path`: its name, or a constant's hash.
  static std::string nameWeight(const WeightPath &path);
  /// What an entry records of the floats that it was made from.
  static std::string digest(const qpf::TensorData &floats);
  /// Empty for a path without views.
  static std::string describeView(const WeightPath &path);
  /// Both, which tell the floats of `path` from all others.
  static std::string identify(const WeightPath &path) {
    return nameWeight(path) + " " + describeView(path);
  }
  std::string identify() const { return weight + " " + view; }

  SchemeAttr getScheme() const { return SchemeAttr::get(context, scheme); }
  ArrayRef<int64_t> getAxes() const { return axes; }
  RankedTensorType getCodesType() const {
    return RankedTensorType::get(codesShape, getScheme().getCodeType());
  }
  RankedTensorType getScaleType() const {
    return RankedTensorType::get(scaleShape, getScheme().getScaleType());
  }

  MLIRContext *context;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_WEIGHTS_STOREDCODES_H
