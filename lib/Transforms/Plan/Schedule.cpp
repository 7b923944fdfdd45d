//===- Schedule.cpp - What a plan does, and in which buffers --------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Schedule.h"

#include "quant-peft/Analysis/ControlFlow.h"
#include "quant-peft/Analysis/KernelAccess.h"
#include "quant-peft/Dialect/Exec/Exec.h"

#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;
using namespace mlir::quant_peft;

/// The tensor from which a branch or a loop's terminator reads its condition.
static Value getFlag(Operation *op) {
  auto read = op->getOperand(0).getDefiningOp<tensor::ExtractOp>();
  return read && read.getIndices().empty() ? read.getTensor() : Value();
}

Buffer *Schedule::createBuffer(Value tensor, int64_t first) {
  Term size =
      b.index(exec::getElementBytes(getTensorType(tensor).getElementType()));
  for (const Term &extent : extents.getExtents(tensor))
    size = size * extent;
  return &buffers.emplace_back(
      Buffer{size, first, std::max(first, lastUse.lookup(tensor))});
}

void Schedule::place(Value tensor, Buffer *buffer) {
  bufferOf[tensor] = buffer;
  buffer->last = std::max(buffer->last, lastUse.lookup(tensor));
}

void Schedule::copy(Buffer *source, Buffer *target) {
  actions.push_back({nullptr, {source}, target});
}

bool Schedule::isFree(Value operand, Operation *user,
                      ArrayRef<Buffer *> inputs) const {
  return getBuffer(operand)->isWritable &&
         lastUse.lookup(exec::getViewedTensor(operand)) == steps.lookup(user) &&
         llvm::count(inputs, getBuffer(operand)) == 1 &&
         llvm::none_of(readBeside.lookup(user), [&](Value other) {
           return getBuffer(other) == getBuffer(operand);
         });
}

void Schedule::findLastUses(ArrayRef<Operation *> ops) {
  auto users = llvm::filter_to_vector(ops, [](Operation *op) {
    return isa<func::CallOp>(op) || op->hasTrait<OpTrait::IsTerminator>() ||
           isPlanControl(op);
  });
  // Calls that are one launch are one step.
  SmallVector<SmallVector<Operation *, 1>> byStep;
  for (Operation *user : users) {
    if (byStep.empty() ||
        !(user->hasAttr(exec::besideAttrName) ||
          byStep.back().back()->hasAttr(exec::prologueAttrName)))
      byStep.emplace_back();
    byStep.back().push_back(user);
    steps[user] = std::ssize(byStep);
  }
  for (ArrayRef<Operation *> together : byStep)
    for (Operation *user : together)
      for (Operation *other : together)
        if (other != user)
          llvm::append_range(readBeside[user], other->getOperands());

  auto noteUse = [&](Value operand, Operation *user) {
    operand = exec::getViewedTensor(operand);
    int64_t step = steps.lookup(user);
    // What comes from outside a loop is needed again in its next step.
    for (Operation *inner = user;
         inner->getBlock() != operand.getParentBlock();) {
      inner = inner->getParentOp();
      if (isa<LoopLikeOpInterface>(inner))
        step = steps.lookup(inner->getRegions().back().front().getTerminator());
    }
    lastUse[operand] = std::max(lastUse.lookup(operand), step);
  };
  for (Operation *user : users) {
    for (Value operand : user->getOperands())
      noteUse(operand, user);
    if (isa<scf::ConditionOp, scf::IfOp>(user))
      noteUse(getFlag(user), user);
  }
}

