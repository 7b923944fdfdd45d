//===- ModelReader.h - How the tools read models ----------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_TOOLS_MODELREADER_H
#define QUANT_PEFT_TOOLS_MODELREADER_H

#include "Reporting.h"

#include "quant-peft/Dialect/StablehloReader/StablehloReader.h"
#include "quant-peft/Pipelines/Compiler.h"

namespace mlir::quant_peft {

/// A context for users' models, whose diagnostics go to the terminal.
class ModelReader {
public:
  ModelReader() {
    DialectRegistry registry;
    registerDialects(registry);
    registerStablehloReader(registry);
    context.appendDialectRegistry(registry);
    context.allowUnregisteredDialects();
    context.printOpOnDiagnostic(false);
  }

  OwningOpRef<ModuleOp> load(ArrayRef<std::string> paths,
                             const CompileOptions &options = {}) {
    return loadModels(paths, sources, context, options);
  }

private:
  MLIRContext context;
  llvm::SourceMgr sources;
  SourceMgrDiagnosticHandler withSource{sources, &context};
  ScopedDiagnosticHandler placeless{&context, printIfPlaceless};
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_TOOLS_MODELREADER_H
