//===- TensorBuilder.cpp - Linalg in a few words --------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Builders/TensorBuilder.h"
#include "quant-peft/Dialect/Exec/Exec.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/TypeUtilities.h"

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

TensorBuilder::Shape TensorBuilder::getShape(Value tensor) {
  Shape shape;
  for (auto [axis, extent] :
       llvm::enumerate(getTensorType(tensor).getShape())) {
    if (ShapedType::isStatic(extent))
      shape.push_back(getIndexAttr(extent));
    else
      shape.push_back(
          tensor::DimOp::create(*this, tensor, static_cast<int64_t>(axis))
              .getResult());
  }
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

Value TensorBuilder::reshape(Value tensor, ArrayRef<int64_t> shape) {
  RankedTensorType type = getTensorType(tensor);
  ArrayRef<int64_t> source = type.getShape();
  if (source == shape)
    return tensor;
  if (type.getNumElements() == 0)
    return empty(getShape(shape), type.getElementType());

  // Merge and split the shortest runs of axes that have equal products, which
  // keeps the index arithmetic of a fused reshape small.
  SmallVector<ReassociationIndices> merged, split;
  SmallVector<int64_t> between;
  int64_t from = 0, to = 0;
  for (int64_t done = 1; done < type.getNumElements(); done *= between.back()) {
    merged.emplace_back();
    split.emplace_back();
    int64_t left = 1, right = 1;
    while (left == 1 || left != right) {
      if (left <= right) {
        merged.back().push_back(from);
        left *= source[from++];
      } else {
        split.back().push_back(to);
        right *= shape[to++];
      }
    }
    between.push_back(left);
  }
  if (!between.empty()) {
    llvm::append_range(merged.back(),
                       llvm::seq<int64_t>(from, std::ssize(source)));
    llvm::append_range(split.back(), llvm::seq<int64_t>(to, std::ssize(shape)));
  }
  if (between.size() != source.size())
    tensor = tensor::CollapseShapeOp::create(*this, type.clone(between), tensor,
                                             merged);
  if (between.size() != shape.size())
    tensor =
        tensor::ExpandShapeOp::create(*this, type.clone(shape), tensor, split);
  return tensor;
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

Value TensorBuilder::scatter(ScatterKind kind, Value data, Value positions,
                             Value updates) {
  Value line = flatten(data);
  positions = flatten(positions);
  return reshape(ScatterOp::create(*this, line, positions, flatten(updates),
                                   kind, /*axis=*/0),
                 getTensorType(data).getShape());
}

Term TensorBuilder::linearize(ValueRange indices, ArrayRef<int64_t> shape) {
  Term number = index(0);
  for (auto [position, extent] : llvm::zip(indices, shape))
    number = number * extent + position;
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
