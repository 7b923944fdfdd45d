//===- Raise.cpp - Finds layers in linalg ---------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Dequantization.h"
#include "Experts.h"

#include "quant-peft/Transforms/DeadOps.h"
#include "quant-peft/Transforms/GradientMarks.h"

#include "quant-peft/Analysis/LinalgMatchers.h"
#include "quant-peft/Analysis/Names.h"
#include "quant-peft/Analysis/WeightPath.h"
#include "quant-peft/Transforms/Passes.h"
#include "quant-peft/Weights/Evaluator.h"

#include "mlir/Analysis/SliceAnalysis.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/MLProgram/IR/MLProgram.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/Matchers.h"

namespace mlir::quant_peft {
#define GEN_PASS_DEF_RAISEPASS
#include "quant-peft/Transforms/Passes.h.inc"
} // namespace mlir::quant_peft

using namespace mlir;
using namespace mlir::quant_peft;

static StringAttr getPathAttr(Operation *op) {
  std::string path = getModulePath(op->getLoc());
  return path.empty() ? StringAttr() : StringAttr::get(op->getContext(), path);
}

static SmallVector<int64_t> getNonUnitAxes(Value tensor) {
  ArrayRef<int64_t> shape = getTensorType(tensor).getShape();
  return llvm::filter_to_vector(llvm::seq<int64_t>(std::ssize(shape)),
                                [&](int64_t axis) { return shape[axis] != 1; });
}

namespace {
/// A weight that is broadcast to a larger shape, and the axis of that shape for
/// each of the weight's axes that is longer than 1.
struct BroadcastWeight {
  Value weight;
  SmallVector<int64_t> axes;

  static std::optional<BroadcastWeight> match(MappedOperand operand);
};
} // namespace

std::optional<BroadcastWeight> BroadcastWeight::match(MappedOperand operand) {
  operand = skipRearrangements(operand);
  BroadcastWeight result{operand.tensor, {}};
  for (int64_t axis : getNonUnitAxes(operand.tensor)) {
    auto loop = dyn_cast<AffineDimExpr>(operand.map.getResult(axis));
    if (!loop)
      return std::nullopt;
    result.axes.push_back(loop.getPosition());
  }
  if (!llvm::is_sorted(result.axes, std::less_equal()) ||
      !WeightPath::trace(result.weight))
    return std::nullopt;
  // The caller reshapes it anyway.
  while (Value source = matchReshape(result.weight))
    result.weight = source;
  return result;
}

/// `values`, without the mark of a rounding that no gradient of a weight needs.
static Value skipStraightThrough(Value values) {
  Operation *op = values.getDefiningOp();
  return op && op->hasAttr(straightThroughAttrName) ? op->getOperand(1)
                                                    : values;
}

/// The codes that `values` are restored from, with any groups along `axes`.
/// Without a `store`, it looks into no arithmetic.
static std::optional<QuantizedKernel> findCodes(TensorBuilder &b, Value values,
                                                ArrayRef<int64_t> axes,
                                                const WeightStore *store) {
  values = skipStraightThrough(values);
  RankedTensorType type = getTensorType(values);
  if (axes.empty() || !type.hasStaticShape() || type.getNumElements() == 0 ||
      !type.getElementType().isFloat() || type.getElementType().isF64())
    return std::nullopt;
  if (auto op = values.getDefiningOp<DequantizeOp>()) {
    if ((op.getScheme().isGrouped() && op.getAxes() != axes) ||
        !precompute(op.getCodes()) || !precompute(op.getScale()))
      return std::nullopt;
    return QuantizedKernel{op.getCodes(), op.getScale(), op.getScheme()};
  }
  if (!store)
    return std::nullopt;
  std::optional<QuantizedKernel> kernel = matchPlainLowering(b, values, axes);
  return kernel ? kernel : matchDequantization(b, values, axes, *store);
}

//===----------------------------------------------------------------------===//
// Contractions
//===----------------------------------------------------------------------===//

