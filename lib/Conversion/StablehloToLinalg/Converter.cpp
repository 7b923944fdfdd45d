//===- Converter.cpp - Converting ops and regions -------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Converter.h"

#include "KnownIntegers.h"
#include "Rules.h"

#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace mlir::quant_peft;

static TensorRule findRule(StringRef kind) {
  for (auto find :
       {findDeviceRule, findRandomRule, findRearrangingRule, findReducingRule,
        findSlicingRule, findSortingRule, findWindowRule})
    if (TensorRule rule = find(kind))
      return rule;
  return isElementwise(kind) ? convertElementwise : nullptr;
}

bool Converter::hasRule(StringRef kind) {
  return findRule(kind) || llvm::is_contained({"case", "if", "while"}, kind);
}

static bool isEmpty(Type type) {
  auto tensor = cast<RankedTensorType>(type);
  return tensor.hasStaticShape() && tensor.getNumElements() == 0;
}

std::optional<Values> Converter::applyRule(TensorBuilder &b, SourceOp &op) {
  if (op->getNumResults() && llvm::all_of(op->getResultTypes(), isEmpty))
    return llvm::map_to_vector(op->getResultTypes(), [&](Type type) {
      return b.empty(b.getShape(cast<ShapedType>(type).getShape()),
                     getSignless(getElementTypeOrSelf(type)));
    });
  StringRef kind = op.getKind();
  if (kind == "while")
    return convertWhile(b, op);
  if (kind == "case" || kind == "if")
    return convertCase(b, op);
  if (Value known = convertKnownIntegers(b, op))
    return Values{known};
  return findRule(kind)(b, op);
}

LogicalResult Converter::convertOp(OpBuilder &at, Operation *op) {
  SourceOp source(op, converted);
  TensorBuilder b(op->getLoc(), at);
  std::optional<Values> results = applyRule(b, source);
  if (!results || !source.expect(results->size() == op->getNumResults(),
                                 Twine(results->size()) + " results"))
    return failure();

  for (auto [index, result] : llvm::enumerate(*results)) {
    RankedTensorType declared = source.getResultType(index);
    if (getElementTypeOrSelf(result) != declared.getElementType() ||
        failed(verifyCompatibleShape(result.getType(), declared)))
      return emitError(op->getLoc())
             << "'" << op->getName() << "' gives " << result.getType()
             << ", but is declared to give " << op->getResult(index).getType();
    converted.map(op->getResult(index), b.castTo(result, declared));
  }
  return success();
}

std::optional<Values> Converter::convertBlock(OpBuilder &at, Block &block,
                                              ValueRange arguments) {
  converted.map(block.getArguments(), arguments);
  for (Operation &op : llvm::drop_end(block)) {
    ++numCopied;
    if (!isStablehlo(&op))
      at.clone(op, converted);
    else if (failed(convertOp(at, &op)))
      return std::nullopt;
  }
  return Values(SourceOp(&block.back(), converted).getOperands());
}
