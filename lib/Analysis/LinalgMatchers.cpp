//===- LinalgMatchers.cpp - What a linalg op does -------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Analysis/LinalgMatchers.h"

#include "quant-peft/Dialect/QuantPeft/QuantPeft.h"

#include "mlir/Dialect/Linalg/Transforms/Transforms.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;
using namespace mlir::quant_peft;

static Value getYielded(linalg::LinalgOp op) {
  return op.getBlock()->getTerminator()->getOperand(0);
}

bool quant_peft::isMapLike(linalg::LinalgOp op) {
  return op && op->getNumResults() == 1 && op.hasPureTensorSemantics() &&
         op.isAllParallelLoops() &&
         op.getMatchingIndexingMap(op.getDpsInitOperand(0)).isPermutation();
}

std::optional<MappedOperand> quant_peft::getMappedOperand(linalg::LinalgOp op,
                                                          Value scalar) {
  auto argument = dyn_cast<BlockArgument>(scalar);
  if (!argument || argument.getOwner() != op.getBlock())
    return std::nullopt;
  OpOperand *operand = op.getMatchingOpOperand(argument);
  if (!isa<RankedTensorType>(operand->get().getType()))
    return std::nullopt;
  AffineMap map = op.getMatchingIndexingMap(operand);
  if (op.getNumLoops())
    map = map.compose(
        inversePermutation(op.getMatchingIndexingMap(op.getDpsInitOperand(0))));
  return MappedOperand{operand->get(), map};
}

std::optional<MappedOperand> quant_peft::matchRearrangement(Value value) {
  auto op = value.getDefiningOp<linalg::LinalgOp>();
  if (!isMapLike(op) || op->hasAttr(barrierAttrName))
    return std::nullopt;
  return getMappedOperand(op, getYielded(op));
}

MappedOperand quant_peft::skipRearrangements(MappedOperand operand) {
  while (std::optional<MappedOperand> source =
             matchRearrangement(operand.tensor))
    operand = {source->tensor, source->map.compose(operand.map)};
  return operand;
}

std::optional<unsigned> quant_peft::findInnermostLoop(MappedOperand operand) {
  operand = skipRearrangements(operand);
  AffineExpr innermost;
  for (auto [index, extent] :
       llvm::zip(operand.map.getResults(),
                 cast<ShapedType>(operand.tensor.getType()).getShape()))
    innermost = extent == 1 ? innermost : index;
  auto loop = dyn_cast_if_present<AffineDimExpr>(innermost);
  return loop ? std::optional(loop.getPosition()) : std::nullopt;
}

std::optional<std::pair<Value, SmallVector<int64_t>>>
quant_peft::matchTranspose(Value value) {
  std::optional<MappedOperand> source = matchRearrangement(value);
  if (!source || !source->map.isPermutation())
    return std::nullopt;
  SmallVector<int64_t> permutation(source->map.getNumResults());
  for (unsigned axis : llvm::seq(source->map.getNumResults()))
    permutation[source->map.getDimPosition(axis)] = axis;
  return std::pair(source->tensor, permutation);
}

Operation *quant_peft::matchScalarOp(Value value,
                                     SmallVectorImpl<MappedOperand> &operands) {
  auto op = value.getDefiningOp<linalg::LinalgOp>();
  Operation *scalarOp =
      isMapLike(op) ? getYielded(op).getDefiningOp() : nullptr;
  if (!scalarOp)
    return nullptr;
  for (Value scalar : scalarOp->getOperands()) {
    std::optional<MappedOperand> operand = getMappedOperand(op, scalar);
    if (!operand)
      return nullptr;
    operands.push_back(*operand);
  }
  return scalarOp;
}

Value quant_peft::matchReshape(Value value) {
  Operation *op = value.getDefiningOp();
  if (!isa_and_present<tensor::CollapseShapeOp, tensor::ExpandShapeOp>(op))
    return {};
  Value source = op->getOperand(0);
  // Merging or splitting a dynamic axis changes one of these.
  auto summarize = [](Value tensor) {
    auto type = cast<ShapedType>(tensor.getType());
    int64_t product = 1;
    for (int64_t extent : type.getShape())
      product *= ShapedType::isDynamic(extent) ? 1 : extent;
    return std::pair(type.getNumDynamicDims(), product);
  };
  return summarize(source) == summarize(value) ? source : Value();
}

Value quant_peft::matchViewOrConversion(Value value) {
  if (auto transposed = matchTranspose(value))
    return transposed->first;
  Value reshaped = matchReshape(value);
  return reshaped ? reshaped
                  : matchUnary<arith::ExtFOp, arith::TruncFOp>(value);
}

