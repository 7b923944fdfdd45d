//===- dialect.c - Tests the dialect's C API ------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

// RUN: quant-peft-capi-test 2>&1 | FileCheck %s

#include "quant-peft-c/Dialect.h"
#include "quant-peft-c/Compiler.h"

#include "mlir-c/BuiltinTypes.h"
#include "mlir-c/Pass.h"

#include <stdio.h>

#define TEXT mlirStringRefCreateFromCString

static void print(MlirStringRef text, void *stream) {
  fwrite(text.data, 1, text.length, stream);
}

int main(void) {
  MlirContext context = mlirContextCreate();
  mlirDialectHandleRegisterDialect(mlirGetDialectHandle__quant_peft__(),
                                   context);

  // CHECK: scheme 1 bits 4 group 128 f16 1
  MlirAttribute scheme =
      mlirQuantPeftSchemeAttrGet(context, TEXT("int4:group=128:scale=f16"));
  fprintf(stderr, "scheme %d bits %u group %d f16 %d\n",
          mlirAttributeIsAQuantPeftScheme(scheme),
          mlirQuantPeftSchemeAttrGetBits(scheme),
          (int)mlirQuantPeftSchemeAttrGetGroupSize(scheme),
          mlirTypeIsAF16(mlirQuantPeftSchemeAttrGetScaleType(scheme)));
  // CHECK: error: {{.*}}int5
  // CHECK: scheme 0
  fprintf(stderr, "scheme %d\n",
          mlirAttributeIsAQuantPeftScheme(
              mlirQuantPeftSchemeAttrGet(context, TEXT("int5"))));

  // CHECK: !quant_peft.key<philox> is a key: 1 philox
  MlirType key = mlirQuantPeftKeyTypeGet(context, TEXT("philox"));
  mlirTypePrint(key, print, stderr);
  fprintf(stderr, " is a key: %d ", mlirTypeIsAQuantPeftKey(key));
  print(mlirQuantPeftKeyTypeGetGenerator(key), stderr);
  // CHECK: error: unknown generator 'dice'
  // CHECK: key 0
  fprintf(
      stderr, "key %d\n",
      mlirTypeIsAQuantPeftKey(mlirQuantPeftKeyTypeGet(context, TEXT("dice"))));

  // CHECK: parsed 1
  mlirQuantPeftRegisterPasses();
  mlirQuantPeftRegisterPasses();
  MlirPassManager passes = mlirPassManagerCreate(context);
  fprintf(stderr, "parsed %d\n",
          mlirLogicalResultIsSuccess(mlirParsePassPipeline(
              mlirPassManagerGetAsOpPassManager(passes),
              TEXT("builtin.module(quant-peft-raise)"), print, stderr)));
  mlirPassManagerDestroy(passes);
  mlirContextDestroy(context);
  return 0;
}
