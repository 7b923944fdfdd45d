//===- Structural.cpp - StableHLO that moves data -------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "SourceOp.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/DialectResourceBlobManager.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/Matchers.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/StringSwitch.h"

using namespace mlir;
using namespace mlir::quant_peft;
using llvm::is_contained;

using Values = SmallVector<Value>;

static bool expectOperands(SourceOp &op, size_t count) {
  return op.expect(op.getOperands().size() == count && op->getNumResults() == 1,
                   Twine(count) + " operands and one result");
}

static SmallVector<int64_t> getOtherAxes(int64_t rank, ArrayRef<int64_t> some,
                                         ArrayRef<int64_t> more = {}) {
  return llvm::filter_to_vector(llvm::seq(rank), [&](int64_t axis) {
    return !is_contained(some, axis) && !is_contained(more, axis);
  });
}

static Value copyElement(ArrayRef<Term> x) { return x[0]; }

/// The element of a rank-0 tensor, as a constant where it is one.
static Term getScalar(TensorBuilder &b, Value tensor) {
  return b.term(b.createOrFold<tensor::ExtractOp>(tensor, ValueRange()));
}

//===----------------------------------------------------------------------===//
// Creating and rearranging
//===----------------------------------------------------------------------===//

static Values convertConstant(TensorBuilder &b, SourceOp &op) {
  if (!expectOperands(op, 0))
    return {};
  RankedTensorType type = op.getResultType();
  auto value = op->getAttrOfType<ElementsAttr>("value");
  if (!op.expect(value && getSignless(value.getType()) == type,
                 "a value of its result's type"))
    return {};
  if (auto dense = dyn_cast<DenseElementsAttr>(value))
    value = dense.bitcast(type.getElementType());
  else if (auto resource = dyn_cast<DenseResourceElementsAttr>(value))
    value = DenseResourceElementsAttr::get(type, resource.getRawHandle());
  return {arith::ConstantOp::create(b, value)};
}

static Values convertIota(TensorBuilder &b, SourceOp &op) {
  int64_t axis = op.readInteger("iota_dimension");
  if (!expectOperands(op, 0) ||
      !op.expectAxes({axis}, op.getResultType().getRank()))
    return {};
  return {b.generate(
      b.getShape(op.getResultType().getShape()), {}, [&](ArrayRef<Term>) {
        return b.loopIndex(axis).to(op.getResultType().getElementType());
      })};
}

static Values convertBroadcast(TensorBuilder &b, SourceOp &op) {
  SmallVector<int64_t> axes = op.readList("broadcast_dimensions");
  if (!expectOperands(op, 1))
    return {};
  ArrayRef<int64_t> shape = op.getResultType().getShape();
  if (!op.expectAxes({axes}, std::ssize(shape)) ||
      !op.expect(std::ssize(axes) == op.getRank(0),
                 "one result axis per operand axis"))
    return {};
  TensorBuilder::Access source = b.along(op.getOperand(0), axes);
  for (auto [index, axis, extent] :
       llvm::zip(source.indices, axes, op.getShape(0)))
    if (extent != shape[axis] &&
        op.expect(extent == 1, "to stretch only axes of extent 1"))
      index = b.getAffineConstantExpr(0);

  SplatElementsAttr splat;
  if (matchPattern(op.getOperand(0), m_Constant(&splat)))
    return {arith::ConstantOp::create(
        b, splat.resizeSplat(splat.getType().clone(shape)))};
  return {b.generate(b.getShape(shape), source, copyElement)};
}

static Values convertReshape(TensorBuilder &b, SourceOp &op) {
  if (!expectOperands(op, 1) ||
      !op.expect(op.getResultType().getNumElements() ==
                     ShapedType::getNumElements(op.getShape(0)),
                 "as many elements in the result as in the operand"))
    return {};
  return {b.reshape(op.getOperand(0), op.getResultType().getShape())};
}

static Values convertTranspose(TensorBuilder &b, SourceOp &op) {
  SmallVector<int64_t> permutation = op.readList("permutation");
  if (!expectOperands(op, 1) || !op.expectAxes({permutation}, op.getRank(0)) ||
      !op.expect(std::ssize(permutation) == op.getRank(0),
                 "a permutation of all axes"))
    return {};
  return {b.transpose(op.getOperand(0), permutation)};
}

static Values convertReverse(TensorBuilder &b, SourceOp &op) {
  SmallVector<int64_t> axes = op.readList("dimensions");
  if (!expectOperands(op, 1) || !op.expectAxes({axes}, op.getRank(0)))
    return {};
  TensorBuilder::Access source = b.whole(op.getOperand(0));
  for (int64_t axis : axes)
    source.indices[axis] = op.getShape(0)[axis] - 1 - source.indices[axis];
  return {b.generate(b.getShape(op.getShape(0)), source, copyElement)};
}