namespace {
/// A layer that grows by taking in the ops around a contraction.
class LayerBuilder {
public:
  LayerBuilder(linalg::LinalgOp op, MatchedContraction matched,
               const WeightStore *store)
      : op(op), store(store), b(op.getLoc(), op), matched(std::move(matched)),
        result(op->getResult(0)) {}

  /// Leaves a contraction that is no layer as it is.
  void raise();

private:
  bool takeFloatKernel();
  bool takeSimulatedKernel();
  bool takeQuantizedKernel();
  bool takeSummedKernel();
  void skipRepeats();
  bool takeKernel() {
    skipRepeats();
    const Contraction &contraction = matched.contraction;
    auto isPaired = [&](unsigned label) {
      return llvm::is_contained(contraction.kernel, label) ||
             llvm::is_contained(contraction.output, label);
    };
    return llvm::all_of(contraction.input, isPaired) &&
           (takeFloatKernel() || takeSimulatedKernel() ||
            takeQuantizedKernel() || takeSummedKernel());
  }
  bool takeBias(MappedOperand addend);
  bool takeUser();
  void untransposeKernel(ArrayRef<int64_t> permutation) {
    applyPermutationToVector(matched.contraction.kernel,
                             invertPermutationVector(permutation));
  }

  linalg::LinalgOp op;
  const WeightStore *store;
  TensorBuilder b;
  MatchedContraction matched;
  std::optional<QuantizedKernel> quantized;
  Value bias;
  /// The value that the layer replaces.
  Value result;
};
} // namespace

/// torch-mlir repeats a weight for each batch of a `batch_matmul`.
void LayerBuilder::skipRepeats() {
  Contraction &contraction = matched.contraction;
  std::optional<MappedOperand> source = matchRearrangement(matched.kernel);
  if (!source ||
      !source->map.isProjectedPermutation(/*allowZeroInResults=*/true) ||
      !getTensorType(source->tensor).hasStaticShape())
    return;
  auto repeated = llvm::filter_to_vector(
      llvm::seq(source->map.getNumDims()),
      [&](unsigned axis) { return !source->map.isFunctionOfDim(axis); });
  if (repeated.empty() || !llvm::all_of(repeated, [&](unsigned axis) {
        return llvm::is_contained(contraction.input,
                                  contraction.kernel[axis]) &&
               llvm::is_contained(contraction.output, contraction.kernel[axis]);
      }))
    return;
  SmallVector<int64_t> shape;
  SmallVector<unsigned> labels;
  for (auto [index, extent] :
       llvm::zip(source->map.getResults(),
                 getTensorType(source->tensor).getShape())) {
    if (auto axis = dyn_cast<AffineDimExpr>(index)) {
      shape.push_back(extent);
      labels.push_back(contraction.kernel[axis.getPosition()]);
    } else if (extent != 1) {
      return;
    }
  }
  matched.kernel = b.reshape(source->tensor, shape);
  contraction.kernel.assign(labels.begin(), labels.end());
}

bool LayerBuilder::takeFloatKernel() {
  std::optional<WeightPath> path = WeightPath::trace(matched.kernel);
  if (!path || getTensorType(matched.kernel).getNumElements() == 0 ||
      matched.contraction.getFeatureAxes().empty() ||
      matched.contraction.getContractedAxes().empty())
    return false;
  // An outer product with a vector, such as rotary frequencies, is no layer.
  auto isUnit = [&](int64_t axis) { return path->getShape()[axis] == 1; };
  if (getTensorType(path->source).getRank() < 2 &&
      llvm::all_of(matched.contraction.getContractedAxes(), isUnit))
    return false;

  if (!path->views.empty() &&
      path->views.back().kind == WeightPath::View::Transpose) {
    untransposeKernel(path->views.pop_back_val().parameters);
    matched.kernel = path->materialize(b);
  }
  return true;
}

