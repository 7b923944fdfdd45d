//===- ControlFlow.cpp - Loops and branches on tensors --------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Analysis/ControlFlow.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;
using namespace mlir::quant_peft;

bool quant_peft::isPlanControl(Operation *op) {
  if (auto loop = dyn_cast<scf::ForOp>(op);
      loop && isa_and_present<tensor::InsertOp>(
                  loop.getBody()->getTerminator()->getPrevNode()))
    return false;
  return isa<scf::ForOp, scf::IfOp, scf::WhileOp>(op) && isInPlan(op);
}

bool quant_peft::isInPlan(Operation *op) {
  return isa<func::FuncOp>(op->getParentOp()) ||
         isPlanControl(op->getParentOp());
}

static void collectPlanOps(Block &block, SmallVectorImpl<Operation *> &ops) {
  for (Operation &op : block) {
    ops.push_back(&op);
    if (isPlanControl(&op))
      for (Region &region : op.getRegions())
        for (Block &inner : region)
          collectPlanOps(inner, ops);
  }
}

SmallVector<Operation *> quant_peft::getPlanOps(Block &block) {
  SmallVector<Operation *> ops;
  collectPlanOps(block, ops);
  return ops;
}

Operation *quant_peft::getOutermostOp(Operation *op) {
  return op->getParentOfType<func::FuncOp>().front().findAncestorOpInBlock(*op);
}

ValueRange quant_peft::getInitialState(Operation *op) {
  auto loop = dyn_cast<LoopLikeOpInterface>(op);
  return loop ? ValueRange(loop.getInits()) : ValueRange();
}

ValueRange quant_peft::getState(Region &region) {
  return region.getArguments().drop_front(
      isa<scf::ForOp>(region.getParentOp()));
}
