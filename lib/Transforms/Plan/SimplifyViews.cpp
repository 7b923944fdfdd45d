//===- SimplifyViews.cpp - Less work for reshapes and slices --------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// All extents have been checked by now, so nothing here has to keep a check.
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Analysis/Extents.h"
#include "quant-peft/Analysis/LinalgMatchers.h"
#include "quant-peft/Codegen/Builders/ExtentProduct.h"
#include "quant-peft/Codegen/Builders/TensorBuilder.h"
#include "quant-peft/Dialect/Exec/Exec.h"
#include "quant-peft/Transforms/DeadOps.h"
#include "quant-peft/Transforms/Passes.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace mlir::quant_peft {
#define GEN_PASS_DEF_SIMPLIFYVIEWSPASS
#include "quant-peft/Transforms/Passes.h.inc"
} // namespace mlir::quant_peft

using namespace mlir;
using namespace mlir::quant_peft;

namespace {
/// Gives equal extents of the arguments as equal values.
class KnownExtents : public ExtentResolver {
public:
  /// `builder` inserts before `user`.
  KnownExtents(ScalarBuilder &builder, Operation *user)
      : ExtentResolver(builder), user(user) {}

  SmallVector<OpFoldResult> getShape(Value tensor) {
    return llvm::map_to_vector(
        llvm::enumerate(getExtents(tensor)), [&](auto extent) -> OpFoldResult {
          if (getTensorType(tensor).isDynamicDim(extent.index()))
            return Value(extent.value());
          return getAsOpFoldResult(extent.value());
        });
  }

private:
  Term getArgumentExtent(BlockArgument tensor, int64_t axis) override {
    for (Operation &op : *tensor.getOwner()) {
      if (auto dim = dyn_cast<tensor::DimOp>(op);
          dim && dim.getSource() == tensor && dim.getConstantIndex() == axis)
        return getIndex(dim.getResult());
      if (&op == user)
        break;
    }
    return ExtentResolver::getArgumentExtent(tensor, axis);
  }

  Operation *user;
};
} // namespace

//===----------------------------------------------------------------------===//
// Reshapes
//===----------------------------------------------------------------------===//

/// A reshape through one dynamic axis would cost a kernel two divisions.
static void keepLeadingAxes(tensor::ExpandShapeOp expand) {
  auto collapse = expand.getSrc().getDefiningOp<tensor::CollapseShapeOp>();
  if (!collapse || expand.getResultType().hasStaticShape())
    return;
  TensorBuilder b(expand.getLoc(), expand);
  KnownExtents extents(b, expand);
  SmallVector<OpFoldResult> from = extents.getShape(collapse.getSrc()),
                            to = expand.getMixedOutputShape();
  ArrayRef<int64_t> source = collapse.getSrcType().getShape(),
                    result = expand.getResultType().getShape();
  size_t kept = 0;
  while (kept + 1 < std::min(from.size(), to.size()) &&
         source[kept] == result[kept] &&
         ExtentProduct(from[kept]) == ExtentProduct(to[kept]))
    ++kept;
  if (ShapedType::isDynamicShape(source.drop_front(kept)) ||
      ShapedType::isDynamicShape(result.drop_front(kept)) ||
      ShapedType::getNumElements(source.drop_front(kept)) !=
          ShapedType::getNumElements(result.drop_front(kept)))
    return;
  Value reshaped = b.mergeAxes(collapse.getSrc(), static_cast<int64_t>(kept));
  if (kept + 1 < to.size()) {
    SmallVector<ReassociationIndices> groups(kept + 1);
    for (size_t axis : llvm::seq(to.size()))
      groups[std::min(axis, kept)].push_back(static_cast<int64_t>(axis));
    reshaped = tensor::ExpandShapeOp::create(b, expand.getType(), reshaped,
                                             groups, to);
  }
  expand.replaceAllUsesWith(reshaped);
}

//===----------------------------------------------------------------------===//
// Slices
//===----------------------------------------------------------------------===//

