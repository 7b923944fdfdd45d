//===- PackLayers.cpp - Contractions as packed matmuls --------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "../DeadOps.h"
#include "Packing.h"

#include "quant-peft/Analysis/LinalgMatchers.h"
#include "quant-peft/Analysis/WeightPath.h"
#include "quant-peft/Transforms/Passes.h"
#include "quant-peft/Weights/Evaluator.h"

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

static int64_t multiplyExtents(Value tensor, ArrayRef<int64_t> axes) {
  int64_t product = 1;
  for (int64_t axis : axes) {
    if (getTensorType(tensor).isDynamicDim(axis))
      return ShapedType::kDynamic;
    product *= getTensorType(tensor).getDimSize(axis);
  }
  return product;
}

namespace {
/// A kernel of floats, or of codes with their scale and scheme.
struct Kernel {
  Value values, scale = {};
  SchemeAttr scheme = {};

  /// Null unless the kernel is known at compile time.
  Attribute getKey() const {
    Attribute valuesKey = getConstantKey(values);
    if (!scale || !valuesKey)
      return valuesKey;
    Attribute scaleKey = getConstantKey(scale);
    return scaleKey ? ArrayAttr::get(values.getContext(),
                                     {valuesKey, scaleKey, scheme})
                    : Attribute();
  }
};

struct Layout {
  PackedLayout panels;
  SmallVector<int64_t> order;

  static std::optional<Layout> choose(TargetKind target, const Kernel &kernel,
                                      ArrayRef<int64_t> batchAxes,
                                      ArrayRef<int64_t> columnAxes,
                                      ArrayRef<int64_t> depthAxes);
};

/// A contraction, and what is added to it.
struct Product {
  Contraction contraction;
  Value input;
  Kernel kernel;
  Value bias = {}, init = {};
  bool int8Activations = false;
  /// The value to replace.
  Value result = {};
};
} // namespace

std::optional<Layout> Layout::choose(TargetKind target, const Kernel &kernel,
                                     ArrayRef<int64_t> batchAxes,
                                     ArrayRef<int64_t> columnAxes,
                                     ArrayRef<int64_t> depthAxes) {
  RankedTensorType type = getTensorType(kernel.values);
  if (!type.hasStaticShape() || type.getNumElements() == 0 ||
      type.getElementType().isF64() || depthAxes.empty() ||
      (target == TargetKind::Cuda &&
       (!kernel.scheme || !getTensorType(kernel.scale).hasStaticShape())))
    return std::nullopt;
  int64_t depth = multiplyExtents(kernel.values, depthAxes), group = depth;
  if (kernel.scheme && kernel.scheme.isGrouped())
    group = std::min(kernel.scheme.getGroupSize(), depth);
  else if (kernel.scheme && multiplyExtents(kernel.scale, depthAxes) != 1)
    return std::nullopt;

  MLIRContext *context = type.getContext();
  Attribute content = kernel.scheme ? Attribute(kernel.scheme)
                                    : TypeAttr::get(type.getElementType());
  int64_t batches = multiplyExtents(kernel.values, batchAxes),
          columns = multiplyExtents(kernel.values, columnAxes);
  auto groups = DepthAttr::get(context, depth, group);
  return Layout{target == TargetKind::Cuda
                    ? PackedLayout(FragmentsAttr::get(context, batches, columns,
                                                      groups, kernel.scheme))
                    : PackedLayout(PanelsAttr::get(context, batches, columns,
                                                   groups, content)),
                llvm::to_vector_of<int64_t>(llvm::concat<const int64_t>(
                    batchAxes, columnAxes, depthAxes))};
}

/// A float kernel without the widening that would only double its size.
static Kernel getNarrowest(TensorBuilder &b, Value values) {
  std::optional<WeightPath> path = WeightPath::trace(values);
  if (!path || path->conversions.empty())
    return {values};
  path->dropExactConversions();
  return {path->materialize(b)};
}

static Value packConstant(TensorBuilder &b, const Kernel &kernel,
                          const Layout &layout) {
  return PackOp::create(b, layout.panels.getPackedType(), kernel.values,
                        kernel.scale, layout.panels, layout.order);
}

