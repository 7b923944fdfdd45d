//===- Roofline.h - The limits of this machine ------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_TOOLS_QUANT_PEFT_RUN_ROOFLINE_H
#define QUANT_PEFT_TOOLS_QUANT_PEFT_RUN_ROOFLINE_H

#include "quant-peft/Support/Result.h"

namespace qpf {

struct Roofline {
  double bytesPerSecond, cyclesPerSecond;
  int threads;

  /// Takes about half a second. With `threads` 0, uses every usable CPU.
  static Result<Roofline> measure(int threads);

  /// The least time for so many bytes from memory, and cycles of one core.
  double getSeconds(double bytes, double cycles) const;
};

} // namespace qpf

#endif // QUANT_PEFT_TOOLS_QUANT_PEFT_RUN_ROOFLINE_H
