//===- generate.c - Generating from token ids -----------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Runtime/qpf_engine.h"

#include <stdio.h>
#include <stdlib.h>

static int fail(const char *message) {
  fprintf(stderr, "error: %s\n", message);
  return 1;
}

/// Prints each token as it comes.
static int generate(qpf_engine *engine, const qpf_request *request) {
  if (!qpf_engine_submit(engine, request))
    return fail(qpf_last_error());
  for (qpf_events events; qpf_engine_step(engine, &events) == 0;) {
    for (int64_t i = 0; i < events.count; ++i) {
      const qpf_event *event = &events.data[i];
      if (event->kind == QPF_TOKEN)
        printf("%d\n", event->chosen.token);
      else if (event->kind >= QPF_END)
        return event->kind == QPF_ERROR ? fail(event->message) : 0;
    }
  }
  return fail(qpf_last_error());
}

int main(int argc, char **argv) {
  if (argc < 4)
    return fail("usage: generate MODEL.qpf LIMIT TOKEN...");
  int32_t prompt[argc - 3];
  for (int i = 3; i < argc; ++i)
    prompt[i - 3] = (int32_t)strtol(argv[i], NULL, 10);
  // With no settings for sampling, it takes the likeliest tokens.
  qpf_request request = {.prompt = {prompt, argc - 3},
                         .limit = strtol(argv[2], NULL, 10)};

  qpf_module *module = qpf_module_open(argv[1]);
  qpf_context *context =
      module ? qpf_context_create(module, /*threads=*/0) : NULL;
  qpf_engine *engine = context ? qpf_engine_create(context, NULL) : NULL;
  int status = engine ? generate(engine, &request) : fail(qpf_last_error());
  qpf_engine_destroy(engine);
  qpf_context_destroy(context);
  qpf_module_close(module);
  return status;
}
