//===- GridOp.cpp - The rules that span a whole grid ----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Dialect/Tiled/Tiled.h"

#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::quant_peft;
using namespace mlir::quant_peft::tiled;

exec::ExtentSource GridOp::getExtentSource(int64_t axis) {
  return {getSizes()[getType().getDynamicDimIndex(axis)]};
}

LogicalResult GridOp::verifyInKernel() {
  auto readsArgument = [](CopyInOp copy) {
    return llvm::all_of(copy->getOperands(), [&](Value operand) {
      return operand == copy.getBuffer() ||
             isa<BlockArgument>(exec::getViewedTensor(operand));
    });
  };
  Operation *op = getOperation();
  if (!llvm::all_of(getOps<CopyInOp>(), readsArgument) || !op->hasOneUse() ||
      !op->user_begin()->hasTrait<OpTrait::ReturnLike>())
    return mlir::emitError(
        getLoc(),
        "a grid must copy from its kernel's arguments, and give its result");
  return success();
}

SmallVector<OpFoldResult> GridOp::getMixedExtents() {
  return getMixedValues(getStaticExtents(), getExtents(), getContext());
}

bool GridOp::hasOneBlock(int64_t axis) {
  int64_t extent = getStaticExtents()[axis];
  return ShapedType::isStatic(extent) && extent <= getBlock()[axis];
}

CopyOutOp GridOp::getCopyOut() { return *getOps<CopyOutOp>().begin(); }

bool GridOp::isSequential(int64_t axis) {
  return !hasOneBlock(axis) && !getCopyOut().getMap().isFunctionOfDim(axis);
}

int64_t GridOp::getUsedBytes() {
  int64_t end = 0;
  for (auto buffer : getOps<AllocOp>())
    end = std::max(end, static_cast<int64_t>(buffer.getOffset()) +
                            buffer.getBytes());
  return end;
}

LogicalResult GridOp::verify() {
  if (getRank() < 2 || *llvm::min_element(getBlock()) < 1 ||
      *llvm::max_element(getBlock()) > INT32_MAX ||
      getStaticExtents().size() != getBlock().size())
    return emitOpError() << "needs a positive 32-bit block for each of at "
                            "least 2 axes, but got "
                         << spellShape(getBlock()) << " for "
                         << getStaticExtents().size();
  if (getOrder().size() != getBlock().size() ||
      !isPermutationVector(getOrder()))
    return emitOpError() << "needs an order that permutes " << getRank()
                         << " axes, but got " << spellShape(getOrder());
  if (llvm::count_if(getStaticExtents(), ShapedType::isDynamic) !=
          std::ssize(getExtents()) ||
      llvm::any_of(getStaticExtents(),
                   [](int64_t extent) {
                     return extent < 0 && ShapedType::isStatic(extent);
                   }) ||
      getType().getNumDynamicDims() != getSizes().size())
    return emitOpError(
        "needs a value for each dynamic extent, and no negative one");
  return success();
}

static LogicalResult verifyMemory(GridOp grid) {
  auto buffers = llvm::to_vector(grid.getOps<AllocOp>());
  llvm::sort(buffers, [](AllocOp lhs, AllocOp rhs) {
    return lhs.getOffset() < rhs.getOffset();
  });
  uint64_t end = 0;
  for (AllocOp buffer : buffers) {
    if (buffer.getOffset() % grid.getAlignment())
      return buffer.emitOpError()
             << "is at " << buffer.getOffset() << ", which is no multiple of "
             << grid.getAlignment();
    if (buffer.getOffset() < end)
      return buffer.emitOpError() << "is at " << buffer.getOffset()
                                  << ", inside a buffer that ends at " << end;
    end = buffer.getOffset() + buffer.getBytes();
  }
  if (std::cmp_greater(grid.getUsedBytes(), grid.getMemory()))
    return grid.emitOpError()
           << "needs " << grid.getUsedBytes()
           << " bytes of local memory, but has " << grid.getMemory();
  return success();
}

static LogicalResult verifyOrder(GridOp grid) {
  if (!llvm::hasSingleElement(grid.getOps<CopyOutOp>()))
    return grid.emitOpError("needs exactly one copy_out");
  bool followsSequential = false;
  for (int64_t axis : grid.getOrder()) {
    if (followsSequential && !grid.isSequential(axis) &&
        !grid.hasOneBlock(axis))
      return grid.emitOpError() << "would leave a block of its result before "
                                   "that is done; put axis "
                                << axis << " earlier in its order";
    followsSequential |= grid.isSequential(axis);
  }
  return success();
}