bool LayerBuilder::takeSimulatedKernel() {
  auto transposed = matchTranspose(matched.kernel);
  auto simulation = (transposed ? transposed->first : matched.kernel)
                        .getDefiningOp<SimulateQuantOp>();
  if (!simulation || !WeightPath::trace(simulation.getInput()))
    return false;
  matched.kernel = simulation;
  if (transposed)
    untransposeKernel(transposed->second);
  return true;
}

bool LayerBuilder::takeQuantizedKernel() {
  MatchedContraction given = matched;
  while (auto transposed =
             matchTranspose(skipStraightThrough(matched.kernel))) {
    matched.kernel = transposed->first;
    untransposeKernel(transposed->second);
  }
  if (!matched.contraction.getFeatureAxes().empty())
    quantized = findCodes(b, matched.kernel,
                          matched.contraction.getContractedAxes(), store);
  if (!quantized)
    matched = given;
  return quantized.has_value();
}

/// Frameworks sum an axis that only the kernel has before they contract. The
/// views that follow that sum are applied to its terms instead.
bool LayerBuilder::takeSummedKernel() {
  SmallVector<Value> views = {matched.kernel};
  while (Value source = matchViewOrConversion(views.back()))
    views.push_back(source);
  auto sum = matchSum(views.pop_back_val());
  if (!sum || !getTensorType(sum->first).hasStaticShape())
    return false;
  auto [terms, order] = *sum;
  MatchedContraction given = matched;
  SmallVector<int64_t> summed;
  for (auto [axis, extent] : llvm::enumerate(getTensorType(terms).getShape())) {
    if (llvm::is_contained(order, axis))
      continue;
    order.push_back(static_cast<int64_t>(axis));
    summed.push_back(extent);
    matched.contraction.kernel.push_back(matched.contraction.getNumLabels());
  }
  terms = b.transpose(terms, order);
  for (Value view : llvm::reverse(views)) {
    SmallVector<int64_t> shape(getTensorType(view).getShape());
    shape.append(summed);
    if (auto transposed = matchTranspose(view)) {
      SmallVector<int64_t> &axes = transposed->second;
      llvm::append_range(axes, llvm::seq<int64_t>(axes.size(), shape.size()));
      terms = b.transpose(terms, axes);
    } else {
      terms = b.reshape(terms, shape);
    }
  }
  matched.kernel = terms;
  if (matched.contraction.getNumLabels() <= Contraction::maxLabels &&
      takeKernel())
    return true;
  matched = given;
  return false;
}

bool LayerBuilder::takeBias(MappedOperand addend) {
  std::optional<BroadcastWeight> weight = BroadcastWeight::match(addend);
  const Contraction &contraction = matched.contraction;
  SmallVector<int64_t> shape, varying;
  for (int64_t axis :
       Contraction::findAxes(contraction.getBiasLabels(), contraction.output))
    if (shape.emplace_back(getTensorType(result).getDimSize(axis)) != 1)
      varying.push_back(axis);
  if (!weight || weight->axes != varying || ShapedType::isDynamicShape(shape))
    return false;
  bias = b.reshape(weight->weight, shape);
  return true;
}

/// Takes in a transpose, a narrowing or the addition of a bias.
bool LayerBuilder::takeUser() {
  if (bias || matched.init || !result.hasOneUse() ||
      result.user_begin()->getNumResults() != 1)
    return false;
  Value user = result.user_begin()->getResult(0);
  b.setInsertionPoint(user.getDefiningOp());

  SmallVector<MappedOperand> addends;
  if (auto transposed = matchTranspose(user);
      transposed && transposed->first == result) {
    applyPermutationToVector(matched.contraction.output, transposed->second);
  } else if (isa_and_present<arith::AddFOp>(matchScalarOp(user, addends))) {
    if (addends[0].tensor != result)
      std::swap(addends[0], addends[1]);
    if (addends[0].tensor != result || !addends[0].map.isIdentity() ||
        !takeBias(addends[1]))
      return false;
  } else if (matchUnary<arith::TruncFOp>(user) != result) {
    return false;
  }
  result = user;
  return true;
}

