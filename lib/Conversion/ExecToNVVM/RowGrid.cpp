//===- RowGrid.cpp - Kernels that go row by row ---------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "RowGrid.h"

#include "TensorCores.h"
#include "quant-peft/Analysis/LinalgMatchers.h"

using namespace mlir;
using namespace mlir::quant_peft;
using exec::DepthAttr;
using exec::FragmentsAttr;

/// So many vectors of each member stay in its registers.
static constexpr int64_t maxUnrolled = 2, maxLanes = 8;

RowTeam::RowTeam(const GridContext &context, int64_t members, Term member,
                 Address slots)
    : b(context.b), elements(context.elements), result(context.result),
      layout(result.getDefiningOp<exec::SlabRowsOp>()), members(members),
      member(member), slots(slots) {}

/// As few as keep all members busy.
int64_t RowTeam::chooseLanes(int64_t length, int64_t limit) const {
  return std::gcd(
      length,
      std::min<int64_t>(
          limit, llvm::PowerOf2Ceil(llvm::divideCeilSigned(length, members))));
}

/// It has no branch, so that all loads are under way at once.
Term RowTeam::forEachShare(int64_t length, int64_t lanes, Term state,
                           ShareBody body) {
  int64_t vectors = length / lanes,
          turns = llvm::divideCeilSigned(vectors, members);
  auto findShare = [&](Term turn) -> Share {
    Term vector = turn * members + member;
    if (vectors % members == 0)
      return {elements.indices.uniform(vector) * lanes,
              b.constant(b.getI1Type(), 1)};
    return {elements.indices.uniform(vector.min(vectors - 1)) * lanes,
            vector < vectors};
  };
  return elements.withLanes(lanes, [&] {
    if (turns > maxUnrolled)
      return b
          .loop(0, turns, state,
                [&](Term turn, ArrayRef<Term> running) -> Terms {
                  return {body(findShare(turn), running[0])};
                })
          .front();
    SmallVector<Share> &known = shares[{length, lanes}];
    while (std::ssize(known) < turns)
      known.push_back(findShare(b.index(std::ssize(known))));
    for (const Share &share : known)
      state = body(share, state);
    return state;
  });
}

Term RowTeam::reduce(linalg::LinalgOp op, const Position &position) {
  Operation *combiner = findCombiner(op);
  auto combine = [&](Term lhs, Term rhs) {
    return repeatOp(b, combiner, {lhs, rhs});
  };
  SmallVector<unsigned> reduced;
  op.getReductionDims(reduced);
  int64_t length = op.getStaticLoopRanges()[reduced.front()],
          lanes = chooseLanes(length, maxLanes);
  Position loops = elements.locateLoops(op, 0, position);
  Term start = elements.emit(op.getDpsInits().front(), position),
       neutral = b.scalarConstant(*arith::getNeutralElement(combiner));
  Term value = forEachShare(
      length, lanes, b.splat(neutral, lanes),
      [&](const Share &share, Term running) {
        loops[reduced.front()] = elements.indices.consecutive(share.first);
        return share.isReal.select(
            b.splat(elements.emitBody(op, loops, running).front(), lanes),
            running);
      });
  for (; lanes > 1; lanes /= 2)
    value = combine(b.getLanes(value, 0, lanes / 2),
                    b.getLanes(value, lanes / 2, lanes / 2));
  value = b.reduceThreads(value, std::min(members, warpSize), combine);

  if (int64_t warps = members / warpSize; warps > 1) {
    // Reductions alternate between two sets of slots, so one barrier is enough.
    Type type = value.getType();
    Address own = slots + numReductions++ % 2 * (sharedBytes / 2);
    b.ifElse((member % warpSize).equals(0),
             [&] { b.store(value, type, own + member / warpSize * 8); });
    b.syncThreads();
    Terms values = llvm::map_to_vector(llvm::seq(warps), [&](int64_t warp) {
      return b.load(type, 1, own + warp * 8);
    });
    for (size_t next = 0; next + 1 < values.size(); next += 2)
      values.push_back(combine(values[next], values[next + 1]));
    value = values.back();
  }
  return combine(start, value);
}

/// The values of some slots, which are zeros where those are padding.
Term RowTeam::compute(Position row, const Share &share) {
  IndexAlgebra &indices = elements.indices;
  Value tensor = layout ? layout.getInput() : result;
  int64_t length = getTensorType(tensor).getShape().back(),
          lanes = indices.lanes;
  row.push_back(indices.consecutive(share.first));
  if (!layout || (layout.getDepth().getFragmentSlotsPerRow() == length &&
                  (!getElementTypeOrSelf(result).isInteger(8) ||
                   length % FragmentsAttr::slabSlots == 0)))
    return b.splat(elements.emit(tensor, row), lanes);
  DepthAttr depth = layout.getDepth();
  int64_t perGroup = depth.getFragmentSlotsPerGroup();
  Term slot = indices.getBase(share.first), inGroup = slot % perGroup,
       source = slot / perGroup * depth.getGroup() + inGroup;
  row.back() = indices.consecutive(
      indices.uniform(source.min(length - lanes) / lanes) * lanes);
  return ((inGroup < depth.getGroup()) & (source < length))
      .select(b.splat(elements.emit(tensor, row), lanes), 0);
}