Operation *quant_peft::findCombiner(linalg::LinalgOp op) {
  if (op->getNumResults() != 1)
    return nullptr;
  BlockArgument running = op.getRegionOutputArgs().front();
  Operation *combiner =
      op.getBlock()->getTerminator()->getOperand(0).getDefiningOp();
  if (!running.hasOneUse() || *running.user_begin() != combiner ||
      !combiner->hasOneUse() || running.getType().isIndex() ||
      isa<arith::SubFOp, arith::SubIOp>(combiner) ||
      !linalg::getCombinerOpKind(combiner) ||
      !arith::getNeutralElement(combiner))
    return nullptr;
  return combiner;
}

/// Whether the body is `init + input0 * input1`, perhaps widened.
template <typename Add, typename Multiply, typename Widen>
static bool isMultiplyAdd(linalg::LinalgOp op) {
  Block *body = op.getBlock();
  auto add = getYielded(op).getDefiningOp<Add>();
  if (!add || body->getNumArguments() != 3 ||
      !llvm::is_contained(add->getOperands(), body->getArgument(2)))
    return false;
  auto product = add->getOperand(add.getLhs() == body->getArgument(2))
                     .template getDefiningOp<Multiply>();
  if (!product)
    return false;
  SmallVector<Value> factors;
  for (Value factor : product->getOperands()) {
    auto widening = factor.getDefiningOp<Widen>();
    factors.push_back(widening ? widening.getIn() : factor);
  }
  return llvm::is_contained(factors, body->getArgument(0)) &&
         llvm::is_contained(factors, body->getArgument(1));
}

static bool isZero(Value tensor) {
  if (auto fill = tensor.getDefiningOp<linalg::FillOp>())
    tensor = fill.value();
  return matchPattern(tensor, m_AnyZeroFloat()) ||
         matchPattern(tensor, m_Zero());
}

std::optional<std::pair<Value, SmallVector<int64_t>>>
quant_peft::matchSum(Value value) {
  auto op = value.getDefiningOp<linalg::LinalgOp>();
  if (!op || op.getNumDpsInputs() != 1 || !op.getNumReductionLoops() ||
      !isa_and_present<arith::AddFOp>(findCombiner(op)) ||
      !isZero(op->getOperand(1)))
    return std::nullopt;
  Operation *add = findCombiner(op);
  Value term =
      add->getOperand(add->getOperand(0) == op.getBlock()->getArgument(1));
  if (auto widening = term.getDefiningOp<arith::ExtFOp>())
    term = widening.getIn();
  SmallVector<AffineMap> maps = op.getIndexingMapsArray();
  if (term != op.getBlock()->getArgument(0) || !maps[0].isPermutation() ||
      !maps[1].isProjectedPermutation())
    return std::nullopt;
  return std::pair(
      op->getOperand(0),
      llvm::map_to_vector(maps[1].getResults(), [&](AffineExpr loop) {
        return int64_t{*maps[0].getResultPosition(loop)};
      }));
}

std::optional<MatchedContraction>
quant_peft::matchContraction(linalg::LinalgOp op, Products kind) {
  bool ofIntegers = kind == Products::SignedIntegers;
  if (op.getNumDpsInputs() != 2 || op->getNumResults() != 1 ||
      !op.hasPureTensorSemantics() ||
      op.getNumLoops() > Contraction::maxLabels ||
      !(ofIntegers
            ? isMultiplyAdd<arith::AddIOp, arith::MulIOp, arith::ExtSIOp>(op)
            : isMultiplyAdd<arith::AddFOp, arith::MulFOp, arith::ExtFOp>(op)))
    return std::nullopt;

  Contraction contraction;
  std::array terms = {&contraction.input, &contraction.kernel,
                      &contraction.output};
  SmallVector<int> occurrences(op.getNumLoops());
  for (auto [operand, term] : llvm::zip(op->getOpOperands(), terms)) {
    auto type = dyn_cast<RankedTensorType>(operand.get().getType());
    AffineMap map = op.getMatchingIndexingMap(&operand);
    if (!type || !map.isProjectedPermutation() ||
        !isa<IntegerType, Float16Type, BFloat16Type, Float32Type, Float64Type>(
            type.getElementType()))
      return std::nullopt;
    for (unsigned axis : llvm::seq(map.getNumResults()))
      ++occurrences[term->emplace_back(map.getDimPosition(axis))];
  }
  for (auto [label, count] : llvm::enumerate(occurrences))
    if (count < 2 && (kind != Products::FloatsWithSums ||
                      llvm::is_contained(contraction.output, label)))
      return std::nullopt;
  Value init = op->getOperand(2);
  return MatchedContraction{contraction, op->getOperand(0), op->getOperand(1),
                            isZero(init) ? Value() : init};
}
