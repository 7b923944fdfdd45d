//===- run-model.c - The runtime, without the compiler --------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// Calls a function from one row of floats to another, and prints the result.
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Runtime/qpf.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MaxWidth = 4096 };

static int fail(const char *message) {
  fprintf(stderr, "error: %s\n", message);
  return 1;
}

static int isRow(const qpf_parameter *parameter) {
  return strcmp(parameter->dtype, "F32") == 0 && parameter->rank == 2 &&
         parameter->shape[0] == 1 && parameter->shape[1] >= 0 &&
         parameter->shape[1] <= MaxWidth;
}

static int call(qpf_context *context, const qpf_function *function, int count,
                char **numbers) {
  static float x[MaxWidth], y[MaxWidth];
  if (function->input_count != 1 || function->result_count != 1 ||
      !isRow(function->results) || count > MaxWidth)
    return fail(
        "this example needs a function from a row of floats to another");
  for (int i = 0; i < count; ++i)
    x[i] = strtof(numbers[i], NULL);

  int64_t inputShape[] = {1, count}, resultShape[2];
  qpf_tensor input = {"F32", 2, inputShape, x},
             result = {NULL, 0, resultShape, y};
  if (qpf_infer_results(function, &input, &result) ||
      qpf_call(context, function, &input, &result))
    return fail(qpf_last_error());
  for (int64_t i = 0; i < resultShape[1]; ++i)
    printf("%.9g\n", y[i]);
  return 0;
}

int main(int argc, char **argv) {
  if (argc < 2)
    return fail("usage: run-model MODEL.qpf NUMBER...");
  qpf_module *module = qpf_module_open(argv[1]);
  if (!module)
    return fail(qpf_last_error());
  const qpf_function *function = qpf_module_find_function(module, NULL);
  qpf_context *context =
      function ? qpf_context_create(module, /*threads=*/0) : NULL;
  int status = context ? call(context, function, argc - 2, argv + 2)
                       : fail(qpf_last_error());
  qpf_context_destroy(context);
  qpf_module_close(module);
  return status;
}