void LayerBuilder::raise() {
  // A product of two weights is a weight, not a layer.
  auto isNamed = [](Value value) {
    std::optional<WeightPath> path = WeightPath::trace(value);
    return path && !path->getName().empty();
  };
  if (isNamed(matched.input))
    matched.swapOperands();
  if (isNamed(matched.input))
    return;
  if (!takeKernel()) {
    matched.swapOperands();
    if (isNamed(matched.input) || !takeKernel())
      return;
  }

  if (matched.init &&
      takeBias({matched.init,
                b.getMultiDimIdentityMap(matched.contraction.output.size())}))
    matched.init = {};
  while (takeUser()) {
  }

  // The result may know less about its shape than the operands do, or more.
  b.setInsertionPoint(result.getDefiningOp());
  RankedTensorType type = getTensorType(result);
  Value layer =
      quantized
          ? createLayer(b, b.getLoc(), type, matched.contraction, matched.input,
                        *quantized, bias, getPathAttr(op))
          : createLayer(b, b.getLoc(), type, matched.contraction, matched.input,
                        matched.kernel, bias, getPathAttr(op));
  layer.setType(inferLayerType(cast<LayerOpInterface>(layer.getDefiningOp()))
                    .clone(type.getElementType()));
  layer = b.castTo(layer, type);
  // Into the same destination, as a loop that accumulates needs to bufferize.
  if (matched.init)
    layer = b.reduce(type.getRank(), b.whole(layer), b.whole(matched.init),
                     [](ArrayRef<Term> x) -> SmallVector<Value> {
                       return {x[1] + x[0]};
                     })
                .front();
  result.replaceAllUsesWith(layer);
}

/// A product of bytes that only becomes `f32` is one of floats, and so can be a
/// layer. Its sums are exact up to 2^24.
static void multiplyAsFloats(linalg::LinalgOp op) {
  std::optional<MatchedContraction> matched =
      matchContraction(op, Products::SignedIntegers);
  Value sum = matched ? op->getResult(0) : Value();
  if (!matched || matched->init || !sum.hasOneUse() ||
      getElementTypeOrSelf(sum).getIntOrFloatBitWidth() < 32 ||
      sum.user_begin()->getNumResults() != 1)
    return;
  Value result = sum.user_begin()->getResult(0);
  std::array factors = {matched->input, matched->kernel};
  for (Value &factor : factors) {
    if (Value narrow = matchUnary<arith::ExtSIOp>(factor))
      factor = narrow;
    if (Type type = getElementTypeOrSelf(factor);
        !type.isInteger(4) && !type.isInteger(8))
      return;
  }
  auto isWeight = [](Value factor) {
    return WeightPath::trace(factor).has_value();
  };
  if (matchUnary<arith::SIToFPOp>(result) != sum ||
      !getElementTypeOrSelf(result).isF32() ||
      llvm::count_if(factors, isWeight) != 1)
    return;
  TensorBuilder b(op.getLoc(), op);
  Value input = b.convert(factors[0], b.getF32Type());
  result.replaceAllUsesWith(b.castTo(
      b.contract(matched->contraction, input,
                 b.convert(factors[1], b.getF32Type()), b.getF32Type()),
      result.getType()));
}

//===----------------------------------------------------------------------===//
// Lookups
//===----------------------------------------------------------------------===//

/// Whether `value` is a weight of floats. A constant with entries that stand
/// for minus infinity is an attention mask, which rounding would wipe out.
static bool isTable(Value value) {
  std::optional<WeightPath> path = WeightPath::trace(value);
  if (!path || !isa<FloatType>(getElementTypeOrSelf(value)) ||
      getTensorType(value).getNumElements() == 0)
    return false;
  DenseFPElementsAttr constant;
  return !matchPattern(path->source, m_Constant(&constant)) ||
         llvm::none_of(constant, [](const APFloat &entry) {
           return entry.convertToDouble() <= -1e4;
         });
}

