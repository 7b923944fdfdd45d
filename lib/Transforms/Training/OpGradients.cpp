//===- OpGradients.cpp - Gradients of tensor and quant_peft ops -----------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Idioms.h"
#include "RecurrenceGradient.h"
#include "quant-peft/Transforms/Training/Tape.h"

#include "quant-peft/Analysis/GradientMark.h"
#include "quant-peft/Analysis/LinalgMatchers.h"
#include "quant-peft/Analysis/Softmax.h"
#include "quant-peft/Codegen/Builders/Attention.h"
#include "quant-peft/Codegen/Builders/Experts.h"
#include "quant-peft/Codegen/Builders/ExtentProduct.h"

#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;
using namespace mlir::quant_peft;

//===----------------------------------------------------------------------===//
// Patterns of several ops
//===----------------------------------------------------------------------===//

/// Needs only the result, and nothing flows through the maximum.
static void differentiateSoftmax(Tape &tape, const MatchedSoftmax &softmax,
                                 Value result, Value dy) {
  TensorBuilder &b = tape.b;
  tape.add(softmax.input, [&] {
    Value y = tape.recall(result);
    Type type = getSumType(y.getType());
    auto rows = llvm::to_vector(llvm::seq(getTensorType(y).getRank()));
    llvm::erase(rows, softmax.axis);
    Value means = sumOverOthers(
        b,
        b.map({dy, y},
              [&](ArrayRef<Term> x) { return x[0].to(type) * x[1].to(type); }),
        rows);
    return b.generate(b.getShape(y),
                      {b.whole(dy), b.whole(y), b.along(means, rows)},
                      [&](ArrayRef<Term> x) {
                        return (x[0].to(type) - x[2]) * x[1].to(type);
                      });
  });
}

//===----------------------------------------------------------------------===//
// Tensors
//===----------------------------------------------------------------------===//

/// Surrounds `dy` with zeros. A concatenation fuses, and an insertion does not.
static Value spreadSlice(Tape &tape, tensor::ExtractSliceOp op, Value dy) {
  TensorBuilder &b = tape.b;
  bool isPadding = op.hasUnitStride() && op.getOffsets().empty();
  TensorBuilder::Shape whole = b.getShape(op.getSource());
  SmallVector<int64_t> after;
  for (auto [extent, offset, size] :
       llvm::zip(whole, op.getStaticOffsets(), op.getMixedSizes())) {
    std::optional<int64_t> known = getConstantIntValue(extent),
                           taken = getConstantIntValue(size);
    after.push_back(isPadding && known && taken ? *known - offset - *taken : 0);
    isPadding &= (known && taken) ||
                 (offset == 0 && ExtentProduct(extent) == ExtentProduct(size));
  }
  if (!isPadding)
    return tensor::InsertSliceOp::create(
        b, dy, tape.zerosLike(op.getSource()), op.getMixedOffsets(),
        op.getMixedSizes(), op.getMixedStrides());
  return b.pad(b.reshape(dy, op.getStaticSizes()),
               b.constant(getElementTypeOrSelf(dy), 0), op.getStaticOffsets(),
               after);
}

static LogicalResult addToFirst(Tape &tape, Operation *op,
                                function_ref<Value()> cotangent) {
  tape.add(op->getOperand(0), cotangent);
  return success();
}

static LogicalResult differentiate(Tape &tape, tensor::ExtractSliceOp op,
                                   Value dy) {
  return addToFirst(tape, op, [&] { return spreadSlice(tape, op, dy); });
}

static LogicalResult differentiate(Tape &tape, tensor::CastOp op, Value dy) {
  return addToFirst(tape, op, [&] { return dy; });
}

static LogicalResult differentiate(Tape &tape, tensor::CollapseShapeOp op,
                                   Value dy) {
  return addToFirst(tape, op, [&] {
    return tensor::ExpandShapeOp::create(
        tape.b, op.getSrcType().clone(getElementTypeOrSelf(dy)), dy,
        op.getReassociationIndices(), tape.b.getShape(op.getSrc()));
  });
}

static LogicalResult differentiate(Tape &tape, tensor::ExpandShapeOp op,
                                   Value dy) {
  return addToFirst(tape, op, [&] {
    return tensor::CollapseShapeOp::create(tape.b, dy,
                                           op.getReassociationIndices());
  });
}

static LogicalResult differentiate(Tape &tape, tensor::ReshapeOp op, Value dy) {
  return addToFirst(tape, op, [&] {
    return tape.b.reshape(dy, tape.b.getShape(op.getSource()));
  });
}

static LogicalResult differentiate(Tape &tape, tensor::SplatOp op, Value dy) {
  return addToFirst(tape, op, [&] {
    return tape.b.extract(sumOverOthers(tape.b, dy, {}), {})
        .to(op.getInput().getType());
  });
}

