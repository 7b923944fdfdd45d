//===- Pages.cpp - The pages of one group of layers -----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Pages.h"

using namespace qpf;
using namespace qpf::runtime;

PagePool::PagePool(Context &context, const Signature &signature,
                   const Signature::Group &group)
    : group(group) {
  for (size_t place : group.layers) {
    const auto &[dtype, shape] = signature.getInput(place);
    layers.emplace_back(context, shape[0],
                        *TensorSpec{dtype, {shape[2], shape[3]}}.getByteSize());
  }
}

uint64_t PagePool::getPageBytes() const {
  uint64_t bytes = 0;
  for (const Stack &layer : layers)
    bytes += layer.getBytesEach();
  return bytes;
}

int64_t PagePool::countDropped(int64_t position) const {
  return group.window
             ? std::max<int64_t>(position - *group.window + 1, 0) / pageSize
             : 0;
}

void PagePool::dropBefore(PageTable &table, int64_t start) const {
  int64_t unseen = countDropped(start) - table.dropped;
  table.pages.erase(table.pages.begin(), table.pages.begin() + unseen);
  table.dropped += unseen;
}

void PagePool::truncate(PageTable &table, int64_t position) const {
  if (position == 0)
    table.dropped = 0;
  table.pages.resize(countPages(position) - table.dropped);
}

bool PagePool::isShared(const PageTable &table, int64_t start) const {
  return (isState() ? start : start % pageSize) &&
         table.pages.back().use_count() > 1;
}

int64_t PagePool::countLacking(const PageTable &table, int64_t start,
                               int64_t end) const {
  return countPages(end) - countPages(start) + isShared(table, start) -
         numbers.countFree();
}

Status PagePool::grow(int64_t count) {
  QPF_TRY(resizeAll(layers, count));
  numbers.grow(count);
  return ok();
}

Status PagePool::cover(PageTable &table, int64_t start, int64_t end) {
  if (isShared(table, start)) {
    Lease own = numbers.take();
    for (Stack &layer : layers)
      QPF_TRY(layer.copy(*own, *table.pages.back()));
    table.pages.back() = std::move(own);
  }
  for (int64_t page = countPages(start); page < countPages(end); ++page)
    table.pages.push_back(numbers.take());
  return ok();
}
