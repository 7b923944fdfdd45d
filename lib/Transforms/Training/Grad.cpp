//===- Grad.cpp - Functions that return gradients -------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Transforms/DeadOps.h"
#include "quant-peft/Transforms/GradientMarks.h"
#include "quant-peft/Transforms/Training/Signature.h"
#include "quant-peft/Transforms/Training/Tape.h"

#include "quant-peft/Analysis/NamePattern.h"
#include "quant-peft/Transforms/Passes.h"

#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

namespace mlir::quant_peft {
#define GEN_PASS_DEF_GRADPASS
#include "quant-peft/Transforms/Passes.h.inc"
} // namespace mlir::quant_peft

using namespace mlir;
using namespace mlir::quant_peft;

/// The float arguments and weights of a function.
static SmallVector<NamedValue> findCandidates(Signature &signature) {
  SmallVector<NamedValue> candidates = signature.getArguments();
  candidates.append(signature.uniteWeights());
  llvm::erase_if(candidates, [](const NamedValue &each) {
    return !getElementTypeOrSelf(each.value).isFloat();
  });
  return candidates;
}

static LogicalResult addGradients(Signature &signature,
                                  ArrayRef<NamedValue> parameters,
                                  bool recompute, bool isPullback) {
  TensorBuilder b(signature.function.getLoc(), signature.getReturn());
  Tape::prepare(signature.function);
  Tape tape(b, llvm::map_to_vector(parameters, [](const NamedValue &each) {
              return each.value;
            }));
  tape.record(signature.function.front().begin());
  if (recompute)
    tape.recomputeBetweenCheckpoints();

  auto getShape = [&](Value value) {
    return isa<TensorType>(value.getType()) ? b.getShape(value)
                                            : TensorBuilder::Shape();
  };
  SmallVector<NamedValue> results = signature.getResults();
  if (isPullback)
    signature.dropResults();
  if (!isPullback && !results.empty() && isLoss(results.front().value)) {
    Value loss = results.front().value;
    tape.add(loss, [&] {
      return b.fill({}, b.constant(getElementTypeOrSelf(loss), 1));
    });
  } else {
    for (const NamedValue &result : results) {
      if (!getElementTypeOrSelf(result.value).isFloat())
        continue;
      Value given = signature.addArgument("cotangents/" + result.name,
                                          result.value.getType());
      for (auto [own, needed] :
           llvm::zip(getShape(given), getShape(result.value)))
        if (isa<Value>(own))
          cf::AssertOp::create(b, b.term(own).equals(b.term(needed)),
                               "a cotangent must have the shape of its result");
      tape.add(result.value, [&] { return given; });
    }
  }
  if (failed(tape.unwind()))
    return failure();
  for (const NamedValue &parameter : parameters)
    signature.addResult(gradientPrefix + parameter.name,
                        tape.getCotangent(parameter.value));
  freezeStoppedWeights(signature.function);
  eraseDeadOps(signature.function);
  return signature.finish();
}

namespace {
struct Grad : quant_peft::impl::GradPassBase<Grad> {
  using Base::Base;

  void getDependentDialects(DialectRegistry &registry) const override {
    Base::getDependentDialects(registry);
    registerGradientModels(registry);
  }

  void runOnOperation() override {
    if (failed(checkHasGradientMarks(getOperation())))
      return signalPassFailure();
    Location nowhere = UnknownLoc::get(&getContext());
    FailureOr<NameSelection> selection =
        NameSelection::parse(wrt.empty() ? SmallVector<std::string>{"adapters"}
                                         : llvm::to_vector(*wrt),
                             nowhere);
    if (failed(selection) ||
        (!pullback && failed(checkNoCodesSelected(getOperation(), *selection))))
      return signalPassFailure();
    for (auto function :
         llvm::to_vector(getOperation().getOps<func::FuncOp>())) {
      if (!function.isPublic() || !function.getBody().hasOneBlock())
        continue;
      Signature signature =
          Signature(function).clone((function.getName() + "_grad").str());
      auto parameters = llvm::filter_to_vector(
          findCandidates(signature), [&](const NamedValue &each) {
            return selection->matches(each.name) &&
                   (!pullback || isa<BlockArgument>(each.value));
          });
      if (parameters.empty())
        signature.function.erase();
      else if (failed(addGradients(signature, parameters, recompute, pullback)))
        return signalPassFailure();
    }
    if (failed(selection->checkAllMatched("float argument or weight", nowhere)))
      signalPassFailure();
  }
};
} // namespace
