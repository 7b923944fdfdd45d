//===- SourceOp.h - An unverified StableHLO op ------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_CONVERSION_STABLEHLOTOLINALG_SOURCEOP_H
#define QUANT_PEFT_LIB_CONVERSION_STABLEHLOTOLINALG_SOURCEOP_H

#include "quant-peft/Builders/TensorBuilder.h"

namespace mlir::quant_peft {

/// A StableHLO op that nothing has verified, with its converted operands. The
/// readers report the first thing that is wrong and return placeholders, so a
/// rule reads all that it needs and then asks isValid() once.
class SourceOp {
public:
  SourceOp(Operation *op, ValueRange operands) : op(op), operands(operands) {}

  Operation *operator->() const { return op; }
  /// The op's name without its dialect; for a custom call, its target's.
  StringRef getKind() const;

  ArrayRef<Value> getOperands() const { return operands; }
  Value getOperand(size_t index) const { return operands[index]; }
  ArrayRef<int64_t> getShape(size_t index) const {
    return getTensorType(operands[index]).getShape();
  }
  int64_t getRank(size_t index) const { return std::ssize(getShape(index)); }
  bool isUnsigned(size_t index) const;
  /// With signless integers.
  RankedTensorType getResultType(size_t index = 0) const;

  int64_t readInteger(StringRef name);
  /// An absent list is empty.
  SmallVector<int64_t> readList(StringRef name);
  /// A field of a struct such as `#stablehlo.dot<field = [1]>`; empty if
  /// absent.
  SmallVector<int64_t> readField(StringRef name, StringRef field);
  /// The case of an enum such as `#stablehlo<precision HIGH>`; empty if absent.
  std::string readEnum(StringRef name);

  /// Reports "'op' expected `what`" unless `condition` holds.
  bool expect(bool condition, const Twine &what);
  /// Expects `count` operands and one result.
  bool expectOperands(size_t count);
  /// Expects all of `lists` together to be distinct axes within `rank`.
  bool expectAxes(std::initializer_list<ArrayRef<int64_t>> lists, int64_t rank);
  bool isValid() const { return valid; }

private:
  std::string print(StringRef name) const;

  Operation *op;
  SmallVector<Value> operands;
  bool valid = true;
};

Type getSignless(Type type);

/// The axes below `rank` that are in neither list.
SmallVector<int64_t> getOtherAxes(int64_t rank, ArrayRef<int64_t> some,
                                  ArrayRef<int64_t> more = {});

/// The element of a rank-0 tensor, as a constant where it is one.
Term getScalar(TensorBuilder &b, Value tensor);

/// Builds the values of an op's results, or nothing if it is not valid.
using TensorRule = SmallVector<Value> (*)(TensorBuilder &, SourceOp &);

/// Each returns null for an op of another family.
TensorRule findRearrangingRule(StringRef kind);
TensorRule findSlicingRule(StringRef kind);
TensorRule findReducingRule(StringRef kind);

SmallVector<Value> convertScatter(TensorBuilder &b, SourceOp &op);

/// Replaces each `while` by copies of its body.
LogicalResult unrollLoops(Operation *root);

/// Whether the one region of `op` combines `count` values with as many others.
bool hasReducer(SourceOp &op, size_t count);
/// Applies that region, whose ops are on rank-0 tensors, to scalars.
SmallVector<Value> applyReducer(TensorBuilder &b, SourceOp &parent,
                                ArrayRef<Term> running,
                                ArrayRef<Term> incoming);

bool isElementwise(StringRef kind);
/// Computes one element of an elementwise op, or returns null if it is invalid.
Value buildElement(ScalarBuilder &builder, SourceOp &op,
                   ArrayRef<Term> elements);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_CONVERSION_STABLEHLOTOLINALG_SOURCEOP_H
