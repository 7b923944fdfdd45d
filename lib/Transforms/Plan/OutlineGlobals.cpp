//===- OutlineGlobals.cpp - Constants become globals ----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Transforms/Passes.h"
#include "quant-peft/Transforms/SliceCloner.h"
#include "quant-peft/Weights/Evaluator.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/Iterators.h"

namespace mlir::quant_peft {
#define GEN_PASS_DEF_OUTLINEGLOBALSPASS
#include "quant-peft/Transforms/Passes.h.inc"
} // namespace mlir::quant_peft

using namespace mlir;
using namespace mlir::quant_peft;

/// Views and conversions of a weight are not stored, since kernels do them in
/// passing. Nor are splats.
static bool isWorthStoring(Operation *op) {
  if (auto constant = dyn_cast<arith::ConstantOp>(op))
    return isa<RankedTensorType>(constant.getType()) &&
           !isa<SplatElementsAttr>(constant.getValue());
  return isa<WeightOp, QuantizeOp, SimulateQuantOp, exec::PackOp>(op) ||
         op->hasAttr(precomputedAttrName);
}

namespace {
struct OutlineGlobals
    : quant_peft::impl::OutlineGlobalsPassBase<OutlineGlobals> {
  void runOnOperation() override {
    SymbolTable symbols(getOperation());
    DenseMap<std::pair<Attribute, Type>, exec::GlobalOp> globals;

    auto functions = llvm::to_vector(getOperation().getOps<func::FuncOp>());
    auto outline = [&](Value value, Attribute key) {
      exec::GlobalOp &global = globals[{key, value.getType()}];
      if (!global) {
        global = createGlobal(value, globals.size() - 1);
        symbols.insert(global, functions.front()->getIterator());
      }
      OpBuilder builder(value.getDefiningOp());
      auto constant = exec::ConstantOp::create(
          builder, value.getLoc(), value.getType(), global.getName());
      value.replaceAllUsesWith(constant);
    };
    // Backwards, so that the source of a global is dead by the time it is seen.
    for (func::FuncOp function : functions)
      function.walk<WalkOrder::PostOrder, ReverseIterator>([&](Operation *op) {
        for (Value result : op->getResults())
          if (Attribute key = isWorthStoring(op) && !result.use_empty()
                                  ? getConstantKey(result)
                                  : Attribute())
            outline(result, key);
        if (op->getNumResults() && isOpTriviallyDead(op))
          op->erase();
      });
    assignOffsets(symbols);
  }

  exec::GlobalOp createGlobal(Value value, size_t number) {
    OpBuilder builder(&getContext());
    auto global = exec::GlobalOp::create(builder, value.getLoc(),
                                         "global_" + std::to_string(number),
                                         /*offset=*/0);
    SliceCloner cloner(&global.getBody().emplaceBlock(), &getContext(),
                       [](Value) { return Value(); });
    Value cloned = cloner.clone(value);
    exec::YieldOp::create(cloner.getBuilder(), value.getLoc(), cloned);
    return global;
  }

  /// Lays the globals out in the order of their first use, so that a model
  /// streams through memory.
  void assignOffsets(SymbolTable &symbols) {
    SetVector<Operation *> ordered;
    getOperation().walk([&](exec::ConstantOp use) {
      ordered.insert(symbols.lookup(use.getGlobal()));
    });
    for (Operation *op : llvm::reverse(ordered))
      op->moveBefore(getOperation().getBody(), getOperation().begin());
    exec::assignOffsets(getOperation());
  }
};
} // namespace
