//===- PackLayers.cpp - Contractions as packed matmuls --------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "PackExperts.h"
#include "Patches.h"
#include "quant-peft/Transforms/DeadOps.h"

#include "quant-peft/Analysis/LinalgMatchers.h"
#include "quant-peft/Analysis/Remarks.h"
#include "quant-peft/Analysis/WeightPath.h"
#include "quant-peft/Codegen/Builders/Codes.h"
#include "quant-peft/Transforms/Passes.h"
#include "quant-peft/Weights/Evaluator.h"

#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"

namespace mlir::quant_peft {
#define GEN_PASS_DEF_PACKLAYERSPASS
#include "quant-peft/Transforms/Passes.h.inc"
} // namespace mlir::quant_peft

using namespace mlir;
using namespace mlir::quant_peft;
using namespace mlir::quant_peft::exec;

/// With fewer rows, packing an operand at run time costs more than it saves.
static constexpr int64_t minRowsToPackAtRunTime = 8;

/// Above this, a matmul of its own is faster than a longer epilogue.
static constexpr int64_t maxUnrolledRank = 16;

namespace {
/// A contraction, and what is added to it.
struct Product {
  Contraction contraction;
  Value input;
  Matrix weights;
  Value bias = {}, init = {};
  bool int8Activations = false;
  /// The value to replace.
  Value result = {};
  /// Set if a matmul is to read the input in place.
  std::optional<Patches> windows = std::nullopt;
};
} // namespace

/// Windows of bytes are whole records of a pixel's channels, one pixel after
/// the other. Other convolutions multiply floats.
static bool canRoundPixels(const Patches &patches, const Matrix &weights) {
  ArrayRef<int64_t> shape = patches.getDepthShape();
  int64_t channels = patches.findChannels();
  if (shape[channels] % DepthAttr::block)
    return false;
  if (weights.scheme.isGrouped())
    return channels + 1 == std::ssize(shape) &&
           weights.scheme.getGroupSize() % DepthAttr::block == 0;
  return channels + 1 == std::ssize(shape) ||
         getTensorType(weights.scale).getRank() ==
             getTensorType(weights.values).getRank();
}

/// The same weights, to be packed with the channels last within the depth.
static std::pair<Matrix, MatrixLayout> moveChannelsLast(TensorBuilder &b,
                                                        const Patches &patches,
                                                        Matrix weights,
                                                        MatrixLayout layout) {
  ArrayRef<int64_t> parts = patches.getDepthShape();
  int64_t depth = layout.order.pop_back_val(), count = std::ssize(parts),
          channels = patches.findChannels();
  auto split = [&](Value tensor, ArrayRef<int64_t> extents) {
    SmallVector<int64_t> shape(getTensorType(tensor).getShape());
    shape.insert(shape.erase(shape.begin() + depth), extents.begin(),
                 extents.end());
    return b.reshape(tensor, shape);
  };
  weights.values = split(weights.values, parts);
  weights.scale = split(weights.scale, SmallVector<int64_t>(count, 1));
  for (int64_t &axis : layout.order)
    axis += axis > depth ? count - 1 : 0;
  for (int64_t part : llvm::seq(count))
    if (part != channels)
      layout.order.push_back(depth + part);
  layout.order.push_back(depth + channels);
  return {weights, layout};
}

/// The rows of a matmul that reads `product.windows` in place.
static std::pair<Value, TilesAttr> viewWindows(TensorBuilder &b,
                                               const TargetInfo &target,
                                               const Product &product,
                                               PackedLayout panels) {
  MLIRContext *context = b.getContext();
  bool toInt8 = product.int8Activations;
  Type type = toInt8 ? Type(b.getI8Type()) : b.getF32Type();
  auto tiles = TilesAttr::fit(
      panels, target.traits.looseTileHeights.value()[toInt8], type);
  const Patches &patches = product.windows.value();
  if (!toInt8)
    return {patches.viewFloats(b), tiles};
  SmallVector<int64_t> shape(getTensorType(patches.image).getShape());
  auto onePixel =
      TilesAttr::get(context, /*batches=*/1, /*height=*/1,
                     DepthAttr::get(context, shape.back(), shape.back()), type,
                     /*corrections=*/1);
  shape.back() = onePixel.getRowBytes();
  Value pixels =
      TileRowsOp::create(b, RankedTensorType::get(shape, type),
                         b.convert(patches.image, b.getF32Type()), onePixel);
  return {patches.viewBytes(b, pixels), tiles};
}

