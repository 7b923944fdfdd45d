//===- Scatter.cpp - General scatter --------------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// Each update gets the row-major number of its target. As in XLA, a window that
// does not lie wholly inside the operand is dropped: its updates go to one more
// element at the end.
//
//===----------------------------------------------------------------------===//

#include "Rules.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace mlir::quant_peft;

namespace {
struct DimensionNumbers {
  SmallVector<int64_t> windowLoops, inserted, batching, indexBatching, started;
  int64_t vectorAxis;

  explicit DimensionNumbers(SourceOp &op) {
    auto read = [&](StringRef field) {
      return op.readField("scatter_dimension_numbers", field);
    };
    windowLoops = read("update_window_dims");
    inserted = read("inserted_window_dims");
    batching = read("input_batching_dims");
    indexBatching = read("scatter_indices_batching_dims");
    started = read("scatter_dims_to_operand_dims");
    SmallVector<int64_t> given = read("index_vector_dim");
    vectorAxis = given.empty() ? 0 : given.front();
  }
};
} // namespace

/// An i64 for each update, or null if `op` is not valid.
static Value findTargets(TensorBuilder &b, SourceOp &op) {
  DimensionNumbers axes(op);
  size_t ofIndices = op->getNumResults(), ofUpdates = ofIndices + 1;
  ArrayRef<int64_t> indices = op.getShape(ofIndices);
  int64_t rank = op.getRank(0), indexRank = std::ssize(indices);
  op.expectAxes({axes.windowLoops}, op.getRank(ofUpdates));
  op.expectAxes({axes.inserted, axes.batching}, rank);
  op.expectAxes({axes.started, axes.batching}, rank);
  op.expectAxes({axes.indexBatching}, indexRank);
  if (!op.expectAxes({axes.indexBatching, axes.vectorAxis}, indexRank + 1))
    return {};

  bool hasVectorAxis = axes.vectorAxis < indexRank;
  SmallVector<int64_t> indexLoops =
      getOtherAxes(op.getRank(ofUpdates), axes.windowLoops);
  SmallVector<int64_t> windowAxes =
      getOtherAxes(rank, axes.inserted, axes.batching);
  if (!op.expect(std::ssize(indexLoops) == indexRank - hasVectorAxis &&
                     windowAxes.size() == axes.windowLoops.size() &&
                     axes.batching.size() == axes.indexBatching.size() &&
                     std::ssize(axes.started) ==
                         (hasVectorAxis ? indices[axes.vectorAxis] : 1) &&
                     getElementTypeOrSelf(op.getOperand(ofIndices)).isInteger(),
                 "integer indices and dimension numbers that fit the ranks"))
    return {};
  for (auto [axis, loop] :
       llvm::zip(getOtherAxes(indexRank, axes.vectorAxis), indexLoops))
    op.expect(mayEqual(indices[axis], op.getShape(ofUpdates)[loop]),
              "updates for each index");

  Shape whole = b.getShape(op.getOperand(0)),
        shape = b.getShape(op.getOperand(ofUpdates));
  auto toTerms = [&](const Shape &extents) {
    return llvm::map_to_vector(
        extents, [&](OpFoldResult extent) { return b.term(extent); });
  };
  SmallVector<Term> data = toTerms(whole), updates = toTerms(shape);
  // The loop, if any, that walks each axis of the operand.
  SmallVector<std::optional<int64_t>> loops(data.size());
  for (auto [axis, loop] : llvm::zip(windowAxes, axes.windowLoops))
    op.require(b, updates[loops[axis].emplace(loop)] <= data[axis],
               "a window that fits in the operand");
  for (auto [axis, indexAxis] : llvm::zip(axes.batching, axes.indexBatching))
    op.require(
        b,
        updates[loops[axis].emplace(
                    indexLoops[indexAxis - (indexAxis > axes.vectorAxis)])]
            .equals(data[axis]),
        "equal batch extents");
  if (!op.isValid())
    return {};

  SmallVector<TensorBuilder::Access> starts;
  for (int64_t component : llvm::seq<int64_t>(std::ssize(axes.started))) {
    auto &place =
        starts.emplace_back(b.along(op.getOperand(ofIndices), indexLoops))
            .indices;
    if (hasVectorAxis)
      place.insert(place.begin() + axes.vectorAxis,
                   b.getAffineConstantExpr(component));
  }
  return b.generate(shape, starts, [&](ArrayRef<Term> start) {
    auto position =
        llvm::map_to_vector(loops, [&](std::optional<int64_t> loop) -> Value {
          return loop ? b.loopIndex(*loop) : b.index(0);
        });
    Term fits = b.constant(b.getI1Type(), 1);
    for (auto [axis, given] : llvm::zip(axes.started, start)) {
      // Keeps the position, if it is unused too, near the operand's extents.
      Term offset =
          toIndex(b, given, op.isUnsigned(ofIndices)).clamp(-1, data[axis]);
      std::optional<int64_t> loop = loops[axis];
      fits = fits & (offset >= 0) &
             (offset <= data[axis] - (loop ? updates[*loop] : b.index(1)));
      position[axis] = offset + position[axis];
    }
    return fits.select(linearize(b, position, whole), b.countElements(whole))
        .to(b.getI64Type());
  });
}

/// The kind of our own op that has exactly the region's effect, if one does.
static std::optional<ScatterKind> matchKind(Block &region, Type element) {
  if (element.isInteger() && element.getIntOrFloatBitWidth() < 8)
    return std::nullopt;
  Value old = region.getArgument(0), update = region.getArgument(1),
        result = region.back().getOperand(0);
  if (result == update)
    return ScatterKind::Replace;
  Operation *op = result.getDefiningOp();
  if (!op || op->getNumOperands() != 2 ||
      !llvm::is_contained(op->getOperands(), old) ||
      !llvm::is_contained(op->getOperands(), update))
    return std::nullopt;
  return llvm::StringSwitch<std::optional<ScatterKind>>(
             op->getName().stripDialect())
      .Case("add", ScatterKind::Add)
      .Case("multiply", ScatterKind::Mul)
      .Default(std::nullopt);
}

