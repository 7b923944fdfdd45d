//===- Models.h - Upstream interfaces of our ops ----------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_INTERFACES_MODELS_H
#define QUANT_PEFT_INTERFACES_MODELS_H

#include "mlir/IR/DialectRegistry.h"

namespace mlir::quant_peft {

/// `ReifyRankedShapedTypeOpInterface`, for every op that returns tensors.
void registerShapeModels(DialectRegistry &registry);

/// `TilingInterface`, for the layers and the quantization ops. A loop stands
/// for each axis of the first result.
void registerTilingModels(DialectRegistry &registry);

/// `BufferizableOpInterface`, for every op that needs no key, and
/// `DestinationStyleOpInterface`, for those that update an operand. The host
/// registers the models of arith, linalg, scf and tensor.
void registerBufferizationModels(DialectRegistry &registry);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_INTERFACES_MODELS_H
