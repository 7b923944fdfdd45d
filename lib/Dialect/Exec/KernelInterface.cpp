//===- KernelInterface.cpp - What our ops tell the planner ----------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Dialect/Exec/KernelInterface.h"

#include "quant-peft/Dialect/Exec/Exec.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;
using namespace mlir::quant_peft::exec;
namespace exec = quant_peft::exec;

#include "quant-peft/Dialect/Exec/KernelInterface.cpp.inc"

bool exec::isScalarOp(Operation *op) {
  if (isa<tensor::ExtractOp>(op) || op->hasTrait<ScalarOp>())
    return true;
  return isa_and_present<arith::ArithDialect, math::MathDialect>(
             op->getDialect()) &&
         op->getNumResults() == 1 &&
         op->getResult(0).getType().isIntOrIndexOrFloat() &&
         !isa<math::IPowIOp, arith::ScalingExtFOp, arith::ScalingTruncFOp>(op);
}

bool exec::isBufferView(Operation *op) {
  return isa_and_present<tensor::CollapseShapeOp, tensor::ExpandShapeOp,
                         tensor::CastOp>(op);
}

Value exec::getViewedTensor(Value tensor) {
  while (isBufferView(tensor.getDefiningOp()))
    tensor = tensor.getDefiningOp()->getOperand(0);
  return tensor;
}

//===----------------------------------------------------------------------===//
// Packed data
//===----------------------------------------------------------------------===//

Placement UnpackOp::getPlacement() { return Placement::Inline; }
OperandRead UnpackOp::getRead(OpOperand &) {
  return {.demand = OperandRead::LikeResult};
}
bool UnpackOp::storesOnce() { return true; }

static OperandRead readByRows() {
  OperandRead read = OperandRead::once(OperandRead::All);
  read.goesByRows = true;
  return read;
}

OperandRead TileRowsOp::getRead(OpOperand &) { return readByRows(); }
ExtentSource TileRowsOp::getExtentSource(int64_t axis) {
  return {getInput(), axis};
}

OperandRead SlabRowsOp::getRead(OpOperand &) { return readByRows(); }

ExtentSource SlabRowsOp::getExtentSource(int64_t axis) {
  return {getInput(), axis};
}

Placement MatmulOp::getPlacement() { return Placement::Anchor; }
OperandRead MatmulOp::getRead(OpOperand &operand) {
  return {.isStored = !getWindows() || &operand != &getRowsMutable()};
}
ExtentSource MatmulOp::getExtentSource(int64_t axis) {
  bool hasAxis = getExperts() && axis < getExperts().getType().getRank();
  return {hasAxis ? getExperts() : getRows(), axis};
}
KernelCost MatmulOp::getCost() {
  return {getType().getNumElements() * getRightOperand().getDepth().getSize(),
          getTiles() && getTilesAttr().isQuantized()};
}
bool MatmulOp::namesLayer() { return true; }

//===----------------------------------------------------------------------===//
// Scatter
//===----------------------------------------------------------------------===//

OperandRead ScatterOp::getRead(OpOperand &operand) {
  bool isData = &operand == &getDataMutable();
  OperandRead read =
      OperandRead::once(isData ? OperandRead::None : OperandRead::All);
  read.skipsElements = &operand == &getUpdatesMutable();
  read.precedesWrites = isData;
  return read;
}
bool ScatterOp::storesOnce() { return true; }
ExtentSource ScatterOp::getExtentSource(int64_t axis) {
  return {getData(), axis};
}
KernelCost ScatterOp::getCost() { return {.written = getUpdates()}; }

//===----------------------------------------------------------------------===//
// Attention
//===----------------------------------------------------------------------===//

Placement AttentionOp::getPlacement() { return Placement::Anchor; }

/// What attention does depends on its mask, so a profile counts only its
/// queries. It repeats those too, but they are few then.
OperandRead AttentionOp::getRead(OpOperand &operand) {
  bool isQuery = &operand == &getQueryMutable();
  return {.isStored = false,
          .repeatsElements = !isQuery,
          .wantsContiguousRows =
              &operand == &getKeyMutable() || &operand == &getValueMutable(),
          .demand = isQuery ? OperandRead::LikeResult : OperandRead::None};
}
bool AttentionOp::storesOnce() { return true; }
ExtentSource AttentionOp::getExtentSource(int64_t axis) {
  return {getQuery(), axis};
}
bool AttentionOp::namesLayer() { return true; }

