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

#include "SourceOp.h"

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
  ArrayRef<int64_t> data = op.getShape(0), indices = op.getShape(1),
                    updates = op.getShape(2);
  op.expectAxes({axes.windowLoops}, op.getRank(2));
  op.expectAxes({axes.inserted, axes.batching}, op.getRank(0));
  op.expectAxes({axes.started, axes.batching}, op.getRank(0));
  op.expectAxes({axes.indexBatching}, op.getRank(1));
  if (!op.expectAxes({axes.indexBatching, axes.vectorAxis}, op.getRank(1) + 1))
    return {};
  bool hasVectorAxis = axes.vectorAxis < op.getRank(1);
  SmallVector<int64_t> indexLoops =
      getOtherAxes(op.getRank(2), axes.windowLoops);
  SmallVector<int64_t> windowAxes =
      getOtherAxes(op.getRank(0), axes.inserted, axes.batching);
  if (!op.expect(std::ssize(indexLoops) == op.getRank(1) - hasVectorAxis &&
                     windowAxes.size() == axes.windowLoops.size() &&
                     axes.batching.size() == axes.indexBatching.size() &&
                     std::ssize(axes.started) ==
                         (hasVectorAxis ? indices[axes.vectorAxis] : 1) &&
                     getElementTypeOrSelf(op.getOperand(1)).isInteger(),
                 "integer indices and dimension numbers that fit the ranks"))
    return {};
  for (auto [axis, loop] :
       llvm::zip(getOtherAxes(op.getRank(1), axes.vectorAxis), indexLoops))
    op.expect(indices[axis] == updates[loop], "updates for each index");

  // The loop, if any, that walks each axis of the operand.
  SmallVector<std::optional<int64_t>> loops(data.size());
  for (auto [axis, loop] : llvm::zip(windowAxes, axes.windowLoops))
    op.expect(updates[loops[axis].emplace(loop)] <= data[axis],
              "a window that fits in the operand");
  for (auto [axis, indexAxis] : llvm::zip(axes.batching, axes.indexBatching))
    op.expect(updates[loops[axis].emplace(
                  indexLoops[indexAxis - (indexAxis > axes.vectorAxis)])] ==
                  data[axis],
              "equal batch extents");
  if (!op.isValid())
    return {};

  SmallVector<TensorBuilder::Access> starts;
  for (int64_t component : llvm::seq<int64_t>(std::ssize(axes.started))) {
    auto &place =
        starts.emplace_back(b.along(op.getOperand(1), indexLoops)).indices;
    if (hasVectorAxis)
      place.insert(place.begin() + axes.vectorAxis,
                   b.getAffineConstantExpr(component));
  }
  return b.generate(b.getShape(updates), starts, [&](ArrayRef<Term> start) {
    auto position =
        llvm::map_to_vector(loops, [&](std::optional<int64_t> loop) -> Value {
          return loop ? b.loopIndex(*loop) : b.index(0);
        });
    Term fits = b.constant(b.getI1Type(), 1);
    for (auto [axis, given] : llvm::zip(axes.started, start)) {
      Term offset = (op.isUnsigned(1) && !given.getType().isInteger(64)
                         ? given.zeroExtend(b.getI64Type())
                         : given)
                        .to(b.getIndexType());
      std::optional<int64_t> loop = loops[axis];
      fits = fits & (offset >= 0) &
             (offset <= data[axis] - (loop ? updates[*loop] : 1));
      position[axis] = offset + position[axis];
    }
    return fits.select(b.linearize(position, data),
                       ShapedType::getNumElements(data));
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

SmallVector<Value> quant_peft::convertScatter(TensorBuilder &b, SourceOp &op) {
  if (!op.expectOperands(3) ||
      !op.expect(hasReducer(op, 1), "a region that combines two values"))
    return {};
  Type element = getElementTypeOrSelf(op.getOperand(0));
  Block &region = op->getRegion(0).front();
  auto holdsElement = [&](Type type) {
    return getSignless(getElementTypeOrSelf(type)) == element;
  };
  op.expect(holdsElement(op.getOperand(2).getType()) &&
                llvm::all_of(region.getArgumentTypes(), holdsElement) &&
                holdsElement(region.back().getOperand(0).getType()),
            "updates and a region of the operand's element type");
  Value targets = findTargets(b, op);
  if (!targets)
    return {};
  int64_t size = ShapedType::getNumElements(op.getShape(0)),
          count = ShapedType::getNumElements(op.getShape(2));
  if (count == 0)
    return {op.getOperand(0)};

  Value line = b.pad(b.flatten(op.getOperand(0)), b.constant(element, 0), 0, 1);
  if (std::optional<ScatterKind> kind = matchKind(region, element)) {
    line = b.scatter(*kind, line, targets, op.getOperand(2));
  } else {
    Value places = b.flatten(targets), updates = b.flatten(op.getOperand(2));
    line = b.loop(0, count, b.term(line),
                  [&](Term number,
                      ArrayRef<Term> current) -> ScalarBuilder::Terms {
                    Value place =
                        b.extract(places, Value(number)).to(b.getIndexType());
                    Value combined =
                        applyReducer(b, op, b.extract(current[0], place),
                                     b.extract(updates, Value(number)))
                            .front();
                    return {b.term(Value(tensor::InsertOp::create(
                        b, combined, current[0], place)))};
                  })
               .front();
  }
  auto only = [&](int64_t number) {
    return TensorBuilder::Shape{b.getIndexAttr(number)};
  };
  return {b.reshape(
      tensor::ExtractSliceOp::create(b, line, only(0), only(size), only(1)),
      op.getShape(0))};
}
