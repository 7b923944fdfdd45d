//===- Stack.cpp - Equal parts in the kernels' memory ---------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Stack.h"

using namespace qpf;
using namespace qpf::runtime;

Status Stack::resize(int64_t newCount) {
  if (newCount == count)
    return ok();
  Result<void *> memory = context.allocate(newCount * getBytesEach());
  if (!memory)
    return memory.getFailure();
  std::shared_ptr<char> fresh(
      static_cast<char *>(*memory),
      [&context = context](char *own) { context.release(own); });
  for (int64_t index = 0; count && index < outer; ++index)
    QPF_TRY(context.copy(fresh.get() + index * newCount * partBytes,
                         locate(0, index),
                         std::min(count, newCount) * partBytes));
  data = std::move(fresh);
  count = newCount;
  return ok();
}

Status Stack::copy(int64_t target, int64_t source) {
  for (int64_t index = 0; index < outer; ++index)
    QPF_TRY(
        context.copy(locate(target, index), locate(source, index), partBytes));
  return ok();
}

Status runtime::resizeAll(std::span<Stack> stacks, int64_t count) {
  for (Stack &stack : stacks) {
    Status status = stack.resize(count);
    if (status)
      continue;
    for (Stack &earlier : std::span(stacks.data(), &stack))
      QPF_TRY(earlier.resize(stack.size()));
    return status;
  }
  return ok();
}

void NumberPool::grow(int64_t newCount) {
  for (; count < newCount; ++count)
    free.push(static_cast<int32_t>(count));
}

Lease NumberPool::take() {
  Lease lease(new int32_t(free.top()), [this](const int32_t *number) {
    free.push(*number);
    delete number;
  });
  free.pop();
  return lease;
}
