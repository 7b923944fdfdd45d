//===- Compiler.h - The compiler, for C ---------------------------*- C -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_C_COMPILER_H
#define QUANT_PEFT_C_COMPILER_H

#include "mlir-c/IR.h"

#ifdef __cplusplus
extern "C" {
#endif

/// Our dialects, and the upstream ones that we read or produce.
MLIR_CAPI_EXPORTED void
mlirQuantPeftRegisterDialects(MlirDialectRegistry registry);
/// Only for a host that does not have the real StableHLO dialects.
MLIR_CAPI_EXPORTED void
mlirQuantPeftRegisterStablehloReader(MlirDialectRegistry registry);
/// Lets mlirParsePassPipeline() find our passes and pipelines.
MLIR_CAPI_EXPORTED void mlirQuantPeftRegisterPasses(void);

/// Writes a .qpf file, or leaves `path` as it was and reports diagnostics to
/// the module's context. `options` are those of the stage pipelines, such as
/// "scheme=int4 target=cuda". `report` gets the layers as JSON, and may be
/// null.
MLIR_CAPI_EXPORTED MlirLogicalResult mlirQuantPeftCompile(
    MlirModule module, MlirStringRef options, MlirStringRef path,
    MlirStringCallback report, void *userData);

#ifdef __cplusplus
}
#endif

#endif // QUANT_PEFT_C_COMPILER_H
