//===- Fusion.cpp - Which values are stored -------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// Walks backwards, passing from each op to its operands the ways in which
// kernels read them. A value that costs something joins its reader only if that
// computes each element once. An anchor, such as a reduction or a matmul, joins
// only a reader that is elementwise all the way, which becomes its epilogue.
// What has one element for each row of its reader joins that too; see
// RowValues.h. Ops that are not upstream's say what they are through
// KernelOpInterface.
//
//===----------------------------------------------------------------------===//

#include "Fusion.h"
#include "RowValues.h"

#include "quant-peft/Analysis/ControlFlow.h"
#include "quant-peft/Analysis/Extents.h"
#include "quant-peft/Analysis/LinalgMatchers.h"
#include "quant-peft/Analysis/Remarks.h"
#include "quant-peft/Dialect/Exec/Exec.h"
#include "quant-peft/Transforms/SliceCloner.h"

#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Transforms/RegionUtils.h"

using namespace mlir;
using namespace mlir::quant_peft;

/// Bounds on the code of one kernel, and on the generator's recursion.
static constexpr size_t maxReadsOfFreeValue = 16, maxReadsOfCenteredValue = 3,
                        maxReadsOfIndex = 6;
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
  /// How many of the value's first axes number the row of the kernel's result
  /// that reads it, if any do.
  RowAxes rowAxes = std::nullopt;

  Read through(llvm::hash_code step, bool repeats, bool skips) const {
    return {kernel, llvm::hash_combine(index, step),
            false,  repeatsElements || repeats,
            depth,  skipsElements || skips};
  }
};

class FusionAnalysis {
public:
  explicit FusionAnalysis(const TargetInfo &target) : target(target) {}
  SmallVector<Value> run(Block &block);

private:
  void visit(Block &block);
  StringRef findReasonToStore(Value value);
  bool joinsRows(Value value);
  void startKernel(OpResult root);
  void passToOperands(Operation *op, Read read);
  void passToOperands(linalg::LinalgOp op, const Read &read);
  void addRead(Value value, const Read &read);

  bool claimPartition(Operation *op, Value kernel);

  const TargetInfo &target;
  DenseMap<Value, SmallVector<Read, 2>> reads;
  DenseSet<Value> stored;
  SmallVector<Value> roots;
  /// The reductions and matmuls that each kernel has so far.
  DenseMap<Value, SmallVector<Operation *, 1>> anchors;
  /// How the target has to cut up a kernel, if one of its ops decides that.
  DenseMap<Value, int> partitions;
};
} // namespace

static bool isTensor(Value value) {
  return isa<RankedTensorType>(value.getType());
}

static bool isDecoded(Value tensor) {
  while (Value source = matchViewOrConversion(tensor))
    tensor = source;
  return tensor.getDefiningOp<exec::UnpackOp>();
}

/// Whether `op` only takes whole rows of a tensor, by indices that are known
/// to be in range. Those cost little, since all lanes of a load share them.
static bool looksUpRows(linalg::LinalgOp op) {
  Block &body = *op.getBlock();
  auto read = body.back().getOperand(0).getDefiningOp<tensor::ExtractOp>();
  if (!read || read.getIndices().empty() || isDecoded(read.getTensor()))
    return false;
  auto column = read.getIndices().back().getDefiningOp<linalg::IndexOp>();
  auto followsColumn = [&](OpOperand *input) {
    return op.getMatchingIndexingMap(input).isFunctionOfDim(column.getDim());
  };
  return column && column->hasOneUse() &&
         column.getDim() + 1 == op.getNumLoops() &&
         llvm::none_of(op.getDpsInputOperands(), followsColumn) &&
         llvm::all_of(body.without_terminator(), [&](Operation &inner) {
           return &inner == read ||
                  isa<CastOpInterface, linalg::IndexOp, arith::ConstantOp,
                      arith::AddIOp, arith::MinSIOp, arith::MaxSIOp>(inner);
         });
}

/// Whether `op` has only positions and masks, as far as their types tell.
static bool worksOnIndices(Operation *op) {
  auto isIndexLike = [](Type type) {
    type = getElementTypeOrSelf(type);
    return type.isIndex() || type.isInteger(1) || type.isInteger(64);
  };
  return isa<linalg::LinalgOp>(op) &&
         llvm::all_of(op->getOperandTypes(), isIndexLike);
}

