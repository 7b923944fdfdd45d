//===- TiledLookups.cpp - Irregular reads as lookups of rows --------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// A block can be copied only if each of its axes follows a loop. Any other read
// is split in two. Kernels of their own compute which rows of the tensor it
// takes, and copy those. A row holds the axes that do follow a loop.
//
//===----------------------------------------------------------------------===//

#include "TiledLowerings.h"

#include "mlir/Analysis/SliceAnalysis.h"
#include "mlir/Dialect/Affine/Utils.h"
#include "mlir/Dialect/Linalg/Transforms/Transforms.h"
#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace mlir::quant_peft;

namespace {
/// One `tensor.extract` in the body of a generic.
class Lookup {
public:
  Lookup(linalg::GenericOp op, tensor::ExtractOp read)
      : op(op), read(read), b(read.getLoc(), op) {}

  /// A tensor that has the element for each position of the loops, or nothing
  /// if that depends on a running value.
  std::optional<TensorBuilder::Access> build();

private:
  /// Adds what `index` is computed from to `slice` and `loops`.
  void followIndex(Value index);
  void splitAxes();
  Value computeIds(ArrayRef<OpFoldResult> shape);

  linalg::GenericOp op;
  tensor::ExtractOp read;
  TensorBuilder b;
  SetVector<Operation *> slice;
  SetVector<OpOperand *> inputs;
  /// Those that the ids depend on, and those that run along a row.
  SmallVector<int64_t> loops, rowLoops;
  /// The table's axes that the ids pick from, and those of a row.
  SmallVector<int64_t> picked, passed;
};
} // namespace

void Lookup::followIndex(Value index) {
  auto addLoop = [&](int64_t loop) {
    if (!llvm::is_contained(loops, loop))
      loops.insert(llvm::lower_bound(loops, loop), loop);
  };
  if (index.getParentRegion()->isProperAncestor(&op.getRegion()))
    return;
  if (auto argument = dyn_cast<BlockArgument>(index)) {
    OpOperand *input = op.getMatchingOpOperand(argument);
    inputs.insert(input);
    for (int64_t loop : llvm::seq<int64_t>(op.getNumLoops()))
      if (op.getMatchingIndexingMap(input).isFunctionOfDim(loop))
        addLoop(loop);
    return;
  }
  Operation *producer =
      op.getBody()->findAncestorOpInBlock(*index.getDefiningOp());
  if (!slice.insert(producer))
    return;
  producer->walk([&](Operation *inner) {
    if (auto loop = dyn_cast<linalg::IndexOp>(inner))
      addLoop(static_cast<int64_t>(loop.getDim()));
    for (Value operand : inner->getOperands())
      if (operand.getParentBlock() == op.getBody())
        followIndex(operand);
  });
}

void Lookup::splitAxes() {
  SmallVector<int64_t> ranges = op.getStaticLoopRanges();
  ArrayRef<int64_t> extents = read.getTensor().getType().getShape();
  auto findLoop = [&](int64_t axis) -> std::optional<int64_t> {
    auto loop = read.getIndices()[axis].getDefiningOp<linalg::IndexOp>();
    if (!loop || ShapedType::isDynamic(extents[axis]) ||
        ranges[loop.getDim()] != extents[axis])
      return std::nullopt;
    return loop.getDim();
  };
  auto axes = llvm::seq<int64_t>(std::ssize(extents));
  for (int64_t axis : axes)
    if (!findLoop(axis) ||
        llvm::count(llvm::map_range(axes, findLoop), findLoop(axis)) > 1)
      followIndex(read.getIndices()[axis]);
  for (int64_t axis : axes) {
    if (std::optional<int64_t> loop = findLoop(axis);
        loop && !llvm::is_contained(loops, *loop)) {
      passed.push_back(axis);
      rowLoops.push_back(*loop);
    } else {
      picked.push_back(axis);
      followIndex(read.getIndices()[axis]);
    }
  }
}

/// The op's own checks of the indices come later, so here they are clamped.
Value Lookup::computeIds(ArrayRef<OpFoldResult> shape) {
  SmallVector<AffineExpr> renumbered(op.getNumLoops(),
                                     b.getAffineConstantExpr(0));
  for (auto [number, loop] : llvm::enumerate(loops))
    renumbered[loop] = b.getAffineDimExpr(number);
  SmallVector<TensorBuilder::Access> accesses;
  for (OpOperand *input : inputs) {
    accesses.push_back({input->get(), {}});
    for (AffineExpr index : op.getMatchingIndexingMap(input).getResults())
      accesses.back().indices.push_back(index.replaceDims(renumbered));
  }
  TensorBuilder::Shape extents = b.getShape(read.getTensor());
  return b.generate(shape, accesses, [&](ArrayRef<Term> elements) {
    IRMapping mapping;
    for (auto [input, element] : llvm::zip(inputs, elements))
      mapping.map(Value(op.getMatchingBlockArgument(input)), Value(element));
    for (Operation &inner : op.getOps())
      if (slice.contains(&inner))
        b.clone(inner, mapping)->walk([&](linalg::IndexOp loop) {
          loop.setDim(llvm::find(loops, loop.getDim()) - loops.begin());
        });
    Type word = b.getI32Type();
    Term id = b.constant(word, 0);
    for (int64_t axis : picked) {
      Term extent = b.term(extents[axis]),
           index = b.term(mapping.lookupOrDefault(read.getIndices()[axis]));
      id = id * extent.to(word) + index.clamp(0, extent - 1).to(word);
    }
    return id;
  });
}

