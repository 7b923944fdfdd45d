//===- Profile.h - The time of each kernel ----------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_TOOLS_QUANT_PEFT_RUN_PROFILE_H
#define QUANT_PEFT_TOOLS_QUANT_PEFT_RUN_PROFILE_H

#include "Roofline.h"

#include "quant-peft/Runtime/qpf.h"
#include "quant-peft/Support/Result.h"

#include <vector>

namespace qpf {

/// The launches of repeated calls of one function.
class Profile {
public:
  /// For qpf_context_profile().
  static void record(void *profile, const qpf_launch *launch);

  /// A row for the launches of each kernel in similar layers, slowest first.
  void printTable(const Roofline &roofline) const;
  /// The call of median length, in the JSON that Perfetto opens.
  Status writeTrace(const char *path, const Roofline &roofline) const;

private:
  std::vector<std::vector<qpf_launch>> calls;
};

} // namespace qpf

#endif // QUANT_PEFT_TOOLS_QUANT_PEFT_RUN_PROFILE_H
