//===- Experts.cpp - Finds layers that pick their kernels -----------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Experts.h"

#include "quant-peft/Analysis/LinalgMatchers.h"
#include "quant-peft/Analysis/Names.h"
#include "quant-peft/Analysis/WeightPath.h"
#include "quant-peft/Codegen/Builders/TensorBuilder.h"
#include "quant-peft/Transforms/Training/Tape.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;
using namespace mlir::quant_peft;

namespace {
/// `stack[experts]`, transposed by `order`.
struct Picked {
  Value stack, experts;
  SmallVector<int64_t> order;

  int64_t getIdRank() const { return getTensorType(experts).getRank(); }
  static Picked create(Value stack, Value experts) {
    int64_t rank =
        getTensorType(stack).getRank() - 1 + getTensorType(experts).getRank();
    return {stack, experts, llvm::to_vector(llvm::seq(rank))};
  }
  static std::optional<Picked> match(TensorBuilder &b, Value tensor);
  std::optional<Picked> reshapeLike(TensorBuilder &b, Value tensor) const;
};
} // namespace

static bool isStack(Value tensor) {
  RankedTensorType type = getTensorType(tensor);
  return type.getRank() >= 3 && type.getElementType().isFloat() &&
         WeightPath::trace(tensor) && type.getNumElements() > 0;
}

/// JAX writes `stack[i]` for a single `i` as a slice.
static bool picksOne(tensor::ExtractSliceOp slice) {
  return isStack(slice.getSource()) && slice->getNumOperands() == 2 &&
         slice.isDynamicOffset(0) && slice.hasUnitStride() &&
         slice.getStaticSizes().front() == 1 &&
         slice.getStaticSizes().drop_front() ==
             slice.getSourceType().getShape().drop_front();
}

/// Nothing if an axis of `tensor` would span both several rows and a matrix.
std::optional<Picked> Picked::reshapeLike(TensorBuilder &b,
                                          Value tensor) const {
  RankedTensorType type = getTensorType(stack);
  ArrayRef<int64_t> shape = getTensorType(tensor).getShape();
  size_t inner = 0;
  for (int64_t size = 1, wanted = type.getNumElements() / type.getDimSize(0);
       size != wanted;) {
    if (inner == shape.size() || shape.end()[-1 - inner] <= 0)
      return std::nullopt;
    size *= shape.end()[-1 - inner++];
  }
  ArrayRef<int64_t> ofRows = ArrayRef(order).take_front(getIdRank());
  if (!isPermutationVector(ofRows))
    return std::nullopt;
  SmallVector<int64_t> axes = {0}, extents = {type.getDimSize(0)};
  for (int64_t axis : ArrayRef(order).drop_front(getIdRank()))
    axes.push_back(axis - getIdRank() + 1);
  llvm::append_range(extents, shape.take_back(inner));
  return create(b.reshape(b.transpose(stack, axes), extents),
                b.reshape(b.transpose(experts, ofRows),
                          ArrayRef(b.getShape(tensor)).drop_back(inner)));
}

std::optional<Picked> Picked::match(TensorBuilder &b, Value tensor) {
  if (auto lookup = tensor.getDefiningOp<EmbedOp>();
      lookup && isStack(lookup.getTable()))
    return create(lookup.getTable(), lookup.getIds());
  if (auto slice = tensor.getDefiningOp<tensor::ExtractSliceOp>();
      slice && picksOne(slice))
    return create(slice.getSource(), b.fill({}, slice.getDynamicOffset(0)))
        .reshapeLike(b, tensor);

  auto transposed = matchTranspose(tensor);
  Value converted = matchUnary<arith::ExtFOp, arith::TruncFOp>(tensor);
  Operation *op = tensor.getDefiningOp();
  Value source = transposed  ? transposed->first
                 : converted ? converted
                 : isa_and_present<tensor::CastOp, tensor::CollapseShapeOp,
                                   tensor::ExpandShapeOp, tensor::ReshapeOp>(op)
                     ? op->getOperand(0)
                     : Value();
  std::optional<Picked> picked = source ? match(b, source) : std::nullopt;
  if (!picked)
    return std::nullopt;
  if (transposed)
    applyPermutationToVector(picked->order, transposed->second);
  else if (converted)
    picked->stack = b.convert(picked->stack, getElementTypeOrSelf(tensor));
  else
    return picked->reshapeLike(b, tensor);
  return picked;
}

/// One module may hold several stacks, which their own names then tell apart.
static StringAttr findPath(Operation *op, Value stack) {
  std::string path = getModulePath(op->getLoc());
  if (path.empty())
    return {};
  StringRef name =
      WeightPath::trace(stack).value_or(WeightPath{stack, {}, {}}).getName();
  name.consume_back("/value");
  name = name.substr(name.find_last_of("/.") + 1);
  StringRef module = StringRef(path).rsplit('/').second;
  if (!llvm::is_contained(
          ArrayRef<StringRef>{"", "kernel", "w", "weight", module}, name))
    path += "/" + name.str();
  return StringAttr::get(op->getContext(), path);
}

