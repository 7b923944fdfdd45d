//===- Arena.cpp - Offsets for temporary buffers --------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Arena.h"

#include "quant-peft/Runtime/Format.h"

#include <map>

using namespace mlir;
using namespace mlir::quant_peft;

static constexpr auto alignment =
    static_cast<int64_t>(qpf::format::bufferAlignment);

namespace {
/// Gives each buffer the lowest gap that fits.
class FirstFit {
public:
  int64_t place(int64_t size, const ArenaRequest &request) {
    std::erase_if(live, [&](const auto &entry) {
      return entry.second.last < request.first;
    });
    int64_t offset = 0;
    for (const auto &[start, block] : live) {
      if (start - offset >= size)
        break;
      offset = start + block.size;
    }
    if (size)
      live[offset] = {size, request.last};
    peak = std::max(peak, offset + size);
    return offset;
  }

  int64_t peak = 0;

private:
  struct Block {
    int64_t size, last;
  };
  std::map<int64_t, Block> live;
};

struct Slot {
  Term size;
  int64_t last;
  SmallVector<size_t> members;
};
} // namespace

ArenaLayout quant_peft::layOutArena(ScalarBuilder &builder,
                                    ArrayRef<ArenaRequest> requests) {
  ArenaLayout layout{SmallVector<Term>(requests.size()), {}};
  FirstFit fixed;
  SmallVector<Slot> slots;
  for (auto [index, request] : llvm::enumerate(requests)) {
    Term size = request.size.divideCeil(alignment) * alignment;
    if (std::optional<int64_t> constant = size.getConstant()) {
      layout.offsets[index] = builder.index(fixed.place(*constant, request));
      continue;
    }
    Slot *slot = llvm::find_if(
        slots, [&](const Slot &slot) { return slot.last < request.first; });
    if (slot == slots.end())
      slot = &slots.emplace_back(Slot{size, 0, {}});
    slot->size = slot->size.max(size);
    slot->last = request.last;
    slot->members.push_back(index);
  }
  layout.size = builder.index(fixed.peak);
  for (const Slot &slot : slots) {
    for (size_t member : slot.members)
      layout.offsets[member] = layout.size;
    layout.size = layout.size + slot.size;
  }
  return layout;
}
