//===- Reducing.cpp - StableHLO that sums or folds ------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "SourceOp.h"

#include "mlir/IR/IRMapping.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/StringSwitch.h"

using namespace mlir;
using namespace mlir::quant_peft;

using Values = SmallVector<Value>;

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
    op.expect(op.getShape(0)[left] == op.getShape(1)[right],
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

  Type resultType = op.getResultType().getElementType();
  Type sumType = isa<FloatType>(resultType)
                     ? getSumType({resultType, op.getOperand(0).getType(),
                                   op.getOperand(1).getType()})
                     : resultType;
  Values operands(op.getOperands());
  for (auto [index, operand] : llvm::enumerate(operands)) {
    Type type = getElementTypeOrSelf(operand);
    op.expect(isa<FloatType>(sumType) || !isa<FloatType>(type),
              "a float result from floats");
    if (op.isUnsigned(index) && type.getIntOrFloatBitWidth() < 64 &&
        type != sumType)
      operand = b.map(operand, [&](ArrayRef<Term> x) -> Value {
        return arith::ExtUIOp::create(b, b.getI64Type(), x[0]);
      });
  }
  if (!op.isValid())
    return {};
  return {b.convert(b.contract(contraction, operands[0], operands[1], sumType),
                    resultType)};
}

bool quant_peft::hasReducer(SourceOp &op, size_t count) {
  if (op->getNumRegions() != 1 || !op->getRegion(0).hasOneBlock())
    return false;
  Block &block = op->getRegion(0).front();
  return block.getNumArguments() == 2 * count && block.mightHaveTerminator() &&
         block.back().getNumOperands() == count;
}

Values quant_peft::applyReducer(TensorBuilder &b, SourceOp &parent,
                                ArrayRef<Term> running,
                                ArrayRef<Term> incoming) {
  Block &block = parent->getRegion(0).front();
  IRMapping scalars;
  scalars.map(block.getArguments().take_front(running.size()), running);
  scalars.map(block.getArguments().take_back(incoming.size()), incoming);
  auto lookUp = [&](Value value) {
    if (Value scalar = scalars.lookupOrNull(value))
      return b.term(scalar);
    // Constants may be defined outside the reducer.
    Operation *source = value.getDefiningOp();
    auto splat =
        source ? source->getAttrOfType<SplatElementsAttr>("value") : nullptr;
    if (!parent.expect(splat != nullptr,
                       "a reducer of elementwise ops and constants"))
      return running.front();
    splat = cast<SplatElementsAttr>(
        splat.bitcast(getSignless(splat.getElementType())));
    return b.term(
        Value(arith::ConstantOp::create(b, splat.getSplatValue<TypedAttr>())));
  };
  for (Operation &inner : block.without_terminator()) {
    SourceOp source(&inner, {});
    if (!isElementwise(source.getKind()))
      continue;
    Value result = buildElement(
        b, source, llvm::map_to_vector(inner.getOperands(), lookUp));
    if (!parent.expect(result != nullptr, "a valid reducer"))
      return Values(running.begin(), running.end());
    scalars.map(inner.getResult(0), result);
  }
  return llvm::map_to_vector(
      block.back().getOperands(),
      [&](Value value) -> Value { return lookUp(value); });
}

static Values convertReduce(TensorBuilder &b, SourceOp &op) {
  SmallVector<int64_t> axes = op.readList("dimensions");
  size_t count = op->getNumResults();
  if (!op.expect(
          count && op.getOperands().size() == 2 * count &&
              hasReducer(op, count),
          "an input, an initial value and two reducer arguments per result") ||
      !op.expectAxes({axes}, op.getRank(0)))
    return {};

  SmallVector<int64_t> kept = getOtherAxes(op.getRank(0), axes);
  auto shape = llvm::map_to_vector(
      kept, [&](int64_t axis) { return op.getShape(0)[axis]; });
  // A plain sum of 16-bit floats runs in f32.
  Block &block = op->getRegion(0).front();
  bool isSum = block.getOperations().size() == 2 &&
               block.front().getName().stripDialect() == "add";
  SmallVector<TensorBuilder::Access> inputs, inits;
  for (size_t i : llvm::seq(count)) {
    if (!op.expect(op.getShape(i) == op.getShape(0) &&
                       op.getRank(count + i) == 0,
                   "inputs of one shape and scalar initial values"))
      return {};
    Term init = getScalar(b, op.getOperand(count + i));
    if (isSum && init.isFloat())
      init = init.to(getSumType(init.getType()));
    inputs.push_back(b.whole(op.getOperand(i)));
    inits.push_back(b.along(b.fill(b.getShape(shape), init), kept));
  }
  Values results =
      b.reduce(op.getRank(0), inputs, inits, [&](ArrayRef<Term> x) {
        SmallVector<Term> incoming;
        for (size_t i : llvm::seq(count))
          incoming.push_back(x[i].to(x[count + i].getType()));
        return applyReducer(b, op, x.take_back(count), incoming);
      });
  if (count > 1)
    results.front().getDefiningOp()->setDiscardableAttr(associativeAttrName,
                                                        b.getUnitAttr());
  for (auto [i, result] : llvm::enumerate(results))
    result = b.convert(result, op.getResultType(i).getElementType());
  return results;
}

TensorRule quant_peft::findReducingRule(StringRef kind) {
  return llvm::StringSwitch<TensorRule>(kind)
      .Case("dot_general", convertDotGeneral)
      .Case("reduce", convertReduce)
      .Default(nullptr);
}
