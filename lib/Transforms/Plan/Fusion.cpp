//===- Fusion.cpp - Which values are stored -------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// Walks backwards, passing from each op to its operands the ways in which
// kernels read them. A value that costs something joins its reader only if that
// computes each element once. A reduction, a matmul or attention joins only a
// reader that is elementwise all the way, which becomes its epilogue. So does a
// map over groups, whose own operand is fused although it is read twice.
//
//===----------------------------------------------------------------------===//

#include "Fusion.h"
#include "SliceCloner.h"

#include "quant-peft/Analysis/ControlFlow.h"
#include "quant-peft/Analysis/Extents.h"
#include "quant-peft/Analysis/LinalgMatchers.h"
#include "quant-peft/Dialect/Exec/Exec.h"

#include "mlir/Dialect/SCF/IR/SCF.h"

using namespace mlir;
using namespace mlir::quant_peft;

/// Bounds on the code of one kernel, and on the generator's recursion.
static constexpr size_t maxReadsOfFreeValue = 16;
static constexpr unsigned maxDepth = 64;

namespace {
/// One way in which a kernel reads a value.
struct Read {
  Value kernel;
  /// Equal for reads at the same index, which share one computation.
  llvm::hash_code index = 0;
  /// Whether each element is read at the index of the kernel's result.
  bool isElementwise = true;
  bool repeatsElements = false;
  unsigned depth = 0;
  bool skipsElements = false;

  Read through(llvm::hash_code step, bool repeats, bool skips) const {
    return {kernel, llvm::hash_combine(index, step),
            false,  repeatsElements || repeats,
            depth,  skipsElements || skips};
  }
};

class FusionAnalysis {
public:
  explicit FusionAnalysis(TargetKind target)
      : isTiled(target == TargetKind::Tiled) {}
  SmallVector<Value> run(Block &block);

private:
  void visit(Block &block);
  bool needsKernel(Value value);
  void passToOperands(Operation *op, Read read);
  void passToOperands(linalg::LinalgOp op, const Read &read);
  void addRead(Value value, const Read &read);

  /// A tiled kernel copies blocks of whole arrays, and sees no other layout.
  bool worksOnStored(Operation *op) const {
    return isTiled && isa<tensor::TensorDialect>(op->getDialect()) &&
           !isa<tensor::EmptyOp>(op);
  }
  bool claimTiles(Operation *op, Value kernel);

  bool isTiled;
  DenseMap<Value, SmallVector<Read, 2>> reads;
  DenseSet<Value> stored;
  SmallVector<Value> roots;
  /// The kernels that already have a reduction or a matmul.
  DenseSet<Value> anchored;
  /// For a tiled kernel, whether a draw fixes its tiles, or else groups do.
  DenseMap<Value, bool> tilesAreDrawn;
};
} // namespace

static bool isTensor(Value value) {
  return isa<RankedTensorType>(value.getType());
}

/// Whether computing an element again costs about as little as loading it.
static bool isFree(Operation *op) {
  auto structured = dyn_cast<linalg::LinalgOp>(op);
  if (!structured)
    return !isa<exec::MatmulOp, exec::MapGroupsOp, exec::AttentionOp,
                exec::DrawOp>(op);
  return isMapLike(structured) &&
         llvm::all_of(*structured.getBlock(), [](Operation &inner) {
           return isa<CastOpInterface, linalg::IndexOp, arith::ConstantOp,
                      linalg::YieldOp>(inner);
         });
}

static bool isAnchor(Operation *op) {
  auto structured = dyn_cast<linalg::LinalgOp>(op);
  return structured ? !isMapLike(structured)
                    : isa<exec::MatmulOp, exec::MapGroupsOp, exec::AttentionOp,
                          exec::DrawOp>(op);
}

/// Whether neighbours along the last axis would be read from far apart.
static bool isTransposed(Value tensor) {
  unsigned rank = getTensorType(tensor).getRank();
  std::optional<unsigned> innermost = findInnermostLoop(
      {tensor, AffineMap::getMultiDimIdentityMap(rank, tensor.getContext())});
  return innermost && *innermost != rank - 1 &&
         getTensorType(tensor).getShape().back() != 1;
}

void FusionAnalysis::addRead(Value value, const Read &read) {
  if (!isTensor(value))
    return;
  SmallVector<Read, 2> &known = reads[value];
  // Reads of one kernel arrive close together.
  for (Read &other : llvm::reverse(
           MutableArrayRef(known).take_back(maxReadsOfFreeValue + 1))) {
    if (other.kernel == read.kernel && other.index == read.index) {
      other.depth = std::max(other.depth, read.depth);
      other.repeatsElements |= read.repeatsElements;
      other.skipsElements |= read.skipsElements;
      return;
    }
  }
  known.push_back(read);
}

void FusionAnalysis::passToOperands(linalg::LinalgOp op, const Read &read) {
  SmallVector<int64_t> loops = op.getStaticLoopRanges();
  auto isLargerThan = [&](Value tensor, bool ifUnknown) {
    RankedTensorType type = getTensorType(tensor);
    if (ShapedType::isDynamicShape(loops) || !type.hasStaticShape())
      return ifUnknown;
    return ShapedType::getNumElements(loops) > type.getNumElements();
  };
  bool writesInOrder =
      isMapLike(op) && op.getIndexingMapsArray().back().isIdentity();
  for (OpOperand &operand : op->getOpOperands()) {
    AffineMap map = op.getMatchingIndexingMap(&operand);
    if (!isTensor(operand.get()))
      continue;
    if (writesInOrder && map.isIdentity())
      addRead(operand.get(), read);
    else
      addRead(operand.get(),
              read.through(llvm::hash_combine(map, writesInOrder
                                                       ? nullptr
                                                       : op.getOperation()),
                           isLargerThan(operand.get(), !map.isPermutation()),
                           /*skips=*/!map.isProjectedPermutation()));
  }
  op->walk([&](tensor::ExtractOp gather) {
    if (gather->getParentOp() != op)
      stored.insert(gather.getTensor());
    addRead(gather.getTensor(),
            read.through(llvm::hash_value(gather.getOperation()),
                         isLargerThan(gather.getTensor(), /*ifUnknown=*/false),
                         /*skips=*/true));
  });
}

