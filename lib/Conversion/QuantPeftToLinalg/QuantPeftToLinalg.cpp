//===- QuantPeftToLinalg.cpp - The plain lowering -------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Conversion/QuantPeftToLinalg/Lowerings.h"

#include "quant-peft/Conversion/Passes.h"
#include "quant-peft/Dialect/Exec/Exec.h"

#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/MLProgram/IR/MLProgram.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Transforms/WalkPatternRewriteDriver.h"

namespace mlir::quant_peft {
#define GEN_PASS_DEF_CONVERTQUANTPEFTTOLINALGPASS
#include "quant-peft/Conversion/Passes.h.inc"
} // namespace mlir::quant_peft

using namespace mlir;
using namespace mlir::quant_peft;

namespace {
struct ConvertQuantPeftToLinalg
    : quant_peft::impl::ConvertQuantPeftToLinalgPassBase<
          ConvertQuantPeftToLinalg> {
  using Base::Base;

  void runOnOperation() override {
    if (failed(lowerStatefulSamplers(getOperation())))
      return signalPassFailure();
    RewritePatternSet patterns(&getContext());
    populateQuantPeftToLinalgPatterns(patterns);
    FrozenRewritePatternSet frozen(std::move(patterns));
    // Not in the globals of a plan, which the compiler computes itself.
    for (Operation &op : *getOperation().getBody())
      if (!isa<exec::GlobalOp>(op))
        walkAndApplyPatterns(&op, frozen);
    lowerKeyTypes(getOperation());
    if (!keepWeights)
      lowerWeights();
  }

  void lowerWeights() {
    SymbolTable symbols(getOperation());
    DenseMap<std::pair<Attribute, Type>, StringAttr> globals;
    IRRewriter rewriter(&getContext());
    getOperation().walk([&](WeightOp op) {
      StringAttr &symbol = globals[{op.getNameAttr(), op.getType()}];
      if (auto own = symbols.lookup<ml_program::GlobalOp>(op.getName());
          own && !own.getIsMutable() && own.getType() == op.getType() &&
          !isa_and_present<ElementsAttr>(own.getValueAttr()))
        symbol = own.getSymNameAttr();
      if (!symbol) {
        rewriter.clearInsertionPoint();
        auto global = ml_program::GlobalOp::create(
            rewriter, op.getLoc(), op.getName(), op.getType(),
            /*is_mutable=*/false,
            ml_program::ExternAttr::get(&getContext(), op.getType()),
            rewriter.getStringAttr("private"));
        symbol = symbols.insert(global, getOperation().getBody()->begin());
      }
      rewriter.setInsertionPoint(op);
      rewriter.replaceOpWithNewOp<ml_program::GlobalLoadConstOp>(
          op, op.getType(), SymbolRefAttr::get(symbol));
    });
  }
};
} // namespace

template <typename... Ops>
static void addLowerings(RewritePatternSet &patterns) {
  (addLowering<Ops>(patterns,
                    [](LoweringBuilder &b, Ops op) { return lower(b, op); }),
   ...);
}

void quant_peft::populateQuantPeftToLinalgPatterns(
    RewritePatternSet &patterns) {
  addLowerings<DenseOp, EinsumOp, ExpertsOp, IntDenseOp, IntEinsumOp,
               IntExpertsOp, EmbedOp>(patterns);
  addLowerings<AttentionOp, AttentionGradientOp, RecurrenceOp>(patterns);
  addLowerings<QuantizeOp, DequantizeOp, SimulateQuantOp, PackQ4_0Op,
               UnpackQ4_0Op, AffineQuantizeOp, AffineDequantizeOp>(patterns);
  addLowerings<KeyOp, WrapKeyOp, KeyDataOp, ToPallasKeyOp, SplitOp, FoldInOp,
               Threefry2x32Op, Philox4x32Op>(patterns);
  addLowerings<BitsOp, UniformOp, BernoulliOp, NormalOp, DropoutOp,
               BlockedFoldInOp, SampleBlockOp>(patterns);
  addLowerings<ScatterOp, SortOp, ScheduleOp, PruneOp, ResetOptimizerOp>(
      patterns);
}