/// `rounded` is the type that f32 activations are rounded to, or null.
static Value buildMatmul(TensorBuilder &b, const TargetInfo &target,
                         const Product &product, Value packed,
                         PackedLayout panels, Type rounded,
                         bool transposed = false) {
  const Contraction &contraction = product.contraction;
  ArrayRef<int64_t> matrixShape =
      getTensorType(product.weights.values).getShape();
  Contraction::Labels labels =
      contraction.getKernelLabels(contraction.getBatchAxes());
  llvm::append_range(labels, contraction.getRowLabels());

  // Only the rows may stay dynamic.
  SmallVector<int64_t> inputShape(getTensorType(product.input).getShape());
  for (auto [extent, axis] :
       llvm::zip(inputShape,
                 Contraction::findAxes(contraction.input, contraction.kernel)))
    if (axis < std::ssize(matrixShape))
      extent = matrixShape[axis];

  Value input = product.input;
  // Widened activations would only be split again.
  if (Value narrow = matchUnary<arith::ExtFOp>(input);
      narrow && target.traits.multipliesHalves)
    input = narrow;
  input = b.castTo(input, getTensorType(input).clone(inputShape));
  Contraction::Labels inputLabels = labels;
  llvm::append_range(inputLabels, contraction.getKernelLabels(
                                      contraction.getContractedAxes()));
  input =
      b.transpose(input, Contraction::findAxes(inputLabels, contraction.input));

  Value rows;
  TilesAttr tiles;
  if (product.windows)
    std::tie(rows, tiles) = viewWindows(b, target, product, panels);
  else
    rows = target.prepareRows(b, input, std::ssize(labels),
                              transposed ? cast<PanelsAttr>(panels).transpose()
                                         : panels,
                              {product.int8Activations, rounded});
  if (auto tileRows = rows.getDefiningOp<TileRowsOp>())
    tiles = tileRows.getTiles();
  SmallVector<int64_t> shape(getTensorType(rows).getShape().drop_back());
  for (int64_t axis : contraction.getFeatureAxes()) {
    shape.push_back(matrixShape[axis]);
    labels.push_back(contraction.kernel[axis]);
  }
  Value sum = MatmulOp::create(b, RankedTensorType::get(shape, b.getF32Type()),
                               rows, packed, /*experts=*/Value(), tiles, panels,
                               transposed, product.windows.has_value());
  sum = b.addBias(sum, labels, product.bias, contraction.getBiasLabels(),
                  getTensorType(product.result).getElementType());
  return b.transpose(sum, Contraction::findAxes(contraction.output, labels));
}

static Product describe(TensorBuilder &b, LayerOpInterface layer) {
  Product product{
      layer.getContraction(), layer.getInput(), {}, layer.getBias()};
  product.input =
      b.repeatForKernel(product.contraction, product.input, layer.getKernel());
  product.result = layer->getResult(0);
  if (auto quantized = dyn_cast<IntLayerOpInterface>(*layer)) {
    product.weights = {layer.getKernel(), quantized.getScale(),
                       quantized.getScheme()};
    product.int8Activations = quantized.getInt8Activations();
  } else {
    product.weights = getNarrowest(b, layer.getKernel());
  }
  return product;
}

/// Makes the matrix the operand that gives the result its contiguous axis.
static Product describe(linalg::LinalgOp op, MatchedContraction matched) {
  Value result = op->getResult(0);
  if (!matched.init && result.hasOneUse() &&
      result.user_begin()->getNumResults() == 1) {
    Value user = result.user_begin()->getResult(0);
    if (auto transposed = matchTranspose(user);
        transposed && transposed->first == result) {
      applyPermutationToVector(matched.contraction.output, transposed->second);
      result = user;
    }
  }
  for (auto [label, extent] : llvm::reverse(llvm::zip(
           matched.contraction.output, getTensorType(result).getShape()))) {
    if (extent == 1)
      continue;
    if (!llvm::is_contained(matched.contraction.kernel, label))
      matched.swapOperands();
    break;
  }
  if (matched.input.getDefiningOp<DequantizeOp>())
    matched.swapOperands();
  return {matched.contraction,
          matched.input,
          {matched.kernel},
          {},
          matched.init,
          false,
          result};
}

