//===- Slicing.cpp - StableHLO that picks or updates parts ----------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "SourceOp.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/StringSwitch.h"

using namespace mlir;
using namespace mlir::quant_peft;

using Values = SmallVector<Value>;

static Values convertSlice(TensorBuilder &b, SourceOp &op) {
  SmallVector<int64_t> starts = op.readList("start_indices"),
                       strides = op.readList("strides");
  SmallVector<int64_t> limits = op.readList("limit_indices"), sizes;
  if (!op.expectOperands(1) ||
      !op.expect(llvm::all_equal({starts.size(), strides.size(), limits.size(),
                                  op.getShape(0).size()}),
                 "one range per axis"))
    return {};
  for (auto [start, limit, stride, extent] :
       llvm::zip(starts, limits, strides, op.getShape(0))) {
    if (!op.expect(0 <= start && start <= limit && limit <= extent &&
                       stride > 0,
                   "ranges within the operand"))
      return {};
    sizes.push_back(llvm::divideCeilSigned(limit - start, stride));
  }
  return {tensor::ExtractSliceOp::create(b, op.getOperand(0),
                                         b.getShape(starts), b.getShape(sizes),
                                         b.getShape(strides))};
}

static Values convertPad(TensorBuilder &b, SourceOp &op) {
  SmallVector<int64_t> low = op.readList("edge_padding_low"),
                       high = op.readList("edge_padding_high");
  SmallVector<int64_t> interior = op.readList("interior_padding");
  if (!op.expectOperands(2))
    return {};
  op.expect(llvm::all_equal({low.size(), high.size(), interior.size(),
                             op.getShape(0).size()}) &&
                op.getRank(1) == 0,
            "a scalar and amounts for each axis");
  SmallVector<int64_t> shape;
  for (auto [extent, before, after, gap] :
       llvm::zip(op.getShape(0), low, high, interior))
    if (op.expect(gap >= 0 &&
                      llvm::all_of(ArrayRef<int64_t>{before, after, gap},
                                   llvm::isInt<32>),
                  "amounts of 32 bits, and no negative interior padding"))
      op.expect(shape.emplace_back(before + extent +
                                   std::max<int64_t>(extent - 1, 0) * gap +
                                   after) >= 0,
                "to remove no more than there is");
  if (!op.isValid())
    return {};
  Term padding = getScalar(b, op.getOperand(1));
  if (llvm::is_contained(op.getShape(0), 0))
    return {b.fill(b.getShape(shape), padding)};
  if (llvm::none_of(interior, std::identity()) &&
      llvm::all_of(llvm::concat<int64_t>(low, high),
                   [](int64_t n) { return n >= 0; }))
    return {b.pad(op.getOperand(0), padding, low, high)};
  return {b.generate(b.getShape(shape), {}, [&](ArrayRef<Term>) {
    Term isGiven = b.constant(b.getI1Type(), 1);
    SmallVector<Value> position;
    for (int64_t axis : llvm::seq(op.getRank(0))) {
      Term offset = b.loopIndex(axis) - low[axis];
      Term nearest =
          (offset / (interior[axis] + 1)).clamp(0, op.getShape(0)[axis] - 1);
      isGiven = isGiven & offset.equals(nearest * (interior[axis] + 1));
      position.push_back(nearest);
    }
    return isGiven.select(b.extract(op.getOperand(0), position), padding);
  })};
}

/// A start index, moved as little as keeps its slice inside the operand.
static Term clampStart(TensorBuilder &b, Term start, bool isUnsigned,
                       int64_t last) {
  if (!isUnsigned)
    return start.to(b.getIndexType()).clamp(0, last);
  return b.term(Value(arith::IndexCastUIOp::create(b, b.getIndexType(), start)))
      .apply<arith::MinUIOp>(last);
}

static bool expectSliceSizes(SourceOp &op, ArrayRef<int64_t> sizes) {
  op.expect(std::ssize(sizes) == op.getRank(0),
            "a slice of the operand's rank");
  for (auto [size, extent] : llvm::zip(sizes, op.getShape(0)))
    op.expect(size >= 0 && size <= extent, "a slice that fits in the operand");
  return op.isValid();
}

/// The offsets of a slice of `sizes`, from the operands after `skipped`.
static std::optional<TensorBuilder::Shape> getOffsets(TensorBuilder &b,
                                                      SourceOp &op,
                                                      size_t skipped,
                                                      ArrayRef<int64_t> sizes) {
  if (!op.expectOperands(skipped + sizes.size()) ||
      !expectSliceSizes(op, sizes))
    return std::nullopt;
  TensorBuilder::Shape offsets;
  for (auto [axis, start] :
       llvm::enumerate(op.getOperands().drop_front(skipped))) {
    if (!op.expect(op.getRank(skipped + axis) == 0 &&
                       getElementTypeOrSelf(start).isInteger(),
                   "integer scalars as start indices"))
      return std::nullopt;
    int64_t last = op.getShape(0)[axis] - sizes[axis];
    offsets.push_back(last == 0
                          ? OpFoldResult(b.getIndexAttr(0))
                          : clampStart(b, getScalar(b, start),
                                       op.isUnsigned(skipped + axis), last));
  }
  return offsets;
}

