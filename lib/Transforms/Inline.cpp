//===- Inline.cpp - Inlines every call ------------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Transforms/Passes.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/IRMapping.h"

namespace mlir::quant_peft {
#define GEN_PASS_DEF_INLINEPASS
#include "quant-peft/Transforms/Passes.h.inc"
} // namespace mlir::quant_peft

using namespace mlir;

static FlatSymbolRefAttr getCallee(Operation *op) {
  if (auto call = dyn_cast<func::CallOp>(op))
    return call.getCalleeAttr();
  if (op->getName().getStringRef() == "stablehlo.composite")
    return op->getAttrOfType<FlatSymbolRefAttr>("decomposition");
  return {};
}

static void replaceWithBody(Operation *call, Block &body) {
  IRMapping mapping;
  mapping.map(body.getArguments(), call->getOperands());
  OpBuilder builder(call);
  for (Operation &op : body.without_terminator())
    builder.clone(op, mapping)
        ->setLoc(CallSiteLoc::get(op.getLoc(), call->getLoc()));
  for (auto [result, returned] :
       llvm::zip(call->getResults(), body.back().getOperands()))
    result.replaceAllUsesWith(mapping.lookup(returned));
  call->erase();
}

namespace {
class Inliner {
public:
  explicit Inliner(ModuleOp module) : symbols(module) {}

  /// Inlines the callees of `function`, each after its own.
  LogicalResult flatten(func::FuncOp function) {
    if (finished.contains(function))
      return success();
    if (!started.insert(function).second)
      return emitError(function.getLoc())
             << "function '" << function.getName()
             << "' is recursive, which is not supported";
    if (!function.getBody().hasOneBlock())
      return emitError(function.getLoc()) << "function '" << function.getName()
                                          << "' must have a body of one block";
    WalkResult walked = function.walk([&](Operation *op) -> WalkResult {
      FlatSymbolRefAttr name = getCallee(op);
      return name ? inlineCall(op, name) : success();
    });
    finished.insert(function);
    return failure(walked.wasInterrupted());
  }

private:
  LogicalResult inlineCall(Operation *call, FlatSymbolRefAttr name) {
    auto callee = symbols.lookup<func::FuncOp>(name.getAttr());
    if (!callee ||
        !llvm::equal(callee.getArgumentTypes(), call->getOperandTypes()) ||
        !llvm::equal(callee.getResultTypes(), call->getResultTypes()))
      return emitError(call->getLoc())
             << "there is no function " << name << " of this type";
    if (failed(flatten(callee)))
      return failure();
    replaceWithBody(call, callee.front());
    return success();
  }

  SymbolTable symbols;
  DenseSet<Operation *> started, finished;
};

struct Inline : quant_peft::impl::InlinePassBase<Inline> {
  void runOnOperation() override {
    Inliner inliner(getOperation());
    auto functions = llvm::to_vector(getOperation().getOps<func::FuncOp>());
    for (func::FuncOp function : functions)
      if (function.isPublic() && failed(inliner.flatten(function)))
        return signalPassFailure();
    for (func::FuncOp function : functions)
      if (!function.isPublic())
        function.erase();
  }
};
} // namespace
