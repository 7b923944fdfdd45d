//===- PlainLowering.cpp - Reads our own lowering back --------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// A format's arithmetic is written once, so no pattern repeats it. Each scheme
// that the types allow is lowered again, and the results are compared.
//
//===----------------------------------------------------------------------===//

#include "Dequantization.h"

#include "quant-peft/Analysis/WeightPath.h"
#include "quant-peft/Codegen/Builders/PlainQuantizer.h"
#include "quant-peft/Weights/Evaluator.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"

using namespace mlir;
using namespace mlir::quant_peft;

namespace {
/// Whether two values are computed alike from the same values, wherever their
/// constants stand and however often something is repeated.
class Comparison {
public:
  bool areSame(Value lhs, Value rhs) {
    if (lhs == rhs || seen.contains({lhs, rhs}))
      return true;
    Operation *left = lhs.getDefiningOp(), *right = rhs.getDefiningOp();
    if (!left || !right || lhs.getType() != rhs.getType() ||
        cast<OpResult>(lhs).getResultNumber() !=
            cast<OpResult>(rhs).getResultNumber() ||
        !areSame(left, right))
      return false;
    seen.insert({lhs, rhs});
    return true;
  }

private:
  bool areSame(Operation *lhs, Operation *rhs) {
    auto compare = [&](Value x, Value y) { return areSame(x, y); };
    if (lhs->getName() != rhs->getName() ||
        lhs->getPropertiesAsAttribute() != rhs->getPropertiesAsAttribute() ||
        !llvm::equal(lhs->getOperands(), rhs->getOperands(), compare))
      return false;
    for (auto [left, right] : llvm::zip(lhs->getRegions(), rhs->getRegions())) {
      if (!left.hasOneBlock() || !right.hasOneBlock())
        return false;
      for (auto [x, y] : llvm::zip(left.getArguments(), right.getArguments()))
        seen.insert({x, y});
      if (!areSame(&left.front().back(), &right.front().back()))
        return false;
    }
    return true;
  }

  DenseSet<std::pair<Value, Value>> seen;
};
} // namespace

/// Whether `build` would compute `values` again.
static bool isBuiltBy(ArrayRef<Value> values,
                      function_ref<SmallVector<Value>(TensorBuilder &)> build) {
  Block trial;
  TensorBuilder b(values.front().getLoc(), values.front().getContext());
  b.setInsertionPointToEnd(&trial);
  return llvm::equal(values, build(b), [](Value lhs, Value rhs) {
    return Comparison().areSame(lhs, rhs);
  });
}

/// `value`, and what it is mapped from.
static SmallVector<Value> listSources(Value value) {
  constexpr size_t mostSteps = 4;
  SmallVector<Value> sources = {value};
  for (linalg::GenericOp op;
       sources.size() < mostSteps &&
       (op = sources.back().getDefiningOp<linalg::GenericOp>()) &&
       op.getNumDpsInputs() && isa<RankedTensorType>(op->getOperandTypes()[0]);)
    sources.push_back(op->getOperand(0));
  return sources;
}

/// Formats without options come first, since they have the shorter names.
static SmallVector<qpf::Scheme> listSchemes(int64_t bits, Type scaleType,
                                            int64_t groupSize) {
  SmallVector<qpf::Scheme> schemes, varied;
  qpf::Result<std::vector<const qpf::WeightFormat *>> formats =
      qpf::listFormats();
  if (!formats)
    return {};
  for (const qpf::WeightFormat *format : *formats) {
    qpf::Scheme scheme(*format);
    const qpf::SchemeOptions &options = format->properties.options;
    if (scheme.getBits() != bits || !scheme.hasCodes())
      continue;
    schemes.push_back(scheme);
    if (options.scaleType)
      scheme.scaleType = toScaleType(scaleType);
    if (options.grouping) {
      scheme.groupSize = groupSize;
      scheme.granularity =
          groupSize ? qpf::Granularity::Group : qpf::Granularity::LastAxis;
    }
    varied.push_back(scheme);
    if (options.scaleType && scheme.dividesByScale())
      varied.emplace_back(scheme).scaling = qpf::Scaling::Step;
    if (options.zeroPoint)
      varied.emplace_back(scheme).scaling = qpf::Scaling::StepAndZeroPoint;
  }
  schemes.append(varied);
  return schemes;
}

