//===- ScalarBodies.cpp - Reducers and comparators ------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Rules.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace mlir::quant_peft;

Term quant_peft::promote(Term value, bool isUnsigned, Type type) {
  bool widens =
      !value.isFloat() && type.isInteger() &&
      type.getIntOrFloatBitWidth() > value.getType().getIntOrFloatBitWidth();
  return isUnsigned && widens ? value.zeroExtend(type) : value.to(type);
}

namespace {
class BodyApplier {
public:
  BodyApplier(TensorBuilder &builder, SourceOp &parent)
      : b(builder), parent(parent) {}

  /// Returns nothing if `block` is not valid.
  Values apply(Block &block, ArrayRef<Term> arguments);

private:
  Values applyOp(SourceOp op);
  Values applyBranches(SourceOp &op, Term selector);
  /// Null if it is no scalar.
  Value lookUp(Value value);

  TensorBuilder &b;
  SourceOp &parent;
  IRMapping scalars;
};
} // namespace

static bool isScalarTensor(Type type) {
  auto tensor = dyn_cast<RankedTensorType>(type);
  return tensor && tensor.hasStaticShape() && tensor.getNumElements() == 1 &&
         tensor.getElementType().isIntOrFloat();
}

Value BodyApplier::lookUp(Value value) {
  if (Value scalar = scalars.lookupOrNull(value))
    return scalar;
  if (!isScalarTensor(value.getType()))
    return {};
  Values origin(getTensorType(value).getRank(), b.index(0));
  return b.createOrFold<tensor::ExtractOp>(parent.lookUp(value), origin);
}

/// Ops cannot fail, so all sides are computed.
Values BodyApplier::applyBranches(SourceOp &op, Term selector) {
  Values chosen;
  for (Region &region : llvm::reverse(op->getRegions())) {
    Values side = region.hasOneBlock() ? apply(region.front(), {}) : Values();
    if (!chosen.empty() && !llvm::equal(ValueRange(side).getTypes(),
                                        ValueRange(chosen).getTypes()))
      return {};
    Term isTaken = op.getKind() == "if"
                       ? selector
                       : selector.equals(region.getRegionNumber());
    for (auto [own, other] : llvm::zip(side, chosen))
      own = isTaken.select(own, other);
    chosen = side;
  }
  return chosen;
}

Values BodyApplier::applyOp(SourceOp op) {
  SmallVector<Term> operands;
  for (Value operand : op->getOperands())
    if (!operands.emplace_back(b.term(lookUp(operand))))
      return {};
  if (!isStablehlo(op) || !llvm::all_of(op->getResultTypes(), isScalarTensor))
    return {};

  StringRef kind = op.getKind();
  if (isElementwise(kind)) {
    Value element = buildElement(b, op, operands);
    return element ? Values{element} : Values();
  }
  if (auto splat = op->getAttrOfType<SplatElementsAttr>("value");
      splat && kind == "constant")
    return {arith::ConstantOp::create(
        b, splat.bitcast(getSignless(splat.getElementType()))
               .getSplatValue<TypedAttr>())};
  if (operands.size() == 1 &&
      operands[0].getType().isInteger(kind == "if" ? 1 : 32) &&
      (kind == "if" || kind == "case"))
    return applyBranches(op, operands[0]);
  if (llvm::is_contained({"broadcast_in_dim", "optimization_barrier", "reshape",
                          "sharding_constraint"},
                         kind))
    return llvm::to_vector_of<Value>(operands);
  return {};
}

Values BodyApplier::apply(Block &block, ArrayRef<Term> arguments) {
  if (block.getNumArguments() != arguments.size() || block.empty())
    return {};
  scalars.map(block.getArguments(), arguments);
  for (Operation &op : llvm::drop_end(block)) {
    Values results = applyOp(SourceOp(&op));
    if (!parent.expect(results.size() == op.getNumResults(),
                       "a region of elementwise ops on scalars, found '" +
                           op.getName().getStringRef() + "'"))
      return {};
    scalars.map(op.getResults(), results);
  }
  auto results = llvm::map_to_vector(
      block.back().getOperands(), [&](Value value) { return lookUp(value); });
  return llvm::is_contained(results, Value()) ? Values() : results;
}

Values quant_peft::applyBody(TensorBuilder &b, SourceOp &parent, Block &body,
                             ArrayRef<Term> arguments, TypeRange results) {
  Values values = BodyApplier(b, parent).apply(body, arguments);
  if (parent.expect(llvm::equal(ValueRange(values).getTypes(), results),
                    "a region that returns scalars of the right types"))
    return values;
  return llvm::map_to_vector(
      results, [&](Type type) -> Value { return b.constant(type, 0); });
}