static bool isIndexArithmetic(Operation *op) {
  auto structured = dyn_cast<linalg::LinalgOp>(op);
  return worksOnIndices(op) && isMapLike(structured) &&
         llvm::all_of(*structured.getBlock(), [](Operation &inner) {
           return isa<arith::ArithDialect, linalg::LinalgDialect>(
               inner.getDialect());
         });
}

/// Nothing for an elementwise op that costs more than a load.
static std::optional<exec::Placement> getPlacement(Operation *op) {
  using exec::Placement;
  if (auto described = dyn_cast<exec::KernelOpInterface>(op))
    return described.getPlacement();
  auto structured = dyn_cast<linalg::LinalgOp>(op);
  if (!structured) {
    bool onlyMoves = exec::isBufferView(op) ||
                     isa<arith::ConstantOp, tensor::ConcatOp, tensor::EmptyOp,
                         tensor::ExtractSliceOp>(op);
    return onlyMoves ? Placement::Inline : Placement::Alone;
  }
  if (!isMapLike(structured))
    return Placement::Anchor;
  bool isFree = llvm::all_of(*structured.getBlock(), [](Operation &inner) {
    return isa<CastOpInterface, linalg::IndexOp, arith::ConstantOp,
               linalg::YieldOp>(inner);
  });
  return isFree || looksUpRows(structured) ? std::optional(Placement::Inline)
                                           : std::nullopt;
}

static exec::OperandRead getRead(OpOperand &operand) {
  Operation *op = operand.getOwner();
  if (auto described = dyn_cast<exec::KernelOpInterface>(op))
    return described.getRead(operand);
  auto update = dyn_cast<tensor::InsertSliceOp>(op);
  if (update ? &operand == &update.getDestMutable()
             : getPlacement(op) != exec::Placement::Inline)
    return {};
  auto read = exec::OperandRead::once(exec::OperandRead::LikeResult);
  read.skipsElements = isa<tensor::ExtractSliceOp>(op);
  return read;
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
      if (other.rowAxes != read.rowAxes)
        other.rowAxes = std::nullopt;
      return;
    }
  }
  known.push_back(read);
}

void FusionAnalysis::passToOperands(linalg::LinalgOp op, const Read &read) {
  // Each pixel is read many times, and a matmul may need its address.
  if (op->hasAttr(patchesAttrName))
    return stored.insert_range(op.getDpsInputs());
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
    Read next = read;
    if (!writesInOrder || !map.isIdentity())
      next = read.through(
          llvm::hash_combine(map, writesInOrder ? nullptr : op.getOperation()),
          isLargerThan(operand.get(), !map.isPermutation()),
          /*skips=*/!map.isProjectedPermutation());
    next.rowAxes = findRowAxes(operand, read.rowAxes);
    addRead(operand.get(), next);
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
  visitUsedValuesDefinedAbove(
      op->getRegions(), [&](OpOperand *use) { stored.insert(use->get()); });
  for (OpOperand &operand : op->getOpOperands()) {
    exec::OperandRead way = getRead(operand);
    if (way.isStored || target.needsStoredOperands(op) ||
        (way.wantsContiguousRows && isTransposed(operand.get()))) {
      stored.insert(operand.get());
      continue;
    }
    Read next = read.through(llvm::hash_value(&operand), way.repeatsElements,
                             way.skipsElements);
    next.isElementwise = way.goesByRows;
    next.rowAxes =
        way.goesByRows ? read.rowAxes : findRowAxes(operand, read.rowAxes);
    addRead(operand.get(), next);
  }
}

bool FusionAnalysis::claimPartition(Operation *op, Value kernel) {
  std::optional<int> own = target.getPartition(op);
  return !own || partitions.try_emplace(kernel, *own).first->second == *own;
}

/// Whether one kernel reads `value`, as a row value or between those.
bool FusionAnalysis::joinsRows(Value value) {
  ArrayRef<Read> ways = reads[value];
  Operation *op = value.getDefiningOp();
  Value kernel = ways.empty() ? Value() : ways.front().kernel;
  if (!kernel || kernel.getParentBlock() != op->getBlock() ||
      !llvm::all_of(ways, [&](const Read &read) {
        return read.kernel == kernel && read.rowAxes;
      }))
    return false;
  if (isCentered(value))
    return ways.size() <= maxReadsOfCenteredValue &&
           llvm::none_of(ways, std::mem_fn(&Read::repeatsElements));
  auto goesByRows = [&](Operation *anchor) {
    return anchor->hasAttr(exec::perRowAttrName) ||
           getPlacement(anchor) != exec::Placement::Anchor;
  };
  if (!llvm::all_of(anchors[kernel], goesByRows) ||
      !llvm::all_of(ways, [&](const Read &read) {
        return isRowValue(value, read.rowAxes);
      }))
    return false;
  op->setAttr(exec::perRowAttrName, UnitAttr::get(op->getContext()));
  anchors[kernel].push_back(op);
  Read once{kernel, llvm::hash_value(op), /*isElementwise=*/false};
  once.depth = llvm::max_element(ways, [](const Read &lhs, const Read &rhs) {
                 return lhs.depth < rhs.depth;
               })->depth;
  once.rowAxes = ways.front().rowAxes;
  reads[value] = {once};
  return true;
}

