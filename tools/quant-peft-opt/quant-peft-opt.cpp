//===- quant-peft-opt.cpp - The opt-style driver --------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Dialect/StablehloReader/BooleanConstants.h"
#include "quant-peft/Dialect/StablehloReader/StablehloReader.h"
#include "quant-peft/Pipelines/Pipelines.h"

#include "mlir/Support/FileUtilities.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "mlir/Transforms/Passes.h"
#include "llvm/Support/InitLLVM.h"
#include "llvm/Support/ToolOutputFile.h"
#include "llvm/Support/WithColor.h"

using namespace mlir;

int main(int argc, char **argv) {
  llvm::InitLLVM init(argc, argv);
  DialectRegistry registry;
  quant_peft::registerDialects(registry);
  quant_peft::registerStablehloReader(registry);
  quant_peft::registerPassesAndPipelines();
  registerTransformsPasses();

  auto [inputPath, outputPath] = registerAndParseCLIOptions(
      argc, argv, "quant-peft optimizer driver\n", registry);
  std::string problem;
  auto input = openInputFile(inputPath, &problem);
  auto output = input ? openOutputFile(outputPath, &problem) : nullptr;
  if (!output) {
    llvm::WithColor::error() << problem << "\n";
    return 1;
  }
  if (failed(MlirOptMain(output->os(),
                         quant_peft::respellBooleanConstants(std::move(input)),
                         registry, MlirOptMainConfig::createFromCLOptions())))
    return 1;
  output->keep();
  return 0;
}
