//===- Reducing.cpp - StableHLO that sums or folds ------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Rules.h"

#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/StringSwitch.h"

using namespace mlir;
using namespace mlir::quant_peft;

Value quant_peft::multiply(TensorBuilder &b, SourceOp &op,
                           const Contraction &contraction, Value lhs, Value rhs,
                           StringRef mark) {
  Type resultType = op.getResultType().getElementType();
  Type sumType = isa<FloatType>(resultType)
                     ? getSumType({resultType, lhs.getType(), rhs.getType()})
                     : resultType;
  std::array operands = {lhs, rhs};
  for (auto [index, operand] : llvm::enumerate(operands)) {
    Type type = getElementTypeOrSelf(operand);
    op.expect(isa<FloatType>(sumType) || !isa<FloatType>(type),
              "a float result from floats");
    if (op.isUnsigned(index) && type.getIntOrFloatBitWidth() < 64 &&
        type != sumType)
      operand = b.map(operand, [&](ArrayRef<Term> x) {
        return x[0].zeroExtend(b.getI64Type());
      });
  }
  if (!op.isValid())
    return {};
  Value sum = b.contract(contraction, operands[0], operands[1], sumType);
  if (!mark.empty())
    sum.getDefiningOp()->setDiscardableAttr(mark, b.getUnitAttr());
  return b.convert(sum, resultType);
}

static Values convertDotGeneral(TensorBuilder &b, SourceOp &op) {
  auto read = [&](StringRef field) {
    return op.readField("dot_dimension_numbers", field);
  };
  SmallVector<int64_t> lhsBatch = read("lhs_batching_dimensions"),
                       rhsBatch = read("rhs_batching_dimensions");
  SmallVector<int64_t> lhsSummed = read("lhs_contracting_dimensions"),
                       rhsSummed = read("rhs_contracting_dimensions");
  if (!op.expectOperands(2) ||
      !op.expectAxes({lhsBatch, lhsSummed}, op.getRank(0)) ||
      !op.expectAxes({rhsBatch, rhsSummed}, op.getRank(1)) ||
      !op.expect(lhsBatch.size() == rhsBatch.size() &&
                     lhsSummed.size() == rhsSummed.size(),
                 "axes in pairs"))
    return {};

  Contraction contraction;
  contraction.input = llvm::to_vector(llvm::seq<unsigned>(op.getRank(0)));
  contraction.kernel = llvm::to_vector(
      llvm::seq<unsigned>(op.getRank(0), op.getRank(0) + op.getRank(1)));
  for (auto [left, right] :
       llvm::zip(llvm::concat<int64_t>(lhsBatch, lhsSummed),
                 llvm::concat<int64_t>(rhsBatch, rhsSummed))) {
    op.expect(mayEqual(op.getShape(0)[left], op.getShape(1)[right]),
              "paired axes of one extent, found " +
                  Twine(op.getShape(0)[left]) + " and " +
                  Twine(op.getShape(1)[right]));
    contraction.kernel[right] = left;
  }
  llvm::append_range(contraction.output, lhsBatch);
  llvm::append_range(contraction.output,
                     getOtherAxes(op.getRank(0), lhsBatch, lhsSummed));
  llvm::append_range(contraction.output,
                     contraction.getKernelLabels(
                         getOtherAxes(op.getRank(1), rhsBatch, rhsSummed)));

  return {multiply(b, op, contraction, op.getOperand(0), op.getOperand(1))};
}

Reducer::Reducer(TensorBuilder &b, SourceOp &op, size_t numOthers)
    : b(b), op(op) {
  size_t count = op->getNumResults();
  body = op.getBody(2 * count, count);
  if (!op.expect(
          count && op.getOperands().size() == 2 * count + numOthers && body,
          "an input, an initial value and two reducer arguments per result"))
    return;
  // A plain sum of 16-bit floats runs in f32.
  bool isSum = body->getOperations().size() == 2 &&
               body->front().getName().stripDialect() == "add" &&
               llvm::all_of(body->front().getOperands(), [&](Value term) {
                 return term.getParentBlock() == body;
               });
  for (size_t i : llvm::seq(count)) {
    Type given = getElementTypeOrSelf(op.getOperand(i)),
         type = op.getResultType(i).getElementType();
    op.expect(
        succeeded(verifyCompatibleShape(op.getShape(i), op.getShape(0))) &&
            op.getRank(count + i) == 0,
        "inputs of one shape and scalar initial values");
    if (!op.expect(getElementTypeOrSelf(op.getOperand(count + i)) == given &&
                       given.isFloat() == type.isFloat(),
                   "initial values and results that fit the inputs' types"))
      return;
    inits.push_back(getScalar(b, op.getOperand(count + i)));
    types.push_back(isSum && type.isFloat() ? getSumType(type) : type);
  }
}

SmallVector<Term> Reducer::promote(ArrayRef<Term> elements) const {
  SmallVector<Term> promoted;
  for (auto [i, type] : llvm::enumerate(types))
    promoted.push_back(
        quant_peft::promote(elements[i], op.isUnsigned(i), type));
  return promoted;
}

Values Reducer::combine(ArrayRef<Term> running, ArrayRef<Term> incoming) const {
  return applyBody(
      b, op, *body,
      llvm::to_vector_of<Term>(llvm::concat<const Term>(running, incoming)),
      types);
}

Values Reducer::reduce(int64_t numLoops, ArrayRef<TensorBuilder::Access> inputs,
                       ArrayRef<int64_t> kept,
                       ArrayRef<OpFoldResult> shape) const {
  auto outputs = llvm::map_to_vector(promote(inits), [&](Term init) {
    return b.along(b.fill(shape, init), kept);
  });
  Values results = b.reduce(numLoops, inputs, outputs, [&](ArrayRef<Term> x) {
    return combine(x.take_back(types.size()), promote(x));
  });
  if (results.size() > 1)
    results.front().getDefiningOp()->setDiscardableAttr(associativeAttrName,
                                                        b.getUnitAttr());
  for (auto [i, result] : llvm::enumerate(results))
    result = b.convert(result, op.getResultType(i).getElementType());
  return results;
}

static Values convertReduce(TensorBuilder &b, SourceOp &op) {
  SmallVector<int64_t> axes = op.readList("dimensions");
  Reducer reducer(b, op);
  if (!op.isValid() || !op.expectAxes({axes}, op.getRank(0)))
    return {};
  SmallVector<int64_t> kept = getOtherAxes(op.getRank(0), axes);
  Shape extents = b.getShape(op.getOperand(0));
  return reducer.reduce(
      op.getRank(0),
      llvm::map_to_vector(op.getOperands().take_front(op->getNumResults()),
                          [&](Value input) { return b.whole(input); }),
      kept,
      llvm::map_to_vector(kept, [&](int64_t axis) { return extents[axis]; }));
}

TensorRule quant_peft::findReducingRule(StringRef kind) {
  return llvm::StringSwitch<TensorRule>(kind)
      .Case("dot_general", convertDotGeneral)
      .Case("reduce", convertReduce)
      .Default(nullptr);
}
