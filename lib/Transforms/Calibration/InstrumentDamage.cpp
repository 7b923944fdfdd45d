//===- InstrumentDamage.cpp - What rounding a layer costs -----------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// A small change d of a layer's result raises the loss by half of
// transpose(d) * F * d. Noise g whose covariance is F gives that as the mean of
// half of dot(g, d)^2, for all layers and schemes in one backward pass.
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Transforms/DeadOps.h"
#include "quant-peft/Transforms/GradientMarks.h"
#include "quant-peft/Transforms/Rewrite/LayerQuantizer.h"
#include "quant-peft/Transforms/Training/Signature.h"
#include "quant-peft/Transforms/Training/Tape.h"

#include "quant-peft/Transforms/Instrumentation.h"
#include "quant-peft/Transforms/Passes.h"

#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"

namespace mlir::quant_peft {
#define GEN_PASS_DEF_INSTRUMENTDAMAGEPASS
#include "quant-peft/Transforms/Passes.h.inc"
} // namespace mlir::quant_peft

using namespace mlir;
using namespace mlir::quant_peft;

/// A wider layer is a head, whose neighbouring columns have little in common.
static constexpr int64_t maxColumnsWithMoments = 30000;

static SmallVector<int64_t> getLeadingAxes(Value tensor) {
  return llvm::to_vector(
      llvm::seq(std::max<int64_t>(getTensorType(tensor).getRank() - 1, 0)));
}

static Value drawSigns(TensorBuilder &b, Value key, ArrayRef<int64_t> shape) {
  Value bits = BitsOp::create(b, RankedTensorType::get(shape, b.getI32Type()),
                              key, ValueRange(), ValueRange());
  return b.map(bits, [&](ArrayRef<Term> x) {
    return (x[0] < 0).select(b.constant(b.getF32Type(), -1), 1);
  });
}

/// For probabilities p, `sqrt(p) * z - p * dot(sqrt(p), z)` has the covariance
/// `diag(p) - p * transpose(p)`, which is the curvature of the KL divergence.
static Value shapeByProbabilities(TensorBuilder &b, Value logits, Value signs) {
  logits = b.convert(logits, b.getF32Type());
  TensorBuilder::Shape shape = b.getShape(logits);
  SmallVector<int64_t> rows = getLeadingAxes(logits);
  Value lowest = b.fill(ArrayRef(shape).take_front(rows.size()),
                        b.constant(b.getF32Type(), -INFINITY));
  Value peaks = b.reduce(std::ssize(shape), b.whole(logits), b.whole(lowest),
                         [](ArrayRef<Term> x) -> SmallVector<Value> {
                           return {x[1].max(x[0])};
                         })
                    .front();
  Value roots = b.generate(shape, {b.whole(logits), b.whole(peaks)},
                           [](ArrayRef<Term> x) {
                             return ((x[0] - x[1]) * 0.5).apply<math::ExpOp>();
                           });
  auto sumProducts = [&](Value other) {
    return b.whole(sumOverOthers(
        b, b.map({roots, other}, [](ArrayRef<Term> x) { return x[0] * x[1]; }),
        rows));
  };
  return b.generate(
      shape,
      {b.whole(roots), b.whole(signs), sumProducts(signs), sumProducts(roots)},
      [](ArrayRef<Term> x) {
        return x[0] * (x[1] - x[0] * x[2] / x[3]) / x[3].apply<math::SqrtOp>();
      });
}

/// A copy of the layer whose result is `f32`, since 16 bits would drown the
/// change that 8-bit codes make.
static Operation *copyInF32(TensorBuilder &b, Operation *op) {
  Operation *copy = b.clone(*op);
  if (isa<LayerOpInterface>(copy))
    copy->getResult(0).setType(
        getTensorType(op->getResult(0)).clone(b.getF32Type()));
  return copy;
}

