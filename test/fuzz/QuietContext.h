//===- QuietContext.h - A context whose errors are expected -----*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_TEST_FUZZ_QUIETCONTEXT_H
#define QUANT_PEFT_TEST_FUZZ_QUIETCONTEXT_H

#include "mlir/IR/Diagnostics.h"
#include "mlir/IR/MLIRContext.h"

struct QuietContext : mlir::MLIRContext {
  explicit QuietContext(
      const mlir::DialectRegistry &registry = mlir::DialectRegistry())
      : MLIRContext(registry, Threading::DISABLED) {
    getDiagEngine().registerHandler(
        [this](mlir::Diagnostic &) { ++numErrors; });
  }

  int numErrors = 0;
};

#endif // QUANT_PEFT_TEST_FUZZ_QUIETCONTEXT_H
