//===- ExposeKeys.cpp - Keys in signatures --------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Dialect/QuantPeft/QuantPeft.h"
#include "quant-peft/Transforms/Passes.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace mlir::quant_peft {
#define GEN_PASS_DEF_EXPOSEKEYSPASS
#include "quant-peft/Transforms/Passes.h.inc"
} // namespace mlir::quant_peft

using namespace mlir;
using namespace mlir::quant_peft;

/// Null for anything but a tensor of keys.
static RankedTensorType getKeyTensorType(Value value) {
  auto type = dyn_cast<RankedTensorType>(value.getType());
  return type && isa<KeyType>(type.getElementType()) ? type : nullptr;
}

static void exposeKeys(func::FuncOp function) {
  Block &body = function.front();
  auto builder = OpBuilder::atBlockBegin(&body);
  for (auto [index, argument] : llvm::enumerate(body.getArguments())) {
    RankedTensorType type = getKeyTensorType(argument);
    if (!type)
      continue;
    argument.setType(KeyType::getDataType(type));
    auto keys = WrapKeyOp::create(builder, argument.getLoc(), type, argument);
    argument.replaceAllUsesExcept(keys, keys);
    function.setArgAttr(index, unsignedAttrName, builder.getUnitAttr());
  }

  Operation *terminator = body.getTerminator();
  builder.setInsertionPoint(terminator);
  for (OpOperand &result : terminator->getOpOperands()) {
    RankedTensorType type = getKeyTensorType(result.get());
    if (!type)
      continue;
    result.set(KeyDataOp::create(builder, terminator->getLoc(),
                                 KeyType::getDataType(type), result.get()));
    function.setResultAttr(result.getOperandNumber(), unsignedAttrName,
                           builder.getUnitAttr());
  }
  function.setType(builder.getFunctionType(body.getArgumentTypes(),
                                           terminator->getOperandTypes()));
}

namespace {
struct ExposeKeys : quant_peft::impl::ExposeKeysPassBase<ExposeKeys> {
  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>())
      if (function.isPublic() && function.getBody().hasOneBlock())
        exposeKeys(function);
  }
};
} // namespace