/// For a product that sums over the columns of a quantized layer, as the
/// gradient of its input does, and so can read that layer's panels. Null for
/// any other.
static Value buildTransposedMatmul(TensorBuilder &b, const TargetInfo &target,
                                   Product product) {
  auto restored = product.weights.values.getDefiningOp<DequantizeOp>();
  if (!restored || !restored.getType().getElementType().isF32())
    return {};
  Matrix matrix{restored.getCodes(), restored.getScale(), restored.getScheme()};
  const Contraction &contraction = product.contraction;
  SmallVector<int64_t> depthAxes = contraction.getFeatureAxes();
  if (!matrix.getKey() || contraction.getContractedAxes().empty() ||
      (matrix.scheme.isGrouped() && restored.getAxes() != ArrayRef(depthAxes)))
    return {};
  std::optional<MatrixLayout> layout =
      MatrixLayout::choose(target, matrix, contraction.getBatchAxes(),
                           contraction.getContractedAxes(), depthAxes);
  if (!layout || !target.canMultiply(layout->panels, /*transposed=*/true))
    return {};
  product.int8Activations = restored->hasAttr(roundedProductsAttrName);
  return buildMatmul(b, target, product, packConstant(b, matrix, *layout),
                     layout->panels, /*rounded=*/{}, /*transposed=*/true);
}

/// An update of low rank, written out so that it joins the epilogue of what it
/// is added to. Null for any other product.
static Value unrollUpdate(TensorBuilder &b, const Product &product) {
  const Contraction &contraction = product.contraction;
  SmallVector<int64_t> summed = contraction.getContractedAxes();
  Value matrix = product.weights.values, result = product.result;
  if (summed.size() != 1 || product.weights.scheme ||
      product.weights.getKey() || matrix.getDefiningOp<DequantizeOp>() ||
      product.bias || !getTensorType(matrix).hasStaticShape() ||
      !result.hasOneUse() || contraction.getFeatureAxes().empty())
    return {};
  int64_t rank = getTensorType(matrix).getDimSize(summed.front());
  SmallVector<MappedOperand> addends;
  Operation *user = *result.user_begin();
  if (rank == 0 || rank > maxUnrolledRank || user->getNumResults() != 1 ||
      !isa_and_present<arith::AddFOp>(
          matchScalarOp(user->getResult(0), addends)))
    return {};

  // The result's last axis must lie in consecutive memory.
  Contraction::Labels labels = {contraction.kernel[summed.front()]};
  labels.append(contraction.getBiasLabels());
  if (labels != contraction.kernel)
    matrix = b.barrier(
        b.transpose(matrix, Contraction::findAxes(labels, contraction.kernel)));
  SmallVector<TensorBuilder::Access> factors;
  for (int64_t term : llvm::seq(rank))
    for (auto [tensor, own] : {std::pair(product.input, contraction.input),
                               std::pair(matrix, labels)}) {
      factors.push_back(
          b.along(tensor, Contraction::findAxes(own, contraction.output)));
      factors.back().indices[llvm::find(own, labels.front()) - own.begin()] =
          b.getAffineConstantExpr(term);
    }
  return b.generate(b.getShape(result), factors, [&](ArrayRef<Term> x) {
    Term sum;
    for (size_t i = 0; i < x.size(); i += 2) {
      Term term = x[i].to(b.getF32Type()) * x[i + 1].to(b.getF32Type());
      sum = sum ? sum + term : term;
    }
    return sum.to(getElementTypeOrSelf(result));
  });
}

/// Sets `windows` if the product is a convolution's, and not its gradient.
static void findWindows(Product &product) {
  std::optional<Patches> patches = Patches::match(product.input);
  const Contraction &contraction = product.contraction;
  Contraction::Labels labels =
      contraction.getKernelLabels(contraction.getBatchAxes());
  llvm::append_range(labels, contraction.getRowLabels());
  labels.push_back(contraction.input.empty() ? 0 : contraction.input.back());
  if (!patches || labels != contraction.input ||
      contraction.getContractedAxes().size() != 1 ||
      (product.int8Activations && !patches->mayOverlap()))
    return;
  product.windows = patches;
  product.int8Activations =
      product.int8Activations && canRoundPixels(*patches, product.weights);
}

