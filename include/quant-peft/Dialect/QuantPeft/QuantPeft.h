//===- QuantPeft.h - The quant_peft dialect ---------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_DIALECT_QUANTPEFT_QUANTPEFT_H
#define QUANT_PEFT_DIALECT_QUANTPEFT_QUANTPEFT_H

#include "quant-peft/Dialect/QuantPeft/Contraction.h"

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/Dialect.h"
#include "mlir/IR/OpDefinition.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/IR/PatternMatch.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

#include "quant-peft/Dialect/QuantPeft/QuantPeftDialect.h.inc"
#include "quant-peft/Dialect/QuantPeft/QuantPeftEnums.h.inc"

#define GET_ATTRDEF_CLASSES
#include "quant-peft/Dialect/QuantPeft/QuantPeftAttrs.h.inc"

#include "quant-peft/Dialect/QuantPeft/QuantPeftInterfaces.h.inc"

#define GET_OP_CLASSES
#include "quant-peft/Dialect/QuantPeft/QuantPeftOps.h.inc"

namespace mlir::quant_peft {

/// On an argument or a result of a public function: its name for callers.
inline constexpr StringLiteral nameAttrName = "quant_peft.name";
/// On an argument or a result: its signless integers stand for unsigned ones.
inline constexpr StringLiteral unsignedAttrName = "quant_peft.unsigned";
/// On an argument: the number of the result that may overwrite it.
inline constexpr StringLiteral donatedAttrName = "quant_peft.donated_to";
/// On a layer: why quantization left it in float.
inline constexpr StringLiteral floatReasonAttrName = "quant_peft.float_reason";

/// How many activations share a step under `int8_activations`.
inline constexpr int64_t activationBlockSize = 32;

inline RankedTensorType getTensorType(Value value) {
  return cast<RankedTensorType>(value.getType());
}

bool allowsInt8Activations(IntLayerOpInterface layer);

/// The result type that follows from the operands of `layer`.
RankedTensorType inferLayerType(LayerOpInterface layer);

/// Checks that `codes` and `scale` go together under `scheme` along `axes`.
LogicalResult verifyCodesAndScale(std::optional<Location> location,
                                  SchemeAttr scheme, RankedTensorType codes,
                                  RankedTensorType scale,
                                  ArrayRef<int64_t> axes);

/// Builds a `dense` if `contraction` has that form, and an `einsum` otherwise.
Value createLayer(OpBuilder &builder, Location location, Type resultType,
                  const Contraction &contraction, Value input, Value kernel,
                  Value bias, StringAttr path);

struct QuantizedKernel {
  Value codes, scale;
  SchemeAttr scheme;
  bool int8Activations = false;
};

/// Likewise builds an `int_dense` or an `int_einsum`.
Value createLayer(OpBuilder &builder, Location location, Type resultType,
                  const Contraction &contraction, Value input,
                  const QuantizedKernel &kernel, Value bias, StringAttr path);

/// The `path` of a layer or an `embed`, or null.
StringAttr getLayerPath(Operation *op);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_DIALECT_QUANTPEFT_QUANTPEFT_H
