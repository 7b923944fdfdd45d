//===- ScalarOps.cpp - The ops inside bodies, on lanes --------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Codegen/Emitters/ElementEmitter.h"

#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/Transforms/RegionUtils.h"

using namespace mlir;
using namespace mlir::quant_peft;

using Terms = KernelBuilder::Terms;

Term quant_peft::repeatOp(KernelBuilder &b, Operation *op,
                          ArrayRef<Term> operands) {
  if (auto constant = dyn_cast<arith::ConstantOp>(op))
    return b.scalarConstant(constant.getValue());
  Type element = op->getResult(0).getType(), held = b.getRegisterType(element);
  auto round = [&](Term value) {
    if (element.isBF16() &&
        isa<arith::AddFOp, arith::SubFOp, arith::MulFOp, arith::DivFOp>(op))
      return b.roundArithmeticToBF16(value);
    return held == element || isa<arith::SelectOp>(op)
               ? value
               : b.round(value, element);
  };
  if (isa<arith::BitcastOp>(op))
    return b.fromBits(b.toBits(operands[0], op->getOperand(0).getType()),
                      element);
  if (isa<arith::ExtFOp, arith::TruncFOp>(op))
    return round(operands[0].to(held));

  if (isa<math::FPowIOp>(op))
    return round(operands[0].apply<math::PowFOp>(operands[1].to(held)));

  // Reductions start their lanes at NaN or infinity, which fast-math forbids.
  NamedAttrList attributes(op->getAttrs());
  attributes.erase(arith::AddFOp::getFastMathAttrName());
  Type shape = held;
  for (const Term &operand : operands)
    if (isa<VectorType>(operand.getType()))
      shape = operand.getType();
  auto values =
      llvm::map_to_vector(operands, [&](const Term &operand) -> Value {
        return b.broadcastLike(operand, shape);
      });
  return round(b.term(Value(
      b.OpBuilder::create(op->getLoc(), op->getName().getIdentifier(), values,
                          withElementType(shape, held), attributes)
          ->getResult(0))));
}

Term ElementEmitter::lookUp(Value scalar, Scope &scope) {
  Term value = scope.values.lookup(scalar);
  return value ? value : outer.values.lookup(scalar);
}

std::optional<LaneIndex> ElementEmitter::lookUpIndex(Value index,
                                                     Scope &scope) {
  if (auto known = scope.indices.find(index); known != scope.indices.end())
    return known->second;
  Term value = lookUp(index, scope);
  if (!value.getType().isIndex())
    return std::nullopt;
  return indices.uniform(value);
}

Term ElementEmitter::emitGather(tensor::ExtractOp op, Scope &scope) {
  Position position;
  for (Value index : op.getIndices())
    if (std::optional<LaneIndex> regular = lookUpIndex(index, scope))
      position.push_back(*regular);
  if (position.size() == op.getIndices().size())
    return emit(op.getTensor(), position);

  return emitLaneByLane(op.getType(), [&](LaneOf, Term lane) {
    position.clear();
    for (Value index : op.getIndices()) {
      Term value = lookUp(index, scope);
      if (isa<VectorType>(value.getType()))
        value = b.term(Value(
            vector::ExtractOp::create(b, value, OpFoldResult(Value(lane)))));
      position.push_back(indices.uniform(value));
    }
    return emit(op.getTensor(), position);
  });
}

void ElementEmitter::emitScalarOp(Operation *op, Scope &scope) {
  if (auto check = dyn_cast<cf::AssertOp>(op))
    return emitCheck(check, lookUp(check.getArg(), scope));
  if (auto loop = dyn_cast<scf::ForOp>(op))
    return emitLoop(loop, scope);
  if (auto branch = dyn_cast<scf::IfOp>(op))
    return emitBranch(branch, scope);
  if (auto insert = dyn_cast<tensor::InsertOp>(op))
    return emitInsert(insert, scope);
  Value scalar = op->getResult(0);
  if (auto loop = dyn_cast<linalg::IndexOp>(op)) {
    scope.indices[loop] = scope.loops[loop.getDim()];
    scope.values[loop] = indices.materialize(scope.loops[loop.getDim()]);
    return;
  }
  Term value;
  if (auto gather = dyn_cast<tensor::ExtractOp>(op))
    value = emitGather(gather, scope);
  else if (auto dim = dyn_cast<tensor::DimOp>(op))
    value = getExtent(dim.getSource(), dim.getConstantIndex().value_or(0));
  else
    value = repeatOp(b, op,
                     llvm::map_to_vector(op->getOperands(), [&](Value operand) {
                       return lookUp(operand, scope);
                     }));
  scope.values[scalar] = value;

  // Following sums of indices keeps the reads of a gathered slice contiguous.
  if (!isa<arith::AddIOp>(op) || !isa<VectorType>(value.getType()))
    return;
  std::optional<LaneIndex> lhs = lookUpIndex(op->getOperand(0), scope),
                           rhs = lookUpIndex(op->getOperand(1), scope);
  if (lhs && rhs)
    scope.indices[scalar] = *lhs + *rhs;
}

