//===- TensorBuilder.cpp - Linalg in a few words --------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Codegen/Builders/TensorBuilder.h"
#include "quant-peft/Codegen/Builders/ExtentProduct.h"
#include "quant-peft/Dialect/Exec/Exec.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::quant_peft;

Type quant_peft::getSumType(TypeRange types) {
  for (Type type : types)
    if (getElementTypeOrSelf(type).isF64())
      return getElementTypeOrSelf(type);
  return Float32Type::get(types.front().getContext());
}

TensorBuilder::Access TensorBuilder::along(Value tensor,
                                           ArrayRef<int64_t> loops) {
  Access access{tensor, {}};
  for (int64_t loop : loops)
    access.indices.push_back(getAffineDimExpr(loop));
  return access;
}

TensorBuilder::Access TensorBuilder::whole(Value tensor) {
  return along(tensor,
               llvm::to_vector(llvm::seq(getTensorType(tensor).getRank())));
}

TensorBuilder::Access TensorBuilder::broadcasting(Value tensor) {
  Access access = whole(tensor);
  for (auto [index, extent] :
       llvm::zip(access.indices, getTensorType(tensor).getShape()))
    if (extent == 1)
      index = getAffineConstantExpr(0);
  return access;
}

TensorBuilder::Access TensorBuilder::trailing(Value value, int64_t numLoops) {
  if (!isa<RankedTensorType>(value.getType()))
    return {value, {}};
  Access access = broadcasting(value);
  unsigned rank = access.indices.size();
  for (AffineExpr &index : access.indices)
    index = index.shiftDims(rank, numLoops - rank);
  return access;
}

TensorBuilder::Access TensorBuilder::selecting(Value tensor,
                                               ArrayRef<int64_t> last) {
  Access access = whole(tensor);
  access.indices.pop_back_n(last.size());
  for (int64_t position : last)
    access.indices.push_back(getAffineConstantExpr(position));
  return access;
}

/// An extent, from as near its origin as the producers of `tensor` show at a
/// glance. So extents that are equal mostly look alike.
static Term findExtent(TensorBuilder &b, Value tensor, int64_t axis) {
  RankedTensorType type = getTensorType(tensor);
  if (!type.isDynamicDim(axis))
    return b.index(type.getDimSize(axis));
  auto measure = [&] {
    return b.term(tensor::DimOp::create(b, tensor, axis).getResult());
  };
  if (!tensor.getDefiningOp())
    return measure();
  unsigned number = type.getDynamicDimIndex(axis);
  return TypeSwitch<Operation *, Term>(tensor.getDefiningOp())
      .Case([&](linalg::LinalgOp op) {
        return findExtent(b, op.getTiedOpOperand(cast<OpResult>(tensor))->get(),
                          axis);
      })
      .Case([&](tensor::EmptyOp op) {
        return b.term(op.getDynamicSizes()[number]);
      })
      .Case([&](tensor::ExtractSliceOp op) {
        return b.term(op.getSizes()[number]);
      })
      .Case([&](tensor::ExpandShapeOp op) {
        return b.term(op.getMixedOutputShape()[axis]);
      })
      .Case([&](tensor::CollapseShapeOp op) {
        Term product = b.index(1);
        SmallVector<ReassociationIndices> groups = op.getReassociationIndices();
        for (int64_t merged : groups[axis])
          product = product * findExtent(b, op.getSrc(), merged);
        return product;
      })
      .Case([&](tensor::ConcatOp op) {
        return std::cmp_equal(axis, op.getDim())
                   ? measure()
                   : findExtent(b, op.getOperand(0), axis);
      })
      .Case([&](RecurrenceOp op) {
        return findExtent(
            b, tensor == op.getLast() ? op.getState() : op.getValue(), axis);
      })
      .Case([&](LayerOpInterface op) {
        if (op.getExperts())
          return findExtent(b, op.getExperts(), axis);
        Contraction labels = op.getContraction();
        int64_t own =
            Contraction::findAxes(labels.output[axis], labels.input).front();
        return own < std::ssize(labels.input)
                   ? findExtent(b, op.getInput(), own)
                   : measure();
      })
      .Case<AttentionOp, DropoutOp>(
          [&](Operation *op) { return findExtent(b, op->getOperand(0), axis); })
      .Default([&](Operation *) { return measure(); });
}

