//===- QuantizedStablehlo.cpp - StableHLO ops on quantized types ----------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "QuantizedStablehlo.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Quant/IR/Quant.h"
#include "mlir/Dialect/Quant/IR/QuantTypes.h"
#include "mlir/IR/DialectResourceBlobManager.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace mlir::quant_peft;
using quant::QuantizedType;

static bool isQuantized(Type type) {
  return isa<QuantizedType>(getElementTypeOrSelf(type));
}

/// Null unless `op` has the codes of its result.
static Value convertConstant(ImplicitLocOpBuilder &b, Operation *op) {
  Type type = op->getResult(0).getType();
  auto stored = cast<ShapedType>(QuantizedType::castToStorageType(type));
  auto data = op->getAttrOfType<ElementsAttr>("value");
  if (!data || data.getShapedType().getShape() != stored.getShape() ||
      !data.getElementType().isInteger(stored.getElementTypeBitWidth()))
    return {};
  if (auto dense = dyn_cast<DenseElementsAttr>(data))
    data = dense.bitcast(stored.getElementType());
  else if (auto resource = dyn_cast<DenseResourceElementsAttr>(data))
    data = DenseResourceElementsAttr::get(stored, resource.getRawHandle());
  return quant::StorageCastOp::create(b, type,
                                      arith::ConstantOp::create(b, data));
}

static LogicalResult expand(Operation *op) {
  StringRef kind = op->getName().stripDialect();
  auto refuse = [&](StringRef need) {
    return emitError(op->getLoc())
           << "'" << op->getName() << "' on quantized types needs " << need;
  };
  auto isUsable = [](Type type) {
    return !isQuantized(type) || (isa<RankedTensorType>(type) &&
                                  QuantizedType::castToExpressedType(type));
  };
  if (op->getNumRegions() || op->getNumResults() != 1 ||
      !llvm::all_of(op->getOperandTypes(), isUsable) ||
      !isUsable(op->getResult(0).getType()))
    return refuse("ranked tensors, one result and no region; dequantize its "
                  "operands first");
  ImplicitLocOpBuilder b(op->getLoc(), op);
  Value result = op->getResult(0), replacement;
  Type type = result.getType();
  if (kind == "constant") {
    replacement = convertConstant(b, op);
    if (!replacement)
      return refuse("a value of its storage type");
  } else if (kind == "bitcast_convert" && op->getNumOperands() == 1) {
    // It reads and gives codes, so only the casts around it are ours.
    if (Value operand = op->getOperand(0); isQuantized(operand.getType()))
      op->setOperand(
          0,
          quant::StorageCastOp::create(
              b, QuantizedType::castToStorageType(operand.getType()), operand));
    replacement = b.clone(*op)->getResult(0);
    if (isQuantized(type)) {
      replacement.setType(QuantizedType::castToStorageType(type));
      replacement = quant::StorageCastOp::create(b, type, replacement);
    }
  } else {
    for (OpOperand &operand : op->getOpOperands())
      if (Type given = operand.get().getType(); isQuantized(given))
        operand.set(quant::DequantizeCastOp::create(
            b, QuantizedType::castToExpressedType(given), operand.get()));
    Type real =
        isQuantized(type) ? QuantizedType::castToExpressedType(type) : type;
    if (kind == "uniform_quantize" || kind == "uniform_dequantize") {
      if (op->getNumOperands() != 1 || op->getOperand(0).getType() != real)
        return refuse(
            "one operand with the shape and the floats of its result");
      replacement = op->getOperand(0);
    } else {
      replacement = b.clone(*op)->getResult(0);
      replacement.setType(real);
    }
    if (isQuantized(type))
      replacement = quant::QuantizeCastOp::create(b, type, replacement);
  }
  result.replaceAllUsesWith(replacement);
  op->erase();
  return success();
}

LogicalResult quant_peft::expandQuantizedStablehlo(Operation *root) {
  WalkResult walked = root->walk([](Operation *op) -> WalkResult {
    if (op->getName().getDialectNamespace() != "stablehlo" ||
        op->getName().stripDialect() == "return" ||
        (llvm::none_of(op->getOperandTypes(), isQuantized) &&
         llvm::none_of(op->getResultTypes(), isQuantized)))
      return success();
    return expand(op);
  });
  return failure(walked.wasInterrupted());
}