namespace {
/// Follows the buffers through one step.
class StepChecker {
public:
  explicit StepChecker(GridOp grid) : grid(grid) {}
  LogicalResult run();

private:
  LogicalResult visit(Operation *op);
  LogicalResult write(Operation *op, Value buffer);
  LogicalResult read(Operation *op, Value buffer);
  LogicalResult readAll(Operation *op, ValueRange buffers) {
    return success(llvm::all_of(
        buffers, [&](Value buffer) { return succeeded(read(op, buffer)); }));
  }
  LogicalResult requireIdle(Operation *op, Value buffer, StringRef verb);
  LogicalResult visitScalarOp(Operation *op);

  GridOp grid;
  DenseSet<Value> written;
  llvm::MapVector<Value, Operation *> copies;
  /// The scalars that differ between the elements of a tile.
  DenseSet<Value> varying;
};
} // namespace

LogicalResult StepChecker::requireIdle(Operation *op, Value buffer,
                                       StringRef verb) {
  if (buffer.getParentBlock() != grid.getBody() ||
      !buffer.getDefiningOp<AllocOp>())
    return op->emitOpError("needs a buffer that its grid allocates");
  Operation *copy = copies.lookup(buffer);
  if (!copy)
    return success();
  InFlightDiagnostic error =
      op->emitOpError() << verb << " a buffer before the wait for its copy";
  error.attachNote(copy->getLoc()) << "the copy starts here";
  return error;
}

LogicalResult StepChecker::write(Operation *op, Value buffer) {
  written.insert(buffer);
  return requireIdle(op, buffer, "writes");
}

LogicalResult StepChecker::read(Operation *op, Value buffer) {
  if (failed(requireIdle(op, buffer, "reads")))
    return failure();
  if (!written.contains(buffer) && !buffer.getDefiningOp<AllocOp>().getZeroed())
    return op->emitOpError("reads a buffer that nothing has written");
  return success();
}

LogicalResult StepChecker::visitScalarOp(Operation *op) {
  if (!exec::isScalarOp(op) &&
      !(isa<cf::AssertOp>(op) && isa<ComputeOp>(op->getParentOp())))
    return op->emitOpError("cannot stand here in a grid");
  if (llvm::none_of(op->getOperands(),
                    [&](Value operand) { return varying.contains(operand); }))
    return success();
  if (isa<tensor::ExtractOp>(op))
    return op->emitOpError("needs one position for a whole tile");
  varying.insert_range(op->getResults());
  return success();
}

LogicalResult StepChecker::visit(Operation *op) {
  auto start = [&](LogicalResult isAllowed, Value buffer) {
    copies[buffer] = op;
    return isAllowed;
  };
  return TypeSwitch<Operation *, LogicalResult>(op)
      .Case<AllocOp, TilesOp, PrngSeedOp, YieldOp>(
          [](Operation *) { return success(); })
      .Case([&](ComputeOp compute) {
        varying.insert_range(compute.getBody()->getArguments());
        return success();
      })
      .Case([&](CopyInOp copy) {
        return start(write(op, copy.getBuffer()), copy.getBuffer());
      })
      .Case([&](CopyOutOp copy) {
        return start(read(op, copy.getBuffer()), copy.getBuffer());
      })
      .Case([&](WaitOp wait) -> LogicalResult {
        if (!copies.erase(wait.getBuffer()))
          return wait.emitOpError("has no copy to wait for");
        return success();
      })
      .Case([&](LoadOp load) {
        varying.insert(load);
        return read(op, load.getBuffer());
      })
      .Case<KeepExtremeOp, ReduceOp>([&](Operation *) {
        return readAll(op,
                       op->getOperands().drop_front(isa<KeepExtremeOp>(op)));
      })
      .Case([&](tiled::ScatterOp scatter) {
        varying.insert_range(scatter.getBody()->getArguments());
        return readAll(op, op->getOperands());
      })
      .Case([&](DotOp dot) {
        return success(succeeded(readAll(op, {dot.getLhs(), dot.getRhs()})) &&
                       succeeded(write(op, dot.getProduct())));
      })
      .Case<StoreOp, PrngRandomBitsOp>(
          [&](auto writer) { return write(op, writer.getBuffer()); })
      .Default([&](Operation *) { return visitScalarOp(op); });
}

LogicalResult StepChecker::run() {
  if (grid.getRegion()
          .walk<WalkOrder::PreOrder>(
              [&](Operation *op) -> WalkResult { return visit(op); })
          .wasInterrupted())
    return failure();
  if (!copies.empty())
    return copies.front().second->emitOpError("has no wait");
  return success();
}

LogicalResult GridOp::verifyRegions() {
  return success(succeeded(verifyMemory(*this)) &&
                 succeeded(verifyOrder(*this)) &&
                 succeeded(StepChecker(*this).run()));
}