/// To int8, for a contraction that multiplies floats.
static Value roundInput(TensorBuilder &b, const Product &product) {
  const Contraction &contraction = product.contraction;
  SmallVector<int64_t> depthAxes = Contraction::findAxes(
      contraction.getKernelLabels(contraction.getContractedAxes()),
      contraction.input);
  auto order = llvm::filter_to_vector(
      llvm::seq<int64_t>(std::ssize(contraction.input)),
      [&](int64_t axis) { return !llvm::is_contained(depthAxes, axis); });
  int64_t numLeading = std::ssize(order);
  order.append(depthAxes.begin(), depthAxes.end());
  Value rows = b.transpose(product.input, order);
  rows = b.reshape(roundToInt8(b, b.mergeAxes(rows, numLeading)),
                   getTensorType(rows).getShape());
  return b.transpose(rows, invertPermutationVector(order));
}

static bool fillsPanels(PackedLayout panels) {
  return panels.getColumns() >= PanelsAttr::width / 2;
}

static bool isWorthPackingAtRunTime(const TargetInfo &target,
                                    const Product &product,
                                    PackedLayout panels) {
  const Contraction &contraction = product.contraction;
  int64_t rows = multiplyExtents(
      product.input,
      Contraction::findAxes(contraction.getRowLabels(), contraction.input));
  // Packing a dequantized weight would make a float copy of it.
  return target.canMultiply(panels, /*transposed=*/false) &&
         (!product.weights.scheme || target.traits.packsCodesAtRunTime) &&
         !product.weights.values.getDefiningOp<DequantizeOp>() &&
         (ShapedType::isDynamic(rows) || rows >= minRowsToPackAtRunTime) &&
         panels.getColumns() >= target.traits.minColumnsToPack &&
         panels.getDepth().getSize() >= DepthAttr::chunk;
}

namespace {
class PackLayers : public quant_peft::impl::PackLayersPassBase<PackLayers> {
public:
  using Base::Base;

private:
  void runOnOperation() override {
    info = findTarget(target, &getContext());
    if (!info)
      return signalPassFailure();
    Builder types(&getContext());
    rounded = llvm::StringSwitch<Type>(roundActivations)
                  .Case("f16", types.getF16Type())
                  .Case("bf16", types.getBF16Type())
                  .Default(nullptr);
    if (!roundActivations.empty() &&
        (!rounded || !info->traits.multipliesHalves)) {
      emitError(UnknownLoc::get(&getContext()))
          << "cannot round activations to '" << roundActivations << "'; the "
          << info->name << " target "
          << (info->traits.multipliesHalves ? "rounds to f16 or bf16"
                                            : "has no 16-bit matmul");
      return signalPassFailure();
    }
    layouts.clear();
    ExpertsPacker experts(*info, rounded, layouts);
    getOperation().walk([&](Operation *op) {
      TensorBuilder b(op->getLoc(), op);
      if (auto layer = dyn_cast<LayerOpInterface>(op);
          layer && layer.getExperts())
        experts.rewrite(layer);
      else if (layer)
        rewrite(b, describe(b, layer));
      else if (auto linalgOp = dyn_cast<linalg::LinalgOp>(op))
        if (std::optional<MatchedContraction> matched =
                matchContraction(linalgOp))
          rewrite(b, describe(linalgOp, std::move(*matched)),
                  op->hasAttr(depthwiseAttrName));
    });
    eraseDeadOps(getOperation());
    // Only now are the layouts known that other readers should share.
    getOperation().walk([&](DequantizeOp op) { readFromPanels(op); });
    getOperation().walk([&](EmbedOp op) { readFromPanels(op); });
    eraseDeadOps(getOperation());
  }