static Value packAtRunTime(TensorBuilder &b, const Kernel &kernel,
                           const Layout &layout) {
  Value values = kernel.values;
  if (kernel.scheme)
    return buildPacking(b, values, kernel.scale, layout.panels, layout.order);
  // Panels of floats are a padded transpose, which fuses with its producer.
  auto panels = cast<PanelsAttr>(layout.panels);
  int64_t batches = panels.getBatches(), count = panels.getPanelsPerBatch();
  int64_t depth = panels.getDepth().getSize(),
          slots = panels.getDepth().getNumSlots();
  values = b.reshape(b.transpose(values, layout.order),
                     {batches, panels.getColumns(), depth});
  values = b.pad(
      values, b.constant(panels.getElementType(), 0), {0, 0, 0},
      {0, count * PanelsAttr::width - panels.getColumns(), slots - depth});
  return b.transpose(
      b.reshape(values, {batches, count, PanelsAttr::width, slots}),
      {0, 1, 3, 2});
}

static Value unpackConstant(TensorBuilder &b, const Kernel &kernel,
                            const Layout &layout, Type elementType) {
  PackedLayout panels = layout.panels;
  auto type = RankedTensorType::get(
      {panels.getBatches(), panels.getColumns(), panels.getDepth().getSize()},
      b.getF32Type());
  Value values =
      UnpackOp::create(b, type, packConstant(b, kernel, layout), panels);
  values = b.reshape(
      values,
      applyPermutation(getTensorType(kernel.values).getShape(), layout.order));
  return b.convert(b.transpose(values, invertPermutationVector(layout.order)),
                   elementType);
}

/// Rows per tile. 4 rows of i16 sums, or 6 of f32, fill 16 vector registers.
static int64_t getTileHeight(bool int8Activations) {
  return int8Activations ? 4 : 6;
}

static TileRowsOp tileRows(TensorBuilder &b, Value input, size_t numLeading,
                           PackedLayout panels, bool toInt8) {
  // Layers share their rows, however each one's weights are grouped.
  auto tiles =
      TilesAttr::get(b.getContext(), panels.getBatches(), getTileHeight(toInt8),
                     panels.getDepth().mergeGroups(),
                     toInt8 ? Type(b.getI8Type()) : b.getF32Type());
  SmallVector<int64_t> shape(
      getTensorType(input).getShape().take_front(numLeading));
  shape.push_back(tiles.getRowBytes());
  return TileRowsOp::create(b, RankedTensorType::get(shape, b.getI8Type()),
                            b.convert(input, b.getF32Type()), tiles);
}

/// `rounded` is what tensor cores get in place of f32, or null.
static Value buildMatmul(TensorBuilder &b, const Product &product, Value packed,
                         PackedLayout panels, Type rounded,
                         bool transposed = false) {
  const Contraction &contraction = product.contraction;
  ArrayRef<int64_t> kernelShape =
      getTensorType(product.kernel.values).getShape();
  Contraction::Labels labels =
      contraction.getKernelLabels(contraction.getBatchAxes());
  llvm::append_range(labels, contraction.getRowLabels());

  // Only the rows may stay dynamic.
  SmallVector<int64_t> inputShape(getTensorType(product.input).getShape());
  for (auto [extent, axis] :
       llvm::zip(inputShape,
                 Contraction::findAxes(contraction.input, contraction.kernel)))
    if (axis < std::ssize(kernelShape))
      extent = kernelShape[axis];
  auto fragments = dyn_cast<FragmentsAttr>(panels);
  Value input = product.input;
  // Widened activations would only be split again.
  if (Value narrow = matchUnary<arith::ExtFOp>(input); narrow && fragments)
    input = narrow;
  input = b.castTo(input, getTensorType(input).clone(inputShape));
  Contraction::Labels inputLabels = labels;
  llvm::append_range(inputLabels, contraction.getKernelLabels(
                                      contraction.getContractedAxes()));
  input =
      b.transpose(input, Contraction::findAxes(inputLabels, contraction.input));

  Value rows =
      fragments
          ? stageActivations(b, input, std::ssize(labels), fragments,
                             {product.int8Activations, rounded})
          : tileRows(b, input, labels.size(),
                     transposed ? cast<PanelsAttr>(panels).transpose() : panels,
                     product.int8Activations);
  TilesAttr tiles =
      fragments ? TilesAttr() : rows.getDefiningOp<TileRowsOp>().getTiles();
  SmallVector<int64_t> shape(getTensorType(rows).getShape().drop_back());
  for (int64_t axis : contraction.getFeatureAxes()) {
    shape.push_back(kernelShape[axis]);
    labels.push_back(contraction.kernel[axis]);
  }
  Value sum = MatmulOp::create(b, RankedTensorType::get(shape, b.getF32Type()),
                               rows, packed, tiles, panels, transposed);
  sum = b.addBias(sum, labels, product.bias, contraction.getBiasLabels(),
                  getTensorType(product.result).getElementType());
  return b.transpose(sum, Contraction::findAxes(contraction.output, labels));
}