static LogicalResult differentiate(Tape &tape, tensor::InsertSliceOp op,
                                   Value dy) {
  tape.add(op.getSource(), [&] {
    return tensor::ExtractSliceOp::create(
        tape.b, op.getSourceType(), dy, op.getMixedOffsets(),
        op.getMixedSizes(), op.getMixedStrides());
  });
  tape.add(op.getDest(), [&] {
    return tensor::InsertSliceOp::create(
        tape.b, tape.zerosLike(op.getSource()), dy, op.getMixedOffsets(),
        op.getMixedSizes(), op.getMixedStrides());
  });
  return success();
}

static LogicalResult differentiate(Tape &tape, tensor::ConcatOp op, Value dy) {
  TensorBuilder &b = tape.b;
  auto axis = static_cast<int64_t>(op.getDim());
  Term offset = b.index(0);
  for (Value part : op.getInputs()) {
    OpFoldResult extent = b.getShape(part)[axis];
    tape.add(part, [&] { return b.slice(dy, axis, offset, extent); });
    offset = offset + b.term(extent);
  }
  return success();
}

static LogicalResult differentiate(Tape &tape, tensor::ExtractOp op, Value dy) {
  return addToFirst(tape, op, [&] {
    return op.getIndices().empty()
               ? tape.b.fill({}, dy)
               : tensor::InsertOp::create(tape.b, dy,
                                          tape.zerosLike(op.getTensor()),
                                          op.getIndices());
  });
}

//===----------------------------------------------------------------------===//
// Our ops
//===----------------------------------------------------------------------===//

/// A scale that comes with its codes has no gradient of its own.
static LogicalResult checkScale(Tape &tape, Operation *op, Value scale) {
  if (tape.isActive(scale) && !scale.getDefiningOp<QuantizeOp>())
    return reportNoRule(op) << " for its scale";
  return success();
}

/// `kernel` gives the floats that the layer multiplies by.
static void differentiateExperts(Tape &tape, LayerOpInterface op, Value dy,
                                 function_ref<Value()> kernel) {
  TensorBuilder &b = tape.b;
  Value experts = tape.recall(op.getExperts());
  bool transposed = op.getContraction().getContractedAxes().front() == 2;
  tape.add(op.getInput(), [&] {
    RankedTensorType input = op.getInput().getType();
    SmallVector<int64_t> shape(getTensorType(experts).getShape()),
        kept = llvm::to_vector(llvm::seq(input.getRank()));
    kept.back() = std::ssize(shape);
    shape.push_back(input.getShape().back());
    Value each =
        ExpertsOp::create(b, RankedTensorType::get(shape, getSumType(input)),
                          dy, kernel(), experts, !transposed, StringAttr());
    return kept.size() == shape.size() ? each : sumOverOthers(b, each, kept);
  });
  tape.add(op.getKernel(), [&] {
    Value input = tape.recall(op.getInput());
    ExpertBlocks blocks(b, experts, op.getKernel().getType().getDimSize(0));
    return transposed ? blocks.sumOuterProducts(dy, input)
                      : blocks.sumOuterProducts(input, dy);
  });
}

static LogicalResult differentiate(Tape &tape, LayerOpInterface op, Value dy) {
  Contraction contraction = op.getContraction();
  auto quantized = dyn_cast<IntLayerOpInterface>(*op);
  if (op.getBias())
    tape.add(op.getBias(), [&] {
      return sumOverOthers(tape.b, dy,
                           Contraction::findAxes(contraction.getBiasLabels(),
                                                 contraction.output));
    });
  auto kernel = [&]() -> Value {
    if (!quantized)
      return tape.recall(op.getKernel());
    auto restored = DequantizeOp::create(
        tape.b, op.getKernel().getType().clone(tape.b.getF32Type()),
        op.getKernel(), quantized.getScale(), quantized.getScheme(),
        contraction.getContractedAxes());
    if (quantized.getInt8Activations())
      restored->setDiscardableAttr(roundedProductsAttrName,
                                   tape.b.getUnitAttr());
    return restored;
  };
  if (op.getExperts())
    differentiateExperts(tape, op, dy, kernel);
  else
    differentiateContraction(tape, contraction, dy, op.getInput(),
                             op.getKernel(), kernel);
  return quantized ? checkScale(tape, op, quantized.getScale()) : success();
}

