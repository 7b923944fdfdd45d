//===- QuantToQuantPeft.cpp - Upstream quant types as schemes -------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "QuantizedStablehlo.h"

#include "quant-peft/Codegen/Builders/TensorBuilder.h"
#include "quant-peft/Conversion/Passes.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Quant/IR/Quant.h"
#include "mlir/Dialect/Quant/IR/QuantTypes.h"
#include "mlir/IR/AttrTypeSubElements.h"

namespace mlir::quant_peft {
#define GEN_PASS_DEF_CONVERTQUANTTOQUANTPEFTPASS
#include "quant-peft/Conversion/Passes.h.inc"
} // namespace mlir::quant_peft

using namespace mlir;
using namespace mlir::quant_peft;

namespace {
/// The parameters of any uniform type, on tensors of one shape.
class Uniform {
public:
  static FailureOr<Uniform> get(Operation *op, Type type);

  Value quantize(TensorBuilder &b, Value values) const;
  Value dequantize(TensorBuilder &b, Value codes) const;

private:
  /// `tensor`, with the static extents that its number of scales implies.
  Value refineShape(TensorBuilder &b, Value tensor) const;
  Value buildConstant(TensorBuilder &b, ArrayRef<double> numbers,
                      ArrayRef<int64_t> extents, Type type) const;
  /// Calls `body` with each element, its step and its zero point.
  Value map(TensorBuilder &b, Value tensor, TensorBuilder::Body body) const;
  /// Null if no scheme has these values.
  Value buildDequantizeOp(TensorBuilder &b, Value codes) const;

  quant::QuantizedType type;
  SmallVector<double> steps, zeros;
  /// Of the parameters, and of the block that shares each.
  SmallVector<int64_t> shape, block;
};
} // namespace

FailureOr<Uniform> Uniform::get(Operation *op, Type type) {
  auto tensor = dyn_cast<RankedTensorType>(type);
  Type element = tensor ? tensor.getElementType() : Type();
  Uniform found;
  found.shape = found.block =
      SmallVector<int64_t>(tensor ? tensor.getRank() : 0, 1);
  if (auto whole = dyn_cast_if_present<quant::UniformQuantizedType>(element)) {
    found.steps = {whole.getScale()};
    found.zeros = {static_cast<double>(whole.getZeroPoint())};
  } else if (auto perAxis =
                 dyn_cast_if_present<quant::UniformQuantizedPerAxisType>(
                     element);
             perAxis && perAxis.getQuantizedDimension() < tensor.getRank()) {
    found.steps.assign(perAxis.getScales());
    llvm::append_range(found.zeros, perAxis.getZeroPoints());
    found.shape[perAxis.getQuantizedDimension()] = std::ssize(found.steps);
  } else if (auto blocks =
                 dyn_cast_if_present<quant::UniformQuantizedSubChannelType>(
                     element);
             blocks &&
             blocks.getScales().getType().getRank() == tensor.getRank()) {
    for (const APFloat &step : blocks.getScales().getValues<APFloat>())
      found.steps.push_back(step.convertToDouble());
    for (const APInt &zero : blocks.getZeroPoints().getValues<APInt>())
      found.zeros.push_back(zero.roundToDouble(blocks.isSigned()));
    found.shape.assign(blocks.getScales().getType().getShape());
    for (auto [axis, size] : blocks.getBlockSizeInfo())
      if (axis < tensor.getRank())
        found.block[axis] = size;
  } else {
    return emitError(op->getLoc())
           << "no scheme matches " << type
           << ": it is no ranked tensor of a uniform type";
  }
  found.type = cast<quant::QuantizedType>(element);
  for (auto [extent, count, size] :
       llvm::zip(tensor.getShape(), found.shape, found.block))
    if (count > 1 && !mayBeEqual(extent, count * size))
      return emitError(op->getLoc()) << type << " has " << count
                                     << " scales for " << extent << " elements";
  return found;
}

Value Uniform::refineShape(TensorBuilder &b, Value tensor) const {
  SmallVector<int64_t> known(getTensorType(tensor).getShape());
  for (auto [extent, count, size] : llvm::zip(known, shape, block))
    if (count > 1)
      extent = count * size;
  return b.castTo(tensor, getTensorType(tensor).clone(known));
}

Value Uniform::buildConstant(TensorBuilder &b, ArrayRef<double> numbers,
                             ArrayRef<int64_t> extents, Type element) const {
  return arith::ConstantOp::create(
      b, DenseElementsAttr::get(
             RankedTensorType::get(extents, element),
             llvm::map_to_vector(numbers, [&](double number) {
               return b.getFloatAttr(element, number).getValue();
             })));
}

Value Uniform::map(TensorBuilder &b, Value tensor,
                   TensorBuilder::Body body) const {
  tensor = refineShape(b, tensor);
  SmallVector<TensorBuilder::Access> inputs = {b.whole(tensor)};
  for (ArrayRef<double> numbers : {ArrayRef(steps), ArrayRef(zeros)}) {
    inputs.push_back(b.broadcasting(
        buildConstant(b, numbers, shape, type.getExpressedType())));
    for (auto [index, size] : llvm::zip(inputs.back().indices, block))
      index = index.floorDiv(size);
  }
  return b.generate(b.getShape(tensor), inputs, body);
}

