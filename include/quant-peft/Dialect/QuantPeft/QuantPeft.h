//===- QuantPeft.h - The quant_peft dialect ---------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_DIALECT_QUANTPEFT_QUANTPEFT_H
#define QUANT_PEFT_DIALECT_QUANTPEFT_QUANTPEFT_H

#include "quant-peft/Dialect/QuantPeft/Contraction.h"
#include "quant-peft/Formats/Scheme.h"

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/Dialect.h"
#include "mlir/IR/OpDefinition.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/IR/PatternMatch.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"
#include "mlir/Interfaces/ViewLikeInterface.h"

#include "quant-peft/Dialect/QuantPeft/QuantPeftDialect.h.inc"
#include "quant-peft/Dialect/QuantPeft/QuantPeftEnums.h.inc"

namespace qpf {
// NOLINTNEXTLINE(readability-identifier-naming): LLVM looks for this name.
inline llvm::hash_code hash_value(const Scheme &scheme) {
  return llvm::hash_combine(scheme.format, scheme.granularity, scheme.groupSize,
                            scheme.scaleType, scheme.scaling);
}
} // namespace qpf

#define GET_ATTRDEF_CLASSES
#include "quant-peft/Dialect/QuantPeft/QuantPeftAttrs.h.inc"

#define GET_TYPEDEF_CLASSES
#include "quant-peft/Dialect/QuantPeft/QuantPeftTypes.h.inc"

#include "quant-peft/Dialect/QuantPeft/QuantPeftInterfaces.h.inc"

namespace mlir::quant_peft {
/// What `set_seed` sets and the stateful samplers advance.
struct GeneratorState : SideEffects::Resource::Base<GeneratorState> {
  StringRef getName() final { return "GeneratorState"; }
};

/// A tensor that `reset_optimizer` prunes.
struct SelectedState {
  unsigned operand;
  /// The entry of `keys` that selects it.
  unsigned key;
};
} // namespace mlir::quant_peft

#define GET_OP_CLASSES
#include "quant-peft/Dialect/QuantPeft/QuantPeftOps.h.inc"