/// Applies the updates to one `line` of elements, one after the other.
static Value updateInTurn(TensorBuilder &b, SourceOp &op, Block &body,
                          Value line, Value targets, Value updates) {
  auto update = [&](Term number, ArrayRef<Term> current) {
    Value place = b.extract(targets, Value(number)).to(b.getIndexType());
    Term old = b.extract(current[0], place);
    Values combined = applyBody(
        b, op, body, {old, b.extract(updates, Value(number))}, old.getType());
    return ScalarBuilder::Terms{b.term(
        Value(tensor::InsertOp::create(b, combined[0], current[0], place)))};
  };
  return b.loop(0, b.countElements(b.getShape(targets)), b.term(line), update)
      .front();
}

Value quant_peft::updateLine(TensorBuilder &b, SourceOp &op, Block &body,
                             Value line, Value targets, Value updates) {
  Type element = getElementTypeOrSelf(line);
  Value longer = b.pad(line, b.constant(element, 0), 0, 1);
  std::optional<ScatterKind> kind = matchKind(body, element);
  longer = kind ? b.scatter(*kind, longer, targets, updates)
                : updateInTurn(b, op, body, longer, targets, updates);
  return tensor::ExtractSliceOp::create(b, longer, Shape{b.getIndexAttr(0)},
                                        b.getShape(line),
                                        Shape{b.getIndexAttr(1)});
}

/// A kernel writes one tensor, so for several the updates are sorted by their
/// targets, and each element looks up its own.
static Values updateTogether(TensorBuilder &b, SourceOp &op, Block &body,
                             ArrayRef<Value> lines, Value targets,
                             ArrayRef<Value> updates) {
  Shape shape = b.getShape(targets);
  Term count = b.term(shape.front());
  Value order = findOrder(b, shape, 0, count, [&](ValueRange x, ValueRange y) {
    return b.extract(targets, x) < b.extract(targets, y);
  });
  auto getUpdate = [&](Term rank) -> Value {
    return b.extract(order, Value(rank)).to(b.getIndexType());
  };
  auto findUpdates = [&](Term target) {
    return findFirst(b, b.index(0), count, [&](Term rank) {
      return b.extract(targets, getUpdate(rank)) >= target.to(b.getI64Type());
    });
  };

  auto update = [&](Term rank, ArrayRef<Term> current) {
    SmallVector<Term> arguments(current);
    Value number = getUpdate(rank);
    for (Value tensor : updates)
      arguments.push_back(b.extract(tensor, number));
    return llvm::map_to_vector(
        applyBody(b, op, body, arguments,
                  llvm::map_to_vector(current, std::mem_fn(&Term::getType))),
        [&](Value value) { return b.term(value); });
  };
  return b.reduce(
      1, {}, llvm::map_to_vector(lines, [&](Value x) { return b.whole(x); }),
      [&](ArrayRef<Term> old) {
        Term target = b.loopIndex(0), begin = findUpdates(target);
        return llvm::to_vector_of<Value>(
            b.loop(begin, findUpdates(target + 1), old, update));
      });
}

Values quant_peft::convertScatter(TensorBuilder &b, SourceOp &op) {
  size_t count = op->getNumResults();
  Block *body = op.getBody(2 * count, count);
  if (!op.expect(count && op.getOperands().size() == 2 * count + 1,
                 "indices, and an operand and updates for each result") ||
      !op.expect(body != nullptr, "a region that combines two values"))
    return {};

  Values lines, updates;
  for (size_t i : llvm::seq(count)) {
    size_t ofUpdates = count + 1 + i;
    Type given = getElementTypeOrSelf(op.getOperand(i)),
         element = op.getResultType(i).getElementType();
    auto holdsElement = [&](Value value) {
      return getSignless(getElementTypeOrSelf(value)) == element;
    };
    op.expect(getElementTypeOrSelf(op.getOperand(ofUpdates)) == given &&
                  given.isFloat() == element.isFloat() &&
                  holdsElement(body->getArgument(i)) &&
                  holdsElement(body->getArgument(count + i)) &&
                  holdsElement(body->back().getOperand(i)),
              "updates and a region of the operand's element type");
    if (!op.expect(op.getShape(i) == op.getShape(0) &&
                       op.getShape(ofUpdates) == op.getShape(count + 1),
                   "operands of one shape, and updates of one shape"))
      return {};
    auto toLine = [&](Value tensor) {
      if (given != element)
        tensor = b.map(tensor, [&](ArrayRef<Term> x) {
          return promote(x[0], op.isUnsigned(i), element);
        });
      return b.flatten(tensor);
    };
    lines.push_back(toLine(op.getOperand(i)));
    updates.push_back(toLine(op.getOperand(ofUpdates)));
  }
  Value targets = findTargets(b, op);
  if (!targets)
    return {};

  targets = b.flatten(targets);
  bool hasUpdates = getTensorType(targets).getDimSize(0) != 0;
  if (hasUpdates && count > 1) {
    lines = updateTogether(b, op, *body, lines, targets, updates);
  } else if (hasUpdates) {
    lines[0] = updateLine(b, op, *body, lines[0], targets, updates[0]);
  }
  for (Value &line : lines)
    line = b.reshape(line, b.getShape(op.getOperand(0)));
  return lines;
}
