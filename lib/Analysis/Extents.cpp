//===- Extents.cpp - Extents from the ops that make them ------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Analysis/Extents.h"
#include "quant-peft/Dialect/Tiled/Tiled.h"
#include "quant-peft/Support/Limits.h"

#include "quant-peft/Dialect/Exec/Exec.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Interfaces/DestinationStyleOpInterface.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::quant_peft;

Term ExtentResolver::getArgumentExtent(BlockArgument tensor, int64_t axis) {
  return b.term(Value(tensor::DimOp::create(b, tensor, axis)));
}

Term ExtentResolver::getExtent(Value tensor, int64_t axis) {
  RankedTensorType type = getTensorType(tensor);
  if (!type.isDynamicDim(axis))
    return b.index(type.getDimSize(axis));
  if (auto argument = dyn_cast<BlockArgument>(tensor)) {
    if (auto loop = dyn_cast<scf::ForOp>(argument.getOwner()->getParentOp()))
      return getExtent(loop.getTiedLoopInit(argument)->get(), axis);
    if (auto loop = dyn_cast<scf::WhileOp>(argument.getOwner()->getParentOp()))
      return getExtent(loop.getInits()[argument.getArgNumber()], axis);
    return getArgumentExtent(argument, axis);
  }

  unsigned number = cast<OpResult>(tensor).getResultNumber();
  return TypeSwitch<Operation *, Term>(tensor.getDefiningOp())
      // A kernel's first arguments are the dynamic extents of its result.
      .Case<tensor::EmptyOp, func::CallOp, exec::DrawOp, tiled::GridOp>(
          [&](Operation *op) {
            return getIndex(op->getOperand(type.getDynamicDimIndex(axis)));
          })
      .Case([&](tensor::ExtractSliceOp op) {
        return getIndex(op.getSizes()[type.getDynamicDimIndex(axis)]);
      })
      .Case([&](tensor::ExpandShapeOp op) {
        return getIndex(op.getMixedOutputShape()[axis]);
      })
      .Case([&](tensor::CollapseShapeOp op) {
        Term product = b.index(1);
        SmallVector<ReassociationIndices> groups = op.getReassociationIndices();
        for (int64_t merged : groups[axis])
          product = product * getExtent(op.getSrc(), merged);
        return product;
      })
      .Case([&](tensor::ConcatOp op) {
        Term sum = getExtent(op.getOperand(0), axis);
        if (axis == static_cast<int64_t>(op.getDim()))
          for (Value part : op.getOperands().drop_front())
            sum = sum + getExtent(part, axis);
        return sum;
      })
      .Case([&](DestinationStyleOpInterface op) {
        return getExtent(op.getTiedOpOperand(cast<OpResult>(tensor))->get(),
                         axis);
      })
      .Case([&](LoopLikeOpInterface op) {
        return getExtent(op.getInits()[number], axis);
      })
      .Case([&](scf::IfOp op) {
        return getExtent(op.thenYield().getOperand(number), axis);
      })
      .Case([&](exec::HistogramOp op) {
        return getExtent(op.getInput(), 0)
            .divideCeil(static_cast<int64_t>(op.getPieceSize()));
      })
      .Case([&](exec::MapGroupsOp op) {
        Term extent = getExtent(op.getInput(), axis);
        if (op.getApply().empty() && llvm::is_contained(op.getAxes(), axis))
          return extent.divideCeil(static_cast<int64_t>(*op.getGroupSize()));
        return extent;
      })
      .Case<tensor::CastOp, exec::TileRowsOp, exec::MatmulOp, exec::ScatterOp,
            exec::AttentionOp>(
          [&](Operation *op) { return getExtent(op->getOperand(0), axis); })
      .DefaultUnreachable("quant-peft-normalize leaves no other op");
}

SmallVector<Term> ExtentResolver::getExtents(Value tensor) {
  return llvm::map_to_vector(
      llvm::seq(getTensorType(tensor).getRank()),
      [&](int64_t axis) { return getExtent(tensor, axis); });
}

SmallVector<Value> ExtentResolver::getDynamicExtents(Value tensor) {
  SmallVector<Value> extents;
  for (int64_t axis : llvm::seq(getTensorType(tensor).getRank()))
    if (getTensorType(tensor).isDynamicDim(axis))
      extents.push_back(getExtent(tensor, axis));
  return extents;
}

LogicalResult quant_peft::checkTensorLimits(Operation *op, TypeRange types) {
  using namespace qpf::limits;
  for (Type type : types) {
    auto tensor = dyn_cast<RankedTensorType>(type);
    if (!tensor)
      continue;
    if (tensor.getRank() > maxRank)
      return emitError(op->getLoc())
             << "a tensor of '" << op->getName() << "' has rank "
             << tensor.getRank() << "; the limit is " << maxRank;
    if (isTooLarge(tensor.getShape()))
      return emitError(op->getLoc())
             << "'" << op->getName() << "' has more than 2^" << maxElementsLog2
             << " elements";
  }
  return success();
}

bool quant_peft::isBufferView(Operation *op) {
  return isa_and_present<tensor::CollapseShapeOp, tensor::ExpandShapeOp,
                         tensor::CastOp>(op);
}

Value quant_peft::getViewedTensor(Value tensor) {
  while (isBufferView(tensor.getDefiningOp()))
    tensor = tensor.getDefiningOp()->getOperand(0);
  return tensor;
}
