//===- Loops.cpp - Unrolling of while -------------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// JAX's `scan` and `fori_loop` count with integer scalars, so following those
// from their constants tells when to stop.
//
//===----------------------------------------------------------------------===//

#include "SourceOp.h"

#include "mlir/IR/IRMapping.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;
using namespace mlir::quant_peft;

/// Far above a large model's, and reached within a second.
static constexpr int64_t maxClonedOps = 200'000;

namespace {
class Unroller {
public:
  /// Also the loops in the copies that it makes.
  LogicalResult unrollWithin(Operation *op);

private:
  LogicalResult unroll(Operation *loop);
  FailureOr<SmallVector<Value>> cloneBefore(Operation *loop, Block &block,
                                            ValueRange arguments);
  void evaluate(Operation *op);

  /// The integer scalars that are known.
  DenseMap<Value, IntegerAttr> known;
  int64_t numCloned = 0;
};
} // namespace

/// Takes the meaning of `op` from its conversion, which folds on constants.
void Unroller::evaluate(Operation *op) {
  auto type = op->getNumResults() == 1
                  ? dyn_cast<RankedTensorType>(op->getResult(0).getType())
                  : nullptr;
  if (!type || type.getRank() != 0 || !type.getElementType().isInteger())
    return;
  SourceOp source(op, {});
  Type element = getSignless(type.getElementType());
  if (auto value = op->getAttrOfType<DenseIntElementsAttr>("value");
      value && value.getType() == type && source.getKind() == "constant") {
    known[op->getResult(0)] =
        IntegerAttr::get(element, value.getSplatValue<APInt>());
    return;
  }
  if (!isElementwise(source.getKind()) ||
      !llvm::all_of(op->getOperands(),
                    [&](Value each) { return known.contains(each); }))
    return;
  Region detached(op);
  Block &scratch = detached.emplaceBlock();
  ScalarBuilder b(op->getLoc(), &scratch, scratch.end());
  Value result = buildElement(
      b, source, llvm::map_to_vector(op->getOperands(), [&](Value each) {
        return b.term(Value(arith::ConstantOp::create(b, known.lookup(each))));
      }));
  for (Operation &inner : llvm::make_early_inc_range(scratch)) {
    SmallVector<Value> folded;
    b.setInsertionPoint(&inner);
    if (isa<arith::ConstantOp>(inner) || failed(b.tryFold(&inner, folded)) ||
        folded.empty())
      continue;
    result = result == inner.getResult(0) ? folded.front() : result;
    inner.replaceAllUsesWith(folded);
  }
  if (IntegerAttr value; result && matchPattern(result, m_Constant(&value)) &&
                         value.getType() == element)
    known[op->getResult(0)] = value;
}

FailureOr<SmallVector<Value>>
Unroller::cloneBefore(Operation *loop, Block &block, ValueRange arguments) {
  IRMapping values;
  values.map(block.getArguments(), arguments);
  OpBuilder b(loop);
  for (Operation &op : llvm::drop_end(block)) {
    Operation *copy = b.clone(op, values);
    // Unrolling the copy erases it, so its results are held through a cast.
    auto held = UnrealizedConversionCastOp::create(
        b, op.getLoc(), copy->getResultTypes(), copy->getResults());
    LogicalResult status = unrollWithin(copy);
    values.map(op.getResults(), held.getInputs());
    held.erase();
    if (failed(status))
      return failure();
  }
  numCloned += std::ssize(block.getOperations());
  if (numCloned > maxClonedOps)
    return emitError(loop->getLoc())
           << "unrolling '" << loop->getName() << "' makes more than "
           << maxClonedOps << " ops";
  return llvm::map_to_vector(block.back().getOperands(), [&](Value value) {
    return values.lookupOrDefault(value);
  });
}

LogicalResult Unroller::unroll(Operation *loop) {
  auto hasForm = [&](Region &region, TypeRange results) {
    return region.hasOneBlock() && region.front().mightHaveTerminator() &&
           llvm::equal(region.getArgumentTypes(), loop->getOperandTypes()) &&
           llvm::equal(region.front().back().getOperandTypes(), results);
  };
  Type flag =
      RankedTensorType::get({}, IntegerType::get(loop->getContext(), 1));
  if (!SourceOp(loop, {}).expect(
          loop->getNumRegions() == 2 &&
              llvm::equal(loop->getOperandTypes(), loop->getResultTypes()) &&
              hasForm(loop->getRegion(0), flag) &&
              hasForm(loop->getRegion(1), loop->getResultTypes()),
          "a condition and a body that fit its operands"))
    return failure();

  FailureOr<SmallVector<Value>> state = SmallVector<Value>(loop->getOperands());
  while (succeeded(state)) {
    FailureOr<SmallVector<Value>> condition =
        cloneBefore(loop, loop->getRegion(0).front(), *state);
    if (failed(condition))
      return failure();
    IntegerAttr goesOn = known.lookup(condition->front());
    if (!goesOn)
      return emitError(loop->getLoc())
             << "'" << loop->getName()
             << "' needs a number of steps that follows from integer constants";
    if (goesOn.getValue().isZero()) {
      loop->replaceAllUsesWith(*state);
      loop->erase();
      return success();
    }
    state = cloneBefore(loop, loop->getRegion(1).front(), *state);
  }
  return failure();
}

LogicalResult Unroller::unrollWithin(Operation *op) {
  if (op->getName().getStringRef() == "stablehlo.while")
    return unroll(op);
  if (op->getName().getDialectNamespace() == "stablehlo") {
    evaluate(op);
    return success();
  }
  for (Region &region : op->getRegions())
    for (Operation &inner : llvm::make_early_inc_range(region.getOps()))
      if (failed(unrollWithin(&inner)))
        return failure();
  return success();
}

LogicalResult quant_peft::unrollLoops(Operation *root) {
  auto findLoop = [](Operation *op) {
    return WalkResult(
        failure(op->getName().getStringRef() == "stablehlo.while"));
  };
  return root->walk(findLoop).wasInterrupted() ? Unroller().unrollWithin(root)
                                               : success();
}
