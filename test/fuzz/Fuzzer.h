//===- Fuzzer.h - What the fuzzers share ------------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_TEST_FUZZ_FUZZER_H
#define QUANT_PEFT_TEST_FUZZ_FUZZER_H

#include <cstdint>
#include <cstdlib>
#include <string>
#include <string_view>

#include <sys/mman.h>
#include <unistd.h>

/// Each fuzzer defines this, and aborts on a finding.
void fuzz(std::string_view input);

// NOLINTNEXTLINE(readability-identifier-naming,misc-definitions-in-headers)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  fuzz({reinterpret_cast<const char *>(data), size});
  return 0;
}

inline void expect(bool condition) {
  if (!condition)
    std::abort();
}

/// Returns the path of a file in memory, which the next call overwrites.
inline std::string store(std::string_view bytes) {
  static int descriptor = memfd_create("input", 0);
  expect(ftruncate(descriptor, 0) == 0 &&
         pwrite(descriptor, bytes.data(), bytes.size(), 0) ==
             std::ssize(bytes));
  return "/proc/self/fd/" + std::to_string(descriptor);
}

#endif // QUANT_PEFT_TEST_FUZZ_FUZZER_H