void FusionAnalysis::passToOperands(Operation *op, Read read) {
  ++read.depth;
  if (auto structured = dyn_cast<linalg::LinalgOp>(op))
    return passToOperands(structured, read);
  if (isa<scf::ForOp, exec::DrawOp>(op) || worksOnStored(op)) {
    stored.insert_range(getUsedValues(op));
    return;
  }
  auto update = dyn_cast<tensor::InsertSliceOp>(op);
  auto scatter = dyn_cast<exec::ScatterOp>(op);
  for (OpOperand &operand : op->getOpOperands()) {
    // Attention repeats its queries too, but they are few then.
    bool repeats = isa<exec::AttentionOp>(op) && operand.getOperandNumber() > 0;
    bool skips = isa<tensor::ExtractSliceOp, exec::AttentionOp>(op) ||
                 (scatter && &operand == &scatter.getUpdatesMutable());
    if (isa<exec::MatmulOp, exec::UnpackOp>(op) ||
        (repeats && operand.getOperandNumber() <= 2 &&
         isTransposed(operand.get())) ||
        (update && &operand == &update.getDestMutable()))
      stored.insert(operand.get());
    else
      addRead(operand.get(),
              read.through(llvm::hash_value(&operand), repeats, skips));
  }
}

/// Groups need not fit the tiles of a draw, so no kernel has both.
bool FusionAnalysis::claimTiles(Operation *op, Value kernel) {
  auto structured = dyn_cast<linalg::LinalgOp>(op);
  bool draws = isa<exec::DrawOp>(op),
       hasGroups =
           structured &&
           llvm::any_of(structured.getIndexingMapsArray(), [](AffineMap map) {
             return llvm::any_of(map.getResults(),
                                 llvm::IsaPred<AffineBinaryOpExpr>);
           });
  return !(draws || hasGroups) ||
         tilesAreDrawn.try_emplace(kernel, draws).first->second == draws;
}

bool FusionAnalysis::needsKernel(Value value) {
  Operation *op = value.getDefiningOp();
  ArrayRef<Read> ways = reads[value];
  if (stored.contains(value) || worksOnStored(op) ||
      op->hasAttr(barrierAttrName) || (isTiled && isa<exec::MapGroupsOp>(op)) ||
      isa<exec::TileRowsOp, exec::ScatterOp, exec::HistogramOp,
          tensor::InsertSliceOp, scf::ForOp>(op) ||
      op->getNumResults() > 1)
    return true;
  if (isa<arith::ConstantOp, tensor::EmptyOp, linalg::FillOp>(op))
    return false;
  if (llvm::any_of(ways,
                   [](const Read &read) { return read.depth > maxDepth; }))
    return true;
  if (isTiled && !llvm::all_of(ways, [&](const Read &read) {
        return claimTiles(op, read.kernel);
      }))
    return true;
  if (isFree(op)) {
    DenseMap<Value, size_t> counts;
    return llvm::any_of(ways, [&](const Read &read) {
      return ++counts[read.kernel] > maxReadsOfFreeValue;
    });
  }
  // A loop would compute it at each step, and a branch might skip its checks.
  if (ways.size() != 1 || ways.front().repeatsElements ||
      ways.front().kernel.getDefiningOp()->getBlock() != op->getBlock())
    return true;
  // A check must see every element.
  if (ways.front().skipsElements && !exec::findChecks(op).empty())
    return true;
  return isAnchor(op) && !(ways.front().isElementwise &&
                           anchored.insert(ways.front().kernel).second);
}

void FusionAnalysis::visit(Block &block) {
  for (Operation &op : llvm::reverse(block)) {
    if (isPlanControl(&op)) {
      stored.insert_range(getInitialState(&op));
      for (Region &region : llvm::reverse(op.getRegions()))
        for (Block &inner : region)
          visit(inner);
      continue;
    }
    if (op.hasTrait<OpTrait::IsTerminator>() || isa<tensor::ExtractOp>(op))
      stored.insert_range(op.getOperands());
    for (Value result : llvm::reverse(op.getResults())) {
      // An op whose results are all unused is here for its checks.
      if (!isTensor(result) || isa<exec::ConstantOp>(op) ||
          (result.use_empty() &&
           (!op.use_empty() || exec::findChecks(&op).empty())))
        continue;
      if (!needsKernel(result)) {
        for (const Read &read : SmallVector<Read>(std::move(reads[result])))
          passToOperands(&op, read);
      } else if (isBufferView(&op)) {
        stored.insert(op.getOperand(0));
      } else {
        roots.push_back(result);
        claimTiles(&op, result);
        passToOperands(&op, Read{result});
      }
    }
  }
}

SmallVector<Value> FusionAnalysis::run(Block &block) {
  visit(block);
  std::ranges::reverse(roots);
  return roots;
}

SmallVector<Value> quant_peft::findKernelRoots(Block &block,
                                               TargetKind target) {
  return FusionAnalysis(target).run(block);
}
