//===- BindWeights.cpp - Arguments that are weights -----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Analysis/NamePattern.h"

#include "quant-peft/Dialect/QuantPeft/QuantPeft.h"
#include "quant-peft/Transforms/LayerSelection.h"
#include "quant-peft/Transforms/Passes.h"
#include "quant-peft/Weights/WeightStore.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "llvm/ADT/StringSet.h"

namespace mlir::quant_peft {
#define GEN_PASS_DEF_BINDWEIGHTSPASS
#include "quant-peft/Transforms/Passes.h.inc"
} // namespace mlir::quant_peft

using namespace mlir;
using namespace mlir::quant_peft;

/// The tree of parameters that a name lies in, such as `variables/params/`, or
/// the empty string.
static StringRef getParameterTree(StringRef name) {
  for (auto [head, rest] = name.split('/'); !rest.empty();
       std::tie(head, rest) = rest.split('/'))
    if (head == "params" || head == "weights")
      return name.drop_back(rest.size());
  return "";
}

/// Empty for a whole argument of the Python function.
static StringRef getParent(StringRef name) {
  StringRef parent = name.rsplit('/').first;
  return parent == name || parent == "args" || parent == "kwargs" ? "" : parent;
}

namespace {
class BindWeights : public quant_peft::impl::BindWeightsPassBase<BindWeights> {
public:
  using Base::Base;

  void runOnOperation() override {
    Location location = UnknownLoc::get(&getContext());
    FailureOr<WeightStore> store = WeightStore::open(*files, location);
    if (failed(store) || failed(findForcedInputs(location)))
      return signalPassFailure();
    for (auto function : getOperation().getOps<func::FuncOp>())
      if (function.isPublic() && failed(bind(function, *store)))
        return signalPassFailure();
    if (store->hasNamedWeights() && failed(checkSomethingIsBound(location)))
      signalPassFailure();
  }

private:
  static StringRef getName(func::FuncOp function, unsigned index) {
    auto name = function.getArgAttrOfType<StringAttr>(index, nameAttrName);
    return name ? name.getValue() : "";
  }

  LogicalResult findForcedInputs(Location location) {
    forcedInputs.clear();
    for (const std::string &text : inputs) {
      FailureOr<NamePattern> pattern = NamePattern::parse(text, location);
      if (failed(pattern))
        return failure();
      bool isUsed = false;
      for (auto function : getOperation().getOps<func::FuncOp>())
        for (unsigned index : llvm::seq(function.getNumArguments()))
          if (pattern->matches(getName(function, index), "/.")) {
            forcedInputs.insert(getName(function, index));
            isUsed = true;
          }
      if (!isUsed)
        return emitError(location)
               << "input pattern '" << text << "' matches no argument";
    }
    return success();
  }

  static LogicalResult checkFit(func::FuncOp function, BlockArgument argument,
                                StringRef name, const WeightStore &store) {
    RankedTensorType type = getTensorType(argument);
    qpf::TensorSpec wanted =
        getTensorSpec(type, function.getArgAttr(argument.getArgNumber(),
                                                unsignedAttrName) != nullptr);
    auto reject = [&](const Twine &stored) {
      return emitError(argument.getLoc())
             << "weight '" << name << "' is stored as " << stored
             << ", but the model takes " << wanted.str();
    };
    if (const qpf::TensorData *stored = store.find(name))
      return stored->spec == wanted ? success() : reject(stored->spec.str());
    const StoredCodes *entry = store.findSubstitute(name);
    if (!entry)
      return reject(
          "the codes of a part or a rearrangement, without its floats");
    if (entry->getCodesType().getShape() != type.getShape() ||
        !type.getElementType().isFloat())
      return reject("codes " + getTensorSpec(entry->getCodesType()).str());
    return success();
  }

  LogicalResult bind(func::FuncOp function, const WeightStore &store) {
    auto builder = OpBuilder::atBlockBegin(&function.front());
    BitVector bound(function.getNumArguments());
    llvm::StringSet<> trees, parents;
    SmallVector<BlockArgument> unbound;
    for (auto [index, argument] : llvm::enumerate(function.getArguments())) {
      StringRef name = getName(function, index);
      auto type = dyn_cast<RankedTensorType>(argument.getType());
      if (!type || forcedInputs.contains(name))
        continue;
      std::optional<StringRef> storedName = store.resolve(name);
      if (!storedName) {
        unbound.push_back(argument);
        continue;
      }
      if (failed(checkFit(function, argument, *storedName, store)))
        return failure();
      auto weight =
          WeightOp::create(builder, argument.getLoc(), type, *storedName);
      for (StringRef mark : {nibblesAttrName, tableAttrName, unsignedAttrName})
        if (function.getArgAttr(index, mark))
          weight->setDiscardableAttr(mark, builder.getUnitAttr());
      argument.replaceAllUsesWith(weight.getResult());
      bound.set(index);
      trees.insert(getParameterTree(name));
      parents.insert(getParent(name));
    }

    for (BlockArgument argument : unbound) {
      StringRef name = getName(function, argument.getArgNumber());
      if (StringRef tree = getParameterTree(name);
          !tree.empty() && trees.contains(tree))
        return emitError(argument.getLoc())
               << "weight '" << name << "' is missing from the weights file; "
               << "if it is a run-time input, say so with --input";
      if (StringRef parent = getParent(name);
          !parent.empty() && parents.contains(parent))
        emitWarning(argument.getLoc())
            << "'" << name
            << "' is not in the weights file, so it becomes a run-time input";
    }
    return function.eraseArguments(bound);
  }

  /// A weights file that binds nothing would silently leave the model in float.
  LogicalResult checkSomethingIsBound(Location location) {
    if (!forcedInputs.empty() ||
        getOperation()
            .walk([](WeightOp) { return WalkResult::interrupt(); })
            .wasInterrupted())
      return success();
    InFlightDiagnostic error = emitError(
        location, "the weights file has no tensor that the model takes");
    for (auto function : getOperation().getOps<func::FuncOp>()) {
      StringRef first = function.getNumArguments() ? getName(function, 0) : "";
      if (first == "arg0")
        return error << "; its arguments have no names, so export it with "
                        "as_text(debug_info=True)";
      if (!first.empty())
        return error << ", such as '" << first << "'";
    }
    return error;
  }

  llvm::StringSet<> forcedInputs;
};
} // namespace