static LogicalResult differentiate(Tape &tape, AttentionOp op, Value dy) {
  TensorBuilder &b = tape.b;
  SmallVector<Value> operands = {op.getQuery(), op.getKey(), op.getValue()};
  auto gradient = AttentionGradientOp::create(
      b,
      llvm::map_to_vector(operands,
                          [&](Value operand) -> Type {
                            return getTensorType(operand).clone(b.getF32Type());
                          }),
      tape.recall(op.getQuery()), tape.recall(op.getKey()),
      tape.recall(op.getValue()), op.getMask(),
      op.getBias() ? tape.recall(op.getBias()) : Value(), op.getScaleAttr(),
      op.getSoftCapAttr(), op.getHiddenScoreAttr(), tape.recall(op), dy);
  for (auto [operand, result] : llvm::zip(operands, gradient.getResults()))
    tape.add(operand, [&] { return result; });
  if (op.getBias())
    tape.add(op.getBias(), [&] { return buildBiasGradient(b, gradient); });
  return success();
}

static LogicalResult differentiate(Tape &tape, EmbedOp op, Value dy) {
  TensorBuilder &b = tape.b;
  TensorBuilder::Shape table = b.getShape(op.getTable());
  return addToFirst(tape, op, [&] {
    Value positions = b.generate(
        b.getShape(dy), b.whole(op.getIds()), [&](ArrayRef<Term> id) {
          SmallVector<Value> indices = {
              id[0].to(b.getIndexType()).clamp(0, b.term(table.front()) - 1)};
          for (int64_t loop : llvm::seq(op.getIds().getType().getRank(),
                                        op.getType().getRank()))
            indices.push_back(b.loopIndex(loop));
          return b.linearize(indices, table);
        });
    return b.scatter(ScatterKind::Add, tape.zerosLike(op.getTable()), positions,
                     dy);
  });
}

/// Zero where the nearest multiple of the step has no code.
static Value clipGradient(Tape &tape, QuantizeOp op, Value dy) {
  TensorBuilder &b = tape.b;
  Value codes = tape.recall(op.getCodes());
  auto restore = [&](int code) -> Value {
    return DequantizeOp::create(
        b, getTensorType(dy).clone(b.getF32Type()),
        b.fill(b.getShape(dy), b.constant(getElementTypeOrSelf(codes), code)),
        tape.recall(op.getScale()), op.getScheme(), op.getAxes());
  };
  int64_t lowest = op.getScheme().getMinCode();
  return b.map({dy, tape.recall(op.getInput()), restore(0), restore(1)},
               [&](ArrayRef<Term> x) {
                 Term code = ((x[1].to(b.getF32Type()) - x[2]) / (x[3] - x[2]))
                                 .apply<math::RoundEvenOp>();
                 return ((code < lowest) | (code >= -lowest)).select(0, x[0]);
               });
}

static LogicalResult checkClipping(Operation *op, SchemeAttr scheme) {
  if (op->hasAttr(clippedAttrName) && scheme && scheme.hasTable())
    return reportNoRule(op)
           << " that clips to the uneven steps of " << scheme.getFormatName();
  return success();
}

static LogicalResult differentiate(Tape &tape, QuantizeOp op, Value dy) {
  if (failed(checkClipping(op, op.getScheme())))
    return failure();
  if (tape.findCotangent(op.getScale()))
    return reportNoRule(op) << " for its scale";
  return addToFirst(tape, op, [&] {
    return op->hasAttr(clippedAttrName) ? clipGradient(tape, op, dy) : dy;
  });
}

static LogicalResult differentiate(Tape &tape, DequantizeOp op, Value dy) {
  tape.add(op.getCodes(), [&] { return dy; });
  return checkScale(tape, op, op.getScale());
}

static LogicalResult differentiate(Tape &tape, DropoutOp op, Value dy) {
  return addToFirst(tape, op, [&] {
    return DropoutOp::create(tape.b, dy, op.getKey(), op.getRateAttr());
  });
}

static LogicalResult differentiate(Tape &tape, SimulateQuantOp op, Value dy) {
  SchemeAttr scheme = op.resolveScheme();
  if (failed(checkClipping(op, scheme)))
    return failure();
  if (op->hasAttr(clippedAttrName) && scheme && scheme.hasCodes())
    dy = clipGradient(tape,
                      QuantizeOp::create(tape.b, tape.recall(op.getInput()),
                                         Value(), scheme, op.resolveAxes()),
                      dy);
  tape.add(op.getInput(), [&] { return dy; });
  return success();
}

