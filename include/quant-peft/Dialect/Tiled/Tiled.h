//===- Tiled.h - The tiled dialect ------------------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_DIALECT_TILED_TILED_H
#define QUANT_PEFT_DIALECT_TILED_TILED_H

#include "quant-peft/Dialect/Exec/KernelInterface.h"
#include "quant-peft/Dialect/QuantPeft/QuantPeft.h"

#include "quant-peft/Dialect/Tiled/TiledDialect.h.inc"

#define GET_TYPEDEF_CLASSES
#include "quant-peft/Dialect/Tiled/TiledTypes.h.inc"

#define GET_OP_CLASSES
#include "quant-peft/Dialect/Tiled/TiledOps.h.inc"

namespace mlir::quant_peft::tiled {

/// The shape of a TPU's vector register.
inline constexpr int64_t sublanes = 8, lanes = 128;

/// On a `linalg.generic`: a kernel passes its result through scratch memory.
inline constexpr StringLiteral stagedAttrName = "tiled.staged";

/// On a `linalg.generic`: it decodes weights, which each kernel that reads it
/// does again.
inline constexpr StringLiteral decodesAttrName = "tiled.decodes";

/// On a `linalg.generic` that contracts its first two inputs along its last
/// loop: the axes of the result that are its rows, or -1, and its columns. Its
/// body starts with their product, in which the rest is linear.
inline constexpr StringLiteral dotAttrName = "tiled.dot";

/// What a dynamic extent counts as when blocks are chosen.
inline constexpr int64_t assumedExtent = 2048;
inline int64_t assume(int64_t extent) {
  return ShapedType::isDynamic(extent) ? assumedExtent : extent;
}

/// By how much an op's `every` divides the coordinate on `axis`.
inline int64_t getDivisor(std::optional<ArrayRef<int64_t>> every,
                          int64_t axis) {
  return every ? (*every)[axis] : 1;
}

/// `shape` on `axes`, and 1 on all others.
SmallVector<int64_t> keepAxes(ArrayRef<int64_t> shape, ArrayRef<int64_t> axes);

/// Such as "[8, 128]".
std::string spellShape(ArrayRef<int64_t> shape);

/// Reports a tile that has another rank than `block`, or does not divide it.
LogicalResult verifyTiling(function_ref<InFlightDiagnostic()> emitError,
                           ArrayRef<int64_t> block, ArrayRef<int64_t> tile);

} // namespace mlir::quant_peft::tiled

#endif // QUANT_PEFT_DIALECT_TILED_TILED_H