/// Null if the contraction has an axis that is summed without a partner.
static Value buildExperts(TensorBuilder &b, Operation *op,
                          const MatchedContraction &matched,
                          const Picked &picked) {
  const Contraction &contraction = matched.contraction;
  auto inInput = [&](unsigned label) {
    return llvm::is_contained(contraction.input, label);
  };
  auto inOutput = [&](unsigned label) {
    return llvm::is_contained(contraction.output, label);
  };
  SmallVector<unsigned> labels = applyPermutation(
      ArrayRef(contraction.kernel), invertPermutationVector(picked.order));
  ArrayRef<unsigned> ofIds = ArrayRef(labels).take_front(picked.getIdRank()),
                     ofStack = ArrayRef(labels).drop_front(ofIds.size());
  Contraction::Labels batches, depth, features;
  for (unsigned label : ofStack)
    (!inInput(label)   ? features
     : inOutput(label) ? batches
                       : depth)
        .push_back(label);
  if (depth.empty() || features.empty())
    return {};

  DenseMap<unsigned, OpFoldResult> extents;
  for (auto [tensor, own] : {std::pair(matched.input, contraction.input),
                             std::pair(matched.kernel, contraction.kernel)})
    for (auto [label, extent] : llvm::zip(own, b.getShape(tensor)))
      if (!extents.contains(label) || isa<Attribute>(extent))
        extents[label] = extent;
  auto getShape = [&](ArrayRef<unsigned> group) {
    return llvm::map_to_vector(group,
                               [&](unsigned label) { return extents[label]; });
  };
  auto count = [&](ArrayRef<unsigned> group) {
    return b.countElements(getShape(group)).getConstant().value_or(0);
  };

  // Each index of a batch axis counts as an expert of its own.
  bool transposed = Contraction::findAxes(features.front(), ofStack) <
                    Contraction::findAxes(depth.front(), ofStack);
  ArrayRef<unsigned> first = transposed ? features : depth,
                     second = transposed ? depth : features;
  SmallVector<int64_t> axes = {0};
  for (ArrayRef<unsigned> group : {ArrayRef(batches), first, second})
    for (int64_t axis : Contraction::findAxes(group, ofStack))
      axes.push_back(axis + 1);
  int64_t height = getTensorType(picked.stack).getDimSize(0);
  Value kernel =
      b.reshape(b.transpose(picked.stack, axes),
                {height * count(batches), count(first), count(second)});

  Contraction::Labels rows = llvm::filter_to_vector(
                          contraction.input,
                          [&](unsigned label) {
                            return !llvm::is_contained(depth, label);
                          }),
                      inputLabels = rows;
  inputLabels.append(depth);
  // Without their axes of extent 1, the layers of a mixture share their
  // experts.
  auto isUnit = [&](unsigned label) { return isOneInteger(extents[label]); };
  Contraction::Labels all = rows;
  all.append(llvm::filter_to_vector(ofIds, std::not_fn(inInput)));
  llvm::erase_if(rows, isUnit);
  TensorBuilder::Shape inputShape = getShape(rows);
  inputShape.push_back(b.getIndexAttr(count(depth)));
  Value input = b.reshape(
      b.transpose(matched.input,
                  Contraction::findAxes(inputLabels, contraction.input)),
      inputShape);
  rows = llvm::filter_to_vector(all, std::not_fn(isUnit));
  Contraction::Labels varying =
      llvm::filter_to_vector(ofIds, std::not_fn(isUnit));
  llvm::erase_if(batches, isUnit);
  Value experts =
      b.generate(getShape(rows),
                 b.along(b.reshape(picked.experts, getShape(varying)),
                         Contraction::findAxes(varying, rows)),
                 [&](ArrayRef<Term> x) {
                   // A lookup takes the nearest row.
                   Term number = x[0].to(b.getIndexType()).clamp(0, height - 1);
                   for (int64_t loop : Contraction::findAxes(batches, rows))
                     number = number * count(rows[loop]) + b.loopIndex(loop);
                   return number.to(b.getI32Type());
                 });

  SmallVector<int64_t> shape(getTensorType(experts).getShape());
  shape.push_back(count(features));
  Type element = getElementTypeOrSelf(op->getResult(0));
  bool sumsExperts = !llvm::all_of(rows, inOutput);
  Value result = ExpertsOp::create(
      b,
      RankedTensorType::get(shape, sumsExperts ? getSumType(element) : element),
      input, kernel, experts, transposed, findPath(op, picked.stack));
  rows = all;
  rows.append(features);
  result = b.reshape(result, getShape(rows));
  SmallVector<int64_t> kept = Contraction::findAxes(contraction.output, rows);
  return rows.size() == kept.size()
             ? b.transpose(result, kept)
             : b.convert(sumOverOthers(b, result, kept), element);
}

static void raise(linalg::LinalgOp op, DenseSet<int64_t> &heights) {
  std::optional<MatchedContraction> matched = matchContraction(op);
  if (!matched || op->hasAttr(depthwiseAttrName))
    return;
  TensorBuilder b(op.getLoc(), op);
  std::optional<Picked> picked = Picked::match(b, matched->kernel);
  if (!picked) {
    matched->swapOperands();
    picked = Picked::match(b, matched->kernel);
  }
  Value result = picked ? buildExperts(b, op, *matched, *picked) : Value();
  if (!result)
    return;
  result = b.castTo(result, op->getResult(0).getType());
  if (matched->init)
    result = b.map({matched->init, result},
                   [](ArrayRef<Term> x) { return x[0] + x[1]; });
  op->getResult(0).replaceAllUsesWith(result);
  heights.insert(getTensorType(picked->stack).getDimSize(0));
}

void quant_peft::raiseExperts(ModuleOp module) {
  DenseSet<int64_t> heights;
  module.walk([&](linalg::LinalgOp op) { raise(op, heights); });
  // A table with a row for each expert holds their biases or gains.
  module.walk([&](EmbedOp op) {
    if (!heights.contains(op.getTable().getType().getDimSize(0)))
      return;
    TensorBuilder b(op.getLoc(), op);
    op.replaceAllUsesWith(
        b.castTo(b.lookUp(op.getTable(), op.getIds()), op.getType()));
  });
}
