//===- Train.cpp - The functions of a training step -----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "CrossEntropy.h"
#include "Optimizer.h"
#include "quant-peft/Transforms/DeadOps.h"
#include "quant-peft/Transforms/GradientMarks.h"

#include "quant-peft/Analysis/NamePattern.h"

#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

namespace mlir::quant_peft {
#define GEN_PASS_DEF_TRAINPASS
#include "quant-peft/Transforms/Passes.h.inc"
} // namespace mlir::quant_peft

using namespace mlir;
using namespace mlir::quant_peft;

static SmallVector<NamedValue> getParameters(Signature &signature) {
  return llvm::filter_to_vector(
      signature.getArguments(), [](const NamedValue &each) {
        StringRef name = each.name;
        return (name.starts_with(adapterPrefix) ||
                name.starts_with(weightPrefix)) &&
               getElementTypeOrSelf(each.value).isFloat();
      });
}

static FailureOr<func::FuncOp> findModel(ModuleOp module) {
  auto models = llvm::filter_to_vector(
      module.getOps<func::FuncOp>(), [](func::FuncOp function) {
        return function.isPublic() && function.getName() != initFunctionName;
      });
  if (models.size() != 1 || !models.front().getBody().hasOneBlock())
    return emitError(UnknownLoc::get(module.getContext()))
           << "training needs a model with one public function of one block, "
              "but this has "
           << models.size();
  func::FuncOp model = models.front();
  auto type = model.getNumResults()
                  ? dyn_cast<RankedTensorType>(model.getResultTypes().front())
                  : nullptr;
  if (!type || !type.getElementType().isFloat() ||
      llvm::is_contained(type.getShape(), 0) ||
      (type.getRank() && (ShapedType::isDynamic(type.getShape().back()) ||
                          type.getShape().back() > INT32_MAX)))
    return emitError(model.getLoc())
           << "the first result of '" << model.getName()
           << "' must be a float loss, or logits with a static number of "
              "classes";
  return model;
}

/// Leaves `model` without results. `tape` may be null.
static FailureOr<LossTotals> buildLoss(TensorBuilder &b, Signature &model,
                                       Tape *tape) {
  Value result = model.getResults().front().value;
  model.dropResults();
  RankedTensorType type = getTensorType(result);
  if (!isLoss(result))
    return buildCrossEntropy(
        b, result,
        model.addArgument(
            "targets",
            RankedTensorType::get(type.getShape().drop_back(), b.getI32Type())),
        tape);
  if (tape)
    tape->add(result,
              [&] { return b.fill({}, b.constant(type.getElementType(), 1)); });
  return LossTotals{b.convert(result, b.getF64Type()),
                    b.fill({}, b.constant(b.getF64Type(), 1))};
}

static LogicalResult buildEvaluate(Signature model) {
  Tape::prepare(model.function);
  model.function.walk([](DropoutOp dropout) {
    dropout.replaceAllUsesWith(dropout.getInput());
    dropout.erase();
  });
  TensorBuilder b(model.function.getLoc(), model.getReturn());
  FailureOr<LossTotals> totals = buildLoss(b, model, /*tape=*/nullptr);
  if (failed(totals))
    return failure();
  model.addResult("loss", totals->sum);
  model.addResult("count", totals->count);
  eraseDeadOps(model.function);
  model.dropIfUnused(dropoutKeyName);
  return model.finish();
}

static LogicalResult buildAccumulate(Signature model, bool recompute) {
  Tape::prepare(model.function);
  TensorBuilder b(model.function.getLoc(), model.getReturn());
  SmallVector<NamedValue> parameters = getParameters(model);
  Tape tape(b, llvm::map_to_vector(parameters, [](const NamedValue &each) {
              return each.value;
            }));
  tape.record(model.function.front().begin());
  if (recompute)
    tape.recomputeBetweenCheckpoints();
  FailureOr<LossTotals> totals = buildLoss(b, model, &tape);
  if (failed(totals) || failed(tape.unwind()))
    return failure();
  if (llvm::none_of(parameters, [&](const NamedValue &each) {
        return tape.findCotangent(each.value);
      }))
    return emitError(model.function.getLoc())
           << "no gradient reaches any parameter, so nothing would be trained; "
              "does the model run under no_grad or stop_gradient?";

  auto accumulate = [&](const Twine &name, Value addend) {
    // Right away, so that nothing is kept for it.
    b.setInsertionPointAfterValue(addend);
    b.setLoc(addend.getLoc());
    Type type = getSumType(addend.getType());
    model.addState(name, getTensorType(addend).clone(type), [&](Value old) {
      return b.map({old, addend},
                   [&](ArrayRef<Term> x) { return x[0] + x[1].to(type); });
    });
    b.setInsertionPoint(model.getReturn());
  };
  for (const NamedValue &parameter : parameters)
    accumulate(gradientPrefix + parameter.name,
               tape.getCotangent(parameter.value));
  accumulate(lossSumName, totals->sum);
  accumulate(countName, totals->count);
  eraseDeadOps(model.function);
  return model.finish();
}

namespace {
class Train : public quant_peft::impl::TrainPassBase<Train> {
public:
  using Base::Base;

private:
  void getDependentDialects(DialectRegistry &registry) const override {
    Base::getDependentDialects(registry);
    registerGradientModels(registry);
  }

  void runOnOperation() override {
    if (failed(checkHasGradientMarks(getOperation())) || failed(run()))
      signalPassFailure();
  }

  Location getNowhere() { return UnknownLoc::get(&getContext()); }
  LogicalResult run();
};
} // namespace

LogicalResult Train::run() {
  ModuleOp module = getOperation();
  TrainPassOptions options{
      {},           learningRate, beta1, beta2,   epsilon,       weightDecay,
      clip,         warmup,       steps, restart, restartWarmup, restartAnneal,
      restartFloor, pruneRatio};
  FailureOr<func::FuncOp> function = findModel(module);
  if (failed(function) || failed(checkOptimizer(options, getNowhere())))
    return failure();
  Signature model(*function);
  FailureOr<NameSelection> selection =
      NameSelection::parse(*weights, getNowhere());
  if (failed(selection) || failed(model.exposeWeights(*selection)) ||
      failed(selection->checkAllMatched("float weight", getNowhere())))
    return failure();
  if (onlyEvaluate) {
    model.function.setName("evaluate");
    return buildEvaluate(model);
  }
  SmallVector<Parameter> parameters;
  for (const NamedValue &each : getParameters(model)) {
    auto type = dyn_cast<RankedTensorType>(each.value.getType());
    if (!type || !type.hasStaticShape())
      return emitError(each.value.getLoc())
             << "the parameter '" << each.name << "' needs a static shape";
    parameters.push_back({each.name, type});
  }
  if (parameters.empty())
    return emitError(
        getNowhere(),
        "there is nothing to train; add adapters, or name weights");

  model.function.setName("accumulate");
  return success(succeeded(buildEvaluate(model.clone("evaluate"))) &&
                 succeeded(buildAccumulate(model, recompute)) &&
                 succeeded(addUpdateFunction(module, parameters, options)) &&
                 (restart == 0 ||
                  succeeded(addPruneFunction(module, parameters, pruneRatio))));
}
