//===- Driver.cpp - The CUDA driver, opened at run time -------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Driver.h"

#include <cstdio>
#include <cstdlib>
#include <dlfcn.h>

using namespace qpf;
using namespace qpf::runtime::cuda;

static constexpr int oldestVersion = 12010;
static constexpr const char *driverAdvice =
    "install an NVIDIA driver for CUDA 12.1 or later, or compile with --target "
    "cpu";

Result<Driver> Driver::open() {
  const char *chosen = std::getenv("QUANT_PEFT_CUDA_DRIVER"),
             *path = chosen && *chosen ? chosen : "libcuda.so.1";
  void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!library)
    return fail("there is no CUDA driver (", dlerror(), "); ", driverAdvice);

  Driver driver;
  const char *missing = nullptr;
  auto bind = [&](auto &call) {
    call.address =
        reinterpret_cast<decltype(call.address)>(dlsym(library, call.name));
    missing = call.address ? missing : call.name;
  };
#define QPF_BIND(member, ...) bind(driver.member);
  QPF_CUDA_CALLS(QPF_BIND)
#undef QPF_BIND
  if (missing)
    return fail("the CUDA driver '", path, "' lacks ", missing, "; ",
                driverAdvice);

  QPF_TRY(driver.check(driver.getVersion(&driver.version), driverAdvice));
  if (driver.version < oldestVersion)
    return fail("the driver is for CUDA ", driver.version / 1000, ".",
                driver.version % 1000 / 10, "; ", driverAdvice);
  QPF_TRY(driver.check(driver.init(0),
                       "see whether nvidia-smi lists a GPU, and "
                       "whether CUDA_VISIBLE_DEVICES hides it"));
  return driver;
}

Status Driver::check(Outcome outcome, std::string_view advice) const {
  if (outcome.code == Success)
    return ok();
  const char *name = nullptr;
  if (getErrorName(outcome.code, &name).code != Success)
    name = "an unknown error";
  if (outcome.code == OutOfMemory && advice.empty())
    advice = "free some of the GPU's memory; nvidia-smi shows who uses it";
  return fail(outcome.call, " failed with ", name, " (", outcome.code, ")",
              advice.empty() ? "" : "; ", advice);
}

void Driver::warnOnFailure(Outcome outcome) const {
  // The driver has shut down, or a kernel's failure was already reported.
  constexpr Code deinitialized = 4, firstKernelFailure = 700,
                 lastKernelFailure = 719;
  if (outcome.code == deinitialized ||
      (outcome.code >= firstKernelFailure && outcome.code <= lastKernelFailure))
    return;
  if (Status status = check(outcome); !status)
    std::fprintf(stderr, "warning: %s\n", status.getMessage().c_str());
}