LogicalResult Schedule::bindArguments() {
  ValueRange results = function.front().getTerminator()->getOperands();
  for (auto [index, argument] : llvm::enumerate(function.getArguments())) {
    Buffer *buffer = bufferOf[argument] = createBuffer(argument, 0);
    Attribute donation = function.getArgAttr(index, donatedAttrName);
    buffer->binding = index;
    buffer->isWritable = donation != nullptr;
    if (!donation)
      continue;
    auto number = dyn_cast<IntegerAttr>(donation);
    if (!number)
      return emitError(argument.getLoc())
             << "argument " << index << " is donated to " << donation
             << ", which is no result number";
    uint64_t result = number.getValue().getLimitedValue();
    if (result >= results.size() ||
        results[result].getType() != argument.getType() ||
        !donors.try_emplace(result, buffer).second)
      return emitError(argument.getLoc())
             << "argument " << index << " is donated to result " << result
             << ", which must exist, have its type and have no other donor";
    finalPlaces[exec::getViewedTensor(results[result])] = buffer;
    for (auto [before, after] :
         llvm::zip(extents.getDynamicExtents(argument),
                   extents.getDynamicExtents(results[result])))
      cf::AssertOp::create(b, b.term(before).equals(after),
                           "a donated input needs the shape of its result");
  }
  return success();
}

Buffer *Schedule::chooseOutput(func::CallOp call, ArrayRef<Buffer *> inputs) {
  auto kernel = symbols.lookup<func::FuncOp>(call.getCallee());
  Value computed = kernel.front().getTerminator()->getOperand(0),
        result = call.getResult(0);
  if (OpOperand *updated = getUpdatedOperand(computed)) {
    Value old =
        call.getOperand(cast<BlockArgument>(updated->get()).getArgNumber());
    if (isFree(old, call, inputs))
      return getBuffer(old);
    Buffer *output = createBuffer(result, steps.lookup(call));
    // Nothing may come between the calls of one launch.
    auto sharesStep = [&](const Action &action) {
      return action.op && steps.lookup(action.op) == steps.lookup(call);
    };
    actions.insert(llvm::find_if_not(llvm::reverse(actions), sharesStep).base(),
                   {nullptr, {getBuffer(old)}, output});
    return output;
  }

  // Overwriting an input pays if it saves a copy: that into its final place, or
  // that of what a scatter leaves unchanged.
  auto scatter = computed.getDefiningOp<exec::ScatterOp>();
  for (auto [argument, operand] :
       llvm::zip(kernel.getArguments(), call.getOperands())) {
    if (operand.getType().isIndex())
      continue;
    bool savesCopy =
        finalPlaces.lookup(result) == getBuffer(operand) ||
        (scatter && exec::getViewedTensor(scatter.getData()) == argument);
    if (savesCopy && isFree(operand, call, inputs) && canOverwrite(argument)) {
      kernel.setArgAttr(argument.getArgNumber(), exec::inPlaceAttrName,
                        b.getUnitAttr());
      return getBuffer(operand);
    }
  }
  return createBuffer(result, steps.lookup(call));
}

void Schedule::planCall(func::CallOp call) {
  Action launch{call, {}};
  for (Value operand : call.getOperands()) {
    if (operand.getType().isIndex()) {
      launch.extents.push_back(operand);
      continue;
    }
    launch.inputs.push_back(getBuffer(operand));
    llvm::append_range(launch.extents, extents.getDynamicExtents(operand));
  }
  launch.output = chooseOutput(call, launch.inputs);
  place(call.getResult(0), launch.output);
  actions.push_back(std::move(launch));
}

void Schedule::copyTogether(
    MutableArrayRef<std::pair<Buffer *, Buffer *>> copies, int64_t step) {
  DenseSet<Buffer *> targets(llvm::from_range, llvm::make_second_range(copies));
  for (auto &[source, target] : copies) {
    if (!targets.contains(source))
      continue;
    Buffer *spare = &buffers.emplace_back(Buffer{target->size, step, step});
    copy(std::exchange(source, spare), spare);
  }
  for (auto [source, target] : copies)
    copy(source, target);
}

/// A tensor that was made after step `start` goes straight to its place in the
/// state, if nothing there is needed by then.
void Schedule::planYield(Operation *yield, ArrayRef<Buffer *> state,
                         int64_t start) {
  SmallVector<std::pair<Buffer *, Buffer *>> copies;
  for (auto [next, target] : llvm::zip(yield->getOperands(), state)) {
    Buffer *source = getBuffer(next)->getPlace();
    if (source == target)
      continue;
    if (source->isInArena() && source->first > std::max(start, target->last))
      source->host = target;
    else
      copies.emplace_back(source, target);
  }
  copyTogether(copies, steps.lookup(yield));
}