void ElementEmitter::emitCheck(Operation *op, Term condition) {
  condition = b.reduceLanes(vector::CombiningKind::AND, condition);
  b.ifElse(condition ^ 1, [&] {
    recordFailure(1 + numEarlierChecks +
                  (llvm::find(checks, op) - checks.begin()));
  });
  cf::AssertOp::create(b, condition, "");
}

void ElementEmitter::emitLoop(scf::ForOp loop, Scope &scope) {
  Terms first = llvm::map_to_vector(
      loop.getInitArgs(), [&](Value value) { return lookUp(value, scope); });
  Terms last = b.loop(lookUp(loop.getLowerBound(), scope),
                      lookUp(loop.getUpperBound(), scope), first,
                      [&](Term step, ArrayRef<Term> state) {
                        scope.values[loop.getInductionVar()] = step;
                        for (auto [argument, value] :
                             llvm::zip(loop.getRegionIterArgs(), state))
                          scope.values[argument] = value;
                        return emitBlock(*loop.getBody(), scope);
                      });
  for (auto [result, value] : llvm::zip(loop.getResults(), last))
    scope.values[result] = value;
}

/// The `then` side is computed for all lanes if any takes it.
void ElementEmitter::emitBranch(scf::IfOp op, Scope &scope) {
  Term condition = lookUp(op.getCondition(), scope),
       usual = emitBlock(*op.elseBlock(), scope).front();
  bool varies = false;
  auto note = [&](Value value) {
    varies |= isa<VectorType>(lookUp(value, scope).getType());
  };
  visitUsedValuesDefinedAbove(op->getRegions(),
                              [&](OpOperand *use) { note(use->get()); });
  note(op.getCondition());
  varies |= op.walk([](linalg::IndexOp) {
                return WalkResult::interrupt();
              }).wasInterrupted();
  scope.values[op.getResult(0)] = b.choose(
      b.reduceLanes(vector::CombiningKind::OR, condition),
      b.getLanesType(usual.getElementType(), varies ? indices.lanes : 1),
      [&] {
        return condition.select(emitBlock(*op.thenBlock(), scope).front(),
                                usual);
      },
      [&] { return usual; });
}

/// An element outside the tensor is dropped.
void ElementEmitter::emitInsert(tensor::InsertOp op, Scope &scope) {
  Position position;
  Term isInside = b.constant(b.getI1Type(), 1);
  for (auto [index, extent] : llvm::zip(op.getIndices(), getExtents(result))) {
    Term value = lookUp(index, scope);
    isInside = isInside & (value >= 0) & (value < extent);
    position.push_back(indices.uniform(value));
  }
  b.ifElse(isInside, [&] { store(lookUp(op.getScalar(), scope), position); });
}

Terms ElementEmitter::emitBlock(Block &block, Scope &scope) {
  for (Operation &op : block.without_terminator())
    emitScalarOp(&op, scope);
  return llvm::map_to_vector(
      block.getTerminator()->getOperands(),
      [&](Value yielded) { return lookUp(yielded, scope); });
}

Terms ElementEmitter::emitRegion(Region &region, ArrayRef<Term> arguments) {
  Scope scope;
  for (auto [argument, value] :
       llvm::zip_equal(region.getArguments(), arguments))
    scope.values[argument] = value;
  return emitBlock(region.front(), scope);
}

void ElementEmitter::emitUpdates(scf::ForOp loop) {
  addresses[loop.getRegionIterArg(0)] = output;
  Scope scope;
  b.forEach(getIndex(loop.getLowerBound()), getIndex(loop.getUpperBound()),
            [&](Term step) {
              scope.values[loop.getInductionVar()] = step;
              emitBlock(*loop.getBody(), scope);
            });
}
