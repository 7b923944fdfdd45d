//===- LastError.h - What qpf_last_error() returns --------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_RUNTIME_LASTERROR_H
#define QUANT_PEFT_RUNTIME_LASTERROR_H

#include "quant-peft/Support/Result.h"

namespace qpf::runtime {

inline thread_local std::string lastError;

/// Returns whether `result` failed, and remembers why.
template <typename T>
bool noteFailure(const Result<T> &result) {
  if (!result)
    lastError = result.getMessage();
  return !result;
}

} // namespace qpf::runtime

#endif // QUANT_PEFT_RUNTIME_LASTERROR_H