/// The size that the scales of `op` suggest, or 0 for no groups.
static int64_t guessGroupSize(linalg::GenericOp op, ArrayRef<int64_t> axes) {
  int64_t size = 0, depth = 1;
  op.getIndexingMapsArray()[1]
      .getResult(axes.back())
      .walk([&](AffineExpr part) {
        if (part.getKind() == AffineExprKind::FloorDiv)
          if (auto divisor = dyn_cast<AffineConstantExpr>(
                  cast<AffineBinaryOpExpr>(part).getRHS()))
            size = divisor.getValue();
      });
  for (int64_t axis : axes)
    depth *= getTensorType(op.getResult(0)).getDimSize(axis);
  int64_t count = getTensorType(op.getInputs()[1]).getDimSize(axes.back());
  return size > 0 || count <= 1 ? std::max<int64_t>(size, 0) : depth / count;
}

/// Brings back the `quantize` of a weight that `kernel` was lowered from.
static bool raiseQuantize(TensorBuilder &b, QuantizedKernel &kernel,
                          ArrayRef<int64_t> contracted) {
  SmallVector<int64_t> axes(contracted);
  if (!kernel.scheme.isGrouped())
    axes = llvm::filter_to_vector(
        llvm::seq(getTensorType(kernel.codes).getRank()), [&](int64_t axis) {
          return getTensorType(kernel.scale).getDimSize(axis) == 1;
        });
  for (Value weight : listSources(kernel.codes)) {
    auto quantize = [&](TensorBuilder &trial) -> SmallVector<Value> {
      auto [codes, scale] =
          PlainQuantizer(trial, kernel.scheme, axes).quantize(weight, {});
      return {codes, scale};
    };
    if (getElementTypeOrSelf(weight).isFloat() && WeightPath::trace(weight) &&
        getTensorType(weight).getShape() ==
            getTensorType(kernel.codes).getShape() &&
        isBuiltBy({kernel.codes, kernel.scale}, quantize)) {
      auto op = QuantizeOp::create(b, weight, Value(), kernel.scheme, axes);
      std::tie(kernel.codes, kernel.scale) =
          std::pair(op.getCodes(), op.getScale());
      return true;
    }
  }
  return false;
}

std::optional<QuantizedKernel>
quant_peft::matchPlainLowering(TensorBuilder &b, Value values,
                               ArrayRef<int64_t> axes) {
  auto op = values.getDefiningOp<linalg::GenericOp>();
  auto hasRank = [&](Type type) {
    auto tensor = dyn_cast<RankedTensorType>(type);
    return tensor && tensor.getRank() == getTensorType(values).getRank();
  };
  if (!op || op.getNumDpsInputs() < 2 || op.hasDynamicShape() ||
      !llvm::all_of(op->getOperandTypes(), hasRank))
    return std::nullopt;
  Value codes = op.getInputs().front();
  auto codeType = dyn_cast<IntegerType>(getElementTypeOrSelf(codes));
  if (!codeType || !getElementTypeOrSelf(values).isFloat())
    return std::nullopt;

  SmallVector<Value> scales = listSources(op.getInputs()[1]);
  for (Value scale : llvm::reverse(scales)) {
    for (const qpf::Scheme &each :
         listSchemes(codeType.getWidth(), getElementTypeOrSelf(scale),
                     guessGroupSize(op, axes))) {
      QuantizedKernel kernel{codes, scale,
                             SchemeAttr::get(b.getContext(), each)};
      auto dequantize = [&](TensorBuilder &trial) -> SmallVector<Value> {
        return {PlainQuantizer(trial, kernel.scheme, axes)
                    .dequantize(codes, scale, getElementTypeOrSelf(values))};
      };
      if (succeeded(verifyCodesAndScale(std::nullopt, kernel.scheme,
                                        getTensorType(codes),
                                        getTensorType(scale), axes)) &&
          isBuiltBy(values, dequantize) &&
          (raiseQuantize(b, kernel, axes) ||
           (precompute(codes) && precompute(scale))))
        return kernel;
    }
  }
  return std::nullopt;
}
