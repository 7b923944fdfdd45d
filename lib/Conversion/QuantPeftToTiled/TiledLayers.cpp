//===- TiledLayers.cpp - Layers as dots -----------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "TiledLowerings.h"

#include "quant-peft/Analysis/LinalgMatchers.h"
#include "quant-peft/Codegen/Builders/PlainQuantizer.h"
#include "quant-peft/Conversion/Passes.h"
#include "quant-peft/Conversion/QuantPeftToLinalg/Lowerings.h"
#include "quant-peft/Dialect/Tiled/Tiled.h"

#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"

namespace mlir::quant_peft {
#define GEN_PASS_DEF_LOWERLAYERSFORTILESPASS
#include "quant-peft/Conversion/Passes.h.inc"
} // namespace mlir::quant_peft

#include "quant-peft/Codegen/Builders/Experts.h"

using namespace mlir;
using namespace mlir::quant_peft;
using Labels = Contraction::Labels;

namespace {
/// An operand of a contraction. Scales may have a further axis for their parts.
struct Factor {
  Value tensor;
  Labels labels;

  /// With the `summed` axes merged into the first of them, which is placed just
  /// before the label `next`, or last if the tensor lacks that.
  Factor merge(TensorBuilder &b, ArrayRef<unsigned> summed,
               unsigned next) const;
  /// The same, but with no other axis moved.
  Factor merge(TensorBuilder &b, ArrayRef<unsigned> summed) const;
};

/// A contraction along one axis.
class Dot {
public:
  Dot(const Contraction &contraction, Value input, Value kernel);

  /// Otherwise the op only multiplies pairs of vectors, or sums nothing.
  bool exists() const { return column && !summed.empty(); }

  /// Any `scale` has the axes of `kernel`, and applies to sums of products.
  Value build(TensorBuilder &b, Factor input, Factor kernel, Type sumType,
              Value scale = {}, SchemeAttr scheme = {}) const;

  Labels output, summed;
  /// Labels that only one operand has, and the row's only the other.
  std::optional<unsigned> row, column;
};
} // namespace

Factor Factor::merge(TensorBuilder &b, ArrayRef<unsigned> summed,
                     unsigned next) const {
  Labels order = llvm::filter_to_vector(labels, [&](unsigned label) {
    return !llvm::is_contained(summed, label);
  });
  int64_t first = llvm::find(order, next) - order.begin(),
          end = first + std::ssize(summed);
  order.insert(order.begin() + first, summed.begin(), summed.end());
  SmallVector<int64_t> permutation = Contraction::findAxes(order, labels);
  if (getTensorType(tensor).getRank() > std::ssize(labels))
    permutation.push_back(std::ssize(labels));
  Value merged = b.transpose(tensor, permutation);
  if (merged != tensor)
    merged.getDefiningOp()->setDiscardableAttr(precomputedAttrName,
                                               b.getUnitAttr());
  order.erase(order.begin() + first + 1, order.begin() + end);
  if (summed.size() == 1)
    return {merged, order};
  SmallVector<ReassociationIndices> groups;
  for (int64_t axis : llvm::seq<int64_t>(std::ssize(permutation)))
    (axis > first && axis < end ? groups.back() : groups.emplace_back())
        .push_back(axis);
  return {tensor::CollapseShapeOp::create(b, merged, groups), order};
}

Factor Factor::merge(TensorBuilder &b, ArrayRef<unsigned> summed) const {
  const unsigned *next = llvm::find(labels, summed.back());
  while (next != labels.end() && llvm::is_contained(summed, *next))
    ++next;
  return merge(b, summed, next == labels.end() ? summed.back() : *next);
}

/// The columns are the last axis that can be, and the rows the longest.
Dot::Dot(const Contraction &contraction, Value input, Value kernel)
    : output(contraction.output),
      summed(contraction.getKernelLabels(contraction.getContractedAxes())) {
  auto isInKernel = [&](unsigned label) {
    return llvm::is_contained(contraction.kernel, label);
  };
  // As an unsigned number, a dynamic extent is the longest.
  auto getExtent = [&](unsigned label) -> uint64_t {
    return getTensorType(isInKernel(label) ? kernel : input)
        .getDimSize(Contraction::findAxes(label, isInKernel(label)
                                                     ? contraction.kernel
                                                     : contraction.input)
                        .front());
  };
  Labels own = llvm::filter_to_vector(output, [&](unsigned label) {
    return !isInKernel(label) || !llvm::is_contained(contraction.input, label);
  });
  for (unsigned label : own)
    if (!column || getExtent(label) != 1 || getExtent(*column) == 1)
      column = label;
  for (unsigned label : own)
    if (isInKernel(label) != isInKernel(*column) &&
        (!row || getExtent(label) >= getExtent(*row)))
      row = label;
}

