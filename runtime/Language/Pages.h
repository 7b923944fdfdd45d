//===- Pages.h - The pages of one group of layers ---------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_RUNTIME_LANGUAGE_PAGES_H
#define QUANT_PEFT_RUNTIME_LANGUAGE_PAGES_H

#include "Signature.h"
#include "Stack.h"

namespace qpf::runtime {

/// The pages of one text, after the `dropped` ones that no token sees any more.
/// A copy shares them until either writes to one.
struct PageTable {
  std::vector<Lease> pages;
  int64_t dropped = 0;
};

/// A page's number is the same in all layers of a group. A recurrent state is
/// one page, however long its text is.
class PagePool {
public:
  PagePool(Context &context, const Signature &signature,
           const Signature::Group &group);

  bool isState() const { return group.isState; }
  std::span<const Stack> getLayers() const { return layers; }
  int64_t size() const { return numbers.size(); }
  uint64_t getPageBytes() const;

  int64_t countPages(int64_t positions) const {
    return isState() ? positions > 0 : runtime::countPages(positions);
  }
  /// The pages that the token at `position` does not see.
  int64_t countDropped(int64_t position) const;
  bool canResume(const PageTable &table, int64_t position) const {
    return table.dropped <= countDropped(position);
  }

  /// Lets go of the pages that no token from `start` on sees.
  void dropBefore(PageTable &table, int64_t start) const;
  /// `position` is 0, or one at which the table can resume.
  void truncate(PageTable &table, int64_t position) const;

  /// By how many pages the pool must grow before `cover` can do the same.
  int64_t countLacking(const PageTable &table, int64_t start,
                       int64_t end) const;
  Status grow(int64_t count);
  /// Gives `table` pages of its own for the tokens from `start` to `end`.
  Status cover(PageTable &table, int64_t start, int64_t end);

private:
  /// Whether the token at `start` goes to a page that another table has too.
  bool isShared(const PageTable &table, int64_t start) const;

  const Signature::Group &group;
  std::vector<Stack> layers;
  NumberPool numbers;
};

} // namespace qpf::runtime

#endif // QUANT_PEFT_RUNTIME_LANGUAGE_PAGES_H
