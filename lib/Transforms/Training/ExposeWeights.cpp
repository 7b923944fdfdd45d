//===- ExposeWeights.cpp - Weights as arguments ---------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Transforms/Training/Signature.h"

#include "quant-peft/Analysis/NamePattern.h"
#include "quant-peft/Transforms/Passes.h"

#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

namespace mlir::quant_peft {
#define GEN_PASS_DEF_EXPOSEWEIGHTSPASS
#include "quant-peft/Transforms/Passes.h.inc"
} // namespace mlir::quant_peft

using namespace mlir;
using namespace mlir::quant_peft;

namespace {
struct ExposeWeights : quant_peft::impl::ExposeWeightsPassBase<ExposeWeights> {
  using Base::Base;

  void runOnOperation() override {
    Location nowhere = UnknownLoc::get(&getContext());
    FailureOr<NameSelection> selection =
        NameSelection::parse(*weights, nowhere);
    if (failed(selection))
      return signalPassFailure();
    for (auto function : getOperation().getOps<func::FuncOp>()) {
      if (!function.isPublic() || !function.getBody().hasOneBlock())
        continue;
      Signature signature(function);
      if (failed(signature.exposeWeights(*selection)) ||
          failed(signature.finish()))
        return signalPassFailure();
    }
    if (failed(selection->checkAllMatched("float weight", nowhere)))
      signalPassFailure();
  }
};
} // namespace