static LogicalResult differentiate(Tape &tape, ScatterOp op, Value dy) {
  TensorBuilder &b = tape.b;
  bool adds = op.getKind() == ScatterKind::Add;
  if ((!adds && op.getKind() != ScatterKind::Replace) ||
      op.getType().getRank() == 0 ||
      op.getIndices().getType().getShape() !=
          op.getUpdates().getType().getShape())
    return reportNoRule(op)
           << " unless it adds or replaces, with an update for each index";
  auto replace = [&](Value data, Value updates) -> Value {
    return ScatterOp::create(b, data, op.getIndices(), updates,
                             ScatterKind::Replace, op.getAxis(),
                             op.getWrapNegative());
  };
  tape.add(op.getData(), [&] {
    return adds ? dy : replace(dy, tape.zerosLike(op.getUpdates()));
  });
  tape.add(op.getUpdates(), [&] {
    // Among duplicates, only the update that stays has an effect.
    int64_t axis = op.getPositiveAxis();
    Term extent = b.term(b.getShape(dy)[axis]);
    Value winners;
    if (!adds)
      winners = replace(
          b.fill(b.getShape(dy), b.constant(b.getI64Type(), 0)),
          b.generate(b.getShape(op.getIndices()), {}, [&](ArrayRef<Term>) {
            return b.loopIndex(axis).to(b.getI64Type());
          }));
    return b.map(op.getIndices(), [&](ArrayRef<Term> x) {
      SmallVector<Value> target = b.loopIndices(op.getType().getRank());
      Term index = x[0].to(b.getIndexType()), own = b.term(target[axis]);
      target[axis] =
          (index < 0).select(index + extent, index).clamp(0, extent - 1);
      Term found = b.extract(dy, target);
      return adds ? found
                  : b.extract(winners, target)
                        .equals(own.to(b.getI64Type()))
                        .select(found, 0);
    });
  });
  return success();
}

static LogicalResult differentiateScalars(Tape &tape, Operation *op, Value dy) {
  for (OpOperand &operand : op->getOpOperands()) {
    if (!tape.isActive(operand.get()))
      continue;
    FailureOr<Value> part =
        differentiateScalar(tape, operand, tape.b.term(dy),
                            [&](Value value) { return tape.b.term(value); });
    if (failed(part))
      return failure();
    if (Value added = part.value_or(Value()))
      tape.add(operand.get(), [&] { return added; });
  }
  return success();
}

/// Gives each of `Ops` the rule above for a `Kind`, or else for itself.
template <typename Kind, typename... Ops>
static void attachRules(MLIRContext &context) {
  auto attach = [&]<typename Op>(Op *) {
    using Typed = std::conditional_t<std::is_void_v<Kind>, Op, Kind>;
    Op::template attachInterface<GradientModel<Typed, ::differentiate>>(
        context);
  };
  (attach(static_cast<Ops *>(nullptr)), ...);
}

void quant_peft::registerGradientModels(DialectRegistry &registry) {
  registry.addExtension(+[](MLIRContext *context, tensor::TensorDialect *) {
    using namespace tensor;
    attachRules<void, CastOp, CollapseShapeOp, ConcatOp, ExpandShapeOp,
                ExtractOp, ExtractSliceOp, InsertSliceOp, ReshapeOp, SplatOp>(
        *context);
  });
  registry.addExtension(+[](MLIRContext *context, QuantPeftDialect *) {
    attachRules<LayerOpInterface, DenseOp, EinsumOp, ExpertsOp, IntDenseOp,
                IntEinsumOp, IntExpertsOp>(*context);
    RecurrenceOp::attachInterface<
        GradientModel<RecurrenceOp, differentiateRecurrence>>(*context);
    attachRules<void, AttentionOp, DequantizeOp, DropoutOp, EmbedOp, QuantizeOp,
                ScatterOp, SimulateQuantOp>(*context);
  });
}

LogicalResult quant_peft::differentiate(Tape &tape, Operation *op) {
  TensorBuilder &b = tape.b;
  Value result = op->getResult(0), dy = tape.findCotangent(result);
  if (StringAttr mark = getGradientMark(op)) {
    if (mark != surrogateMark || op->getNumOperands() < 2)
      return emitError(op->getLoc())
             << "the gradient passes through '" << mark.getValue()
             << "', whose custom derivative cannot be followed; write it with "
                "stop_gradient or detach";
    tape.add(op->getOperand(1), [&] { return dy; });
    return success();
  }
  if (op->getNumResults() == 1 && isa<TensorType>(result.getType())) {
    if (std::optional<MatchedSoftmax> softmax = matchSoftmax(result)) {
      differentiateSoftmax(tape, *softmax, result, dy);
      return success();
    }
    if (Value x = matchLogistic(result)) {
      tape.add(x, [&] {
        return b.map({dy, tape.recall(result)}, [](ArrayRef<Term> y) {
          return y[0] * y[1] * (-y[1] + 1);
        });
      });
      return success();
    }
  }
  if (auto differentiable = dyn_cast<DifferentiableOpInterface>(op))
    return differentiable.differentiate(tape);
  if (auto structured = dyn_cast<linalg::LinalgOp>(op))
    return differentiateLinalg(tape, structured);
  if (op->getNumResults() == 1 && result.getType().isFloat() &&
      !op->getNumRegions())
    return differentiateScalars(tape, op, dy);
  return reportNoRule(op);
}
