//===- host-compiler.cpp - Our passes in another compiler -----------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// Quantizes the layers of a linalg program, and lowers them back to linalg.
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Conversion/Passes.h"
#include "quant-peft/Dialect/QuantPeft/QuantPeft.h"
#include "quant-peft/Transforms/Passes.h"

#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Parser/Parser.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Transforms/WalkPatternRewriteDriver.h"

using namespace mlir;

int main(int argc, char **argv) {
  if (argc != 3) {
    llvm::errs() << "usage: host-compiler MODEL.mlir SCHEME\n";
    return 1;
  }
  MLIRContext context;
  context.loadDialect<cf::ControlFlowDialect, func::FuncDialect,
                      linalg::LinalgDialect, quant_peft::QuantPeftDialect,
                      scf::SCFDialect>();
  OwningOpRef<ModuleOp> module = parseSourceFile<ModuleOp>(argv[1], &context);
  if (!module)
    return 1;

  quant_peft::QuantizePassOptions options;
  options.scheme = argv[2];
  PassManager passes(&context);
  passes.addPass(quant_peft::createRaisePass());
  passes.addPass(quant_peft::createQuantizePass(options));
  if (failed(passes.run(*module)))
    return 1;

  // A host's own patterns, for the ops that it has kernels for, would go here.
  RewritePatternSet patterns(&context);
  quant_peft::populateQuantPeftToLinalgPatterns(patterns);
  walkAndApplyPatterns(*module, std::move(patterns));
  module->print(llvm::outs());
  return 0;
}