namespace {
/// Where the operands of an op have an axis of its result. One that has none is
/// read whole.
using OperandAxes = SmallVector<std::pair<OpOperand *, int64_t>>;

/// Computes again, for one index of an axis, what only a slice needs.
class SliceSinker {
public:
  SliceSinker(tensor::ExtractSliceOp slice, int64_t axis)
      : slice(slice), index(slice.getMixedOffsets()[axis]),
        b(slice.getLoc(), slice), extents(b, slice) {
    wanted[&slice.getSourceMutable()] = axis;
  }

  /// Returns whether a matmul is among the ops that serve only the slice.
  bool findOps();
  void rewrite();

private:
  Value getSliced(Value tensor, int64_t axis);

  tensor::ExtractSliceOp slice;
  OpFoldResult index;
  TensorBuilder b;
  KnownExtents extents;
  /// The axis of which each use needs only one index.
  DenseMap<OpOperand *, int64_t> wanted;
  /// With that axis of their result, the last first.
  SmallVector<std::pair<Operation *, int64_t>> ops;
  DenseMap<std::pair<Value, int64_t>, Value> sliced;
};
} // namespace

static std::optional<OperandAxes> findOperandAxes(linalg::LinalgOp op,
                                                  int64_t axis) {
  auto loop = dyn_cast<AffineDimExpr>(
      op.getMatchingIndexingMap(op.getDpsInitOperand(0)).getResult(axis));
  if (!loop || op.hasIndexSemantics() || !exec::findChecks(op).empty() ||
      op->hasAttr(patchesAttrName))
    return std::nullopt;
  OperandAxes axes;
  for (OpOperand &operand : op->getOpOperands()) {
    size_t before = axes.size();
    for (auto [own, index] :
         llvm::enumerate(op.getMatchingIndexingMap(&operand).getResults())) {
      if (!index.isFunctionOfDim(loop.getPosition()))
        continue;
      if (index != loop || axes.size() > before)
        return std::nullopt;
      axes.emplace_back(&operand, own);
    }
  }
  return axes;
}

/// Nothing if `op` cannot be computed for one index of `axis`.
static std::optional<OperandAxes> findOperandAxes(Operation *op, int64_t axis) {
  if (auto structured = dyn_cast<linalg::LinalgOp>(op))
    return findOperandAxes(structured, axis);
  if (auto expand = dyn_cast<tensor::ExpandShapeOp>(op)) {
    ArrayRef<int64_t> shape = expand.getResultType().getShape();
    for (auto [own, group] : llvm::enumerate(expand.getReassociationIndices()))
      if (llvm::all_of(group,
                       [&](int64_t part) {
                         return (part == axis) == (shape[part] != 1);
                       }) &&
          llvm::is_contained(group, axis))
        return OperandAxes{{&expand.getSrcMutable(), own}};
    return std::nullopt;
  }
  // Tiles interleave their rows, so those can only be made anew.
  auto matmul = dyn_cast<exec::MatmulOp>(op);
  bool takesRows =
      matmul ? !matmul.getWindows() && !matmul.getExperts() &&
                   matmul.getPanels().getBatches() == 1 &&
                   (!matmul.getTiles() ||
                    matmul.getRows().getDefiningOp<exec::TileRowsOp>())
             : isa<exec::TileRowsOp, exec::SlabRowsOp>(op);
  if (!takesRows ||
      axis + 1 >= getTensorType(matmul ? op->getOperand(0) : op->getResult(0))
                      .getRank())
    return std::nullopt;
  return OperandAxes{{&op->getOpOperand(0), axis}};
}