TensorBuilder::Shape TensorBuilder::getShape(Value tensor) {
  Shape shape;
  for (int64_t extent : getTensorType(tensor).getShape())
    shape.push_back(ShapedType::isStatic(extent)
                        ? OpFoldResult(getIndexAttr(extent))
                        : Value(findExtent(*this, tensor, std::ssize(shape))));
  return shape;
}

TensorBuilder::Shape TensorBuilder::getShape(ArrayRef<int64_t> extents) {
  return getAsIndexOpFoldResult(getContext(), extents);
}

Term TensorBuilder::countElements(ArrayRef<OpFoldResult> shape) {
  Term count = index(1);
  for (OpFoldResult extent : shape)
    count = count * term(extent);
  return count;
}

OpFoldResult TensorBuilder::toExtent(Term extent, bool isStatic) {
  return isStatic ? getAsOpFoldResult(extent) : OpFoldResult(Value(extent));
}

Term TensorBuilder::loopIndex(int64_t loop) {
  return term(linalg::IndexOp::create(*this, loop).getResult());
}

SmallVector<Value> TensorBuilder::loopIndices(size_t count) {
  return llvm::map_to_vector(
      llvm::seq(static_cast<int64_t>(count)),
      [&](int64_t loop) -> Value { return loopIndex(loop); });
}

Term TensorBuilder::extract(Value tensor, ValueRange indices) {
  return term(Value(tensor::ExtractOp::create(*this, tensor, indices)));
}

Value TensorBuilder::empty(ArrayRef<OpFoldResult> shape, Type elementType) {
  return tensor::EmptyOp::create(*this, shape, elementType);
}

Value TensorBuilder::fill(ArrayRef<OpFoldResult> shape, Value scalar) {
  return linalg::FillOp::create(*this, scalar, empty(shape, scalar.getType()))
      .getResult(0);
}

std::unique_ptr<Block> TensorBuilder::buildBody(ArrayRef<Access> operands,
                                                MultiBody body) {
  auto block = std::make_unique<Block>();
  SmallVector<Term> elements;
  for (const Access &operand : operands)
    elements.push_back(term(Value(
        block->addArgument(getElementTypeOrSelf(operand.tensor), getLoc()))));
  InsertionGuard guard(*this);
  setInsertionPointToStart(block.get());
  linalg::YieldOp::create(*this, body(elements));
  return block;
}

ValueRange TensorBuilder::createGeneric(int64_t numLoops,
                                        ArrayRef<Access> inputs,
                                        ArrayRef<Access> inits,
                                        std::unique_ptr<Block> body) {
  SmallVector<Value> operands;
  SmallVector<AffineMap> maps;
  for (const Access &access : llvm::concat<const Access>(inputs, inits)) {
    operands.push_back(access.tensor);
    maps.push_back(AffineMap::get(numLoops, 0, access.indices, getContext()));
  }
  SmallVector<utils::IteratorType> iterators;
  for (int64_t loop : llvm::seq(numLoops))
    iterators.push_back(maps.back().isFunctionOfDim(loop)
                            ? utils::IteratorType::parallel
                            : utils::IteratorType::reduction);
  ValueRange outputs = ValueRange(operands).take_back(inits.size());
  auto generic = linalg::GenericOp::create(
      *this, outputs.getTypes(), ValueRange(operands).take_front(inputs.size()),
      outputs, maps, iterators);
  generic.getRegion().push_back(body.release());
  return generic.getResults();
}

Value TensorBuilder::generate(ArrayRef<OpFoldResult> shape,
                              ArrayRef<Access> inputs, Body body) {
  std::unique_ptr<Block> block =
      buildBody(inputs, [&](ArrayRef<Term> elements) -> SmallVector<Value> {
        return {body(elements)};
      });
  Type elementType = block->back().getOperand(0).getType();
  block->addArgument(elementType, getLoc());
  return createGeneric(std::ssize(shape), inputs,
                       whole(empty(shape, elementType)), std::move(block))
      .front();
}

Value TensorBuilder::map(ValueRange inputs, Body body) {
  return generate(
      getShape(inputs.front()),
      llvm::map_to_vector(inputs, [&](Value input) { return whole(input); }),
      body);
}

