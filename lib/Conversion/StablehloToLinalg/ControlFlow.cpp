//===- ControlFlow.cpp - Rules for while, if and case ---------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Converter.h"
#include "KnownIntegers.h"

#include "quant-peft/Analysis/LinalgMatchers.h"
#include "quant-peft/Support/Limits.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

using namespace mlir;
using namespace mlir::quant_peft;

/// What unrolling may add to a function, unless it is for a stack of layers.
static constexpr int64_t maxCopiedOps = 200'000;
static constexpr int64_t maxShortLoop = 32, maxStackedLayers = 1024;
/// Knowing its steps spares a GPU the waits for a condition, but takes time.
static constexpr int64_t maxCountedLoop = 4096;

/// Whether `op`, in the body of `loop`, takes a kernel from a stack of them.
bool Converter::slicesWeight(SourceOp &loop, Operation *op) const {
  if (SourceOp(op).getKind() != "dynamic_slice" || op->getNumOperands() < 4)
    return false;
  Value stack = op->getOperand(0);
  Block &body = loop->getRegion(1).front();
  if (auto argument = dyn_cast<BlockArgument>(stack);
      argument && argument.getOwner() == &body) {
    if (body.back().getOperand(argument.getArgNumber()) != argument)
      return false;
    stack = loop->getOperand(argument.getArgNumber());
  }

  stack = converted.lookupOrDefault(stack);
  while (Operation *producer = stack.getDefiningOp()) {
    if (isa<arith::ConstantOp, WeightOp>(producer) ||
        SourceOp(producer).getKind() == "constant")
      return true;
    auto slice = dyn_cast<tensor::ExtractSliceOp>(producer);
    stack = slice ? slice.getSource() : matchViewOrConversion(stack);
    if (!stack)
      return false;
  }
  // That of a loop which is still being built has no parent.
  auto argument = cast<BlockArgument>(stack);
  return isa_and_present<func::FuncOp>(argument.getOwner()->getParentOp()) &&
         isWeight(argument);
}

/// Each step of a loop over stacked layers has weights of its own once it is
/// unrolled, which are selected, quantized and packed like any others.
bool Converter::shouldUnroll(SourceOp &loop, int64_t steps) const {
  int64_t size = 0;
  bool slicesStack = false;
  // An inner loop goes through its own stack.
  loop->getRegion(1).walk([&](Operation *op) {
    ++size;
    Operation *parent = op->getParentOp();
    while (SourceOp(parent).getKind() != "while")
      parent = parent->getParentOp();
    slicesStack |= parent == loop && slicesWeight(loop, op);
  });
  int64_t total = numCopied + steps * size;
  if (slicesStack && steps <= maxStackedLayers)
    return total <= qpf::limits::maxOps;
  return total <= maxCopiedOps && (!keepsLongLoops || steps <= maxShortLoop);
}

/// What the body only hands on is used from outside, where a weight shows.
std::optional<Values> Converter::keepLoop(TensorBuilder &b, SourceOp &op,
                                          std::optional<int64_t> steps) {
  Block &condition = op->getRegion(0).front(), &body = op->getRegion(1).front();
  auto changing = llvm::filter_to_vector(
      llvm::to_vector(llvm::seq(body.getNumArguments())), [&](unsigned index) {
        return body.back().getOperand(index) != body.getArgument(index);
      });
  auto narrow = [&](ArrayRef<Value> all) {
    return llvm::map_to_vector(changing,
                               [&](unsigned index) { return all[index]; });
  };
  auto widen = [&](ValueRange state) {
    Values all(op.getOperands());
    for (auto [index, value] : llvm::zip(changing, state))
      all[index] = value;
    return all;
  };

  bool isValid = true;
  auto buildBody = [&](OpBuilder &at, Location location, ValueRange state) {
    std::optional<Values> next =
        isValid ? convertBlock(at, body, widen(state)) : std::nullopt;
    isValid = next.has_value();
    scf::YieldOp::create(at, location, next ? narrow(*next) : Values(state));
  };
  auto buildCondition = [&](OpBuilder &at, Location location,
                            ValueRange state) {
    std::optional<Values> flag = convertBlock(at, condition, widen(state));
    isValid = flag.has_value();
    TensorBuilder inner(location, at);
    scf::ConditionOp::create(inner,
                             flag ? getScalar(inner, flag->front())
                                  : inner.constant(inner.getI1Type(), 0),
                             state);
  };

  Values inits = narrow(op.getOperands());
  Operation *loop = nullptr;
  if (steps) {
    Value begin = b.index(0), end = b.index(*steps), one = b.index(1);
    loop = scf::ForOp::create(
        b, begin, end, one, inits,
        [&](OpBuilder &at, Location location, Value, ValueRange state) {
          buildBody(at, location, state);
        });
  } else {
    loop = scf::WhileOp::create(b, ValueRange(inits).getTypes(), inits,
                                buildCondition, buildBody);
  }
  return isValid ? std::optional(widen(loop->getResults())) : std::nullopt;
}

std::optional<Values> Converter::convertWhile(TensorBuilder &b, SourceOp &op) {
  if (!op.expect(isWellFormedLoop(op),
                 "a condition and a body that fit its operands"))
    return std::nullopt;
  Block &body = op->getRegion(1).front();
  std::optional<int64_t> steps =
      IntegerInterpreter(converted,
                         keepsLongLoops ? maxCountedLoop : maxCopiedOps)
          .countSteps(op);
  if (!steps || !shouldUnroll(op, *steps))
    return keepLoop(b, op, steps);

  std::optional<Values> state = Values(op.getOperands());
  for (int64_t step = 0; state && step < *steps; ++step)
    state = convertBlock(b, body, *state);
  return state;
}

std::optional<Values> Converter::convertCase(TensorBuilder &b, SourceOp &op) {
  bool isIf = op.getKind() == "if";
  unsigned count = op->getNumRegions();
  auto fits = [&](Region &region) {
    return region.hasOneBlock() && region.getNumArguments() == 0 &&
           region.front().mightHaveTerminator() &&
           llvm::equal(region.front().back().getOperandTypes(),
                       op->getResultTypes());
  };
  Type selector = RankedTensorType::get({}, b.getIntegerType(isIf ? 1 : 32));
  if (!op.expect(llvm::equal(op->getOperandTypes(), ArrayRef(selector)) &&
                     (isIf ? count == 2 : count > 0) &&
                     llvm::all_of(op->getRegions(), fits),
                 "a scalar to choose by, and branches that fit its results"))
    return std::nullopt;

  // As an unsigned number, an index out of range is nearest to the last.
  Term index = toIndex(b, getScalar(b, op.getOperand(0)), /*isUnsigned=*/true);
  auto types = llvm::map_to_vector(op->getResultTypes(), getSignless);
  bool isValid = true;
  Values results =
      b.branchOn(isIf ? index ^ 1 : index, count, types, [&](int64_t number) {
        std::optional<Values> own =
            convertBlock(b, op->getRegion(number).front(), {});
        isValid &= own.has_value();
        return own.value_or(Values());
      });
  return isValid ? std::optional(results) : std::nullopt;
}
