//===- QuantizedStablehlo.h - StableHLO ops on quantized types --*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_CONVERSION_QUANTTOQUANTPEFT_QUANTIZEDSTABLEHLO_H
#define QUANT_PEFT_LIB_CONVERSION_QUANTTOQUANTPEFT_QUANTIZEDSTABLEHLO_H

#include "mlir/IR/Operation.h"

namespace mlir::quant_peft {

/// Leaves quantized types only on the casts of the `quant` dialect, as far as
/// StableHLO ops had them.
LogicalResult expandQuantizedStablehlo(Operation *root);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_CONVERSION_QUANTTOQUANTPEFT_QUANTIZEDSTABLEHLO_H
