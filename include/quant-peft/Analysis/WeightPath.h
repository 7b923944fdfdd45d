//===- WeightPath.h - From stored data to a value ---------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_ANALYSIS_WEIGHTPATH_H
#define QUANT_PEFT_ANALYSIS_WEIGHTPATH_H

#include "quant-peft/Codegen/Builders/TensorBuilder.h"

namespace mlir::quant_peft {

/// How a value comes from a `quant_peft.weight` or a constant without any
/// arithmetic: by views, and by conversions between floats, which commute with
/// them.
struct WeightPath {
  struct View {
    enum Kind : uint8_t { Reshape, Transpose, Slice } kind;
    SmallVector<int64_t> shape;
    /// A transpose's permutation, or a slice's offsets and then its strides.
    SmallVector<int64_t> parameters;
  };

  Value source;
  SmallVector<View> views;
  SmallVector<Type> conversions;

  static std::optional<WeightPath> trace(Value value);

  /// The weight's name; empty for a constant.
  StringRef getName() const;
  /// For stored codes, what `quant_peft.origin` says. Otherwise null.
  DictionaryAttr getOrigin() const;
  /// The name, or for stored codes that of the weight that they stand for.
  StringRef getOriginalName() const;
  ArrayRef<int64_t> getShape() const;

  /// Removes the last conversions, as long as they lose nothing.
  void dropExactConversions();

  /// Equal for paths to the same data, also across functions.
  Attribute getKey() const;

  /// Builds the path's ops anew.
  Value materialize(TensorBuilder &builder) const;
};

/// What `value` is gathered from, if its op has `quant_peft.reorders = what`.
/// Otherwise `value`.
Value skipReordering(Value value, StringRef what);

/// The weight that `value` is first of all precomputed from, or else `value`.
Value skipPrecomputed(Value value);

/// Identifies the codes that `scheme` gives a weight along `axes`.
Attribute getQuantizationKey(const WeightPath &path, SchemeAttr scheme,
                             ArrayRef<int64_t> axes);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_ANALYSIS_WEIGHTPATH_H
