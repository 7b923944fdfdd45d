//===- LinalgMatchers.h - What a linalg op does -----------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_ANALYSIS_LINALGMATCHERS_H
#define QUANT_PEFT_ANALYSIS_LINALGMATCHERS_H

#include "quant-peft/Dialect/QuantPeft/Contraction.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"

namespace mlir::quant_peft {

/// A linalg op on tensors with one result, written in order, and no reduction.
bool isMapLike(linalg::LinalgOp op);

/// An operand of a linalg op, and how the op's result axes index it.
struct MappedOperand {
  Value tensor;
  AffineMap map;
};

/// The operand whose element `scalar` is, in the body of a map-like `op`.
std::optional<MappedOperand> getMappedOperand(linalg::LinalgOp op,
                                              Value scalar);

/// If `value` only copies the elements of a tensor (it transposes, broadcasts
/// or reverses it), that tensor.
std::optional<MappedOperand> matchRearrangement(Value value);

/// The tensor that `operand` only rearranges, which may be its own.
MappedOperand skipRearrangements(MappedOperand operand);

/// The loop that runs along consecutive elements of that tensor, if one does.
std::optional<unsigned> findInnermostLoop(MappedOperand operand);

/// If `value` is a transpose, its source and the source's axis for each axis.
std::optional<std::pair<Value, SmallVector<int64_t>>>
matchTranspose(Value value);

/// If `value` applies a single scalar op to elements of tensors, that op.
/// `operands` receives the tensors.
Operation *matchScalarOp(Value value, SmallVectorImpl<MappedOperand> &operands);

/// If `value` is `Op` of each element of one tensor, that tensor.
template <typename... Ops>
Value matchUnary(Value value) {
  SmallVector<MappedOperand> operands;
  if (isa_and_present<Ops...>(matchScalarOp(value, operands)) &&
      operands[0].map.isIdentity())
    return operands[0].tensor;
  return {};
}

/// If `value` is a collapse or an expansion of static axes, its source.
Value matchReshape(Value value);

/// If `value` is such a reshape, a transpose or a conversion between floats,
/// its source.
Value matchViewOrConversion(Value value);

/// The associative op that folds each value into the one result, or null.
Operation *findCombiner(linalg::LinalgOp op);

/// `init` plus a contraction of floats. `init` is null if it is zero.
struct MatchedContraction {
  Contraction contraction;
  Value input, kernel, init;

  void swapOperands() {
    std::swap(input, kernel);
    std::swap(contraction.input, contraction.kernel);
  }
};
enum class Products : uint8_t {
  Floats,
  /// Either operand may also have axes that are summed without a partner.
  FloatsWithSums,
  SignedIntegers
};
std::optional<MatchedContraction>
matchContraction(linalg::LinalgOp op, Products kind = Products::Floats);

/// If `value` is a sum of floats from 0, the tensor and the axis of that for
/// each of its own.
std::optional<std::pair<Value, SmallVector<int64_t>>> matchSum(Value value);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_ANALYSIS_LINALGMATCHERS_H
