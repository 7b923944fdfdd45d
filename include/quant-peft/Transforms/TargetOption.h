//===- TargetOption.h - The choice of a target ------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_TRANSFORMS_TARGETOPTION_H
#define QUANT_PEFT_TRANSFORMS_TARGETOPTION_H

#include "llvm/Support/CommandLine.h"

namespace mlir::quant_peft {

enum class TargetKind : uint8_t { Cpu, Cuda, Tiled };

/// The values of an option of that type.
inline llvm::cl::ValuesClass describeTargets() {
  return llvm::cl::values(
      clEnumValN(TargetKind::Cpu, "cpu", "A CPU"),
      clEnumValN(TargetKind::Cuda, "cuda", "An NVIDIA GPU"),
      clEnumValN(TargetKind::Tiled, "tiled", "A TPU-like accelerator"));
}

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_TRANSFORMS_TARGETOPTION_H
