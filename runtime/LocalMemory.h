//===- LocalMemory.h - The memory of a tiled kernel's cores -----*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_RUNTIME_LOCALMEMORY_H
#define QUANT_PEFT_RUNTIME_LOCALMEMORY_H

#include "quant-peft/Support/Result.h"

#include <cstdint>
#include <vector>

namespace qpf::runtime {

/// Pages for each core, between pages that fault.
class LocalMemory {
public:
  LocalMemory() = default;
  LocalMemory(const LocalMemory &) = delete;
  LocalMemory &operator=(const LocalMemory &) = delete;
  ~LocalMemory();

  Status allocate(int64_t cores, uint64_t size);
  void *const *getStarts() const { return starts.data(); }

private:
  void *mapping = nullptr;
  size_t mappedSize = 0;
  std::vector<void *> starts;
};

} // namespace qpf::runtime

#endif // QUANT_PEFT_RUNTIME_LOCALMEMORY_H
