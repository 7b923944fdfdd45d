//===- RowValues.cpp - What the elements of a row share -------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "RowValues.h"

#include "quant-peft/Analysis/LinalgMatchers.h"
#include "quant-peft/Dialect/Exec/Exec.h"

#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;
using namespace mlir::quant_peft;

/// Shorter rows leave vectors empty. A longer one leaves the cache, and is
/// worth several threads.
static bool isGoodLength(int64_t length) {
  return length >= 16 && length <= 1 << 14;
}

static bool isOne(int64_t extent) { return extent == 1; }

bool quant_peft::hasLongRows(Value root) {
  ArrayRef<int64_t> shape = getTensorType(root).getShape();
  return isMapLike(root.getDefiningOp<linalg::LinalgOp>()) && !shape.empty() &&
         isGoodLength(shape.back());
}

static RowAxes findRowAxes(linalg::LinalgOp op, OpOperand &operand,
                           int64_t ofResult) {
  OpOperand *init = op.getDpsInitOperand(0);
  auto indices = op.getMatchingIndexingMap(&operand).getResults();
  ArrayRef<int64_t> shape = op.getShape(&operand);
  size_t axis = 0;
  for (auto [loop, extent] :
       llvm::zip(op.getMatchingIndexingMap(init).getResults(),
                 op.getShape(init).take_front(ofResult))) {
    if (extent == 1)
      continue;
    while (axis < shape.size() && shape[axis] == 1)
      ++axis;
    if (axis == shape.size() || indices[axis] != loop)
      return std::nullopt;
    ++axis;
  }
  return axis;
}

static RowAxes findRowAxes(tensor::ExpandShapeOp op, int64_t ofResult) {
  ArrayRef<int64_t> shape = op.getResultType().getShape();
  for (auto [axis, group] : llvm::enumerate(op.getReassociationIndices())) {
    if (group.back() < ofResult)
      continue;
    ArrayRef<int64_t> parts = shape.slice(group.front(), group.size());
    if (llvm::all_of(parts.take_front(ofResult - group.front()), isOne))
      return axis;
    return llvm::all_of(parts.drop_front(ofResult - group.front()), isOne)
               ? RowAxes(axis + 1)
               : std::nullopt;
  }
  return op.getSrcType().getRank();
}

RowAxes quant_peft::findRowAxes(OpOperand &operand, RowAxes ofResult) {
  Operation *op = operand.getOwner();
  if (!ofResult || isa<tensor::CastOp>(op))
    return ofResult;
  if (auto structured = dyn_cast<linalg::LinalgOp>(op))
    return ::findRowAxes(structured, operand, *ofResult);
  if (auto expand = dyn_cast<tensor::ExpandShapeOp>(op))
    return ::findRowAxes(expand, *ofResult);
  if (auto collapse = dyn_cast<tensor::CollapseShapeOp>(op))
    return *ofResult
               ? collapse.getReassociationIndices()[*ofResult - 1].back() + 1
               : 0;
  return std::nullopt;
}

/// Whether `op` folds consecutive elements, in any order.
static bool reducesRow(linalg::LinalgOp op) {
  SmallVector<unsigned> reduced;
  op.getReductionDims(reduced);
  return reduced.size() == 1 && findCombiner(op) && !matchContraction(op) &&
         op.getBlock()->getOps<scf::ForOp>().empty() &&
         isGoodLength(op.getStaticLoopRanges()[reduced.front()]) &&
         llvm::all_of(op.getDpsInputOperands(), [&](OpOperand *input) {
           return isa<RankedTensorType>(input->get().getType()) &&
                  findInnermostLoop(
                      {input->get(), op.getMatchingIndexingMap(input)}) ==
                      reduced.front();
         });
}

static bool followsRowReduction(Value tensor, int stepsLeft = 12) {
  auto op = exec::getViewedTensor(tensor).getDefiningOp<linalg::LinalgOp>();
  if (!op || stepsLeft == 0 || op->getNumResults() != 1)
    return false;
  if (!isMapLike(op))
    return reducesRow(op);
  return llvm::any_of(
      llvm::SmallSetVector<Value, 4>(llvm::from_range, op.getDpsInputs()),
      [&](Value input) { return followsRowReduction(input, stepsLeft - 1); });
}

bool quant_peft::isRowValue(Value tensor, RowAxes axes) {
  return axes &&
         llvm::all_of(getTensorType(tensor).getShape().drop_front(*axes),
                      isOne) &&
         followsRowReduction(tensor);
}

bool quant_peft::isCentered(Value tensor) {
  SmallVector<MappedOperand> operands;
  if (!isa_and_present<arith::SubFOp>(matchScalarOp(tensor, operands)) ||
      operands.size() != 2 || !hasLongRows(tensor))
    return false;
  MappedOperand center = skipRearrangements(operands.back());
  return !center.map.isFunctionOfDim(getTensorType(tensor).getRank() - 1) &&
         followsRowReduction(center.tensor);
}
