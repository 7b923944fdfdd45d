//===- HostCpu.h - What this CPU can run ------------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_RUNTIME_HOSTCPU_H
#define QUANT_PEFT_RUNTIME_HOSTCPU_H

#include "quant-peft/Support/Result.h"

#include <string>
#include <vector>

namespace qpf::runtime {

/// Fails, naming what is missing, unless this CPU runs code that was built for
/// `architecture` with `features`.
Status checkHostCpu(const std::string &architecture,
                    const std::vector<std::string> &features);

} // namespace qpf::runtime

#endif // QUANT_PEFT_RUNTIME_HOSTCPU_H