/// The later parts of an infinity must be 0, or its products would be NaN.
void RowTeam::storeParts(Term values, Address target, int64_t partBytes) {
  auto truncate = [&](Term value) {
    return (value.bitcast(b.getI32Type()) & 0xffff0000).bitcast(b.getF32Type());
  };
  Term isFinite = values.abs() <= std::numeric_limits<float>::max(),
       high = isFinite.select(truncate(values), values),
       rest = isFinite.select(values - high, 0), middle = truncate(rest);
  for (auto [part, value] :
       llvm::enumerate(std::array{high, middle, rest - middle}))
    b.store(value, b.getBF16Type(), target + part * partBytes,
            elements.indices.lanes * 2);
}

/// Neighbouring members have the rest of a block.
void RowTeam::storeBytes(Term values, Term slot, Address target) {
  int64_t lanes = elements.indices.lanes;
  // As integers, magnitudes keep their order and NaN is the largest, so it
  // reaches the step and from there the result.
  Term size =
      b.reduceThreads(b.reduceLanes(vector::CombiningKind::MAXSI,
                                    values.abs().bitcast(b.getI32Type())),
                      DepthAttr::block / lanes,
                      [](Term lhs, Term rhs) { return lhs.max(rhs); })
          .bitcast(b.getF32Type());
  Term inverse = (size.like(127) / size).min(std::numeric_limits<float>::max());
  Term codes = values * inverse;
  target =
      target + slot / FragmentsAttr::slabSlots * FragmentsAttr::rowBytesPerSlab;
  slot = slot % FragmentsAttr::slabSlots;
  for (int64_t lane : llvm::seq(lanes)) {
    Term own = slot + lane;
    b.store(b.roundToInteger(b.getLanes(codes, lane, 1)), b.getI8Type(),
            target +
                (own / 16 * 16 + own % 8 / 2 * 4 + own % 2 * 2 + own % 16 / 8));
  }
  b.ifElse((slot % DepthAttr::block).equals(0), [&] {
    b.store(size / 127, b.getF32Type(),
            target + (slot / DepthAttr::block * 4 + FragmentsAttr::slabSlots));
  });
}

void RowTeam::emit(Term row, Address target, int64_t partBytes, Term isSpare) {
  Type element = getElementTypeOrSelf(result);
  int64_t length = getTensorType(result).getShape().back(), limit = maxLanes;
  bool hasBytes = layout && element.isInteger(8), hasParts = false;
  if (layout) {
    DepthAttr depth = layout.getDepth();
    hasParts = !hasBytes && length > depth.getFragmentSlotsPerRow();
    length = hasBytes ? length / 2 : depth.getFragmentSlotsPerRow();
    // With bytes, whole warps are past the end or not.
    limit = std::gcd(hasBytes ? 4 : limit,
                     std::gcd(depth.getSize(), depth.getGroup()));
  }
  int64_t lanes = chooseLanes(length, limit),
          size = exec::getElementBytes(element);
  SmallVector<Term> extents = elements.getExtents(result);
  extents.pop_back();
  Position position =
      *elements.indices.delinearize(elements.indices.uniform(row), extents);
  auto forEachVector = [&](function_ref<void(const Share &, Term)> use) {
    forEachShare(length, lanes, row, [&](const Share &share, Term unused) {
      use(share, compute(position, share));
      return unused;
    });
  };

  shares.clear();
  if (length / lanes <= maxUnrolled * members &&
      !elements.getRowValues().empty())
    elements.preload(llvm::map_to_vector(elements.getRowValues(),
                                         [](linalg::LinalgOp op) -> Value {
                                           return op->getResult(0);
                                         }),
                     [&] { forEachVector([](const Share &, Term) {}); });
  elements.bindRowValues(row, [&](linalg::LinalgOp op, const Position &at) {
    return reduce(op, at);
  });
  forEachVector([&](const Share &share, Term values) {
    Term slot = elements.indices.getBase(share.first);
    b.ifElse(isSpare ? share.isReal & (isSpare ^ 1) : share.isReal, [&] {
      if (hasBytes)
        storeBytes(values, slot, target);
      else if (hasParts)
        storeParts(values, target + slot * size, partBytes);
      else
        b.store(values, element, target + slot * size,
                std::gcd(lanes * size, vectorBytes));
    });
  });
}

Grids quant_peft::planRows(GridContext context) {
  constexpr int64_t minThreads = 128, maxThreads = 512;
  CudaBuilder &b = context.b;
  RankedTensorType type = getTensorType(context.result);
  auto layout = context.result.getDefiningOp<exec::SlabRowsOp>();
  int64_t length = layout ? layout.getDepth().getFragmentSlotsPerRow()
                          : type.getShape().back(),
          rowBytes = type.getShape().back() *
                     exec::getElementBytes(type.getElementType());
  Term rows =
      MatmulRows(b, context.elements, context.result, /*batches=*/1).total;
  int64_t members =
              std::clamp<int64_t>(llvm::PowerOf2Ceil(llvm::divideCeilSigned(
                                      length, maxLanes * maxUnrolled)),
                                  layout ? warpSize : 4, maxThreads),
          teams = members <= warpSize ? minThreads / members : 1;
  auto emit = [=, &b] {
    const ThreadState &state = context.elements.state;
    Term team = state.block * teams + state.thread / members,
         row = team.min(rows - 1);
    RowTeam(context, members, state.thread % members, b.getSharedMemory())
        .emit(row, context.output + row * rowBytes, length * 2,
              /*isSpare=*/teams > 1 ? team >= rows : Term());
  };
  return {{"rows", rows.divideCeil(teams), teams * members, emit,
           members > warpSize ? RowTeam::sharedBytes : 0}};
}