/// Whether `op` reads `table[row, i, j, ...]`, where the last loops are i, j,
/// ... and nothing else depends on them. Collects the ops that compute `row`
/// or check it.
static bool isRowLookup(linalg::GenericOp op, tensor::ExtractOp read,
                        SetVector<Operation *> &rowOps) {
  ArrayRef<int64_t> features =
      read.getTensor().getType().getShape().drop_front();
  ArrayRef<int64_t> shape = getTensorType(op.getResult(0)).getShape();
  if (features.empty() || shape.take_back(features.size()) != features)
    return false;
  unsigned firstFeature = shape.size() - features.size();
  for (auto [offset, index] : llvm::enumerate(read.getIndices().drop_front())) {
    auto loop = index.getDefiningOp<linalg::IndexOp>();
    if (!loop || loop.getDim() != firstFeature + offset)
      return false;
  }

  BackwardSliceOptions options(
      [&](Operation *inner) { return inner->getBlock() == op.getBody(); });
  options.inclusive = options.omitBlockArguments = true;
  if (failed(getBackwardSlice(read.getIndices().front(), &rowOps, options)))
    return false;
  for (cf::AssertOp check : op.getBody()->getOps<cf::AssertOp>())
    if (failed(getBackwardSlice(check.getOperation(), &rowOps, options)))
      return false;
  auto usesFeature = [&](unsigned loop) {
    return llvm::any_of(
               ArrayRef(op.getIndexingMapsArray()).drop_back(),
               [&](AffineMap map) { return map.isFunctionOfDim(loop); }) ||
           llvm::any_of(rowOps, [&](Operation *inner) {
             return isa<linalg::IndexOp>(inner) &&
                    cast<linalg::IndexOp>(inner).getDim() == loop;
           });
  };
  return llvm::none_of(llvm::seq<unsigned>(firstFeature, shape.size()),
                       usesFeature);
}

static void raiseLookup(linalg::GenericOp op, const WeightStore *store) {
  if (!op || !isMapLike(op) || !op.getIndexingMapsArray().back().isIdentity() ||
      !op.getRegionOutputArgs().front().use_empty() ||
      !llvm::all_of(op.getInputs().getTypes(), llvm::IsaPred<RankedTensorType>))
    return;
  auto read = op.getBody()
                  ->getTerminator()
                  ->getOperand(0)
                  .getDefiningOp<tensor::ExtractOp>();
  SetVector<Operation *> rowOps;
  if (!read || read.getIndices().empty() || !isRowLookup(op, read, rowOps) ||
      decodesWeights(op.getResult(0)))
    return;
  TensorBuilder b(op.getLoc(), op);
  Value table = read.getTensor();
  if (!isTable(table)) {
    auto axes =
        llvm::to_vector(llvm::seq<int64_t>(1, read.getIndices().size()));
    std::optional<QuantizedKernel> rows = findCodes(b, table, axes, store);
    if (!rows)
      return;
    table = DequantizeOp::create(b, table.getType(), rows->codes, rows->scale,
                                 rows->scheme, axes);
  }

  TensorBuilder::Shape shape = b.getShape(op.getOutputs().front());
  shape.pop_back_n(read.getIndices().size() - 1);
  SmallVector<TensorBuilder::Access> inputs;
  for (auto [input, map] : llvm::zip(op.getInputs(), op.getIndexingMapsArray()))
    inputs.push_back({input, llvm::to_vector(map.getResults())});
  Value ids = b.generate(shape, inputs, [&](ArrayRef<Term> elements) {
    IRMapping mapping;
    mapping.map(op.getRegionInputArgs(), elements);
    for (Operation *inner : rowOps)
      b.clone(*inner, mapping);
    return mapping.lookupOrDefault(read.getIndices().front());
  });
  op.getResult(0).replaceAllUsesWith(
      EmbedOp::create(b, table, ids, getPathAttr(op)));
  op.erase();
}