namespace mlir::quant_peft {

/// On an argument or a result of a public function: its name for callers.
inline constexpr StringLiteral nameAttrName = "quant_peft.name";
/// On an argument or a result: its signless integers stand for unsigned ones.
inline constexpr StringLiteral unsignedAttrName = "quant_peft.unsigned";
/// On an argument, a result or a `weight`: its bytes stand for unsigned 4-bit
/// integers.
inline constexpr StringLiteral nibblesAttrName = "quant_peft.nibbles";
/// On an argument: the number of the result that may overwrite it.
inline constexpr StringLiteral donatedAttrName = "quant_peft.donated_to";
/// On an argument: a weights file holds it.
inline constexpr StringLiteral storedAttrName = "quant_peft.stored";
/// On a module: marks that gradients need have been dropped from it.
inline constexpr StringLiteral inferenceAttrName = "quant_peft.for_inference";
/// On a layer: why quantization left it, or only its activations, in float.
inline constexpr StringLiteral floatReasonAttrName = "quant_peft.float_reason";
/// On a linalg reduction: its body is associative, and takes running values as
/// well as it takes elements.
inline constexpr StringLiteral associativeAttrName = "quant_peft.associative";

/// On a linalg copy: it is stored, and nothing looks through it.
inline constexpr StringLiteral barrierAttrName = "quant_peft.barrier";
/// On a linalg map: each kernel that reads it computes it, whatever that costs.
inline constexpr StringLiteral unstoredAttrName = "quant_peft.unstored";
/// On `dequantize`: a product with it may round both operands to bytes.
inline constexpr StringLiteral roundedProductsAttrName =
    "quant_peft.rounded_products";
/// On a linalg map: if its inputs are known at compile time, it is computed
/// then.
inline constexpr StringLiteral precomputedAttrName = "quant_peft.precomputed";
/// On a linalg map that yields its second input, a rounding of its first: the
/// gradient goes to the first.
inline constexpr StringLiteral straightThroughAttrName =
    "quant_peft.straight_through";
/// On the contraction of a depthwise convolution, which is no layer.
inline constexpr StringLiteral depthwiseAttrName = "quant_peft.depthwise";
/// On the view of an image that has a window for each place of a convolution.
inline constexpr StringLiteral patchesAttrName = "quant_peft.patches";
/// On `quantize` or `simulate_quant`: saturated values get no gradient.
inline constexpr StringLiteral clippedAttrName = "quant_peft.clipped_gradient";
/// On a module: a dictionary for each of its LoRA adapters.
inline constexpr StringLiteral adaptersAttrName = "quant_peft.adapters";

/// On a `weight` of stored codes: the `weight` that they stand for, its
/// `identity`, its size in `bytes`, and any known `error`.
inline constexpr StringLiteral originAttrName = "quant_peft.origin";
/// On a `weight` of stored codes, of their scales or of their order.
inline constexpr StringLiteral storedSchemeAttrName =
    "quant_peft.stored_scheme";
/// On a linalg op: it gathers a layer's "input" into the order of its stored
/// codes, or their "kernel" out of that.
inline constexpr StringLiteral reorderAttrName = "quant_peft.reorders";

/// The rules for the operands of attention. `mixed` has its result's shape.
LogicalResult verifyAttention(AttentionOpInterface op, Value mixed);

inline float getHiddenScore(AttentionOpInterface op) {
  std::optional<APFloat> given = op.getHiddenScore();
  return given ? given->convertToFloat() : -INFINITY;
}

/// How many activations share a step under `int8_activations`.
inline constexpr int64_t activationBlockSize = 32;

/// The values in a block of ggml's Q4_0, and the bytes that it takes.
inline constexpr int64_t ggmlBlockSize = 32;
inline constexpr int64_t ggmlBlockBytes = 18;

FloatType getFloatType(MLIRContext *context, qpf::ScaleType type);
/// f32 for any other type than f16 and bf16.
qpf::ScaleType toScaleType(Type type);

/// The width of an integer that takes a byte in a buffer although it is
/// narrower, and is no boolean. 0 for any other type.
inline unsigned getNarrowWidth(Type type) {
  unsigned width = type.isInteger() ? type.getIntOrFloatBitWidth() : 0;
  return width > 1 && width < 8 ? width : 0;
}

inline RankedTensorType getTensorType(Value value) {
  return cast<RankedTensorType>(value.getType());
}

/// The type of the keys in a tensor.
inline KeyType getKeyType(Value keys) {
  return cast<KeyType>(getTensorType(keys).getElementType());
}

/// Whether two extents can be equal at run time.
inline bool mayBeEqual(int64_t lhs, int64_t rhs) {
  return lhs == rhs || ShapedType::isDynamic(lhs) || ShapedType::isDynamic(rhs);
}

/// Checks that `axis`, which counts from the end if negative, is within `rank`.
LogicalResult verifyAxis(Operation *op, int64_t axis, int64_t rank);

/// Checks that `sizes` has one value for each dynamic extent in `shape`.
LogicalResult verifySizes(Operation *op, ArrayRef<int64_t> shape,
                          ValueRange sizes);

/// Reports an unknown name with the valid ones.
FailureOr<PruneMethod>
parsePruneMethodName(StringRef name,
                     function_ref<InFlightDiagnostic()> emitError);

/// The ratio of a pruning op that states none.
double getDefaultRatio(PruneMethod method);

/// Whether kernels can multiply the codes of `scheme` as integers.
inline bool hasIntegerProducts(SchemeAttr scheme) {
  return scheme.getValue().hasByteLevels();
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

/// A layer like the float layer `model`, with another input and kernel.
Value createLayerLike(OpBuilder &builder, LayerOpInterface model, Value input,
                      const QuantizedKernel &kernel);

/// `operands` are those of a `recurrence`, in order.
LogicalResult verifyRecurrence(Operation *op, ValueRange operands);

/// The `path` of a layer or an `embed`, or null.
StringAttr getLayerPath(Operation *op);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_DIALECT_QUANTPEFT_QUANTPEFT_H