/// A loop's state stays in one buffer for each tensor, from its operand to its
/// result. The sides of a branch share those of their results likewise.
void Schedule::planControl(Operation *op) {
  int64_t start = steps.lookup(op), end = start;
  auto given = llvm::map_to_vector(getInitialState(op),
                                   [&](Value init) { return getBuffer(init); });
  SmallVector<Buffer *> state;
  for (auto [index, init] : llvm::enumerate(getInitialState(op))) {
    if (isFree(init, op, given)) {
      state.push_back(given[index]);
      continue;
    }
    state.push_back(createBuffer(init, start));
    copy(given[index], state.back());
  }
  for (Value result : op->getResults().drop_front(state.size()))
    state.push_back(createBuffer(result, start));

  Action control{op, {}};
  if (isa<scf::IfOp>(op))
    control.inputs = {getBuffer(getFlag(op))};
  std::vector<Action> outer = std::exchange(actions, {});
  for (Region &region : op->getRegions()) {
    if (region.empty())
      continue;
    Operation *last = region.front().getTerminator();
    for (Buffer *buffer : state)
      buffer->last = start;
    for (auto [argument, buffer] : llvm::zip(getState(region), state))
      place(argument, buffer);
    if (isa<scf::YieldOp>(last))
      for (auto [next, buffer] : llvm::zip(last->getOperands(), state))
        finalPlaces[exec::getViewedTensor(next)] = buffer;

    planBlock(region.front());
    if (isa<scf::YieldOp>(last))
      planYield(last, state, end);
    else
      control.inputs = {getBuffer(getFlag(last))};
    end = steps.lookup(last);
    control.regions.push_back(std::exchange(actions, {}));
  }
  actions = std::move(outer);
  actions.push_back(std::move(control));

  for (auto [result, buffer] : llvm::zip(op->getResults(), state)) {
    buffer->last = end;
    place(result, buffer);
  }
}

void Schedule::planBlock(Block &block) {
  for (Operation &op : block) {
    if (auto call = dyn_cast<func::CallOp>(op)) {
      planCall(call);
    } else if (auto constant = dyn_cast<exec::ConstantOp>(op)) {
      Buffer *buffer = bufferOf[constant] = createBuffer(constant, 0);
      buffer->global = constant.getGlobalAttr();
      buffer->isWritable = false;
    } else if (isPlanControl(&op)) {
      planControl(&op);
    }
  }
}

void Schedule::planResults() {
  Operation *terminator = function.front().getTerminator();
  int64_t step = steps.lookup(terminator);
  SmallVector<std::pair<Buffer *, Buffer *>> ontoDonors;
  for (auto [index, result] : llvm::enumerate(terminator->getOperands())) {
    Buffer *source = getBuffer(result), *donor = donors.lookup(index);
    unsigned binding = function.getNumArguments() + index;
    if (source == donor)
      continue;
    if (source->isInArena() && (!donor || donor->last < source->first)) {
      source->binding = binding;
    } else if (donor) {
      ontoDonors.emplace_back(source, donor);
    } else {
      Buffer *target = createBuffer(result, step);
      target->binding = binding;
      copy(source, target);
    }
  }
  copyTogether(ontoDonors, step);
}

LogicalResult Schedule::build() {
  SmallVector<Operation *> ops = getPlanOps(function.front());
  for (Operation *op : ops) {
    bool givesTensor =
        llvm::any_of(op->getResultTypes(), llvm::IsaPred<TensorType>);
    if ((givesTensor && !isa<func::CallOp, exec::ConstantOp>(op) &&
         !exec::isBufferView(op) && !isPlanControl(op)) ||
        (isa<scf::ConditionOp, scf::IfOp>(op) && !getFlag(op)))
      return emitError(op->getLoc())
             << "'" << op->getName()
             << "' is in no kernel; run quant-peft-form-kernels first";
  }
  findLastUses(ops);
  if (failed(bindArguments()))
    return failure();
  planBlock(function.front());
  planResults();
  return success();
}