/// The axes that number the rows of a layer's result.
static SmallVector<int64_t> getRowAxes(Operation *op) {
  if (auto lookup = dyn_cast<EmbedOp>(op))
    return llvm::to_vector(llvm::seq(lookup.getIds().getType().getRank()));
  if (Value experts = cast<LayerOpInterface>(op).getExperts())
    return llvm::to_vector(llvm::seq(getTensorType(experts).getRank()));
  Contraction contraction = cast<LayerOpInterface>(op).getContraction();
  return Contraction::findAxes(contraction.getRowLabels(), contraction.output);
}

static Value estimateDamage(TensorBuilder &b, LayerQuantizer &quantizer,
                            SelectedLayer layer, Value exact, Value cotangent,
                            double factor) {
  Operation *op = layer.getOp();
  layer.operand =
      &copyInF32(b, op)->getOpOperand(layer.operand->getOperandNumber());
  Value changes = b.map({quantizer.quantize(layer), exact, cotangent},
                        [&](ArrayRef<Term> x) {
                          Type f32 = b.getF32Type();
                          return (x[0].to(f32) - x[1].to(f32)) * x[2].to(f32);
                        });
  Value squares = b.map(sumOverOthers(b, changes, getRowAxes(op)),
                        [&](ArrayRef<Term> x) { return x[0] * x[0] * factor; });
  return sumOverOthers(b, squares, {});
}

/// Whole moments of a wide layer would take more memory than its weights.
static int64_t chooseBlockSize(int64_t columns) {
  int64_t size = std::min<int64_t>(columns, 768);
  while (columns % size)
    --size;
  return size;
}

static void addMoments(Tape &tape, Signature &signature,
                       ArrayRef<SelectedLayer> layers) {
  TensorBuilder &b = tape.b;
  for (auto [number, layer] : llvm::enumerate(layers)) {
    auto op = dyn_cast<LayerOpInterface>(layer.getOp());
    Value noise = op ? tape.findCotangent(op->getResult(0)) : Value();
    if (!noise || !layer.needsRounding() ||
        !getTensorType(noise).hasStaticShape())
      continue;
    b.setInsertionPointAfterValue(noise);
    b.setLoc(op->getLoc());
    if (op.getExperts()) {
      Value squares = b.map(b.convert(noise, b.getF32Type()),
                            [](ArrayRef<Term> x) { return x[0] * x[0]; });
      signature.addResult(factorsPrefix + Twine(number),
                          b.flatten(sumOverOthers(b, squares, getRowAxes(op))));
      continue;
    }
    Contraction contraction = op.getContraction();
    Contraction::Labels labels = contraction.getRowLabels();
    llvm::sort(labels, [&](auto lhs, auto rhs) {
      return llvm::find(contraction.input, lhs) <
             llvm::find(contraction.input, rhs);
    });
    int64_t rows = 1;
    for (int64_t axis : Contraction::findAxes(labels, contraction.output))
      rows *= getTensorType(noise).getDimSize(axis);
    llvm::append_range(labels,
                       contraction.getKernelLabels(contraction.getBatchAxes()));
    llvm::append_range(
        labels, contraction.getKernelLabels(contraction.getFeatureAxes()));
    int64_t columns =
        getTensorType(noise).getNumElements() / std::max<int64_t>(rows, 1);
    if (columns == 0)
      continue;
    int64_t size = chooseBlockSize(columns);
    noise = b.reshape(
        b.transpose(b.convert(noise, b.getF32Type()),
                    Contraction::findAxes(labels, contraction.output)),
        {rows, columns / size, size});
    signature.addResult(
        factorsPrefix + Twine(number),
        sumOverOthers(
            b, b.map(noise, [](ArrayRef<Term> x) { return x[0] * x[0]; }),
            {0}));
    if (layer.usesTable || !contraction.getBatchAxes().empty() ||
        columns > maxColumnsWithMoments)
      continue;
    Contraction product;
    product.input = {0, 1, 2};
    product.kernel = {0, 1, 3};
    product.output = {1, 2, 3};
    signature.addResult(momentsPrefix + Twine(number),
                        b.contract(product, noise, noise, b.getF32Type()));
  }
}

