//===- Arena.cpp - Offsets for temporary buffers --------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Arena.h"

#include "quant-peft/Runtime/Format.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"
#include "llvm/ADT/TypeSwitch.h"

#include <vector>

using namespace mlir;
using namespace mlir::quant_peft;

static constexpr auto alignment =
    static_cast<int64_t>(qpf::format::bufferAlignment);

namespace {
/// A buffer of a known size.
struct FixedBuffer {
  int64_t size;
  size_t index;
  int64_t first, last, offset = 0;
};

struct Slot {
  Term size;
  double estimate;
  int64_t last;
  SmallVector<size_t> members;
};
} // namespace

/// Gives each buffer the lowest gap that fits, and returns the end of the last.
/// Large ones go first, so that no small one splits a gap that they need.
static int64_t placeFixed(MutableArrayRef<FixedBuffer> buffers) {
  llvm::sort(buffers, [](const FixedBuffer &lhs, const FixedBuffer &rhs) {
    return std::pair(rhs.size, lhs.index) < std::pair(lhs.size, rhs.index);
  });
  std::vector<FixedBuffer> placed;
  int64_t peak = 0;
  for (FixedBuffer &buffer : buffers) {
    for (const FixedBuffer &other : placed) {
      if (other.offset - buffer.offset >= buffer.size)
        break;
      if (other.first <= buffer.last && buffer.first <= other.last)
        buffer.offset = std::max(buffer.offset, other.offset + other.size);
    }
    placed.insert(llvm::partition_point(placed,
                                        [&](const FixedBuffer &other) {
                                          return other.offset <= buffer.offset;
                                        }),
                  buffer);
    peak = std::max(peak, buffer.offset + buffer.size);
  }
  return peak;
}

/// What `size` is if each dynamic extent is a few hundred.
static double estimateSize(Value size, DenseMap<Value, double> &known) {
  constexpr double typical = 256;
  if (std::optional<int64_t> constant = getConstantIntValue(size))
    return static_cast<double>(*constant);
  Operation *op = size.getDefiningOp();
  if (!op || op->getNumOperands() == 0)
    return typical;
  if (auto found = known.find(size); found != known.end())
    return found->second;
  double lhs = estimateSize(op->getOperands().take_back(2).front(), known),
         rhs = estimateSize(op->getOperands().back(), known);
  return known[size] = TypeSwitch<Operation *, double>(op)
                           .Case([&](arith::AddIOp) { return lhs + rhs; })
                           .Case([&](arith::MulIOp) { return lhs * rhs; })
                           .Case<arith::DivSIOp, arith::DivUIOp>(
                               [&](auto) { return lhs / std::max(rhs, 1.0); })
                           .Default(std::max(lhs, rhs));
}

/// The free slot that is nearest in size, unless much of it would be wasted. A
/// small buffer may stay there long, while large ones need new slots.
static Slot *findSlot(MutableArrayRef<Slot> slots, int64_t step,
                      double estimate) {
  Slot *best = nullptr;
  double bestRatio = 1.5;
  for (Slot &slot : slots)
    if (double ratio =
            std::max(slot.estimate / estimate, estimate / slot.estimate);
        slot.last < step && ratio < bestRatio)
      std::tie(best, bestRatio) = std::pair(&slot, ratio);
  return best;
}

ArenaLayout quant_peft::layOutArena(ScalarBuilder &builder,
                                    ArrayRef<ArenaRequest> requests) {
  ArenaLayout layout{SmallVector<Term>(requests.size()), {}};
  SmallVector<FixedBuffer> fixed;
  SmallVector<Slot> slots;
  DenseMap<Value, double> estimates;
  for (auto [index, request] : llvm::enumerate(requests)) {
    Term size = request.size.divideCeil(alignment) * alignment;
    if (std::optional<int64_t> constant = size.getConstant()) {
      fixed.push_back({*constant, index, request.first, request.last});
      continue;
    }
    double estimate = std::max(estimateSize(size, estimates), 1.0);
    Slot *slot = findSlot(slots, request.first, estimate);
    if (!slot)
      slot = &slots.emplace_back(Slot{size, estimate, 0, {}});
    slot->estimate = std::max(slot->estimate, estimate);
    slot->size = slot->size.max(size);
    slot->last = request.last;
    slot->members.push_back(index);
  }
  layout.size = builder.index(placeFixed(fixed));
  for (const FixedBuffer &buffer : fixed)
    layout.offsets[buffer.index] = builder.index(buffer.offset);
  for (const Slot &slot : slots) {
    for (size_t member : slot.members)
      layout.offsets[member] = layout.size;
    layout.size = layout.size + slot.size;
  }
  return layout;
}