bool SliceSinker::findOps() {
  bool hasMatmul = false;
  size_t open = 1;
  for (Operation *op = slice->getPrevNode(); op && open;
       op = op->getPrevNode()) {
    if (op->getNumResults() != 1 || op->use_empty())
      continue;
    SmallVector<int64_t> axes;
    for (OpOperand &use : op->getUses())
      if (auto found = wanted.find(&use); found != wanted.end())
        axes.push_back(found->second);
    open -= axes.size();
    std::optional<OperandAxes> operands;
    if (!axes.empty() && op->getResult(0).hasNUses(axes.size()) &&
        llvm::all_equal(axes))
      operands = findOperandAxes(op, axes.front());
    if (!operands) {
      if (!axes.empty() && isa<exec::TileRowsOp>(op))
        return false;
      continue;
    }
    wanted.insert_range(*operands);
    open += operands->size();
    ops.emplace_back(op, axes.front());
    hasMatmul |= isa<exec::MatmulOp>(op);
  }
  return hasMatmul;
}

Value SliceSinker::getSliced(Value tensor, int64_t axis) {
  Value &known = sliced[{tensor, axis}];
  if (known)
    return known;
  SmallVector<OpFoldResult> shape = extents.getShape(tensor),
                            offsets(shape.size(), b.getIndexAttr(0)),
                            ones(shape.size(), b.getIndexAttr(1));
  shape[axis] = ones[axis];
  offsets[axis] = index;
  return known = tensor.getDefiningOp<tensor::EmptyOp>()
                     ? b.empty(shape, getElementTypeOrSelf(tensor))
                     : tensor::ExtractSliceOp::create(b, tensor, offsets, shape,
                                                      ones);
}

void SliceSinker::rewrite() {
  for (auto [op, axis] : llvm::reverse(ops)) {
    SmallVector<Value> operands = op->getOperands();
    for (OpOperand &operand : op->getOpOperands())
      if (auto found = wanted.find(&operand); found != wanted.end())
        operands[operand.getOperandNumber()] =
            getSliced(operand.get(), found->second);
    SmallVector<int64_t> sizes(getTensorType(op->getResult(0)).getShape());
    sizes[axis] = 1;
    Type type = getTensorType(op->getResult(0)).clone(sizes);
    Operation *narrow = nullptr;
    if (auto expand = dyn_cast<tensor::ExpandShapeOp>(op)) {
      SmallVector<OpFoldResult> shape = expand.getMixedOutputShape();
      shape[axis] = b.getIndexAttr(1);
      narrow = tensor::ExpandShapeOp::create(b, op->getLoc(), type, operands[0],
                                             expand.getReassociationIndices(),
                                             shape);
    } else {
      narrow = clone(b, op, type, operands);
    }
    sliced[{op->getResult(0), axis}] = narrow->getResult(0);
  }
  int64_t axis = ops.front().second;
  SmallVector<OpFoldResult> offsets = slice.getMixedOffsets();
  offsets[axis] = b.getIndexAttr(0);
  Value source = getSliced(slice.getSource(), axis);
  bool isWhole = source.getType() == slice.getType() &&
                 llvm::all_of(offsets, isZeroInteger) &&
                 slice.hasUnitStride() &&
                 llvm::equal(extents.getShape(source), slice.getMixedSizes());
  slice.replaceAllUsesWith(
      isWhole ? source
              : tensor::ExtractSliceOp::create(b, slice.getType(), source,
                                               offsets, slice.getMixedSizes(),
                                               slice.getMixedStrides()));
}

static void sinkSlice(tensor::ExtractSliceOp slice) {
  for (auto [axis, size, extent] : llvm::enumerate(
           slice.getStaticSizes(), slice.getSourceType().getShape())) {
    if (size != 1 || extent == 1)
      continue;
    if (SliceSinker sinker(slice, static_cast<int64_t>(axis)); sinker.findOps())
      return sinker.rewrite();
  }
}

namespace {
struct SimplifyViews : quant_peft::impl::SimplifyViewsPassBase<SimplifyViews> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (!function.isPublic() || function.isExternal())
      return;
    for (auto expand :
         llvm::to_vector(function.getOps<tensor::ExpandShapeOp>()))
      keepLeadingAxes(expand);
    eraseDeadOps(function);
    for (auto slice :
         llvm::to_vector(function.getOps<tensor::ExtractSliceOp>()))
      sinkSlice(slice);
    eraseDeadOps(function);
  }
};
} // namespace
