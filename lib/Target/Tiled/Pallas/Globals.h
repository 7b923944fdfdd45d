//===- Globals.h - The constants and weights of a Pallas module -*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_TARGET_TILED_PALLAS_GLOBALS_H
#define QUANT_PEFT_LIB_TARGET_TILED_PALLAS_GLOBALS_H

#include "PythonWriter.h"

#include "quant-peft/Dialect/Exec/Exec.h"
#include "quant-peft/Target/Tiled/Pallas.h"

namespace mlir::quant_peft::pallas {

/// The first parameter of each public function, if the globals are in a file.
inline constexpr StringLiteral weightsParameter = "weights";

/// Python for the array of each global, by its symbol.
using GlobalArrays = DenseMap<StringAttr, std::string>;

/// Writes the data of the globals into the module.
FailureOr<GlobalArrays> embedGlobals(ModuleOp module, PythonWriter &out);

/// Writes their data to a file, and to the module a function that loads it.
FailureOr<GlobalArrays> packGlobals(ModuleOp module, PythonWriter &out,
                                    PallasWeights &weights);

} // namespace mlir::quant_peft::pallas

#endif // QUANT_PEFT_LIB_TARGET_TILED_PALLAS_GLOBALS_H
