//===- PlainQuantizer.h - Quantizing in upstream ops ------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_CODEGEN_BUILDERS_PLAINQUANTIZER_H
#define QUANT_PEFT_CODEGEN_BUILDERS_PLAINQUANTIZER_H

#include "quant-peft/Codegen/Builders/TensorBuilder.h"

namespace mlir::quant_peft {

/// Quantizes and restores tensors under one scheme and one list of axes.
class PlainQuantizer {
public:
  PlainQuantizer(TensorBuilder &builder, SchemeAttr scheme,
                 ArrayRef<int64_t> axes)
      : b(builder), scheme(scheme), axes(axes) {}
  virtual ~PlainQuantizer() = default;

  /// Returns the codes and the scale. `givenScale` may be null.
  std::pair<Value, Value> quantize(Value input, Value givenScale);
  /// The same, for an input and a scale that both have the compute type, under
  /// a scheme whose scales have one part.
  std::pair<Value, Value> quantizeBy(Value input, Value scale);
  Value dequantize(Value codes, Value scale, Type elementType);
  Value simulate(Value input);

  /// What `int8_activations` does to `input`. Only the grouping of the scheme
  /// counts, and the axes may be in any order.
  Value roundActivations(Value input);
  /// Checks what no verifier can: the scales of a dynamic number of groups.
  void requireScaleFits(Operation *op, Value scale, Value values);

  // The arithmetic on single values, all in the compute type.
  Type getComputeType();
  /// For a scheme without offsets.
  Term findScale(Term extreme);
  /// What a value is multiplied by before it is rounded.
  Term getMultiplier(Term scale);
  /// Rounds a value that has been multiplied to a code, or to a level if the
  /// scheme has no codes. NaN stays.
  Term round(Term scaled);
  /// `scale` includes any offset.
  Term decode(Term code, ArrayRef<Term> scale, Type elementType);

protected:
  /// A tensor in the shape of the scales. Signs are kept only within groups.
  virtual Value findExtremes(Value input);

  TensorBuilder &b;
  SchemeAttr scheme;
  SmallVector<int64_t> axes;

private:
  using Combiner = function_ref<Value(Term value, Term best)>;
  Value reduceGroups(Value input, double initial, Combiner combine);
  Value reduceShared(Value input, double initial, Combiner combine);
  SmallVector<Value, 2> findScaleAndOffset(Value input);
  SmallVector<Value, 2> factorIntoBlocks(ArrayRef<Value> wanted);
  /// The scale and any offset of each group, from the parts that are stored.
  SmallVector<Value, 2> applyBlockScales(ArrayRef<Value> parts);
  SmallVector<Value, 2> readScale(Value scale);
  Value findCodes(Value input, ArrayRef<Value> scale);
  TensorBuilder::Access accessScale(Value scale, Value values);
  /// Calls `body` with each of `values`, and then the parts of its scale.
  Value mapWithScale(Value values, ArrayRef<Value> scale,
                     TensorBuilder::Body body);
  Term countDepth(Value values);

  Term encode(Term value, ArrayRef<Term> scale);
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_CODEGEN_BUILDERS_PLAINQUANTIZER_H