static Product describe(TensorBuilder &b, LayerOpInterface layer) {
  Product product{
      layer.getContraction(), layer.getInput(), {}, layer.getBias()};
  product.result = layer->getResult(0);
  if (auto quantized = dyn_cast<IntLayerOpInterface>(*layer)) {
    product.kernel = {layer.getKernel(), quantized.getScale(),
                      quantized.getScheme()};
    product.int8Activations = quantized.getInt8Activations();
  } else {
    product.kernel = getNarrowest(b, layer.getKernel());
  }
  return product;
}

/// Makes the kernel the operand that gives the result its contiguous axis.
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
static Value buildTransposedMatmul(TensorBuilder &b, const Product &product) {
  auto restored = product.kernel.values.getDefiningOp<DequantizeOp>();
  if (!restored || !restored.getType().getElementType().isF32())
    return {};
  Kernel kernel{restored.getCodes(), restored.getScale(), restored.getScheme()};
  const Contraction &contraction = product.contraction;
  SmallVector<int64_t> depthAxes = contraction.getFeatureAxes();
  if (!kernel.getKey() || contraction.getContractedAxes().empty() ||
      (kernel.scheme.isGrouped() && restored.getAxes() != ArrayRef(depthAxes)))
    return {};
  std::optional<Layout> layout =
      Layout::choose(TargetKind::Cpu, kernel, contraction.getBatchAxes(),
                     contraction.getContractedAxes(), depthAxes);
  if (!layout || !cast<PanelsAttr>(layout->panels).canBeTransposed())
    return {};
  return buildMatmul(b, product, packConstant(b, kernel, *layout),
                     layout->panels, /*rounded=*/{}, /*transposed=*/true);
}

