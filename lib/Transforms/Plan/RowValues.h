//===- RowValues.h - What the elements of a row share -----------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// A *row value* has one element for each row of a kernel's result, and comes
// from a reduction of that row, as the mean in a norm does. The kernel computes
// it first, and reads the row again while that is in the cache.
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_TRANSFORMS_PLAN_ROWVALUES_H
#define QUANT_PEFT_TRANSFORMS_PLAN_ROWVALUES_H

#include "mlir/IR/Value.h"

namespace mlir::quant_peft {

/// How many of a tensor's first axes number the rows, if any do.
using RowAxes = std::optional<int64_t>;

/// Whether a kernel that ends in `root` would do well to go by rows.
bool hasLongRows(Value root);

/// Those of `operand`, given those of its op's result.
RowAxes findRowAxes(OpOperand &operand, RowAxes ofResult);

bool isRowValue(Value tensor, RowAxes axes);

/// Whether `tensor` is another less its rows' mean, or the like. That costs
/// less to compute again than to store.
bool isCentered(Value tensor);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_TRANSFORMS_PLAN_ROWVALUES_H
