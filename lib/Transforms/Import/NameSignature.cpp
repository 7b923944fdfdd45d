//===- NameSignature.cpp - Names for arguments and results ----------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Analysis/Names.h"
#include "quant-peft/Dialect/QuantPeft/QuantPeft.h"
#include "quant-peft/Transforms/Passes.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/Support/JSON.h"

namespace mlir::quant_peft {
#define GEN_PASS_DEF_NAMESIGNATUREPASS
#include "quant-peft/Transforms/Passes.h.inc"
} // namespace mlir::quant_peft

using namespace mlir;
using namespace mlir::quant_peft;

/// Some exports keep the names on a function that `main` only forwards to.
static BlockArgument findWrappedArgument(BlockArgument argument) {
  for (OpOperand &use : argument.getUses()) {
    auto call = dyn_cast<func::CallOp>(use.getOwner());
    if (!call || call.getCallee() != "_wrapped_jax_export_main")
      continue;
    auto callee = SymbolTable::lookupNearestSymbolFrom<func::FuncOp>(
        call, call.getCalleeAttr());
    if (!callee.isExternal())
      return callee.getArgument(use.getOperandNumber());
  }
  return argument;
}

static std::string getArgumentName(func::FuncOp function,
                                   BlockArgument argument) {
  if (auto given = function.getArgAttrOfType<StringAttr>(
          argument.getArgNumber(), nameAttrName))
    return given.str();
  for (BlockArgument candidate : {argument, findWrappedArgument(argument)})
    if (auto named = dyn_cast<NameLoc>(candidate.getLoc());
        named && !named.getName().empty())
      return joinTreePath(named.getName());
  return "arg" + std::to_string(argument.getArgNumber());
}

/// Empty if the result has no name.
static std::string getResultName(func::FuncOp function, unsigned index) {
  if (auto given =
          function.getResultAttrOfType<StringAttr>(index, nameAttrName))
    return given.str();
  auto info =
      function.getResultAttrOfType<StringAttr>(index, "jax.result_info");
  StringRef path = info ? info.getValue() : "";
  if (path == "result" || path.starts_with("result[") ||
      path.starts_with("result."))
    path.consume_front("result");
  return joinTreePath(path);
}

static LogicalResult checkNames(func::FuncOp function,
                                ArrayRef<std::string> names, StringRef role) {
  llvm::StringSet<> seen;
  for (const std::string &name : names) {
    if (!seen.insert(name).second)
      return emitError(function.getLoc())
             << "two " << role << "s of '" << function.getName()
             << "' are named '" << name << "'";
    if (!llvm::json::isUTF8(name) || name.find('\0') != std::string::npos ||
        name == "__metadata__")
      return emitError(function.getLoc())
             << "the " << role << " name '" << name
             << "' cannot stand in a safetensors file";
  }
  return success();
}

static LogicalResult nameSignature(func::FuncOp function) {
  Builder builder(function.getContext());
  SmallVector<std::string> arguments, results;
  for (BlockArgument argument : function.getArguments())
    arguments.push_back(getArgumentName(function, argument));
  for (unsigned index : llvm::seq(function.getNumResults()))
    results.push_back(getResultName(function, index));
  bool hasSeveralUnnamed = llvm::count(results, "") > 1;
  for (auto [index, name] : llvm::enumerate(results))
    if (name.empty())
      name = "output" + (hasSeveralUnnamed ? std::to_string(index) : "");
  if (failed(checkNames(function, arguments, "argument")) ||
      failed(checkNames(function, results, "result")))
    return failure();

  // All at once: each change to one argument would copy the whole list.
  SmallVector<DictionaryAttr> argumentAttrs;
  for (auto [index, name] : llvm::enumerate(arguments)) {
    NamedAttrList attributes(function.getArgAttrDict(index));
    attributes.set(nameAttrName, builder.getStringAttr(name));
    if (Attribute result = attributes.erase("tf.aliasing_output"))
      attributes.set(donatedAttrName, result);
    argumentAttrs.push_back(attributes.getDictionary(builder.getContext()));
  }
  function.setAllArgAttrs(argumentAttrs);
  for (auto [index, name] : llvm::enumerate(results))
    function.setResultAttr(index, nameAttrName, builder.getStringAttr(name));
  return success();
}

namespace {
struct NameSignature : quant_peft::impl::NameSignaturePassBase<NameSignature> {
  void runOnOperation() override {
    DenseSet<Operation *> regions = findCalledComputations(getOperation());
    for (auto function : getOperation().getOps<func::FuncOp>())
      if (function.isPublic() && !regions.contains(function) &&
          failed(nameSignature(function)))
        return signalPassFailure();
  }
};
} // namespace
