//===- quant-peft-lsp-server.cpp - A language server ----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Dialect/StablehloReader/StablehloReader.h"
#include "quant-peft/Pipelines/Pipelines.h"

#include "mlir/Tools/mlir-lsp-server/MlirLspServerMain.h"

using namespace mlir;

int main(int argc, char **argv) {
  DialectRegistry registry;
  quant_peft::registerDialects(registry);
  quant_peft::registerStablehloReader(registry);
  return failed(MlirLspServerMain(argc, argv, registry));
}
