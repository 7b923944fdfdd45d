//===- SliceCloner.h - Copies what a value depends on -----------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_TRANSFORMS_SLICECLONER_H
#define QUANT_PEFT_TRANSFORMS_SLICECLONER_H

#include "mlir/IR/Builders.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/Transforms/RegionUtils.h"

namespace mlir::quant_peft {

/// The operands of `op`, and the values that its regions capture.
inline SetVector<Value> getUsedValues(Operation *op) {
  SetVector<Value> used(op->operand_begin(), op->operand_end());
  getUsedValuesDefinedAbove(op->getRegions(), used);
  return used;
}

/// Clones values, with their producers, to the end of a block.
class SliceCloner {
public:
  /// `import` returns the block's stand-in for a value where the slice should
  /// end, and null where it should go on. It must end at block arguments.
  SliceCloner(Block *block, MLIRContext *context,
              std::function<Value(Value)> import)
      : builder(context), import(std::move(import)) {
    builder.setInsertionPointToEnd(block);
  }

  Value clone(Value value) {
    if (Value known = mapping.lookupOrNull(value))
      return known;
    if (Value imported = import(value))
      mapping.map(value, imported);
    else
      cloneOp(value.getDefiningOp());
    return mapping.lookup(value);
  }

  Operation *cloneOp(Operation *op) {
    for (Value used : getUsedValues(op))
      clone(used);
    return builder.clone(*op, mapping);
  }

  OpBuilder &getBuilder() { return builder; }

private:
  OpBuilder builder;
  IRMapping mapping;
  std::function<Value(Value)> import;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_TRANSFORMS_SLICECLONER_H