/// Empty if the kernels that read `value` can compute it.
StringRef FusionAnalysis::findReasonToStore(Value value) {
  Operation *op = value.getDefiningOp();
  ArrayRef<Read> ways = reads[value];
  std::optional<exec::Placement> placement =
      target.recomputes(op) || op->hasAttr(unstoredAttrName)
          ? exec::Placement::Inline
          : getPlacement(op);
  if (stored.contains(value))
    return "a reader needs it in memory";
  if (placement == exec::Placement::Alone || op->getNumResults() > 1 ||
      op->hasAttr(barrierAttrName))
    return "it takes no epilogue";
  if (target.needsOwnKernel(op))
    return "the target cannot fuse it";
  if (isa<arith::ConstantOp, tensor::EmptyOp, linalg::FillOp>(op))
    return "";
  if (llvm::any_of(ways,
                   [](const Read &read) { return read.depth > maxDepth; }))
    return "its reader's kernel is deep enough";
  if (!llvm::all_of(ways, [&](const Read &read) {
        return claimPartition(op, read.kernel);
      }))
    return "its reader's kernel is cut up in another way";

  if (placement == exec::Placement::Inline) {
    DenseMap<Value, size_t> counts;
    bool isReadOften = llvm::any_of(ways, [&](const Read &read) {
      return ++counts[read.kernel] > maxReadsOfFreeValue;
    });
    return isReadOften ? "one kernel reads it in many ways" : "";
  }
  if (joinsRows(value))
    return "";
  if (target.traits.recomputesIndices && isIndexArithmetic(op) &&
      ways.size() <= maxReadsOfIndex &&
      llvm::all_of(ways, [&](const Read &read) {
        Operation *reader = read.kernel.getDefiningOp();
        return reader->getBlock() == op->getBlock() && worksOnIndices(reader);
      }))
    return "";
  if (ways.size() != 1 || ways.front().repeatsElements)
    return "its elements would be computed more than once";
  // A loop would compute it at each step, and a branch might skip its checks.
  const Read &read = ways.front();
  if (read.kernel.getDefiningOp()->getBlock() != op->getBlock())
    return "its reader is in a loop or a branch";
  if (read.skipsElements && !exec::findChecks(op).empty())
    return "its checks must see every element";
  if (placement != exec::Placement::Anchor)
    return "";
  if (!read.isElementwise)
    return "its reader is no elementwise epilogue";
  if (!target.canJoin(op, anchors[read.kernel]))
    return "its reader is the epilogue of another op";
  anchors[read.kernel].push_back(op);
  return "";
}

void FusionAnalysis::startKernel(OpResult root) {
  Operation *op = root.getOwner();
  roots.push_back(root);
  claimPartition(op, root);
  bool goesByRows = llvm::any_of(op->getOpOperands(), [](OpOperand &operand) {
    return getRead(operand).goesByRows;
  });
  if (goesByRows || getPlacement(op) == exec::Placement::Anchor)
    anchors[root].push_back(op);
  Read read{root};
  if (target.traits.computesRowValues && (goesByRows || hasLongRows(root)))
    read.rowAxes = getTensorType(root).getRank() - 1;
  passToOperands(op, read);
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
      StringRef reason = findReasonToStore(result);
      if (reason.empty()) {
        for (const Read &read : SmallVector<Read>(std::move(reads[result])))
          passToOperands(&op, read);
      } else if (exec::isBufferView(&op)) {
        stored.insert(op.getOperand(0));
      } else {
        explain(op.getLoc(), Choice::Fuse, "'{0}' ends a kernel: {1}",
                op.getName().getStringRef(), reason);
        startKernel(cast<OpResult>(result));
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
                                               const TargetInfo &target) {
  return FusionAnalysis(target).run(block);
}
