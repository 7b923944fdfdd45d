//===- Exec.h - The exec dialect --------------------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_DIALECT_EXEC_EXEC_H
#define QUANT_PEFT_DIALECT_EXEC_EXEC_H

#include "quant-peft/Dialect/Exec/KernelInterface.h"
#include "quant-peft/Dialect/QuantPeft/QuantPeft.h"

#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/SymbolTable.h"
#include "mlir/Interfaces/ControlFlowInterfaces.h"

#include "quant-peft/Dialect/Exec/ExecDialect.h.inc"

#define GET_TYPEDEF_CLASSES
#include "quant-peft/Dialect/Exec/ExecTypes.h.inc"

namespace mlir::quant_peft::exec {
class DepthAttr;

/// Some bits of each field in a chunk of a panel, which is 8 slots of 16
/// columns. Consecutive slots lie in consecutive bytes of a 32-bit word, so a
/// shift and a mask give four of them. A column has two words if the plane has
/// 8 bits, and one if it has 4. In a narrower plane, columns share their words.
struct BitPlane {
  static constexpr int64_t columns = 16;

  /// The planes of fields of `bits`, whose widths are powers of two. The widest
  /// comes first, and has the lowest bits.
  static SmallVector<BitPlane, 3> split(int64_t bits);

  int64_t getMask() const { return (1 << bits) - 1; }
  int64_t getWordsPerRow() const { return std::min(4 * bits, columns); }
  int64_t getSlotsPerWord() const { return bits == 8 ? 4 : 8; }
  /// Its bytes in a chunk, and where they start.
  int64_t getBytes() const { return columns * bits; }
  int64_t getOffset() const { return columns * firstBit; }

  template <typename Index>
  Index getWordOffset(Index slot, Index column) const {
    Index word = bits < 4 ? column % getWordsPerRow() : column;
    return (bits == 8 ? slot / 4 * columns + word : word) * 4 + getOffset();
  }
  template <typename Index>
  Index getBitOffset(Index slot, Index column) const {
    Index own = bits == 8 ? slot % 4 * 8 : slot % 4 * 8 + slot / 4 * bits;
    return bits < 4 ? own + column / getWordsPerRow() * (2 * bits) : own;
  }

  int64_t bits, firstBit;
};
} // namespace mlir::quant_peft::exec

#include "quant-peft/Dialect/Exec/ExecInterfaces.h.inc"

#define GET_ATTRDEF_CLASSES
#include "quant-peft/Dialect/Exec/ExecAttrs.h.inc"

#define GET_OP_CLASSES
#include "quant-peft/Dialect/Exec/ExecOps.h.inc"

namespace mlir::quant_peft::exec {

/// On an argument of a kernel: its buffer may be that of the result.
inline constexpr StringLiteral inPlaceAttrName = "exec.in_place";

/// On a call of a kernel: what will be the `checks` of its launch.
inline constexpr StringLiteral checksAttrName = "exec.checks";

/// On a call of a kernel: its launch will be `beside`, or a `prologue`.
inline constexpr StringLiteral besideAttrName = "exec.beside",
                               prologueAttrName = "exec.prologue";
/// On an op in a kernel: it has one element for each row of the kernel's
/// result, which is computed before the rest of that row.
inline constexpr StringLiteral perRowAttrName = "exec.per_row";

/// The assertions in `op`, in the order in which messages are listed.
SmallVector<Operation *> findChecks(Operation *op);

/// Whether wrong data can do no more than make the result of `kernel` wrong.
bool isHarmless(Operation *kernel);

/// The bytes that an element takes in a buffer. Integers narrower than a byte
/// take a whole one: 0 or 1 for `i1`, sign-extended otherwise.
int64_t getElementBytes(Type elementType);

/// The bytes that a tensor of static shape takes in a buffer.
int64_t getByteSize(Type tensorType);

/// Lays out the globals in their order, and returns where the last one ends.
int64_t assignOffsets(ModuleOp module);

/// How many of the last axes of `shape` make up a contraction of `depth`.
size_t countDepthAxes(ArrayRef<int64_t> shape, int64_t depth);

/// How many dynamic extents and indices stand in `types`.
int64_t countExtents(TypeRange types);

} // namespace mlir::quant_peft::exec

#endif // QUANT_PEFT_DIALECT_EXEC_EXEC_H
