//===- faulty_driver.c - The emulator, with trouble on demand -------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// The launch with the number $TROUBLE_LAUNCH suffers $TROUBLE: a "fault", a
// "hang", or a "skip". That happens only in the process that creates the file
// $TROUBLE_MARK. With "slow", the driver takes some seconds to load.
//
//===----------------------------------------------------------------------===//

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LaunchFailed = 719 };

static int isTrouble(const char *kind) {
  return strcmp(getenv("TROUBLE"), kind) == 0;
}

__attribute__((constructor)) static void load(void) {
  if (isTrouble("slow"))
    sleep(3);
}

/// Stands in for what starts a call's work.
static int launch(const char *name, int counts, void *first, void *second,
                  void *third) {
  static int launches, isSpoiled;
  if (counts && ++launches == atoi(getenv("TROUBLE_LAUNCH")) &&
      fopen(getenv("TROUBLE_MARK"), "wx")) {
    if (isTrouble("skip"))
      return 0;
    if (isTrouble("hang"))
      fputs("hanging\n", stderr);
    while (isTrouble("hang"))
      pause();
    isSpoiled = 1;
  }
  int (*real)(void *, void *, void *, void *) =
      dlsym(dlopen(EMULATOR, RTLD_NOW), name);
  return isSpoiled ? LaunchFailed : real(first, second, third, NULL);
}

int cuGraphLaunch(void *graph, void *stream) {
  return launch("cuGraphLaunch", 1, graph, stream, NULL);
}

/// A skip is meant for a whole call that repeats.
int cuLaunchKernelEx(void *config, void *kernel, void **arguments,
                     void **extra) {
  return launch("cuLaunchKernelEx", !isTrouble("skip"), config, kernel,
                (void *)arguments);
}
