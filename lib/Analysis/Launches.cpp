//===- Launches.cpp - What a plan launches at once ------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Analysis/Launches.h"

using namespace mlir;
using namespace mlir::quant_peft;

static KernelGroup describeAlone(func::FuncOp kernel, size_t number) {
  KernelGroup group;
  group.numBuffers = 1 + llvm::count_if(kernel.getArgumentTypes(),
                                        llvm::IsaPred<RankedTensorType>);
  group.numExtents = exec::countExtents(kernel.getArgumentTypes());
  group.members = {{kernel, number,
                    llvm::to_vector(llvm::seq<unsigned>(group.numBuffers +
                                                        group.numExtents))}};
  return group;
}

/// The members of a group share the arguments that are equal.
void LaunchTable::findGroup(Launch &launch) {
  if (launch.ops.size() == 1) {
    launch.group = numbers.lookup(launch.ops.front().getKernel());
    llvm::append_range(
        launch.arguments,
        llvm::make_pointer_range(launch.ops.front()->getOpOperands()));
    return;
  }
  KernelGroup group;
  DenseMap<Value, unsigned> places;
  for (bool takesExtents : {false, true}) {
    group.numBuffers = places.size();
    for (exec::LaunchOp op : launch.ops)
      for (OpOperand &operand : op->getOpOperands())
        if (operand.get().getType().isIndex() == takesExtents &&
            places.try_emplace(operand.get(), places.size()).second)
          launch.arguments.push_back(&operand);
  }
  group.numExtents = places.size() - group.numBuffers;
  group.hasPrologue = launch.ops.front().getPrologue();

  int64_t numChecks = 0;
  for (exec::LaunchOp op : launch.ops) {
    KernelGroup::Member member =
        groups[numbers.lookup(op.getKernel())].members.front();
    member.arguments = llvm::map_to_vector(
        op->getOperands(), [&](Value operand) { return places[operand]; });
    member.numEarlierChecks = numChecks;
    numChecks += op.getChecks() ? std::ssize(op.getChecksAttr()) : 0;
    group.members.push_back(std::move(member));
  }
  launch.group = llvm::find_if(groups,
                               [&](const KernelGroup &known) {
                                 return known.members == group.members &&
                                        known.hasPrologue == group.hasPrologue;
                               }) -
                 groups.begin();
  if (launch.group == groups.size())
    groups.push_back(std::move(group));
}

LaunchTable::LaunchTable(ModuleOp planned) {
  for (auto kernel : planned.getOps<func::FuncOp>()) {
    numbers[kernel.getName()] = groups.size();
    groups.push_back(describeAlone(kernel, groups.size()));
  }
  DenseSet<size_t> launched;
  for (auto entry : planned.getOps<exec::EntryOp>()) {
    SmallVector<Launch, 0> &own = launches[entry];
    entry.walk([&](exec::LaunchOp op) {
      exec::LaunchOp earlier = op.getEarlier();
      if (!op.getBeside() && !(earlier && earlier.getPrologue()))
        own.emplace_back();
      own.back().ops.push_back(op);
    });
    for (Launch &launch : own) {
      findGroup(launch);
      launched.insert(launch.group);
    }
  }
  for (const KernelGroup &group : drop_begin(groups, numbers.size()))
    for (const KernelGroup::Member &member : group.members)
      groups[member.number].isNeeded = launched.contains(member.number);
}
