//===- StablehloToLinalg.cpp - The pass -----------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "SourceOp.h"

#include "quant-peft/Conversion/Passes.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/StringSet.h"

namespace mlir::quant_peft {
#define GEN_PASS_DEF_CONVERTSTABLEHLOPASS
#include "quant-peft/Conversion/Passes.h.inc"
} // namespace mlir::quant_peft

using namespace mlir;
using namespace mlir::quant_peft;

static bool isStablehlo(Operation *op) {
  return llvm::is_contained({"stablehlo", "chlo"},
                            op->getName().getDialectNamespace());
}

/// The rule for an op that is not elementwise, or null.
static TensorRule findStructuralRule(StringRef kind) {
  for (auto find : {findRearrangingRule, findSlicingRule, findReducingRule})
    if (TensorRule rule = find(kind))
      return rule;
  return nullptr;
}

static bool isSupported(Type type) {
  auto tensor = dyn_cast<RankedTensorType>(type);
  return tensor && tensor.hasStaticShape() &&
         isa<IntegerType, Float16Type, BFloat16Type, Float32Type, Float64Type>(
             tensor.getElementType());
}

/// Reports each kind of op that has no rule, and the first unsupported type.
static LogicalResult checkSupport(ModuleOp module) {
  llvm::StringSet<> reported;

  module.walk<WalkOrder::PreOrder>([&](Operation *op) {
    StringRef kind = SourceOp(op, {}).getKind();
    if (!isStablehlo(op) ||
        (kind == "return" && isStablehlo(op->getParentOp())))
      return;
    if (!isElementwise(kind) && !findStructuralRule(kind)) {
      std::string name = op->getName().getStringRef().str();
      if (auto target = op->getAttrOfType<StringAttr>("call_target_name"))
        name += " @" + target.str();
      if (reported.insert(name).second)
        emitError(op->getLoc()) << "unsupported op '" << name << "'";
      return;
    }
    for (TypeRange types :
         {TypeRange(op->getOperands()), TypeRange(op->getResults())})
      for (Type type : types)
        if (!isSupported(type) && reported.insert("a type").second)
          emitError(op->getLoc())
              << "'" << op->getName() << "' has the unsupported type " << type
              << "; expected a static shape of integers, f16, bf16, f32 or f64";
  });
  return success(reported.empty());
}

static SmallVector<Value> convertElementwise(TensorBuilder &builder,
                                             SourceOp &op) {
  if (!op.expect(op->getNumResults() == 1, "one result"))
    return {};
  ArrayRef<int64_t> shape = op.getResultType().getShape();
  SmallVector<TensorBuilder::Access> inputs;
  for (auto [index, operand] : llvm::enumerate(op.getOperands())) {
    // select and clamp take scalars for some operands.
    op.expect(op.getShape(index) == shape || op.getRank(index) == 0,
              "operands of its result's shape");
    inputs.push_back(builder.whole(operand));
  }
  // A weight can be traced through these conversions once they are plain steps.
  if (op.getKind() == "convert" && inputs.size() == 1) {
    Value source = op.getOperand(0);
    Type target = op.getResultType().getElementType();
    if (source.getType() == op.getResultType())
      return {source};
    if (isa<Float16Type, BFloat16Type>(target) &&
        isa<Float16Type, BFloat16Type>(getElementTypeOrSelf(source)))
      return {builder.convert(builder.convert(source, builder.getF32Type()),
                              target)};
  }
  return {builder.generate(
      builder.getShape(shape), inputs, [&](ArrayRef<Term> elements) {
        Value element = buildElement(builder, op, elements);
        return element ? element : builder.index(0);
      })};
}

/// Builds the replacement of `op` and records it in `converted`.
static LogicalResult convertOp(Operation *op, IRMapping &converted) {
  SourceOp source(op,
                  llvm::map_to_vector(op->getOperands(), [&](Value operand) {
                    return converted.lookupOrDefault(operand);
                  }));
  TensorBuilder builder(op->getLoc(), op);
  SmallVector<Value> results;
  if (op->getNumResults() == 1 &&
      source.getResultType().getNumElements() == 0) {
    RankedTensorType type = source.getResultType();
    results = {builder.empty(builder.getShape(type.getShape()),
                             type.getElementType())};
  } else {
    TensorRule rule = findStructuralRule(source.getKind());
    results = (rule ? rule : convertElementwise)(builder, source);
  }
  if (!source.expect(results.size() == op->getNumResults(),
                     Twine(results.size()) + " results"))
    return failure();
  for (auto [index, result] : llvm::enumerate(results))
    if (result.getType() != source.getResultType(index))
      return emitError(op->getLoc())
             << "'" << op->getName() << "' gives " << result.getType()
             << ", but is declared to give " << op->getResult(index).getType();
  converted.map(op->getResults(), results);
  return success();
}

static void makeSignatureSignless(func::FuncOp function) {
  auto marker = UnitAttr::get(function.getContext());
  SmallVector<Type> inputs(function.getArgumentTypes()),
      results(function.getResultTypes());
  for (auto [index, type] : llvm::enumerate(inputs)) {
    if (getElementTypeOrSelf(type).isUnsignedInteger())
      function.setArgAttr(index, unsignedAttrName, marker);
    type = getSignless(type);
  }
  for (auto [index, type] : llvm::enumerate(results)) {
    if (getElementTypeOrSelf(type).isUnsignedInteger())
      function.setResultAttr(index, unsignedAttrName, marker);
    type = getSignless(type);
  }
  function.setType(FunctionType::get(function.getContext(), inputs, results));
}

static LogicalResult convertFunction(func::FuncOp function) {
  // Rules read signedness from the old values, so those stay until the end.
  Block &entry = function.front();
  unsigned numArguments = entry.getNumArguments();
  IRMapping converted;
  for (unsigned index : llvm::seq(numArguments)) {
    BlockArgument old = entry.getArgument(index);
    converted.map(old,
                  entry.addArgument(getSignless(old.getType()), old.getLoc()));
  }
  SmallVector<Operation *> sources;
  function.walk<WalkOrder::PreOrder>([&](Operation *op) {
    if (!isStablehlo(op))
      return WalkResult::advance();
    sources.push_back(op);
    return WalkResult::skip();
  });
  for (Operation *op : sources)
    if (failed(convertOp(op, converted)))
      return failure();

  for (auto [old, replacement] : converted.getValueMap())
    old.replaceAllUsesWith(replacement);
  for (Operation *op : sources)
    op->erase();
  entry.eraseArguments(0, numArguments);
  makeSignatureSignless(function);
  return success();
}

namespace {
struct ConvertStablehlo
    : quant_peft::impl::ConvertStablehloPassBase<ConvertStablehlo> {
  void runOnOperation() override {
    if (failed(unrollLoops(getOperation())) ||
        failed(checkSupport(getOperation())))
      return signalPassFailure();
    for (auto function : getOperation().getOps<func::FuncOp>())
      if (!function.isExternal() && failed(convertFunction(function)))
        return signalPassFailure();
  }
};
} // namespace