/// `tensor` without a widening that the dot would only undo.
static Value getNarrowest(Value tensor) {
  Value narrow = matchUnary<arith::ExtFOp>(tensor);
  return narrow ? narrow : tensor;
}

Value Dot::build(TensorBuilder &b, Factor input, Factor kernel, Type sumType,
                 Value scale, SchemeAttr scheme) const {
  Labels loops = output;
  loops.push_back(summed.front());
  auto access = [&](Value tensor, const Labels &labels) {
    return b.along(tensor, Contraction::findAxes(labels, loops));
  };
  // Codes are exact in bf16, whose products a TPU sums in f32.
  auto fitsBF16 = [](const Factor &factor) {
    Type element = getElementTypeOrSelf(getNarrowest(factor.tensor));
    return element.isBF16() || element.isInteger();
  };
  Type factorType = sumType.isF32() && fitsBF16(input) && fitsBF16(kernel)
                        ? b.getBF16Type()
                        : sumType;
  SmallVector<TensorBuilder::Access> operands;
  TensorBuilder::Shape shape(loops.size());
  for (const Factor &factor : {input, kernel}) {
    operands.push_back(access(
        b.convert(getNarrowest(factor.tensor), factorType), factor.labels));
    for (auto [loop, extent] :
         llvm::zip(Contraction::findAxes(factor.labels, loops),
                   b.getShape(factor.tensor)))
      if (!shape[loop] || isa<Attribute>(extent))
        shape[loop] = extent;
  }
  shape.pop_back();
  if (llvm::is_contained(input.labels, *column))
    std::swap(operands[0], operands[1]);

  if (scale) {
    operands.push_back(access(scale, kernel.labels));
    for (auto [index, label, extent] :
         llvm::zip(operands.back().indices, kernel.labels,
                   getTensorType(scale).getShape()))
      if (extent == 1)
        index = b.getAffineConstantExpr(0);
      else if (label == summed.front())
        index = index.floorDiv(scheme.getGroupSize());
  }
  Value sum = b.reduce(std::ssize(loops), operands,
                       b.whole(b.fill(shape, b.constant(sumType, 0))),
                       [&](ArrayRef<Term> x) -> SmallVector<Value> {
                         Term product = x[0].to(sumType) * x[1].to(sumType);
                         if (scale)
                           product = scheme.dividesByScale()
                                         ? product / x[2].to(sumType)
                                         : product * x[2].to(sumType);
                         return {x.back() + product};
                       })
                  .front();
  auto findAxis = [&](std::optional<unsigned> label) {
    return label ? Contraction::findAxes(*label, output).front() : -1;
  };
  sum.getDefiningOp()->setDiscardableAttr(
      tiled::dotAttrName,
      b.getDenseI64ArrayAttr({findAxis(row), findAxis(column)}));
  return sum;
}

Value quant_peft::buildDot(TensorBuilder &b, const Contraction &contraction,
                           Value input, Value kernel, Type sumType) {
  Dot dot(contraction, input, kernel);
  if (!dot.exists())
    return {};
  return dot.build(b, Factor{input, contraction.input}.merge(b, dot.summed),
                   Factor{kernel, contraction.kernel}.merge(b, dot.summed),
                   sumType);
}

/// Whether the scale of `layer` stays one if its contracted axes are merged.
static bool canMergeScale(IntLayerOpInterface layer) {
  SmallVector<int64_t> axes = layer.getContraction().getContractedAxes();
  return layer.getScheme().isGrouped() || axes.size() == 1 ||
         llvm::all_of(axes, [&](int64_t axis) {
           return layer.getScale().getType().getDimSize(axis) == 1;
         });
}

/// Null if `layer` is better left to the plain lowering.
static Value multiplyCodes(TensorBuilder &b, IntLayerOpInterface layer,
                           const Contraction &contraction, Value input,
                           Type sumType) {
  Dot dot(contraction, input, layer.getKernel());
  if (!dot.exists() || !canMergeScale(layer))
    return {};
  SchemeAttr scheme = layer.getScheme();
  PlainQuantizer(b, scheme, contraction.getContractedAxes())
      .requireScaleFits(layer, layer.getScale(), layer.getKernel());

  // A TPU repeats a scale down a column more easily than along a row. But codes
  // that a lookup shares must not be stored a second time.
  bool movesDepth =
      scheme.isGrouped() &&
      llvm::none_of(layer.getKernel().getUsers(), llvm::IsaPred<DequantizeOp>);
  auto merge = [&](Value tensor) {
    Factor factor{tensor, contraction.kernel};
    return movesDepth ? factor.merge(b, dot.summed, *dot.column)
                      : factor.merge(b, dot.summed);
  };
  auto findDepth = [&](const Factor &factor) {
    return Contraction::findAxes(dot.summed.front(), factor.labels).front();
  };
  Factor rows = Factor{input, contraction.input}.merge(b, dot.summed),
         codes = merge(layer.getKernel());
  Value scale = merge(layer.getScale()).tensor;
  if (layer.getInt8Activations())
    rows.tensor = roundActivationsForTiles(b, rows.tensor, findDepth(rows));

  bool scalesWholeTiles =
      getTensorType(scale).getDimSize(findDepth(codes)) == 1 ||
      (scheme.isGrouped() && scheme.getGroupSize() % tiled::lanes == 0);
  if (scalesWholeTiles && scheme.getNumScaleParts() == 1 && !scheme.hasTable())
    return dot.build(b, rows, codes, sumType, scale, scheme);
  codes.tensor =
      decodeForTiles(b, scheme, codes.tensor, scale, findDepth(codes));
  return dot.build(b, rows, codes, sumType);
}