namespace {
struct InstrumentDamage
    : quant_peft::impl::InstrumentDamagePassBase<InstrumentDamage> {
  using Base::Base;

  void getDependentDialects(DialectRegistry &registry) const override {
    Base::getDependentDialects(registry);
    registerGradientModels(registry);
  }

  void runOnOperation() override {
    ModuleOp module = getOperation();
    FailureOr<func::FuncOp> model = findCalibratedFunction(module);
    FailureOr<WeightStore> store = WeightStore::open(*files, module.getLoc());
    if (failed(model) || failed(store))
      return signalPassFailure();
    // Rounding changes the result, whatever training is told.
    dropGradientMarks(module);
    std::vector<std::vector<SelectedLayer>> selections;
    for (const std::string &scheme : schemes) {
      auto layers = selectForTrial(module, scheme, *rules, tables, *store);
      if (failed(layers))
        return signalPassFailure();
      selections.push_back(std::move(*layers));
    }
    if (failed(instrument(*model, selections)))
      return signalPassFailure();
    for (auto function :
         llvm::make_early_inc_range(module.getOps<func::FuncOp>()))
      if (function != *model)
        function.erase();
  }

  LogicalResult instrument(func::FuncOp model,
                           ArrayRef<std::vector<SelectedLayer>> selections) {
    Tape::prepare(model);
    Signature signature(model);
    FailureOr<Value> found = findMeasuredResult(model);
    if (failed(found))
      return failure();
    Value output = *found;

    SmallVector<Value> measured;
    for (Operation &op : model.front())
      if (isa<DenseOp, EinsumOp, ExpertsOp, EmbedOp>(op))
        measured.push_back(op.getResult(0));
    TensorBuilder b(model.getLoc(), signature.getReturn());
    Tape tape(b, measured);
    tape.record(model.front().begin());
    ArrayRef<int64_t> shape = getTensorType(output).getShape();
    Value noise =
        drawSigns(b, signature.addKeyArgument(b, damageKeyName), shape);
    tape.add(output, [&] {
      return logits ? shapeByProbabilities(b, output, noise) : noise;
    });
    if (failed(tape.unwind()))
      return failure();

    signature.dropResults();
    int64_t rows =
        shape.empty() ? 1 : ShapedType::getNumElements(shape.drop_back());
    if (moments && !selections.empty())
      addMoments(tape, signature, selections.front());
    else
      addDamages(tape, signature, selections, 0.5 / static_cast<double>(rows));
    eraseDeadOps(model);
    for (const NamedValue &argument : signature.getArguments())
      signature.dropIfUnused(argument.name);
    return signature.finish();
  }

  static void addDamages(Tape &tape, Signature &signature,
                         ArrayRef<std::vector<SelectedLayer>> selections,
                         double factor) {
    TensorBuilder &b = tape.b;
    LayerQuantizer quantizer;
    for (auto [scheme, layers] : llvm::enumerate(selections)) {
      for (auto [number, layer] : llvm::enumerate(layers)) {
        Operation *op = layer.getOp();
        Value exact = op->getResult(0), cotangent = tape.findCotangent(exact);
        if (!layer.scheme || !cotangent || (scheme > 0 && !layer.takesDefault))
          continue;
        // Here, each cotangent is used up before the next is made.
        b.setInsertionPointAfterValue(cotangent);
        b.setLoc(op->getLoc());
        if (!getElementTypeOrSelf(exact).isF32())
          exact = copyInF32(b, op)->getResult(0);
        signature.addResult(
            nameDamage(number, scheme),
            estimateDamage(b, quantizer, layer, exact, cotangent, factor));
      }
    }
  }
};
} // namespace