static Values convertDynamicSlice(TensorBuilder &b, SourceOp &op) {
  SmallVector<int64_t> sizes = op.readList("slice_sizes");
  std::optional<TensorBuilder::Shape> offsets = getOffsets(b, op, 1, sizes);
  if (!offsets)
    return {};
  return {tensor::ExtractSliceOp::create(
      b, op.getOperand(0), *offsets, b.getShape(sizes),
      TensorBuilder::Shape(sizes.size(), b.getIndexAttr(1)))};
}

static Values convertDynamicUpdateSlice(TensorBuilder &b, SourceOp &op) {
  if (!op.expect(op.getOperands().size() >= 2, "an operand and an update"))
    return {};
  ArrayRef<int64_t> sizes = op.getShape(1);
  std::optional<TensorBuilder::Shape> offsets = getOffsets(b, op, 2, sizes);
  if (!offsets)
    return {};
  return {tensor::InsertSliceOp::create(
      b, op.getOperand(1), op.getOperand(0), *offsets, b.getShape(sizes),
      TensorBuilder::Shape(sizes.size(), b.getIndexAttr(1)))};
}

static Values convertGather(TensorBuilder &b, SourceOp &op) {
  auto read = [&](StringRef field) {
    return op.readField("dimension_numbers", field);
  };
  SmallVector<int64_t> offsetAxes = read("offset_dims"),
                       collapsed = read("collapsed_slice_dims");
  SmallVector<int64_t> batching = read("operand_batching_dims"),
                       started = read("start_index_map");
  SmallVector<int64_t> indexBatching = read("start_indices_batching_dims");
  SmallVector<int64_t> vectorAxes = read("index_vector_dim"),
                       sizes = op.readList("slice_sizes");
  if (!op.expectOperands(2) || !expectSliceSizes(op, sizes))
    return {};
  int64_t vectorAxis = vectorAxes.empty() ? 0 : vectorAxes.front();
  ArrayRef<int64_t> shape = op.getResultType().getShape();
  op.expectAxes({offsetAxes}, std::ssize(shape));
  op.expectAxes({collapsed, batching}, op.getRank(0));
  op.expectAxes({started, batching}, op.getRank(0));
  op.expectAxes({indexBatching}, op.getRank(1));
  if (!op.expectAxes({indexBatching, vectorAxis}, op.getRank(1) + 1))
    return {};

  bool hasVectorAxis = vectorAxis < op.getRank(1);
  SmallVector<int64_t> batchLoops = getOtherAxes(std::ssize(shape), offsetAxes);
  SmallVector<int64_t> sliced =
      getOtherAxes(op.getRank(0), collapsed, batching);
  if (!op.expect(std::ssize(batchLoops) == op.getRank(1) - hasVectorAxis &&
                     sliced.size() == offsetAxes.size() &&
                     batching.size() == indexBatching.size() &&
                     std::ssize(started) ==
                         (hasVectorAxis ? op.getShape(1)[vectorAxis] : 1) &&
                     getElementTypeOrSelf(op.getOperand(1)).isInteger(),
                 "integer indices and dimension numbers that fit the ranks"))
    return {};
  // The loop, if any, that walks each axis of the operand.
  SmallVector<std::optional<int64_t>> loops(sizes.size());
  for (auto [axis, loop] : llvm::zip(sliced, offsetAxes)) {
    op.expect(shape[loop] == sizes[axis],
              "a result that has the slice's extents");
    loops[axis] = loop;
  }
  for (auto [axis, indexAxis] : llvm::zip(batching, indexBatching)) {
    int64_t loop = batchLoops[indexAxis - (indexAxis > vectorAxis)];
    op.expect(shape[loop] == op.getShape(0)[axis], "equal batch extents");
    loops[axis] = loop;
  }
  for (int64_t axis : collapsed)
    op.expect(sizes[axis] == 1, "to collapse only slices of extent 1");
  if (!op.isValid())
    return {};

  SmallVector<TensorBuilder::Access> starts;
  for (int64_t component : llvm::seq<int64_t>(std::ssize(started))) {
    auto &indices =
        starts.emplace_back(b.along(op.getOperand(1), batchLoops)).indices;
    if (hasVectorAxis)
      indices.insert(indices.begin() + vectorAxis,
                     b.getAffineConstantExpr(component));
  }
  return {b.generate(b.getShape(shape), starts, [&](ArrayRef<Term> start) {
    SmallVector<Value> position;
    for (std::optional<int64_t> loop : loops)
      position.push_back(loop ? b.loopIndex(*loop) : b.index(0));
    for (auto [axis, index] : llvm::zip(started, start))
      if (int64_t last = op.getShape(0)[axis] - sizes[axis])
        position[axis] =
            clampStart(b, index, op.isUnsigned(1), last) + position[axis];
    return b.extract(op.getOperand(0), position);
  })};
}

TensorRule quant_peft::findSlicingRule(StringRef kind) {
  return llvm::StringSwitch<TensorRule>(kind)
      .Case("dynamic_slice", convertDynamicSlice)
      .Case("dynamic_update_slice", convertDynamicUpdateSlice)
      .Case("gather", convertGather)
      .Case("pad", convertPad)
      .Case("scatter", convertScatter)
      .Case("slice", convertSlice)
      .Default(nullptr);
}