/// An update of low rank, written out so that it joins the epilogue of what it
/// is added to. Null for any other product.
static Value unrollUpdate(TensorBuilder &b, const Product &product) {
  const Contraction &contraction = product.contraction;
  SmallVector<int64_t> summed = contraction.getContractedAxes();
  Value kernel = product.kernel.values, result = product.result;
  auto isStatic = [](Value tensor) {
    return getTensorType(tensor).hasStaticShape();
  };
  if (summed.size() != 1 || product.kernel.scheme || product.kernel.getKey() ||
      kernel.getDefiningOp<DequantizeOp>() || product.bias ||
      !isStatic(kernel) || !isStatic(product.input) || !result.hasOneUse() ||
      contraction.getFeatureAxes().empty())
    return {};
  int64_t rank = getTensorType(kernel).getDimSize(summed.front());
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
    kernel = b.barrier(
        b.transpose(kernel, Contraction::findAxes(labels, contraction.kernel)));
  SmallVector<TensorBuilder::Access> factors;
  for (int64_t term : llvm::seq(rank))
    for (auto [tensor, own] : {std::pair(product.input, contraction.input),
                               std::pair(kernel, labels)}) {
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

static bool fillsPanels(PackedLayout panels) {
  return panels.getColumns() >= PanelsAttr::width / 2;
}

static bool isWorthPackingAtRunTime(const Product &product,
                                    PackedLayout panels) {
  const Contraction &contraction = product.contraction;
  int64_t rows = multiplyExtents(
      product.input,
      Contraction::findAxes(contraction.getRowLabels(), contraction.input));
  // Packing a dequantized weight would make a float copy of it.
  return (!product.kernel.scheme || isa<FragmentsAttr>(panels)) &&
         !product.kernel.values.getDefiningOp<DequantizeOp>() &&
         (ShapedType::isDynamic(rows) || rows >= minRowsToPackAtRunTime) &&
         fillsPanels(panels) && panels.getDepth().getSize() >= DepthAttr::chunk;
}

namespace {
class PackLayers : public quant_peft::impl::PackLayersPassBase<PackLayers> {
public:
  using Base::Base;

private:
  void runOnOperation() override {
    Builder types(&getContext());
    rounded = llvm::StringSwitch<Type>(roundActivations)
                  .Case("f16", types.getF16Type())
                  .Case("bf16", types.getBF16Type())
                  .Default(nullptr);
    if (!roundActivations.empty() && (!rounded || target != TargetKind::Cuda)) {
      emitError(UnknownLoc::get(&getContext()))
          << "cannot round activations to '" << roundActivations
          << "'; the cuda target rounds to f16 or bf16";
      return signalPassFailure();
    }
    layouts.clear();
    getOperation().walk([&](Operation *op) {
      TensorBuilder b(op->getLoc(), op);
      if (auto layer = dyn_cast<LayerOpInterface>(op))
        rewrite(b, describe(b, layer));
      else if (auto linalgOp = dyn_cast<linalg::LinalgOp>(op))
        if (std::optional<MatchedContraction> matched =
                matchContraction(linalgOp))
          rewrite(b, describe(linalgOp, std::move(*matched)),
                  op->hasAttr(convolutionAttrName));
    });
    eraseDeadOps(getOperation());
    // Only now are the layouts known that other readers should share.
    getOperation().walk([&](DequantizeOp op) { readFromPanels(op); });
    getOperation().walk([&](EmbedOp op) { readFromPanels(op); });
    eraseDeadOps(getOperation());
  }

  void rewrite(TensorBuilder &b, Product product, bool isConvolution = false) {
    const Contraction &contraction = product.contraction;
    Type resultType = product.result.getType(),
         elementType = getElementTypeOrSelf(resultType);
    Type sumType = getSumType(
        {product.input.getType(), product.kernel.values.getType(),
         product.bias ? product.bias.getType() : resultType, resultType});
    std::optional<Layout> layout = Layout::choose(
        target, product.kernel, contraction.getBatchAxes(),
        contraction.getFeatureAxes(), contraction.getContractedAxes());
    // The few columns of a depthwise convolution would leave panels empty.
    if (layout && isConvolution && !fillsPanels(layout->panels))
      layout.reset();
    Attribute key = product.kernel.getKey();
    Value replacement = sumType.isF32() ? unrollUpdate(b, product) : Value();
    if (!replacement && sumType.isF32() && target == TargetKind::Cpu)
      replacement = buildTransposedMatmul(b, product);
    if (!replacement && layout && sumType.isF32() &&
        (key || isWorthPackingAtRunTime(product, layout->panels))) {
      if (key)
        layouts.try_emplace(key, *layout);
      Value packed = key ? packConstant(b, product.kernel, *layout)
                         : packAtRunTime(b, product.kernel, *layout);
      replacement = buildMatmul(b, product, packed, layout->panels, rounded);
    }
    if (!replacement) {
      // Linalg sums in the result's type, which may be too narrow.
      if (product.result.getDefiningOp<LayerOpInterface>() ||
          elementType == sumType)
        return;
      replacement = b.convert(b.contract(contraction, product.input,
                                         product.kernel.values, sumType),
                              elementType);
    }
    replacement = b.castTo(replacement, resultType);
    if (product.init)
      replacement = b.map({product.init, replacement},
                          [](ArrayRef<Term> x) { return x[0] + x[1]; });
    product.result.replaceAllUsesWith(replacement);
  }

  void readFromPanels(DequantizeOp op) {
    Kernel kernel{op.getCodes(), op.getScale(), op.getScheme()};
    Attribute key = kernel.getKey();
    if (!key || op.getType().getElementType().isF64())
      return;
    SmallVector<int64_t> columnAxes, depthAxes;
    for (int64_t axis : llvm::seq(op.getType().getRank())) {
      bool isDepth = op.getScheme().isGrouped()
                         ? llvm::is_contained(op.getAxes(), axis)
                         : op.getScale().getType().getDimSize(axis) == 1;
      (isDepth ? depthAxes : columnAxes).push_back(axis);
    }
    std::optional<Layout> layout =
        Layout::choose(target, kernel, {}, columnAxes, depthAxes);
    if (!layout)
      return;
    // Share a layer's panels, unless they group the codes in another way.
    const Layout &shared = layouts.try_emplace(key, *layout).first->second;
    if (!op.getScheme().isGrouped() ||
        ArrayRef(shared.order).take_back(depthAxes.size()) == op.getAxes())
      layout = shared;
    TensorBuilder b(op.getLoc(), op);
    op.replaceAllUsesWith(
        unpackConstant(b, kernel, *layout, op.getType().getElementType()));
  }

  void readFromPanels(EmbedOp op) {
    TensorBuilder b(op.getLoc(), op);
    Kernel table = getNarrowest(b, op.getTable());
    if (auto shared = layouts.find(table.getKey()); shared != layouts.end())
      op.getTableMutable().assign(unpackConstant(
          b, table, shared->second, op.getType().getElementType()));
  }

  /// The layout of each constant kernel, by its key.
  DenseMap<Attribute, Layout> layouts;
  Type rounded;
};
} // namespace
