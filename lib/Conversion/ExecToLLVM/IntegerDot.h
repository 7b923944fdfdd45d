//===- IntegerDot.h - Dot products of bytes ---------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// The few operations that the int8 kernels need from a CPU. Each has a portable
// form with the same results. MLIR's vector.contract would do, but lowers to
// five times the instructions.
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_INTEGERDOT_H
#define QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_INTEGERDOT_H

#include "CpuBuilder.h"

namespace mlir::quant_peft {

/// Multiplies unsigned by signed bytes and adds neighbours, into i16 lanes. No
/// such sum may overflow.
Term multiplyBytePairs(CpuBuilder &b, Term unsignedBytes, Term signedBytes);

/// Adds neighbouring i16 lanes into i32 lanes.
Term addPairs(CpuBuilder &b, Term halves);

/// Negates the bytes of `values` where `signs` is negative, and may clear them
/// where it is zero.
Term applySigns(CpuBuilder &b, Term values, Term signs);

/// Keeps LLVM from reassociating a sum across this point, which would hold all
/// its terms at once and spill them.
Term pin(CpuBuilder &b, Term sum);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_INTEGERDOT_H
