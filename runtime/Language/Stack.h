//===- Stack.h - Equal parts in the kernels' memory -------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_RUNTIME_LANGUAGE_STACK_H
#define QUANT_PEFT_RUNTIME_LANGUAGE_STACK_H

#include "../Context.h"

#include <queue>

namespace qpf::runtime {

/// The memory of a tensor [outer, count, bytes] whose `count` can change.
class Stack {
public:
  Stack(Context &context, int64_t outer, uint64_t partBytes)
      : context(context), outer(outer), partBytes(partBytes) {}

  int64_t size() const { return count; }
  /// Of all parts with one number.
  uint64_t getBytesEach() const { return outer * partBytes; }
  char *locate(int64_t number, int64_t outerIndex = 0) const {
    return data.get() + (outerIndex * count + number) * partBytes;
  }

  /// Keeps the parts that remain. New ones hold anything.
  Status resize(int64_t newCount);
  Status copy(int64_t target, int64_t source);

private:
  Context &context;
  int64_t outer, count = 0;
  uint64_t partBytes;
  std::shared_ptr<char> data;
};

/// Resizes all of `stacks`, or none. They move one at a time, so that only one
/// exists twice.
Status resizeAll(std::span<Stack> stacks, int64_t count);

/// A number that returns to its pool when its last holder lets go.
using Lease = std::shared_ptr<const int32_t>;

/// Hands out the lowest numbers first, so that a lone text lies in consecutive
/// memory. It must outlive its leases.
class NumberPool {
public:
  int64_t size() const { return count; }
  int64_t countFree() const { return std::ssize(free); }
  void grow(int64_t newCount);
  /// One must be free.
  Lease take();

private:
  int64_t count = 0;
  std::priority_queue<int32_t, std::vector<int32_t>, std::greater<>> free;
};

} // namespace qpf::runtime

#endif // QUANT_PEFT_RUNTIME_LANGUAGE_STACK_H
