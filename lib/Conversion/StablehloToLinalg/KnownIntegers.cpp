//===- KnownIntegers.cpp - Counters and extents ---------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "KnownIntegers.h"

#include "Rules.h"

#include "quant-peft/Support/Limits.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Matchers.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace mlir::quant_peft;

/// Enough for a shape.
static constexpr int64_t maxElements = qpf::limits::maxRank;

static bool isSmall(RankedTensorType type) {
  return type.hasStaticShape() && type.getRank() <= 2 &&
         type.getNumElements() > 0 && type.getNumElements() <= maxElements;
}

static bool holdsIntegers(Type type) {
  return isa<RankedTensorType>(type) && getElementTypeOrSelf(type).isInteger();
}

static Integers readConstant(Attribute attribute) {
  auto dense = dyn_cast_if_present<DenseIntElementsAttr>(attribute);
  if (!dense || !holdsIntegers(dense.getType()) ||
      !(dense.isSplat() || isSmall(cast<RankedTensorType>(dense.getType()))))
    return {};
  DenseElementsAttr signless =
      dense.bitcast(getSignless(dense.getElementType()));
  return dense.isSplat() ? Integers{signless.getSplatValue<Attribute>()}
                         : llvm::to_vector_of<OpFoldResult, 1>(
                               signless.getValues<Attribute>());
}

/// Of a tensor that is already converted.
static Integers findIntegers(Value tensor) {
  if (Attribute constant; matchPattern(tensor, m_Constant(&constant)))
    return readConstant(constant);
  auto list = tensor.getDefiningOp<tensor::FromElementsOp>();
  if (!list || !holdsIntegers(list.getType()))
    return {};
  return llvm::map_to_vector<1>(list.getElements(), [](Value element) {
    return getAsOpFoldResult(element);
  });
}

static Term materialize(ScalarBuilder &b, OpFoldResult element) {
  if (auto value = dyn_cast<Value>(element))
    return b.term(value);
  return b.term(Value(
      arith::ConstantOp::create(b, cast<TypedAttr>(cast<Attribute>(element)))));
}

static Value buildScalar(ScalarBuilder &b, SourceOp &op,
                         ArrayRef<OpFoldResult> operands) {
  return buildElement(b, op, llvm::map_to_vector(operands, [&](OpFoldResult x) {
                        return materialize(b, x);
                      }));
}

/// Takes the meaning of `op` from its conversion, which folds on constants.
static OpFoldResult foldScalar(SourceOp &op, ArrayRef<OpFoldResult> operands) {
  Region detached(op);
  Block &scratch = detached.emplaceBlock();
  ScalarBuilder b(op->getLoc(), &scratch, scratch.end());
  Value result = buildScalar(b, op, operands);
  for (Operation &inner : llvm::make_early_inc_range(scratch)) {
    SmallVector<Value> folded;
    b.setInsertionPoint(&inner);
    if (isa<arith::ConstantOp>(inner) || failed(b.tryFold(&inner, folded)) ||
        folded.empty())
      continue;
    result = result == inner.getResult(0) ? folded.front() : result;
    inner.replaceAllUsesWith(folded);
  }
  IntegerAttr value;
  return result && matchPattern(result, m_Constant(&value)) ? value : nullptr;
}

static Integers mapElements(ScalarBuilder *b, SourceOp &op,
                            ArrayRef<Integers> operands) {
  size_t count = 1;
  for (auto [elements, type] : llvm::zip(operands, op->getOperandTypes())) {
    auto shaped = cast<ShapedType>(type);
    if ((shaped.getRank() || operands.size() == 1) &&
        shaped.getShape() != op.getResultType().getShape())
      return {};
    count = std::max(count, elements.size());
  }
  Integers results;
  for (size_t index : llvm::seq(count)) {
    auto scalars = llvm::map_to_vector(operands, [&](const Integers &elements) {
      return elements[index % elements.size()];
    });
    OpFoldResult result;
    if (llvm::all_of(scalars, llvm::IsaPred<Attribute>))
      result = foldScalar(op, scalars);
    else if (Value built = b ? buildScalar(*b, op, scalars) : Value())
      result = getAsOpFoldResult(built);
    if (!result)
      return {};
    results.push_back(result);
  }
  return results;
}

static Integers moveElements(SourceOp &op, ArrayRef<Integers> operands) {
  RankedTensorType type = op.getResultType();
  StringRef kind = op.getKind();
  Integers all;
  for (auto [elements, operand] : llvm::zip(operands, op->getOperands())) {
    if (!isSmall(getTensorType(operand)))
      return {};
    for (int64_t index : llvm::seq(getTensorType(operand).getNumElements()))
      all.push_back(elements[index % elements.size()]);
  }
  if (kind == "slice" && type.getRank() == 1 && operands.size() == 1 &&
      op.readList("strides") == SmallVector<int64_t>{1}) {
    SmallVector<int64_t> start = op.readList("start_indices"),
                         limit = op.readList("limit_indices");
    if (start.size() != 1 || limit.size() != 1 || start[0] < 0 ||
        start[0] > limit[0] || limit[0] > std::ssize(all))
      return {};
    all = Integers(all.begin() + start[0], all.begin() + limit[0]);
  } else if (kind == "concatenate"
                 ? op.readInteger("dimension") != 0
                 : kind != "reshape" || operands.size() != 1) {
    return {};
  }
  return isSmall(type) && std::ssize(all) == type.getNumElements() ? all
                                                                   : Integers();
}

