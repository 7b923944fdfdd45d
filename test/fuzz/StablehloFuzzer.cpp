//===- StablehloFuzzer.cpp - Fuzzes reading and converting ----------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Fuzzer.h"
#include "QuietContext.h"

#include "quant-peft/Conversion/Passes.h"
#include "quant-peft/Dialect/StablehloReader/ModelText.h"
#include "quant-peft/Dialect/StablehloReader/StablehloReader.h"

#include "mlir/Bytecode/BytecodeReader.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Parser/Parser.h"
#include "mlir/Pass/PassManager.h"
#include "llvm/Support/SourceMgr.h"

using namespace mlir;
using namespace mlir::quant_peft;

/// The reader verifies nothing, so the conversion is part of the parser. Either
/// succeeds, or gives an error.
void fuzz(std::string_view input) {
  auto text = prepareModelText(llvm::MemoryBuffer::getMemBufferCopy(input));
  if (!text)
    return llvm::consumeError(text.takeError());
  if (isBytecode(**text))
    return;

  // Loading dialects takes longer than most inputs, but attributes pile up.
  constexpr int inputsPerContext = 1000;
  static int numInputs = 0;
  static std::optional<QuietContext> context;
  if (numInputs++ % inputsPerContext == 0) {
    DialectRegistry registry;
    registry.insert<func::FuncDialect>();
    registerStablehloReader(registry);
    context.emplace(registry);
  }
  context->numErrors = 0;

  llvm::SourceMgr sources;
  sources.AddNewSourceBuffer(std::move(*text), SMLoc());
  OwningOpRef<ModuleOp> module = parseSourceFile<ModuleOp>(sources, &*context);
  PassManager passes(&*context);
  passes.addPass(createRecognizeRandomPass());
  passes.addPass(
      createConvertStablehloPass({/*keepLongLoops=*/true, /*files=*/{}}));
  expect((module && succeeded(passes.run(*module))) || context->numErrors > 0);
}