/// In the order of StableHLO's specification, which decides ties.
Value Uniform::quantize(TensorBuilder &b, Value values) const {
  return map(b, values, [&](ArrayRef<Term> x) {
    int64_t lowest = type.getStorageTypeMin(),
            highest = type.getStorageTypeMax();
    bool isWide = type.getStorageTypeIntegralWidth() > 16;
    Term code =
        (x[0] / x[1] + x[2]).clamp(lowest, highest).apply<math::RoundEvenOp>();
    // A bound may have been rounded up to the float's precision.
    return code.isNaN()
        .select(x[2], code)
        .to(b.getIntegerType(isWide ? 64 : 32))
        .clamp(lowest, highest)
        .to(type.getStorageType());
  });
}

Value Uniform::buildDequantizeOp(TensorBuilder &b, Value codes) const {
  Type real = type.getExpressedType();
  unsigned bits = type.getStorageTypeIntegralWidth();
  auto axes = llvm::filter_to_vector(
      llvm::seq<int64_t>(std::ssize(shape)),
      [&](int64_t axis) { return shape[axis] > 1 && block[axis] > 1; });
  if (!type.isSigned() || (bits != 4 && bits != 8) || axes.size() > 1 ||
      !isa<Float16Type, BFloat16Type, Float32Type>(real) ||
      llvm::any_of(zeros, [](double zero) { return zero != 0; }))
    return {};
  qpf::Scheme scheme(*qpf::findFormat(bits == 4 ? "int4" : "int8"));
  scheme.scaling = qpf::Scaling::Step;
  auto attribute = SchemeAttr::get(b.getContext(), scheme).withScaleType(real);
  codes = refineShape(b, codes);
  return DequantizeOp::create(
      b, getTensorType(codes).clone(real), codes,
      buildConstant(b, steps, shape, real),
      axes.empty() ? attribute : attribute.withGroups(block[axes.front()]),
      axes);
}

Value Uniform::dequantize(TensorBuilder &b, Value codes) const {
  if (Value restored = buildDequantizeOp(b, codes))
    return restored;
  return map(b, codes, [&](ArrayRef<Term> x) {
    Type real = x[1].getType();
    Term code = type.isSigned()
                    ? x[0].to(real)
                    : b.term(Value(arith::UIToFPOp::create(b, real, x[0])));
    return (code - x[2]) * x[1];
  });
}

static Type getCodesType(Type type) {
  return quant::QuantizedType::castToStorageType(type);
}

static LogicalResult convert(quant::QuantizeCastOp op) {
  FailureOr<Uniform> uniform = Uniform::get(op, op.getType());
  if (failed(uniform))
    return failure();
  TensorBuilder b(op.getLoc(), op);
  Value codes =
      b.castTo(uniform->quantize(b, op.getInput()), getCodesType(op.getType()));
  op.replaceAllUsesWith(
      quant::StorageCastOp::create(b, op.getType(), codes).getResult());
  op.erase();
  return success();
}

static LogicalResult convert(quant::DequantizeCastOp op) {
  FailureOr<Uniform> uniform = Uniform::get(op, op.getInput().getType());
  if (failed(uniform))
    return failure();
  TensorBuilder b(op.getLoc(), op);
  Value codes = quant::StorageCastOp::create(
      b, getCodesType(op.getInput().getType()), op.getInput());
  Value values = b.castTo(uniform->dequantize(b, codes), op.getType());
  if (auto rounding = op.getInput().getDefiningOp<quant::QuantizeCastOp>()) {
    values = b.map({rounding.getInput(), values},
                   [](ArrayRef<Term> x) { return x[1]; });
    values.getDefiningOp()->setDiscardableAttr(straightThroughAttrName,
                                               b.getUnitAttr());
  }
  op.replaceAllUsesWith(values);
  op.erase();
  return success();
}

static void markUnsigned(func::FuncOp function) {
  auto mark = [](Type type, function_ref<void(StringRef, Attribute)> set) {
    auto element = dyn_cast<quant::QuantizedType>(getElementTypeOrSelf(type));
    if (element && !element.isSigned())
      set(unsignedAttrName, UnitAttr::get(type.getContext()));
  };
  for (auto [number, type] : llvm::enumerate(function.getArgumentTypes()))
    mark(type, [&](StringRef name, Attribute value) {
      function.setArgAttr(number, name, value);
    });
  for (auto [number, type] : llvm::enumerate(function.getResultTypes()))
    mark(type, [&](StringRef name, Attribute value) {
      function.setResultAttr(number, name, value);
    });
}

namespace {
struct ConvertQuantToQuantPeft
    : quant_peft::impl::ConvertQuantToQuantPeftPassBase<
          ConvertQuantToQuantPeft> {
  void runOnOperation() override {
    // A `dcast` comes first, while it can see the `qcast` that it undoes.
    auto convertEach = [](auto op) -> WalkResult { return convert(op); };
    if (failed(expandQuantizedStablehlo(getOperation())) ||
        getOperation()
            .walk([&](quant::DequantizeCastOp op) { return convertEach(op); })
            .wasInterrupted() ||
        getOperation()
            .walk([&](quant::QuantizeCastOp op) { return convertEach(op); })
            .wasInterrupted())
      return signalPassFailure();

    getOperation().walk(markUnsigned);
    AttrTypeReplacer replacer;
    replacer.addReplacement(
        [](quant::QuantizedType type) { return type.getStorageType(); });
    // Constants are left alone, since a weight's data would be copied.
    replacer.addReplacement([](ElementsAttr data) {
      return std::pair(Attribute(data), WalkResult::skip());
    });
    replacer.recursivelyReplaceElementsIn(getOperation(), /*replaceAttrs=*/true,
                                          /*replaceLocs=*/false,
                                          /*replaceTypes=*/true);
    getOperation().walk([](quant::StorageCastOp cast) {
      cast->replaceAllUsesWith(cast->getOperands());
      cast.erase();
    });
  }
};
} // namespace
