//===- PlanGenerator.cpp - Plans as host functions ------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Codegen/Emitters/PlanGenerator.h"

#include "quant-peft/Analysis/Plans.h"
#include "quant-peft/Runtime/Format.h"

#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::quant_peft;
using qpf::format::Frame;

static bool isEmittedByElement(Operation *op) {
  return isa<exec::UnpackOp>(op) || exec::isScalarOp(op) ||
         llvm::is_contained({"arith", "cf", "func", "linalg", "scf", "tensor"},
                            op->getName().getDialectNamespace());
}

LogicalResult
quant_peft::verifyPlannedFor(ModuleOp module, StringRef target,
                             function_ref<bool(Operation *)> hasGenerator) {
  if (failed(verifyPlan(module)))
    return failure();
  SmallVector<const TargetInfo *> targets = listTargets();
  for (auto kernel : module.getOps<func::FuncOp>()) {
    for (Operation &op : kernel.getOps()) {
      bool isKnown = isEmittedByElement(&op) || hasGenerator(&op);
      if (isKnown && !op.hasAttrOfType<exec::PackedLayout>("panels"))
        continue;
      for (const TargetInfo *other : targets)
        if (other->name != target && other->isOwnOp(&op))
          return emitError(op.getLoc())
                 << "'" << op.getName() << "' was planned for the "
                 << other->name << " target";
      if (!isKnown)
        return emitError(op.getLoc())
               << "the " << target << " target has no generator for '"
               << op.getName() << "'";
    }
  }
  return success();
}

LLVM::LLVMFuncOp PlanGenerator::startFunction(const Twine &name, Type result,
                                              ArrayRef<Type> arguments,
                                              LLVM::Linkage linkage) {
  b.setInsertionPointToEnd(module.getBody());
  auto function = LLVM::LLVMFuncOp::create(
      b, name.str(), LLVM::LLVMFunctionType::get(result, arguments), linkage);
  function.setNoUnwind(true);
  b.setInsertionPointToStart(function.addEntryBlock(b));
  return function;
}

SmallVector<Type> PlanGenerator::getArgumentTypes(const KernelGroup &group,
                                                  Type buffer) const {
  SmallVector<Type> types(group.numBuffers, buffer);
  types.append(group.numExtents, word);
  return types;
}

Address PlanGenerator::storeWords(ValueRange values) {
  Address stored = b.allocateOnStack(std::ssize(values) * wordBytes);
  for (auto [index, value] : llvm::enumerate(values))
    LLVM::StoreOp::create(b, value, stored + index * wordBytes);
  return stored;
}

Value PlanGenerator::callRuntime(Address frame, size_t offset,
                                 ArrayRef<Value> operands, Type result) {
  SmallVector<Value> all = {b.loadAddress(frame + offset), frame};
  all.append(operands.begin(), operands.end());
  auto types = llvm::to_vector(ValueRange(all).drop_front().getTypes());
  return LLVM::CallOp::create(
             b, LLVM::LLVMFunctionType::get(result ? result : nothing, types),
             all)
      .getResult();
}

/// Moves the ops of an entry's region to the builder's block, which it returns.
Block *PlanGenerator::inlineRegion(Region &region, Address extents,
                                   Address bindings) {
  int64_t numExtents = 0, numBindings = 0;
  for (BlockArgument argument : region.getArguments()) {
    if (argument.getType().isIndex())
      argument.replaceAllUsesWith(
          b.load(argument.getType(), 1, extents + numExtents++ * wordBytes));
    else
      argument.replaceAllUsesWith(
          b.loadAddress(bindings + numBindings++ * wordBytes));
  }
  Block *block = b.getInsertionBlock();
  block->getOperations().splice(block->end(), region.front().getOperations());
  return block;
}

void PlanGenerator::generateSizes(exec::EntryOp entry, size_t number) {
  auto function =
      startFunction(qpf::format::sizesSymbolPrefix + Twine(number), word,
                    {pointer, pointer}, LLVM::Linkage::External);
  Block *block =
      inlineRegion(entry.getSizes(), Address(b, function.getArgument(0)), {});
  SmallVector<Value> sizes = block->back().getOperands();
  block->back().erase();
  for (auto [index, extent] : llvm::enumerate(ArrayRef(sizes).drop_front()))
    b.store(b.term(extent), extent.getType(),
            Address(b, function.getArgument(1)) + index * wordBytes);

  // Backwards, so that the first requirement that fails is the one reported.
  Term status = b.term(sizes.front());
  auto checks = llvm::to_vector(block->getOps<cf::AssertOp>());
  numRequirements = std::ssize(checks);
  for (int64_t index : llvm::reverse(llvm::seq<int64_t>(std::ssize(checks)))) {
    status = b.term(checks[index].getArg()).select(status, -1 - index);
    checks[index].erase();
  }
  LLVM::ReturnOp::create(b, status.to(word));
}

