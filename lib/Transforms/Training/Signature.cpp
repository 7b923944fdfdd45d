//===- Signature.cpp - Named arguments and results ------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Transforms/Training/Signature.h"

#include "quant-peft/Transforms/GradientMarks.h"

#include "quant-peft/Analysis/LinalgMatchers.h"
#include "quant-peft/Analysis/WeightPath.h"

#include "llvm/ADT/StringSet.h"

using namespace mlir;
using namespace mlir::quant_peft;

LogicalResult quant_peft::checkNoCodesSelected(Operation *root,
                                               NameSelection &selection) {
  return failure(root->walk([&](WeightOp op) -> WalkResult {
                       WeightPath path{op, {}, {}};
                       if (path.getOrigin() &&
                           selection.matches(path.getOriginalName()))
                         return emitError(op.getLoc())
                                << "weight '" << path.getOriginalName()
                                << "' cannot be trained, since it is read from "
                                   "stored codes or those of a method";
                       return WalkResult::advance();
                     })
                     .wasInterrupted());
}

Signature::Signature(func::FuncOp function) : function(function) {
  for (unsigned index : llvm::seq(function.getNumArguments()))
    argumentAttrs.emplace_back(function.getArgAttrDict(index));
  for (unsigned index : llvm::seq(function.getNumResults()))
    resultAttrs.emplace_back(function.getResultAttrDict(index));
}

Signature Signature::create(ModuleOp module, StringRef name) {
  auto b = ImplicitLocOpBuilder::atBlockEnd(module.getLoc(), module.getBody());
  auto function = func::FuncOp::create(b, name, b.getFunctionType({}, {}));
  b.setInsertionPointToStart(function.addEntryBlock());
  func::ReturnOp::create(b);
  return Signature(function);
}

Signature Signature::clone(StringRef name) {
  Signature copy = *this;
  copy.function = cast<func::FuncOp>(
      OpBuilder::atBlockEnd(function->getBlock()).clone(*function));
  copy.function.setName(name);
  return copy;
}

static SmallVector<NamedValue>
name(ValueRange values, ArrayRef<NamedAttrList> attributes, StringRef stem) {
  SmallVector<NamedValue> named;
  for (auto [index, value] : llvm::enumerate(values)) {
    auto given =
        dyn_cast_if_present<StringAttr>(attributes[index].get(nameAttrName));
    named.push_back({given ? given.str() : (stem + Twine(index)).str(), value});
  }
  return named;
}

SmallVector<NamedValue> Signature::getArguments() {
  return name(function.getArguments(), argumentAttrs, "arg");
}

SmallVector<NamedValue> Signature::getResults() {
  return name(getReturn()->getOperands(), resultAttrs, "output");
}

SmallVector<NamedValue> Signature::uniteWeights() {
  SmallVector<NamedValue> weights;
  DenseMap<std::pair<Attribute, Type>, Value> known;
  for (auto weight : llvm::make_early_inc_range(function.getOps<WeightOp>())) {
    auto [first, isNew] =
        known.try_emplace({weight.getNameAttr(), weight.getType()}, weight);
    if (weight->removeDiscardableAttr(frozenAttrName)) {
      TensorBuilder b(weight.getLoc(), weight->getNextNode());
      Value stopped = stopGradient(b, weight);
      weight.getResult().replaceAllUsesExcept(stopped, stopped.getDefiningOp());
    }
    if (isNew) {
      weights.push_back({weight.getName().str(), weight});
    } else {
      weight.replaceAllUsesWith(first->second);
      weight.erase();
    }
  }
  return weights;
}

/// In f32 at least, since steps are too small for 16 bits.
LogicalResult Signature::exposeWeights(NameSelection &selection) {
  if (failed(checkNoCodesSelected(function, selection)))
    return failure();
  for (const NamedValue &weight : uniteWeights()) {
    Operation *op = weight.value.getDefiningOp();
    RankedTensorType type = getTensorType(weight.value);
    if (!type.getElementType().isFloat() || !selection.matches(weight.name))
      continue;
    TensorBuilder b(op->getLoc(), op);
    Value trained =
        addArgument(weightPrefix + weight.name, type.clone(getSumType(type)));
    // What widens the stored values gets the trained ones unrounded.
    for (Operation *user : op->getUsers())
      if (user->getNumResults() == 1 &&
          matchUnary<arith::ExtFOp>(user->getResult(0)) &&
          user->getResult(0).getType() == trained.getType())
        user->getResult(0).replaceAllUsesWith(trained);
    op->getResult(0).replaceAllUsesWith(
        b.convert(trained, type.getElementType()));
    op->erase();
  }
  freezeStoppedWeights(function);
  return success();
}

Value Signature::addArgument(const Twine &name, Type type, bool isUnsigned) {
  argumentAttrs.emplace_back().set(nameAttrName,
                                   StringAttr::get(type.getContext(), name));
  if (isUnsigned)
    argumentAttrs.back().set(unsignedAttrName,
                             UnitAttr::get(type.getContext()));
  return function.front().addArgument(type, function.getLoc());
}

Value Signature::addKeyArgument(TensorBuilder &b, StringRef name) {
  auto type = RankedTensorType::get(
      {}, KeyType::get(b.getContext(), Generator::Threefry));
  Value words =
      addArgument(name, KeyType::getDataType(type), /*isUnsigned=*/true);
  return WrapKeyOp::create(b, type, words);
}

void Signature::addResult(const Twine &name, Value value, Value donor) {
  Builder b(function);
  if (donor)
    argumentAttrs[cast<BlockArgument>(donor).getArgNumber()].set(
        donatedAttrName, b.getI64IntegerAttr(std::ssize(resultAttrs)));
  resultAttrs.emplace_back().set(nameAttrName, b.getStringAttr(name));
  getReturn()->insertOperands(getReturn()->getNumOperands(), value);
}

void Signature::dropResults() {
  getReturn()->setOperands({});
  resultAttrs.clear();
  for (NamedAttrList &attributes : argumentAttrs) {
    attributes.erase(donatedAttrName);
    attributes.erase("tf.aliasing_output");
  }
}

void Signature::dropIfUnused(StringRef argument) {
  SmallVector<NamedValue> arguments = getArguments();
  const auto *found = llvm::find_if(
      arguments, [&](const NamedValue &each) { return each.name == argument; });
  if (found == arguments.end() || !found->value.use_empty())
    return;
  argumentAttrs.erase(argumentAttrs.begin() + (found - arguments.begin()));
  function.front().eraseArgument(found - arguments.begin());
}

LogicalResult Signature::finish() {
  for (const SmallVector<NamedValue> &side : {getArguments(), getResults()}) {
    llvm::StringSet<> taken;
    for (const NamedValue &each : side)
      if (!taken.insert(each.name).second)
        return emitError(function.getLoc())
               << "'" << function.getName() << "' already uses the name '"
               << each.name << "'";
  }
  auto toDictionaries = [&](ArrayRef<NamedAttrList> lists) {
    return llvm::map_to_vector(lists, [&](const NamedAttrList &list) {
      return list.getDictionary(function.getContext());
    });
  };
  function.setFunctionType(FunctionType::get(
      function.getContext(), function.front().getArgumentTypes(),
      getReturn()->getOperandTypes()));
  function.setAllArgAttrs(toDictionaries(argumentAttrs));
  function.setAllResultAttrs(toDictionaries(resultAttrs));
  return success();
}