static Values convertConcatenate(TensorBuilder &b, SourceOp &op) {
  int64_t axis = op.readInteger("dimension");
  if (!op.expect(!op.getOperands().empty() && op->getNumResults() == 1,
                 "operands and one result") ||
      !op.expectAxes({axis}, op.getResultType().getRank()))
    return {};
  return {
      tensor::ConcatOp::create(b, op.getResultType(), axis, op.getOperands())};
}

//===----------------------------------------------------------------------===//
// Slicing
//===----------------------------------------------------------------------===//

static Values convertSlice(TensorBuilder &b, SourceOp &op) {
  SmallVector<int64_t> starts = op.readList("start_indices"),
                       strides = op.readList("strides");
  SmallVector<int64_t> limits = op.readList("limit_indices"), sizes;
  if (!expectOperands(op, 1) ||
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
  if (!expectOperands(op, 2))
    return {};
  op.expect(llvm::all_equal({low.size(), high.size(), interior.size(),
                             op.getShape(0).size()}) &&
                op.getRank(1) == 0,
            "a scalar and amounts for each axis");
  op.expect(llvm::none_of(interior, std::identity()) &&
                llvm::all_of(llvm::concat<int64_t>(low, high),
                             [](int64_t n) { return n >= 0; }),
            "edge padding; interior and negative padding are not supported");
  if (!op.isValid())
    return {};
  return {b.pad(op.getOperand(0), getScalar(b, op.getOperand(1)), low, high)};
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
  if (!expectOperands(op, skipped + sizes.size()) ||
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
  if (!expectOperands(op, 2) || !expectSliceSizes(op, sizes))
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

//===----------------------------------------------------------------------===//
// Reducing
//===----------------------------------------------------------------------===//

static Values convertDotGeneral(TensorBuilder &b, SourceOp &op) {
  auto read = [&](StringRef field) {
    return op.readField("dot_dimension_numbers", field);
  };
  SmallVector<int64_t> lhsBatch = read("lhs_batching_dimensions"),
                       rhsBatch = read("rhs_batching_dimensions");
  SmallVector<int64_t> lhsSummed = read("lhs_contracting_dimensions"),
                       rhsSummed = read("rhs_contracting_dimensions");
  if (!expectOperands(op, 2) ||
      !op.expectAxes({lhsBatch, lhsSummed}, op.getRank(0)) ||
      !op.expectAxes({rhsBatch, rhsSummed}, op.getRank(1)) ||
      !op.expect(lhsBatch.size() == rhsBatch.size() &&
                     lhsSummed.size() == rhsSummed.size(),
                 "axes in pairs"))
    return {};

  Contraction contraction;
  contraction.input = llvm::to_vector(llvm::seq<unsigned>(op.getRank(0)));
  contraction.kernel = llvm::to_vector(
      llvm::seq<unsigned>(op.getRank(0), op.getRank(0) + op.getRank(1)));
  for (auto [left, right] :
       llvm::zip(llvm::concat<int64_t>(lhsBatch, lhsSummed),
                 llvm::concat<int64_t>(rhsBatch, rhsSummed))) {
    op.expect(op.getShape(0)[left] == op.getShape(1)[right],
              "paired axes of one extent, found " +
                  Twine(op.getShape(0)[left]) + " and " +
                  Twine(op.getShape(1)[right]));
    contraction.kernel[right] = left;
  }
  llvm::append_range(contraction.output, lhsBatch);
  llvm::append_range(contraction.output,
                     getOtherAxes(op.getRank(0), lhsBatch, lhsSummed));
  llvm::append_range(contraction.output,
                     contraction.getKernelLabels(
                         getOtherAxes(op.getRank(1), rhsBatch, rhsSummed)));

  Type resultType = op.getResultType().getElementType();
  Type sumType = isa<FloatType>(resultType)
                     ? getSumType({resultType, op.getOperand(0).getType(),
                                   op.getOperand(1).getType()})
                     : resultType;
  Values operands(op.getOperands());
  for (auto [index, operand] : llvm::enumerate(operands)) {
    Type type = getElementTypeOrSelf(operand);
    op.expect(isa<FloatType>(sumType) || !isa<FloatType>(type),
              "a float result from floats");
    if (op.isUnsigned(index) && type.getIntOrFloatBitWidth() < 64 &&
        type != sumType)
      operand = b.map(operand, [&](ArrayRef<Term> x) -> Value {
        return arith::ExtUIOp::create(b, b.getI64Type(), x[0]);
      });
  }
  if (!op.isValid())
    return {};
  return {b.convert(b.contract(contraction, operands[0], operands[1], sumType),
                    resultType)};
}

/// Applies a reducer, whose ops are on rank-0 tensors, to scalars.
static Values applyReducer(TensorBuilder &b, SourceOp &parent,
                           ArrayRef<Term> running, ArrayRef<Term> incoming) {
  Block &block = parent->getRegion(0).front();
  IRMapping scalars;
  scalars.map(block.getArguments().take_front(running.size()), running);
  scalars.map(block.getArguments().take_back(incoming.size()), incoming);
  auto lookUp = [&](Value value) {
    if (Value scalar = scalars.lookupOrNull(value))
      return b.term(scalar);
    // Constants may be defined outside the reducer.
    Operation *source = value.getDefiningOp();
    auto splat =
        source ? source->getAttrOfType<SplatElementsAttr>("value") : nullptr;
    if (!parent.expect(splat != nullptr,
                       "a reducer of elementwise ops and constants"))
      return running.front();
    splat = cast<SplatElementsAttr>(
        splat.bitcast(getSignless(splat.getElementType())));
    return b.term(
        Value(arith::ConstantOp::create(b, splat.getSplatValue<TypedAttr>())));
  };
  for (Operation &inner : block.without_terminator()) {
    SourceOp source(&inner, {});
    if (!isElementwise(source.getKind()))
      continue;
    Value result = buildElement(
        b, source, llvm::map_to_vector(inner.getOperands(), lookUp));
    if (!parent.expect(result != nullptr, "a valid reducer"))
      return Values(running.begin(), running.end());
    scalars.map(inner.getResult(0), result);
  }
  return llvm::map_to_vector(
      block.back().getOperands(),
      [&](Value value) -> Value { return lookUp(value); });
}

static Values convertReduce(TensorBuilder &b, SourceOp &op) {
  SmallVector<int64_t> axes = op.readList("dimensions");
  size_t count = op->getNumResults();
  Region *reducer = op->getNumRegions() == 1 ? &op->getRegion(0) : nullptr;
  if (!op.expect(
          count && op.getOperands().size() == 2 * count && reducer &&
              reducer->hasOneBlock() &&
              reducer->getNumArguments() == 2 * count &&
              reducer->front().mightHaveTerminator() &&
              reducer->front().back().getNumOperands() == count,
          "an input, an initial value and two reducer arguments per result") ||
      !op.expectAxes({axes}, op.getRank(0)))
    return {};

  SmallVector<int64_t> kept = getOtherAxes(op.getRank(0), axes);
  auto shape = llvm::map_to_vector(
      kept, [&](int64_t axis) { return op.getShape(0)[axis]; });
  // A plain sum of 16-bit floats runs in f32.
  Block &block = reducer->front();
  bool isSum = block.getOperations().size() == 2 &&
               block.front().getName().stripDialect() == "add";
  SmallVector<TensorBuilder::Access> inputs, inits;
  for (size_t i : llvm::seq(count)) {
    if (!op.expect(op.getShape(i) == op.getShape(0) &&
                       op.getRank(count + i) == 0,
                   "inputs of one shape and scalar initial values"))
      return {};
    Term init = getScalar(b, op.getOperand(count + i));
    if (isSum && init.isFloat())
      init = init.to(getSumType(init.getType()));
    inputs.push_back(b.whole(op.getOperand(i)));
    inits.push_back(b.along(b.fill(b.getShape(shape), init), kept));
  }
  Values results =
      b.reduce(op.getRank(0), inputs, inits, [&](ArrayRef<Term> x) {
        SmallVector<Term> incoming;
        for (size_t i : llvm::seq(count))
          incoming.push_back(x[i].to(x[count + i].getType()));
        return applyReducer(b, op, x.take_back(count), incoming);
      });
  for (auto [i, result] : llvm::enumerate(results))
    result = b.convert(result, op.getResultType(i).getElementType());
  return results;
}

TensorRule quant_peft::findStructuralRule(StringRef kind) {
  return llvm::StringSwitch<TensorRule>(kind)
      .Case("broadcast_in_dim", convertBroadcast)
      .Case("concatenate", convertConcatenate)
      .Case("constant", convertConstant)
      .Case("dot_general", convertDotGeneral)
      .Case("dynamic_slice", convertDynamicSlice)
      .Case("dynamic_update_slice", convertDynamicUpdateSlice)
      .Case("gather", convertGather)
      .Case("iota", convertIota)
      .Case(
          "optimization_barrier",
          +[](TensorBuilder &, SourceOp &op) {
            return Values(op.getOperands());
          })
      .Case("pad", convertPad)
      .Case("reduce", convertReduce)
      .Case("reshape", convertReshape)
      .Case("reverse", convertReverse)
      .Case("slice", convertSlice)
      .Case("transpose", convertTranspose)
      .Default(nullptr);
}