void PlanGenerator::lowerPlanOp(Operation *op, Address frame) {
  b.setInsertionPoint(op);
  auto toWord = [&](Value index) -> Value { return b.term(index).to(word); };
  TypeSwitch<Operation *>(op)
      .Case([&](exec::ArenaOp arena) {
        arena.replaceAllUsesWith(
            Value(b.loadAddress(frame + offsetof(Frame, arena)) +
                  Value(arena.getOffset())));
      })
      .Case([&](exec::ConstantOp constant) {
        int64_t offset =
            globalOffsets.lookup(constant.getGlobalAttr().getAttr());
        constant.replaceAllUsesWith(
            Value(b.loadAddress(frame + offsetof(Frame, weights)) + offset));
      })
      .Case([&](exec::CopyOp copy) {
        LLVM::MemcpyOp::create(b, op->getOperand(1), op->getOperand(0),
                               toWord(copy.getSize()), /*isVolatile=*/false);
      })
      .Case([&](exec::ReadFlagOp read) {
        read.replaceAllUsesWith(
            Value(readFlag(frame, Address(b, op->getOperand(0)))));
      })
      .Case([&](exec::YieldOp) { LLVM::ReturnOp::create(b, ValueRange()); });
  op->erase();
}

/// The call stands after all addresses and extents of its group.
void PlanGenerator::lowerLaunch(const Launch &launch, Address frame) {
  b.setInsertionPoint(launch.ops.back());
  SmallVector<Value> operands = {frame};
  for (OpOperand *use : launch.arguments) {
    Value operand = use->get();
    operands.push_back(operand.getType().isIndex() ? b.term(operand).to(word)
                                                   : operand);
  }
  LLVM::CallOp::create(b, launchers.lookup(launch.group), operands);
  int64_t numEarlier = numRequirements;
  for (exec::LaunchOp op : launch.ops)
    numRequirements += op.getChecks() ? std::ssize(op.getChecksAttr()) : 0;
  if (numRequirements > numEarlier)
    handleChecks(frame, numEarlier);
  for (exec::LaunchOp op : launch.ops)
    op.erase();
}

void PlanGenerator::generateRun(exec::EntryOp entry, size_t number,
                                ArrayRef<Launch> launches) {
  auto function = startFunction(qpf::format::runSymbolPrefix + Twine(number),
                                nothing, pointer, LLVM::Linkage::External);
  // A long list of calls, which optimizing would only spend time on.
  function.setOptimizeNone(true);
  function.setNoInline(true);
  Address frame(b, function.getArgument(0));
  Address extents = b.loadAddress(frame + offsetof(Frame, extents));
  inlineRegion(entry.getBody(), extents,
               b.loadAddress(frame + offsetof(Frame, bindings)));
  if (llvm::any_of(function.getOps(), std::mem_fn(&Operation::getNumRegions))) {
    for (auto [index, launch] : llvm::enumerate(launches)) {
      b.setInsertionPoint(launch.ops.back());
      announceLaunch(frame, static_cast<int64_t>(index));
    }
  }
  function.walk([&](Operation *op) {
    if (isa<exec::ExecDialect>(op->getDialect()) && !isa<exec::LaunchOp>(op))
      lowerPlanOp(op, frame);
  });
  for (const Launch &launch : launches)
    lowerLaunch(launch, frame);
}

void PlanGenerator::run() {
  SmallVector<Operation *> planned =
      llvm::to_vector(llvm::make_pointer_range(*module.getBody()));
  for (auto global : module.getOps<exec::GlobalOp>())
    globalOffsets[global.getSymNameAttr()] =
        static_cast<int64_t>(global.getOffset());
  // No name of the user's reaches the code, where it could bind to libm.
  LaunchTable table(module);
  for (auto [number, group] : llvm::enumerate(table.getGroups()))
    if (group.isNeeded)
      launchers[number] = generateLauncher(group, number);
  for (auto [number, entry] :
       llvm::enumerate(llvm::to_vector(module.getOps<exec::EntryOp>()))) {
    b.setLoc(entry.getLoc());
    generateSizes(entry, number);
    generateRun(entry, number, table.getLaunches(entry));
  }
  for (Operation *op : planned)
    op->erase();
}