ValueRange TensorBuilder::reduce(int64_t numLoops, ArrayRef<Access> inputs,
                                 ArrayRef<Access> inits, MultiBody body) {
  SmallVector<Access> operands(inputs);
  llvm::append_range(operands, inits);
  return createGeneric(numLoops, inputs, inits, buildBody(operands, body));
}

Value TensorBuilder::convert(Value tensor, Type elementType) {
  if (getElementTypeOrSelf(tensor) == elementType)
    return tensor;
  return map(tensor, [&](ArrayRef<Term> x) { return x[0].to(elementType); });
}

Value TensorBuilder::transpose(Value tensor, ArrayRef<int64_t> permutation) {
  if (isIdentityPermutation(permutation))
    return tensor;
  return generate(applyPermutation(getShape(tensor), permutation),
                  along(tensor, invertPermutationVector(permutation)),
                  [](ArrayRef<Term> x) { return x[0]; });
}

namespace {
/// One side of a reshape, whose axes are cut into runs.
struct Runs {
  ArrayRef<OpFoldResult> extents;
  SmallVector<ReassociationIndices> groups = {};
  ExtentProduct product = {};
  int64_t next = 0;

  ArrayRef<OpFoldResult> getRest() const { return extents.drop_front(next); }
  bool hasOnlyOnesLeft() const {
    return llvm::all_of(getRest(), [](OpFoldResult extent) {
      return isa<Attribute>(extent) && isOneInteger(extent);
    });
  }
  void start() {
    groups.emplace_back();
    product = {};
  }
  void extend() {
    product *= extents[next];
    groups.back().push_back(next++);
  }
  void extendToEnd() {
    while (!groups.empty() && !getRest().empty())
      extend();
  }
  /// With an axis for each run.
  SmallVector<int64_t> getMergedShape() const {
    SmallVector<int64_t> whole = decomposeMixedValues(extents).first;
    return llvm::map_to_vector(groups, [&](const ReassociationIndices &group) {
      auto run = ArrayRef(whole).slice(group.front(), group.size());
      return ShapedType::isDynamicShape(run) ? ShapedType::kDynamic
                                             : ShapedType::getNumElements(run);
    });
  }
};
} // namespace

/// Finds the shortest runs that have equal products, which keeps the index
/// arithmetic of a fused reshape small. The last ones are taken to be equal.
static void matchRuns(Runs &from, Runs &to) {
  while (!from.hasOnlyOnesLeft() && !to.hasOnlyOnesLeft()) {
    from.start();
    to.start();
    do {
      bool extendsSource = to.getRest().empty() ||
                           from.product == ExtentProduct() ||
                           from.product.fallsShortOf(to.product);
      if (to.groups.back().empty() && !from.groups.back().empty())
        extendsSource = false;
      (extendsSource && !from.getRest().empty() ? from : to).extend();
    } while ((from.product == ExtentProduct() || from.product != to.product) &&
             !(from.getRest().empty() && to.getRest().empty()));
  }
  from.extendToEnd();
  to.extendToEnd();
}

Value TensorBuilder::reshape(Value tensor, ArrayRef<OpFoldResult> shape) {
  RankedTensorType type = getTensorType(tensor),
                   result = type.clone(decomposeMixedValues(shape).first);
  if (type == result && type.getNumDynamicDims() < 2)
    return tensor;
  if (llvm::is_contained(type.getShape(), 0) ||
      llvm::is_contained(result.getShape(), 0))
    return empty(shape, type.getElementType());

  Shape source = getShape(tensor);
  Runs from{source}, to{shape};
  matchRuns(from, to);
  // Without runs there is one element, whatever the types know.
  auto withOnes = [&](size_t rank) {
    return type.clone(SmallVector<int64_t>(rank, 1));
  };
  if (from.groups.empty())
    tensor = castTo(tensor, withOnes(source.size()));
  if (from.groups.size() != source.size())
    tensor = tensor::CollapseShapeOp::create(
        *this, type.clone(from.getMergedShape()), tensor, from.groups);
  tensor = castTo(tensor, type.clone(to.getMergedShape()));
  if (to.groups.size() == shape.size())
    return tensor;
  if (to.groups.empty())
    return castTo(tensor::ExpandShapeOp::create(*this, withOnes(shape.size()),
                                                tensor, to.groups),
                  result);
  return tensor::ExpandShapeOp::create(*this, result, tensor, to.groups, shape);
}