  /// Null if `product` is better left to the plain lowering.
  Value buildPacked(TensorBuilder &b, Product product, bool isDepthwise) {
    auto say = [&](Value built, const char *choice) {
      explain(b.getLoc(), Choice::Pack, "the product {0}", choice);
      return built;
    };
    if (Value unrolled = unrollUpdate(b, product))
      return say(unrolled, "has a low rank, and joins an epilogue");
    if (Value transposed = buildTransposedMatmul(b, *info, product))
      return say(transposed, "reads a layer's packed weights transposed");

    const Contraction &contraction = product.contraction;
    Matrix weights = product.weights;
    std::optional<MatrixLayout> layout = MatrixLayout::choose(
        *info, weights, contraction.getBatchAxes(),
        contraction.getFeatureAxes(), contraction.getContractedAxes());
    if (!layout)
      return say({}, "stays plain: the target has no layout for its weights");
    if (isDepthwise && !fillsPanels(layout->panels))
      return say({}, "stays plain: its few columns would leave panels empty");
    if (info->traits.looseTileHeights)
      findWindows(product);
    if (const std::optional<Patches> &windows = product.windows;
        windows && product.int8Activations &&
        windows->findChannels() + 1 != windows->numDepthAxes)
      std::tie(weights, layout) =
          moveChannelsLast(b, *windows, weights, *layout);
    Attribute key = weights.getKey();
    if (!key && !isWorthPackingAtRunTime(*info, product, layout->panels))
      return say({}, "stays plain: packing at run time would not pay");
    if (!key)
      return say(buildMatmul(b, *info, product,
                             packAtRunTime(b, weights, *layout), layout->panels,
                             rounded),
                 "packs its weights at run time");

    layouts.try_emplace(key, *layout);
    if (info->canMultiply(layout->panels, /*transposed=*/false))
      return say(buildMatmul(b, *info, product,
                             packConstant(b, weights, *layout), layout->panels,
                             rounded),
                 "is a matmul of packed weights");
    Value sum = b.contract(
        contraction,
        product.int8Activations ? roundInput(b, product) : product.input,
        unpackConstant(b, weights, *layout, b.getF32Type()), b.getF32Type());
    return say(
        b.addBias(sum, contraction.output, product.bias,
                  contraction.getBiasLabels(),
                  getElementTypeOrSelf(product.result)),
        "decodes packed weights as it goes: no matmul takes their format");
  }

  void rewrite(TensorBuilder &b, Product product, bool isDepthwise = false) {
    const Contraction &contraction = product.contraction;
    Type resultType = product.result.getType(),
         elementType = getElementTypeOrSelf(resultType);
    Type sumType = getSumType(
        {product.input.getType(), product.weights.values.getType(),
         product.bias ? product.bias.getType() : resultType, resultType});
    Value replacement =
        sumType.isF32() ? buildPacked(b, product, isDepthwise) : Value();
    if (!replacement) {
      // Linalg sums in the result's type, which may be too narrow.
      if (product.result.getDefiningOp<LayerOpInterface>() ||
          elementType == sumType)
        return;
      replacement = b.convert(b.contract(contraction, product.input,
                                         product.weights.values, sumType),
                              elementType);
    }
    replacement = b.castTo(replacement, resultType);
    if (product.init)
      replacement = b.map({product.init, replacement},
                          [](ArrayRef<Term> x) { return x[0] + x[1]; });
    product.result.replaceAllUsesWith(replacement);
  }

  void readFromPanels(DequantizeOp op) {
    Matrix matrix{op.getCodes(), op.getScale(), op.getScheme()};
    Attribute key = matrix.getKey();
    if (!key || op.getType().getElementType().isF64())
      return;
    SmallVector<int64_t> columnAxes, depthAxes;
    for (int64_t axis : llvm::seq(op.getType().getRank())) {
      bool isDepth = op.getScheme().isGrouped()
                         ? llvm::is_contained(op.getAxes(), axis)
                         : op.getScale().getType().getDimSize(axis) == 1;
      (isDepth ? depthAxes : columnAxes).push_back(axis);
    }
    std::optional<MatrixLayout> layout =
        MatrixLayout::choose(*info, matrix, {}, columnAxes, depthAxes);
    if (!layout)
      return;
    // Share a layer's panels, unless they group the codes in another way.
    const MatrixLayout &shared =
        layouts.try_emplace(key, *layout).first->second;
    if (!op.getScheme().isGrouped() ||
        ArrayRef(shared.order).take_back(depthAxes.size()) == op.getAxes())
      layout = shared;
    TensorBuilder b(op.getLoc(), op);
    op.replaceAllUsesWith(
        unpackConstant(b, matrix, *layout, op.getType().getElementType()));
  }

  void readFromPanels(EmbedOp op) {
    TensorBuilder b(op.getLoc(), op);
    Matrix table = getNarrowest(b, op.getTable());
    if (auto shared = layouts.find(table.getKey()); shared != layouts.end())
      op.getTableMutable().assign(unpackConstant(
          b, table, shared->second, op.getType().getElementType()));
  }

  KnownLayouts layouts;
  const TargetInfo *info = nullptr;
  Type rounded;
};
} // namespace
