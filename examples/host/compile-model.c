//===- compile-model.c - The compiler, called from C ----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft-c/Compiler.h"

#include <stdio.h>

#define TEXT mlirStringRefCreateFromCString

static void print(MlirStringRef text, void *stream) {
  fwrite(text.data, 1, text.length, stream);
}

int main(int argc, char **argv) {
  if (argc != 4) {
    fputs("usage: compile-model MODEL.mlir OPTIONS OUT.qpf\n", stderr);
    return 1;
  }
  MlirDialectRegistry registry = mlirDialectRegistryCreate();
  mlirQuantPeftRegisterDialects(registry);
  mlirQuantPeftRegisterStablehloReader(registry);
  MlirContext context =
      mlirContextCreateWithRegistry(registry, /*threadingEnabled=*/false);

  int status = 1;
  MlirModule module = mlirModuleCreateParseFromFile(context, TEXT(argv[1]));
  if (!mlirModuleIsNull(module)) {
    status = mlirLogicalResultIsFailure(mlirQuantPeftCompile(
        module, TEXT(argv[2]), TEXT(argv[3]), print, stdout));
    mlirModuleDestroy(module);
  }
  mlirContextDestroy(context);
  mlirDialectRegistryDestroy(registry);
  return status;
}