Value TensorBuilder::reshape(Value tensor, ArrayRef<int64_t> shape) {
  if (getTensorType(tensor).getShape() == shape)
    return tensor;
  return reshape(
      tensor, getMixedValues(
                  shape, decomposeMixedValues(getShape(tensor)).second, *this));
}

Value TensorBuilder::castTo(Value tensor, Type type) {
  return tensor.getType() == type ? tensor
                                  : tensor::CastOp::create(*this, type, tensor);
}

Value TensorBuilder::flatten(Value tensor) {
  return getTensorType(tensor).getRank() ? mergeAxes(tensor, 0)
                                         : reshape(tensor, {1});
}

Value TensorBuilder::mergeAxes(Value tensor, int64_t first) {
  int64_t rank = getTensorType(tensor).getRank();
  if (first + 1 == rank)
    return tensor;
  SmallVector<ReassociationIndices> groups;
  for (int64_t axis : llvm::seq(first))
    groups.push_back({axis});
  groups.push_back(llvm::to_vector<2>(llvm::seq(first, rank)));
  return tensor::CollapseShapeOp::create(*this, tensor, groups);
}

Value TensorBuilder::splitLastAxis(Value tensor,
                                   ArrayRef<OpFoldResult> extents) {
  if (extents.size() == 1)
    return tensor;
  Shape shape = getShape(tensor);
  shape.pop_back();
  SmallVector<ReassociationIndices> groups;
  for (int64_t axis : llvm::seq<int64_t>(std::ssize(shape)))
    groups.push_back({axis});
  groups.push_back(llvm::to_vector<2>(llvm::seq<int64_t>(
      std::ssize(shape), std::ssize(shape) + std::ssize(extents))));
  llvm::append_range(shape, extents);
  return tensor::ExpandShapeOp::create(
      *this, getTensorType(tensor).clone(decomposeMixedValues(shape).first),
      tensor, groups, shape);
}

Value TensorBuilder::slice(Value tensor, int64_t axis, Term first,
                           OpFoldResult count) {
  Shape sizes = getShape(tensor), offsets(sizes.size(), getIndexAttr(0)),
        strides(sizes.size(), getIndexAttr(1));
  axis += axis < 0 ? std::ssize(sizes) : 0;
  offsets[axis] = getAsOpFoldResult(first);
  sizes[axis] = count;
  return tensor::ExtractSliceOp::create(*this, tensor, offsets, sizes, strides);
}

Value TensorBuilder::pad(Value tensor, Value scalar, ArrayRef<int64_t> low,
                         ArrayRef<int64_t> high) {
  for (int64_t axis : llvm::seq(getTensorType(tensor).getRank())) {
    SmallVector<Value> parts;
    auto addBorder = [&](int64_t extent) {
      Shape shape = getShape(tensor);
      shape[axis] = getIndexAttr(extent);
      if (extent > 0)
        parts.push_back(fill(shape, scalar));
    };
    addBorder(low[axis]);
    parts.push_back(tensor);
    addBorder(high[axis]);
    if (parts.size() > 1)
      tensor = tensor::ConcatOp::create(*this, axis, parts);
  }
  return tensor;
}

Value TensorBuilder::barrier(Value tensor) {
  Value copy = map(tensor, [](ArrayRef<Term> x) { return x[0]; });
  copy.getDefiningOp()->setDiscardableAttr(barrierAttrName, getUnitAttr());
  return copy;
}

Value TensorBuilder::lookUp(Value table, Value ids) {
  Shape shape = getShape(ids), rows = getShape(table);
  int64_t firstFeature = std::ssize(shape);
  shape.append(rows.begin() + 1, rows.end());
  return generate(shape, whole(ids), [&](ArrayRef<Term> id) {
    SmallVector<Value> position = {
        id[0].to(getIndexType()).clamp(0, term(rows.front()) - 1)};
    for (int64_t loop : llvm::seq<int64_t>(firstFeature, std::ssize(shape)))
      position.push_back(loopIndex(loop));
    return extract(table, position);
  });
}

