//===- Compiler.cpp - The compiler, for C ---------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft-c/Compiler.h"

#include "quant-peft/Dialect/StablehloReader/StablehloReader.h"
#include "quant-peft/Pipelines/Compiler.h"

#include "mlir/CAPI/IR.h"
#include "mlir/CAPI/Support.h"
#include "mlir/CAPI/Utils.h"

using namespace mlir;
using namespace mlir::quant_peft;

void mlirQuantPeftRegisterDialects(MlirDialectRegistry registry) {
  registerDialects(*unwrap(registry));
}

void mlirQuantPeftRegisterStablehloReader(MlirDialectRegistry registry) {
  registerStablehloReader(*unwrap(registry));
}

void mlirQuantPeftRegisterPasses() { registerPassesAndPipelines(); }

MlirLogicalResult mlirQuantPeftCompile(MlirModule module, MlirStringRef options,
                                       MlirStringRef path,
                                       MlirStringCallback report,
                                       void *userData) {
  MLIRContext *context = unwrap(module).getContext();
  DialectRegistry registry;
  registerDialects(registry);
  context->appendDialectRegistry(registry);
  Location nowhere = UnknownLoc::get(context);
  auto check = [&](const qpf::Status &status) {
    if (!status)
      emitError(nowhere, status.getMessage());
    return bool(status);
  };

  FailureOr<CompileOptions> parsed =
      parseCompileOptions(unwrap(options), nowhere);
  qpf::OutputFile file(unwrap(path).str());
  if (failed(parsed) || !check(file.getStatus()))
    return mlirLogicalResultFailure();
  OwningOpRef<ModuleOp> copy = unwrap(module).clone();
  FailureOr<LayerReport> layers = compile(*copy, *parsed, file);
  if (failed(layers) || !check(file.commit()))
    return mlirLogicalResultFailure();
  if (report) {
    mlir::detail::CallbackOstream stream(report, userData);
    layers->printJson(stream);
  }
  return mlirLogicalResultSuccess();
}