/// Empty if they are not known. `b` is needed only for operands that are
/// scalars.
static Integers compute(ScalarBuilder *b, SourceOp &op,
                        ArrayRef<Integers> operands) {
  if (op->getNumResults() != 1 || !holdsIntegers(op->getResult(0).getType()))
    return {};
  StringRef kind = op.getKind();
  // Its shape does not matter to the elements.
  if (kind == "dynamic_broadcast_in_dim")
    operands = operands.take_front();
  if (llvm::any_of(operands, std::mem_fn(&Integers::empty)))
    return {};

  Integers results;
  if (kind == "constant")
    results = readConstant(op->getAttr("value"));
  else if (kind.ends_with("broadcast_in_dim"))
    results = operands.size() == 1 && operands[0].size() == 1 ? operands[0]
                                                              : Integers();
  else if (isElementwise(kind))
    results = mapElements(b, op, operands);
  else
    results = moveElements(op, operands);

  bool hasItsType = llvm::all_of(results, [&](OpFoldResult element) {
    auto value = dyn_cast<Value>(element);
    return (value ? value.getType()
                  : cast<TypedAttr>(cast<Attribute>(element)).getType()) ==
           op.getResultType().getElementType();
  });
  return hasItsType ? results : Integers();
}

Value quant_peft::convertKnownIntegers(TensorBuilder &b, SourceOp &op) {
  if (op->getNumResults() != 1 || op.getOperands().empty() ||
      !isSmall(op.getResultType()))
    return {};
  RankedTensorType type = op.getResultType();
  Integers elements =
      compute(&b, op, llvm::map_to_vector(op.getOperands(), findIntegers));
  if (elements.empty())
    return {};
  if (llvm::all_of(elements, llvm::IsaPred<Attribute>))
    return arith::ConstantOp::create(
        b, DenseElementsAttr::get(
               type, llvm::map_to_vector(elements, llvm::CastTo<Attribute>)));
  Values scalars = llvm::map_to_vector(
      elements, [&](OpFoldResult x) -> Value { return materialize(b, x); });
  scalars.resize(type.getNumElements(), Value(scalars.front()));
  return tensor::FromElementsOp::create(b, type, scalars);
}

//===----------------------------------------------------------------------===//
// IntegerInterpreter
//===----------------------------------------------------------------------===//

bool quant_peft::isWellFormedLoop(Operation *loop) {
  auto hasForm = [&](Region &region, TypeRange results) {
    return region.hasOneBlock() && region.front().mightHaveTerminator() &&
           llvm::equal(region.getArgumentTypes(), loop->getOperandTypes()) &&
           llvm::equal(region.front().back().getOperandTypes(), results);
  };
  Type flag =
      RankedTensorType::get({}, IntegerType::get(loop->getContext(), 1));
  return loop->getNumRegions() == 2 &&
         llvm::equal(loop->getOperandTypes(), loop->getResultTypes()) &&
         hasForm(loop->getRegion(0), flag) &&
         hasForm(loop->getRegion(1), loop->getResultTypes());
}

Integers IntegerInterpreter::lookUp(Value value) const {
  if (auto found = known.find(value); found != known.end())
    return found->second;
  Integers outer = findIntegers(converted.lookupOrDefault(value));
  return llvm::all_of(outer, llvm::IsaPred<Attribute>) ? outer : Integers();
}

std::optional<int64_t> IntegerInterpreter::runLoop(Operation *loop,
                                                   State &state) {
  llvm::SaveAndRestore inside(isInLoop, true);
  for (int64_t steps = 0; steps <= maxSteps; ++steps) {
    Integers goesOn = run(loop->getRegion(0).front(), state).front();
    if (goesOn.empty())
      break;
    if (isZeroInteger(goesOn.front()))
      return steps;
    state = run(loop->getRegion(1).front(), state);
  }
  return std::nullopt;
}

IntegerInterpreter::State IntegerInterpreter::runOp(Operation *op) {
  if (++numVisited > qpf::limits::maxOps ||
      llvm::none_of(op->getResultTypes(), holdsIntegers))
    return {};
  State state = llvm::map_to_vector(op->getOperands(),
                                    [&](Value each) { return lookUp(each); });
  if (auto call = dyn_cast<func::CallOp>(op)) {
    auto callee = SymbolTable::lookupNearestSymbolFrom<func::FuncOp>(
        call, call.getCalleeAttr());
    llvm::SaveAndRestore deeper(depth, depth + 1);
    return callee.getBody().hasOneBlock() && depth < qpf::limits::maxNesting
               ? run(callee.front(), state)
               : State();
  }
  SourceOp source(op);
  if (!isStablehlo(op))
    return {};
  // No counter goes through an inner loop, which could take very long.
  if (source.getKind() == "while")
    return !isInLoop && isWellFormedLoop(op) && runLoop(op, state) ? state
                                                                   : State();
  Integers results = compute(nullptr, source, state);
  // Reported once, and not again at each step.
  if (!source.isValid())
    numVisited = qpf::limits::maxOps;
  return {results};
}

IntegerInterpreter::State IntegerInterpreter::run(Block &block,
                                                  const State &arguments) {
  for (auto [argument, elements] : llvm::zip(block.getArguments(), arguments))
    known[argument] = elements;
  for (Operation &op : llvm::drop_end(block)) {
    State results = runOp(&op);
    results.resize(op.getNumResults());
    for (auto [result, elements] : llvm::zip(op.getResults(), results))
      known[result] = elements;
  }
  return llvm::map_to_vector(block.back().getOperands(),
                             [&](Value each) { return lookUp(each); });
}

std::optional<int64_t> IntegerInterpreter::countSteps(Operation *loop) {
  State state = llvm::map_to_vector(loop->getOperands(),
                                    [&](Value each) { return lookUp(each); });
  return runLoop(loop, state);
}
