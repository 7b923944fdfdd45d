//===- HostCpu.cpp - What this CPU can run --------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "HostCpu.h"

#include "quant-peft/Runtime/Format.h"

#include <sys/utsname.h>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

using namespace qpf;

#if defined(__x86_64__)
static bool hasCpuidBit(uint32_t leaf, unsigned reg, unsigned bit,
                        uint32_t subleaf = 0) {
  unsigned words[4] = {};
  return __get_cpuid_count(leaf, subleaf, &words[0], &words[1], &words[2],
                           &words[3]) &&
         (words[reg] >> bit & 1);
}

/// The register state that the operating system saves, as in XCR0.
static uint32_t getSavedState() {
  constexpr unsigned osxsave = 27;
  if (!hasCpuidBit(1, format::CpuFeature::Ecx, osxsave))
    return 0;
  uint32_t low = 0, high = 0;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

static bool hasFeature(const std::string &name) {
  for (const format::CpuFeature &feature : format::x86Features)
    if (name == feature.name)
      return hasCpuidBit(feature.leaf, feature.reg, feature.bit,
                         feature.subleaf) &&
             (getSavedState() & feature.savedState) == feature.savedState;
  return false;
}
#elif defined(__aarch64__)
static bool hasFeature(const std::string &name) {
  for (const format::ArmFeature &feature : format::armFeatures)
    if (name == feature.name)
      return getauxval(feature.bit < 64 ? AT_HWCAP : AT_HWCAP2) >>
                 feature.bit % 64 &
             1;
  return false;
}
#else
static bool hasFeature(const std::string &) { return false; }
#endif

Status runtime::checkHostCpu(const std::string &architecture,
                             const std::vector<std::string> &features) {
  utsname host = {};
  uname(&host);
  if (architecture != host.machine)
    return fail("it was compiled for ", architecture, ", and this machine is ",
                host.machine);
  std::string missing;
  for (const std::string &feature : features)
    if (!hasFeature(feature))
      missing += (missing.empty() ? "" : ", ") + feature;
  if (!missing.empty())
    return fail("it needs CPU features that this machine lacks: ", missing,
                "; compile it here, or with an older --cpu");
  return ok();
}