/// Only a mask and a bias are read along their rows as they come.
static OperandRead readForGradient(quant_peft::AttentionOpInterface op,
                                   OpOperand &operand) {
  return {.isStored = false,
          .wantsContiguousRows =
              operand.get() != op.getMask() && operand.get() != op.getBias(),
          .demand = OperandRead::None};
}

OperandRead QueryGradientOp::getRead(OpOperand &operand) {
  return readForGradient(*this, operand);
}

ExtentSource QueryGradientOp::getExtentSource(int64_t axis) {
  return {getQuery(), axis};
}

bool QueryGradientOp::namesLayer() { return true; }

OperandRead KeyGradientOp::getRead(OpOperand &operand) {
  return readForGradient(*this, operand);
}

ExtentSource KeyGradientOp::getExtentSource(int64_t axis) {
  return {getKey(), axis};
}

bool KeyGradientOp::namesLayer() { return true; }

//===----------------------------------------------------------------------===//
// Recurrences
//===----------------------------------------------------------------------===//

/// Work items share out the features, so they all read what has none.
OperandRead RecurrenceOp::getRead(OpOperand &operand) {
  bool isWholeDecay = &operand == &getDecayMutable() &&
                      getDecay().getType().getShape().take_back(2) ==
                          getState().getType().getShape().take_back(2);
  if (isWholeDecay || &operand == &getValueMutable() ||
      &operand == &getStateMutable())
    return OperandRead::once(OperandRead::All);
  return {.isStored = false,
          .wantsContiguousRows = &operand != &getLengthMutable()};
}

ExtentSource RecurrenceOp::getExtentSource(int64_t axis) {
  return {axis == 0 ? Value(getState()) : getLength(), 0};
}

bool RecurrenceOp::namesLayer() { return true; }

//===----------------------------------------------------------------------===//
// Sorts, histograms, groups, lookups and draws
//===----------------------------------------------------------------------===//

OperandRead SortOp::getRead(OpOperand &) {
  return OperandRead::once(OperandRead::All);
}
ExtentSource SortOp::getExtentSource(int64_t axis) {
  return {getInput(), std::min(axis, getInput().getType().getRank() - 1)};
}

OperandRead HistogramOp::getRead(OpOperand &) {
  return OperandRead::once(OperandRead::All);
}
ExtentSource HistogramOp::getExtentSource(int64_t) {
  return {getInput(), 0, static_cast<int64_t>(getPieceSize())};
}

Placement MapGroupsOp::getPlacement() { return Placement::Anchor; }

/// The input is read twice, but the second time from the cache.
OperandRead MapGroupsOp::getRead(OpOperand &) {
  OperandRead read = OperandRead::once(OperandRead::LikeResult);
  read.precedesWrites = getType().getShape() == getInput().getType().getShape();
  return read;
}
bool MapGroupsOp::storesOnce() { return true; }
ExtentSource MapGroupsOp::getExtentSource(int64_t axis) {
  bool countsGroups = getApply().empty() && llvm::is_contained(getAxes(), axis);
  return {getInput(), axis,
          countsGroups ? static_cast<int64_t>(getGroupSize().value_or(1)) : 1};
}

OperandRead TakeOp::getRead(OpOperand &operand) {
  return {.demand = &operand == &getTableMutable() ? OperandRead::LikeResult
                                                   : OperandRead::All};
}

ExtentSource TakeOp::getExtentSource(int64_t axis) {
  return {axis ? getTable() : getIds(), axis};
}

Placement DrawOp::getPlacement() { return Placement::Anchor; }
bool DrawOp::storesOnce() { return true; }
ExtentSource DrawOp::getExtentSource(int64_t axis) {
  return {getSizes()[getType().getDynamicDimIndex(axis)]};
}
