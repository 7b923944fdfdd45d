//===- Dialect.h - The quant_peft dialect, for C ------------------*- C -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_C_DIALECT_H
#define QUANT_PEFT_C_DIALECT_H

#include "mlir-c/IR.h"

#ifdef __cplusplus
extern "C" {
#endif

MLIR_DECLARE_CAPI_DIALECT_REGISTRATION(QuantPeft, quant_peft);

/// Takes the command line's spelling, such as "int4:group=128". A bad one gives
/// a diagnostic and a null attribute.
MLIR_CAPI_EXPORTED MlirAttribute mlirQuantPeftSchemeAttrGet(MlirContext context,
                                                            MlirStringRef text);
MLIR_CAPI_EXPORTED bool
mlirAttributeIsAQuantPeftScheme(MlirAttribute attribute);
MLIR_CAPI_EXPORTED unsigned
mlirQuantPeftSchemeAttrGetBits(MlirAttribute scheme);
/// 0 unless the scheme has groups.
MLIR_CAPI_EXPORTED int64_t
mlirQuantPeftSchemeAttrGetGroupSize(MlirAttribute scheme);
MLIR_CAPI_EXPORTED MlirType
mlirQuantPeftSchemeAttrGetScaleType(MlirAttribute scheme);

/// Takes a name such as "threefry". A bad one gives a diagnostic and a null
/// type.
MLIR_CAPI_EXPORTED MlirType mlirQuantPeftKeyTypeGet(MlirContext context,
                                                    MlirStringRef generator);
MLIR_CAPI_EXPORTED bool mlirTypeIsAQuantPeftKey(MlirType type);
MLIR_CAPI_EXPORTED MlirStringRef mlirQuantPeftKeyTypeGetGenerator(MlirType key);

#ifdef __cplusplus
}
#endif

#endif // QUANT_PEFT_C_DIALECT_H