/// A grid cannot choose its blocks by data, so every expert takes every row.
static Value runAllExperts(TensorBuilder &b, LayerOpInterface layer) {
  if (!layer.getExperts())
    return {};
  requireExpertsForRows(b, layer);
  Value experts = checkExperts(b, layer);
  RankedTensorType input = layer.getInput().getType(),
                   type = getTensorType(layer->getResult(0));
  auto depth = static_cast<unsigned>(input.getRank() - 1);
  Contraction all{llvm::to_vector(llvm::seq(depth + 1)),
                  {depth + 1, depth, depth + 2},
                  llvm::to_vector(llvm::seq(depth))};
  all.output.append({depth + 1, depth + 2});
  if (layer.getContraction().getContractedAxes().front() == 2)
    std::swap(all.kernel[1], all.kernel[2]);
  SmallVector<int64_t> shape(input.getShape().drop_back());
  shape.append(
      {layer.getKernel().getType().getDimSize(0), type.getShape().back()});
  auto quantized = dyn_cast<IntLayerOpInterface>(*layer);
  Value products =
      quantized
          ? createLayer(b, layer.getLoc(), type.clone(shape), all,
                        layer.getInput(),
                        {layer.getKernel(), quantized.getScale(),
                         quantized.getScheme(), quantized.getInt8Activations()},
                        Value(), getLayerPath(layer))
          : createLayer(b, layer.getLoc(), type.clone(shape), all,
                        layer.getInput(), layer.getKernel(), Value(),
                        getLayerPath(layer));
  return b.generate(b.getShape(layer->getResult(0)), b.whole(experts),
                    [&](ArrayRef<Term> x) {
                      SmallVector<Value> position = b.loopIndices(depth);
                      position.append({x[0].to(b.getIndexType()),
                                       b.loopIndex(type.getRank() - 1)});
                      return b.extract(products, position);
                    });
}

static Value lowerLayer(TensorBuilder &b, LayerOpInterface layer) {
  Contraction contraction = layer.getContraction();
  Value input =
      b.repeatForKernel(contraction, layer.getInput(), layer.getKernel());
  Type resultType = getElementTypeOrSelf(layer->getResult(0));
  SmallVector<Type> types(layer->getOperandTypes());
  types.push_back(resultType);
  auto quantized = dyn_cast<IntLayerOpInterface>(*layer);
  Value sum = quantized ? multiplyCodes(b, quantized, contraction, input,
                                        getSumType(types))
                        : buildDot(b, contraction, input, layer.getKernel(),
                                   getSumType(types));
  return sum ? b.addBias(sum, contraction.output, layer.getBias(),
                         contraction.getBiasLabels(), resultType)
             : Value();
}

/// Restores only the rows that are read. Null unless the table is quantized.
static Value lowerLookup(TensorBuilder &b, EmbedOp op) {
  auto table = op.getTable().getDefiningOp<DequantizeOp>();
  if (!table ||
      (table.getScheme().isGrouped() && llvm::is_contained(table.getAxes(), 0)))
    return {};
  SmallVector<int64_t> axes;
  for (int64_t axis : table.getAxes())
    if (axis > 0)
      axes.push_back(axis - 1 + op.getIds().getType().getRank());
  Value codes = b.lookUp(table.getCodes(), op.getIds());
  return DequantizeOp::create(b, op.getType(), codes,
                              b.lookUp(table.getScale(), op.getIds()),
                              table.getScheme(), axes);
}

namespace {
struct LowerLayersForTiles
    : quant_peft::impl::LowerLayersForTilesPassBase<LowerLayersForTiles> {
  void runOnOperation() override {
    replaceAll(runAllExperts);
    // Layers come first, while it shows which codes a lookup shares.
    replaceAll(lowerLayer);
    replaceAll(lowerLookup);
  }

  template <typename Op>
  void replaceAll(Value (*lower)(TensorBuilder &, Op)) {
    getOperation().walk([&](Op op) {
      TensorBuilder b(getLoweredLoc(op), op);
      if (Value lowered = lower(b, op)) {
        Value result = op->getResult(0);
        result.replaceAllUsesWith(b.castTo(lowered, result.getType()));
        op.erase();
      }
    });
  }
};
} // namespace
