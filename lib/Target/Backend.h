//===- Backend.h - LLVM's optimizer and code generator ----------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_TARGET_BACKEND_H
#define QUANT_PEFT_LIB_TARGET_BACKEND_H

#include "llvm/IR/Module.h"
#include "llvm/Target/TargetMachine.h"

namespace mlir::quant_peft {

/// Optimizes `module`, and returns its object code or assembly.
std::string runBackend(llvm::Module &module, llvm::TargetMachine &machine,
                       llvm::CodeGenFileType kind);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_TARGET_BACKEND_H