Value TensorBuilder::scatter(ScatterKind kind, Value data, Value positions,
                             Value updates) {
  Value line = flatten(data);
  positions = flatten(positions);
  return reshape(ScatterOp::create(*this, line, positions, flatten(updates),
                                   kind, /*axis=*/0),
                 getShape(data));
}

Term TensorBuilder::linearize(ValueRange indices,
                              ArrayRef<OpFoldResult> shape) {
  Term number = index(0);
  for (auto [position, extent] : llvm::zip(indices, shape))
    number = number * term(extent) + position;
  return number.to(getI64Type());
}

Value TensorBuilder::contract(const Contraction &contraction, Value input,
                              Value kernel, Type sumType) {
  Contraction::Labels loops = contraction.output;
  llvm::append_range(
      loops, contraction.getKernelLabels(contraction.getContractedAxes()));
  SmallVector<Access> operands = {
      along(input, Contraction::findAxes(contraction.input, loops)),
      along(kernel, Contraction::findAxes(contraction.kernel, loops))};
  Shape shape(loops.size());
  for (const Access &operand : operands)
    for (auto [index, extent] :
         llvm::zip(operand.indices, getShape(operand.tensor))) {
      OpFoldResult &known = shape[cast<AffineDimExpr>(index).getPosition()];
      if (!known || isa<Attribute>(extent))
        known = extent;
    }
  shape.resize(contraction.output.size());
  return reduce(std::ssize(loops), operands,
                whole(fill(shape, constant(sumType, 0))),
                [&](ArrayRef<Term> x) -> SmallVector<Value> {
                  Term left = x[0].to(sumType), right = x[1].to(sumType);
                  return {sumType.isInteger(1) ? x[2] | (left & right)
                                               : x[2] + left * right};
                })
      .front();
}

Value TensorBuilder::repeatForKernel(Contraction &contraction, Value input,
                                     Value kernel) {
  SmallVector<int64_t> axes = contraction.getUnpairedAxes();
  if (axes.empty())
    return input;
  Shape shape = getShape(input), extents = getShape(kernel);
  for (int64_t axis : axes) {
    shape.push_back(extents[axis]);
    contraction.input.push_back(contraction.kernel[axis]);
  }
  return generate(shape, whole(input), [](ArrayRef<Term> x) { return x[0]; });
}

Value TensorBuilder::addBias(Value sum, ArrayRef<unsigned> labels, Value bias,
                             ArrayRef<unsigned> biasLabels, Type elementType) {
  if (!bias)
    return convert(sum, elementType);
  return generate(
      getShape(sum),
      {whole(sum), along(bias, Contraction::findAxes(biasLabels, labels))},
      [&](ArrayRef<Term> x) {
        return (x[0] + x[1].to(x[0].getType())).to(elementType);
      });
}

/// Halves the range, so that many cases nest only a little.
SmallVector<Value>
TensorBuilder::branchOn(Term number, int64_t count, TypeRange results,
                        function_ref<SmallVector<Value>(int64_t)> body) {
  if (std::optional<int64_t> known = number.getConstant(); known || count == 1)
    return body(std::clamp<int64_t>(known.value_or(0), 0, count - 1));
  int64_t half = count / 2;
  auto branch = scf::IfOp::create(*this, results, number < half,
                                  /*addThenBlock=*/true, /*addElseBlock=*/true);
  InsertionGuard guard(*this);
  setInsertionPointToStart(branch.thenBlock());
  scf::YieldOp::create(*this, branchOn(number, half, results, body));
  setInsertionPointToStart(branch.elseBlock());
  scf::YieldOp::create(
      *this, branchOn(number - half, count - half, results,
                      [&](int64_t rest) { return body(half + rest); }));
  return branch.getResults();
}

SmallVector<Type> TensorBuilder::buildScalarRegion(Region &region,
                                                   TypeRange arguments,
                                                   MultiBody body) {
  InsertionGuard guard(*this);
  Block *block = createBlock(&region);
  SmallVector<Term> terms;
  for (Type type : arguments)
    terms.push_back(term(Value(block->addArgument(type, getLoc()))));
  return llvm::to_vector(
      exec::YieldOp::create(*this, body(terms)).getOperandTypes());
}
