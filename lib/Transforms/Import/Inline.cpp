//===- Inline.cpp - Inlines every call ------------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Transforms/Passes.h"

#include "quant-peft/Support/Limits.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/IRMapping.h"
#include "llvm/Support/SaveAndRestore.h"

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

  /// Checks that `function` can be flattened, before any memory goes into that.
  LogicalResult measure(func::FuncOp function) {
    if (sizes.contains(function))
      return success();
    if (!started.insert(function).second)
      return emitError(function.getLoc())
             << "function '" << function.getName()
             << "' is recursive, which is not supported";
    if (!function.getBody().hasOneBlock())
      return emitError(function.getLoc()) << "function '" << function.getName()
                                          << "' must have a body of one block";
    llvm::SaveAndRestore deeper(depth, depth + 1);
    if (depth > qpf::limits::maxNesting + 1)
      return reportNesting(function);

    Size size;
    WalkResult walked = function.walk([&](Operation *op) -> WalkResult {
      ++size.numOps;
      FlatSymbolRefAttr name = getCallee(op);
      func::FuncOp callee = name ? findCallee(op, name) : func::FuncOp();
      if (name && (!callee || failed(measure(callee))))
        return failure();
      if (callee) {
        size.numOps += sizes[callee].numOps;
        size.nesting = std::max(size.nesting, sizes[callee].nesting + 1);
      }
      if (size.nesting > qpf::limits::maxNesting)
        return reportNesting(function);
      if (size.numOps > qpf::limits::maxOps)
        return LogicalResult(
            emitError(function.getLoc())
            << "function '" << function.getName()
            << "' has too many ops once its calls are inlined; the limit is "
            << qpf::limits::maxOps);
      return success();
    });
    sizes[function] = size;
    return failure(walked.wasInterrupted());
  }

  /// Inlines the callees of a function that is measured, each after its own.
  void flatten(func::FuncOp function) {
    if (!flattened.insert(function).second)
      return;
    function.walk([&](Operation *op) {
      if (FlatSymbolRefAttr name = getCallee(op)) {
        auto callee = symbols.lookup<func::FuncOp>(name.getAttr());
        flatten(callee);
        replaceWithBody(op, callee.front());
      }
    });
  }

private:
  struct Size {
    int64_t numOps = 0, nesting = 0;
  };

  static LogicalResult reportNesting(func::FuncOp function) {
    return emitError(function.getLoc())
           << "calls are nested too deeply at '" << function.getName()
           << "'; the limit is " << qpf::limits::maxNesting;
  }

  func::FuncOp findCallee(Operation *call, FlatSymbolRefAttr name) {
    auto callee = symbols.lookup<func::FuncOp>(name.getAttr());
    if (callee &&
        llvm::equal(callee.getArgumentTypes(), call->getOperandTypes()) &&
        llvm::equal(callee.getResultTypes(), call->getResultTypes()))
      return callee;
    emitError(call->getLoc())
        << "there is no function " << name << " of this type";
    return {};
  }

  SymbolTable symbols;
  DenseSet<Operation *> started, flattened;
  DenseMap<Operation *, Size> sizes;
  int64_t depth = 0;
};

struct Inline : quant_peft::impl::InlinePassBase<Inline> {
  void runOnOperation() override {
    Inliner inliner(getOperation());
    auto functions = llvm::to_vector(getOperation().getOps<func::FuncOp>());
    for (func::FuncOp function : functions)
      if (function.isPublic() && failed(inliner.measure(function)))
        return signalPassFailure();
    for (func::FuncOp function : functions)
      if (function.isPublic())
        inliner.flatten(function);
    for (func::FuncOp function : functions)
      if (!function.isPublic())
        function.erase();
  }
};
} // namespace