/// The leading extents of the weights from which whole kernels are taken.
static DenseSet<int64_t> findStackHeights(ModuleOp module) {
  DenseSet<int64_t> heights;
  module.walk([&](tensor::ExtractSliceOp op) {
    if (op.getSourceType().getRank() >= 3 && op.getStaticSizes().front() == 1 &&
        WeightPath::trace(op.getSource()))
      heights.insert(op.getSourceType().getDimSize(0));
  });
  return heights;
}

/// JAX writes `table[id]` for a single id as a slice. A matrix that is as high
/// as a stack of kernels holds their biases or scales, and is no table.
static void raiseRowSlice(tensor::ExtractSliceOp op,
                          const DenseSet<int64_t> &stackHeights) {
  RankedTensorType table = op.getSourceType();
  if (table.getRank() != 2 || !op.isDynamicOffset(0) ||
      op->getNumOperands() != 2 || !op.hasUnitStride() ||
      op.getStaticSizes() != ArrayRef<int64_t>{1, table.getDimSize(1)} ||
      !isTable(op.getSource()) || decodesWeights(op) ||
      stackHeights.contains(table.getDimSize(0)))
    return;
  TensorBuilder b(op.getLoc(), op);
  Value row = EmbedOp::create(
      b, op.getSource(), b.fill({}, op.getDynamicOffset(0)), getPathAttr(op));
  op.replaceAllUsesWith(b.reshape(row, op.getType().getShape()));
}

/// A host names its weights by immutable globals.
static void readGlobals(ModuleOp module) {
  SymbolTableCollection symbols;
  llvm::SetVector<ml_program::GlobalOp> read;
  auto replace = [&](auto load) {
    ml_program::GlobalOp global = load.getGlobalOp(symbols);
    auto type = dyn_cast<RankedTensorType>(load.getType());
    if (global.getIsMutable() || !type || !type.hasStaticShape())
      return;
    IRRewriter rewriter(load);
    if (auto data = dyn_cast_if_present<ElementsAttr>(global.getValueAttr()))
      rewriter.replaceOpWithNewOp<arith::ConstantOp>(load, data);
    else
      rewriter.replaceOpWithNewOp<WeightOp>(load, type, global.getName());
    read.insert(global);
  };
  module.walk([&](ml_program::GlobalLoadConstOp load) { replace(load); });
  module.walk([&](ml_program::GlobalLoadOp load) { replace(load); });
  for (ml_program::GlobalOp global : read)
    if (global.isPrivate() && global.symbolKnownUseEmpty(module))
      global.erase();
}

namespace {
struct Raise : quant_peft::impl::RaisePassBase<Raise> {
  using Base::Base;

  void runOnOperation() override {
    FailureOr<WeightStore> store =
        WeightStore::open(*files, UnknownLoc::get(&getContext()));
    if (failed(store))
      return signalPassFailure();
    const WeightStore *data = keepScales ? nullptr : &*store;
    readGlobals(getOperation());
    getOperation().walk(multiplyAsFloats);
    freezeStoppedWeights(getOperation());
    DenseSet<int64_t> stackHeights = findStackHeights(getOperation());
    SmallVector<linalg::LinalgOp> ops;
    getOperation().walk([&](linalg::LinalgOp op) { ops.push_back(op); });
    for (linalg::LinalgOp op : ops) {
      if (op->hasAttr(depthwiseAttrName))
        continue;
      if (std::optional<MatchedContraction> matched =
              matchContraction(op, Products::FloatsWithSums))
        LayerBuilder(op, std::move(*matched), data).raise();
      else
        raiseLookup(dyn_cast<linalg::GenericOp>(*op), data);
    }
    raiseExperts(getOperation());
    getOperation().walk(
        [&](tensor::ExtractSliceOp op) { raiseRowSlice(op, stackHeights); });
    eraseDeadOps(getOperation());
  }
};
} // namespace
