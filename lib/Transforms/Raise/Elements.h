//===- Elements.h - Follows an element through views and maps ---*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_TRANSFORMS_RAISE_ELEMENTS_H
#define QUANT_PEFT_LIB_TRANSFORMS_RAISE_ELEMENTS_H

#include "quant-peft/Codegen/Builders/TensorBuilder.h"

namespace mlir::quant_peft {

/// Something that each element of a *root* tensor, of static shape, is computed
/// from: an element of another tensor, a scalar in a linalg body, or both.
class Element {
public:
  /// `coordinate / stride % extent`, of one axis of the root.
  struct Digit {
    int64_t axis, stride, extent;
  };
  /// An index for each axis. Its most significant digit is first.
  using Position = SmallVector<SmallVector<Digit>>;

  /// Looks through reshapes, transposes and broadcasts.
  static Element get(Value root);

  /// The scalar op that computes it, or null.
  Operation *getOp() const { return scalar ? scalar.getDefiningOp() : nullptr; }
  Element getOperand(unsigned number) const;

  /// For each axis of `shape`, the root's, how many neighbours share an element
  /// of `tensor`. Nothing unless they are neighbours.
  std::optional<SmallVector<int64_t>>
  findStrides(ArrayRef<int64_t> shape) const;
  /// `tensor` with the root's axes, given that findStrides() succeeds.
  Value arrange(TensorBuilder &b, int64_t rank) const;

  /// Null within a body.
  Value tensor;
  /// Null unless a map computes `tensor`.
  Value scalar;

private:
  static Element follow(Value tensor, const Position &at);
  SmallVector<Digit> getDigits() const;

  Position at, loops;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_TRANSFORMS_RAISE_ELEMENTS_H