std::optional<TensorBuilder::Access> Lookup::build() {
  splitAxes();
  if (llvm::any_of(inputs,
                   [&](OpOperand *input) { return op.isDpsInit(input); }))
    return std::nullopt;
  Value table = read.getTensor();
  if (picked.empty())
    return b.along(table, rowLoops);

  SmallVector<Range, 4> ranges =
      cast<linalg::LinalgOp>(*op).createLoopRanges(b, b.getLoc());
  auto shape = llvm::map_to_vector(
      loops, [&](int64_t loop) { return ranges[loop].size; });
  Value ids = b.flatten(computeIds(shape));

  table = b.transpose(table, llvm::to_vector_of<int64_t>(
                                 llvm::concat<int64_t>(picked, passed)));
  TensorBuilder::Shape extents = b.getShape(table);
  ArrayRef<OpFoldResult> row = ArrayRef(extents).drop_front(picked.size());
  Term height = b.countElements(ArrayRef(extents).take_front(picked.size()));
  b.require(op, height <= INT32_MAX, "fewer than 2^31 rows to look up in");
  table =
      b.reshape(table, {b.toExtent(height, height.getConstant().has_value()),
                        b.toExtent(b.countElements(row), true)});
  Value rows = exec::TakeOp::create(
      b,
      getTensorType(table).clone({getTensorType(ids).getDimSize(0),
                                  getTensorType(table).getDimSize(1)}),
      table, ids);
  shape.append(row.begin(), row.end());
  return b.along(
      b.reshape(rows, shape),
      llvm::to_vector_of<int64_t>(llvm::concat<int64_t>(loops, rowLoops)));
}

/// Whether each axis follows a loop of its own, or its quotient, or none.
static bool followsLoops(AffineMap map) {
  SmallVector<bool> isTaken(map.getNumDims());
  return llvm::all_of(map.getResults(), [&](AffineExpr index) {
    if (index.getKind() == AffineExprKind::FloorDiv) {
      auto quotient = cast<AffineBinaryOpExpr>(index);
      auto divisor = dyn_cast<AffineConstantExpr>(quotient.getRHS());
      index = divisor && divisor.getValue() > 0 ? quotient.getLHS() : index;
    }
    auto loop = dyn_cast<AffineDimExpr>(index);
    return loop ? !std::exchange(isTaken[loop.getPosition()], true)
                : isa<AffineConstantExpr>(index);
  });
}

/// Makes `access` the input `number`, which is new if there are only so many.
static void setInput(linalg::GenericOp op, unsigned number,
                     const TensorBuilder::Access &access) {
  Builder b(op.getContext());
  SmallVector<AffineMap> maps = op.getIndexingMapsArray();
  if (number == op.getInputs().size()) {
    op.getInputsMutable().append(access.tensor);
    op.getBody()->insertArgument(number, getElementTypeOrSelf(access.tensor),
                                 op.getLoc());
    maps.insert(maps.begin() + number, AffineMap());
  }
  op->setOperand(number, access.tensor);
  maps[number] =
      AffineMap::get(op.getNumLoops(), 0, access.indices, b.getContext());
  op.setIndexingMapsAttr(b.getAffineMapArrayAttr(maps));
  op->removeDiscardableAttr(
      linalg::LinalgDialect::kMemoizedIndexingMapsAttrName);
}

/// Returns false if `read` has to stay.
static bool replaceByInput(linalg::GenericOp op, tensor::ExtractOp read,
                           unsigned number) {
  std::optional<TensorBuilder::Access> access = Lookup(op, read).build();
  if (!access)
    return false;
  setInput(op, number, *access);
  read.replaceAllUsesWith(op.getBody()->getArgument(number));
  read.erase();
  return true;
}

void quant_peft::extractLookups(linalg::LinalgOp structured) {
  if (structured.getBlock()->getOps<tensor::ExtractOp>().empty() &&
      llvm::all_of(structured.getIndexingMapsArray(), followsLoops))
    return;
  IRRewriter rewriter(structured);
  auto op = dyn_cast<linalg::GenericOp>(*structured);
  if (!op)
    op = *linalg::generalizeNamedOp(rewriter, structured);

  for (unsigned number : llvm::seq<unsigned>(op.getInputs().size())) {
    AffineMap map = op.getIndexingMapsArray()[number];
    if (followsLoops(map))
      continue;
    TensorBuilder b(op.getLoc(), op.getBody(), op.getBody()->begin());
    SmallVector<Value, 8> position = *affine::expandAffineMap(
        b, b.getLoc(), map, b.loopIndices(op.getNumLoops()));
    replaceByInput(
        op, tensor::ExtractOp::create(b, op.getInputs()[number], position),
        number);
  }
  for (auto read : llvm::to_vector(op.getOps<tensor::ExtractOp>()))
    if (!replaceByInput(op, read, op.getInputs().size()))
      break;
  // The kernel that is left need not compute the indices again.
  for (Operation &inner :
       llvm::make_early_inc_range(llvm::reverse(*op.getBody())))
    if (isOpTriviallyDead(&inner))
      inner.erase();
}
