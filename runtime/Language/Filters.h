//===- Filters.h - Which candidates may be drawn ----------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_RUNTIME_LANGUAGE_FILTERS_H
#define QUANT_PEFT_RUNTIME_LANGUAGE_FILTERS_H

#include "quant-peft/Runtime/qpf_engine.h"

#include <span>
#include <vector>

namespace qpf::runtime {

struct Share {
  int32_t token;
  double share;
};

/// Applies the temperature and the filters after `top_k` to some finite logits.
/// The shares add up to 1. They are in the order of their tokens, which no
/// rounding changes.
std::vector<Share> filter(std::span<const qpf_score> logits,
                          const qpf_sampling &settings);

} // namespace qpf::runtime

#endif // QUANT_PEFT_RUNTIME_LANGUAGE_FILTERS_H
