//===- DirectMatmul.cpp - A matmul with a few rows ------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// Such a matmul lasts a few microseconds, so each wait for memory counts. A
// block takes the whole depth of a few panels, and so needs no other block. Its
// warps take turns at the slabs, and each copies its own records into a ring,
// starting before the launch before has ended. The block keeps all rows in
// shared memory, and computes them itself if the launch has a prologue.
//
// The parts of an f32 row count as rows of their own, which costs nothing.
//
//===----------------------------------------------------------------------===//

#include "MatmulGrid.h"
#include "RowGrid.h"
#include "SlabMultiplier.h"

using namespace mlir;
using namespace mlir::quant_peft;
using exec::FragmentsAttr;

static constexpr int64_t width = FragmentsAttr::width, lineBytes = 128;

namespace {
class DirectMatmul : public MatmulGrid {
public:
  explicit DirectMatmul(const MatmulGrid &matmul)
      : MatmulGrid(matmul), warps(shape.tile.warps),
        steps(llvm::divideCeilSigned(layout.getNumSlabs(), warps)) {}

  Grid createGrid() const;

private:
  void findPlace();
  /// A warp's *units* are its slabs of the first panel, then of the next.
  Term getSlab(Term step) const { return step * warps + warp; }
  Term hasSlab(Term step) const;
  Address getBuffer(Term unit) const;
  /// Of a part of a row.
  Address getRow(Term number) const {
    return b.getSharedMemory() + shape.getRowsOffset() +
           number * shape.getRowPitch();
  }
  Address getSum(Term number, Term warp, int64_t product, Term column) const;

  void fetch(Term unit);
  void fillRing();
  void prefetchConstants();
  void start();
  void fetchRows();
  void multiply();
  Terms loadScales(Term column);
  Terms addUp(Term row, Term column, ArrayRef<Term> scales);
  void emit();

  int64_t warps, steps;
  Term lane, warp, firstPanel, panelCount;
};
} // namespace

Grid DirectMatmul::createGrid() const {
  Grid grid = describeGrid();
  grid.blocks = b.index(shape.getColumnTiles());
  grid.moreSharedBytes = rows.total * (shape.parts * shape.getRowPitch());
  grid.waitsForLoads = true;
  grid.computesRows = context.prologue;
  grid.start = [matmul = *this]() mutable { matmul.start(); };
  grid.emit = [matmul = *this]() mutable { matmul.emit(); };
  // A block must outlive the copies into it.
  grid.cancel = [&b = b] { b.waitForCopies(0); };
  return grid;
}

void DirectMatmul::findPlace() {
  lane = elements.state.thread % warpSize;
  warp = elements.state.thread / warpSize;
  firstPanel = elements.state.block * shape.getPanels();
  panelCount =
      layout.getPanelsPerBatch() % shape.getPanels()
          ? (-firstPanel + layout.getPanelsPerBatch()).min(shape.getPanels())
          : b.index(shape.getPanels());
}

Term DirectMatmul::hasSlab(Term step) const {
  return layout.getNumSlabs() % warps ? getSlab(step) < layout.getNumSlabs()
                                      : b.constant(b.getI1Type(), 1);
}

Address DirectMatmul::getBuffer(Term unit) const {
  return b.getSharedMemory() +
         (warp * shape.getRingBytes() +
          unit % shape.tile.buffers *
              shape.countRecordBytes(shape.countProducts()));
}

Address DirectMatmul::getSum(Term number, Term warp, int64_t product,
                             Term column) const {
  return getRow(number) + shape.getPaddedRowBytes() +
         ((warp * shape.countProducts() + product) * shape.getColumns() +
          column) *
             4;
}

void DirectMatmul::fetch(Term unit) {
  b.ifElse((unit < panelCount * steps) & hasSlab(unit % steps), [&] {
    for (auto [product, own] : llvm::enumerate(shape.layouts)) {
      Address from = getPacked(static_cast<int64_t>(product)) +
                     own.getRecordOffset(b.index(0), getSlab(unit % steps),
                                         firstPanel + unit / steps) +
                     lane * vectorBytes,
              to = getBuffer(unit) +
                   shape.countRecordBytes(static_cast<int64_t>(product)) +
                   lane * vectorBytes;
      for (int64_t done = 0; done < own.getRecordBytes();
           done += warpSize * vectorBytes)
        b.ifElse(lane < (own.getRecordBytes() - done) / vectorBytes,
                 [&] { b.copyAsync(to + done, from + done); });
    }
  });
  b.commitCopies();
}

void DirectMatmul::fillRing() {
  for (int64_t unit : llvm::seq(shape.tile.buffers))
    fetch(b.index(unit));
}

/// A norm's weights would otherwise come from memory when they are needed.
void DirectMatmul::prefetchConstants() {
  for (Value tensor :
       Value(context.prologue->result).getParentBlock()->getArguments())
    if (isConstantArgument(tensor) && getTensorType(tensor).hasStaticShape() &&
        exec::getByteSize(tensor.getType()) <= 2 * shape.rowBytes)
      elements.forEachShare(
          b.index(llvm::divideCeilSigned(exec::getByteSize(tensor.getType()),
                                         lineBytes)),
          shape.getThreads(), [&](Term line) {
            b.prefetchToL2(context.prologue->elements.getAddress(tensor) +
                           line * lineBytes);
          });
}

void DirectMatmul::start() {
  findPlace();
  if (b.chip.overlapsLaunches())
    b.admitNextLaunch();
  if (context.prologue)
    prefetchConstants();
  if (hasConstantWeights())
    fillRing();
}

void DirectMatmul::fetchRows() {
  int64_t pieces = shape.rowBytes / vectorBytes,
          padding = shape.getPaddedRowBytes() / vectorBytes - pieces;
  Term count = rows.total * shape.parts, zeros = b.zeros(b.getI32Type(), 4);
  if (padding)
    elements.forEachShare(count * padding, shape.getThreads(), [&](Term piece) {
      b.store(zeros, b.getI32Type(),
              getRow(piece / padding) +
                  (piece % padding + pieces) * vectorBytes,
              vectorBytes);
    });
  b.forEach(0, context.prologue ? rows.total : count, [&](Term row) {
    if (context.prologue) {
      RowTeam(*context.prologue, shape.getThreads(), elements.state.thread,
              b.getSharedMemory() + warps * shape.getRingBytes())
          .emit(row, getRow(row * shape.parts), shape.getRowPitch());
      // The next row's reductions start with the same slots.
      if (rows.total.getConstant() != 1)
        b.syncThreads();
      return;
    }
    // All are loaded before the first is stored.
    Terms places, values;
    for (int64_t first = 0; first < pieces; first += shape.getThreads()) {
      places.push_back((elements.state.thread + first).min(pieces - 1) *
                       vectorBytes);
      values.push_back(b.load(
          b.getI32Type(), 4, getRows() + (row * shape.rowBytes + places.back()),
          vectorBytes));
    }
    for (auto [index, place, value] : llvm::enumerate(places, values))
      b.ifElse(elements.state.thread <
                   pieces - static_cast<int64_t>(index) * shape.getThreads(),
               [&] {
                 b.store(value, b.getI32Type(), getRow(row) + place,
                         vectorBytes);
               });
  });
  b.syncThreads();
}

void DirectMatmul::multiply() {
  MatmulTile one = shape.tile;
  one.panels = 1;
  SmallVector<SlabMultiplier, 2> multipliers;
  for (FragmentsAttr own : shape.layouts)
    multipliers.emplace_back(b, own, shape.type, /*parts=*/1, one, lane);
  Term count = rows.total * shape.parts;
  auto findRows = [&](Term step) {
    return SharedRows::plain(
        b, getRow(b.index(0)) + getSlab(step) * FragmentsAttr::rowBytesPerSlab,
        shape.getRowPitch(), count);
  };
  // With one slab, its rows stay in registers.
  SharedRows kept = findRows(b.index(0));
  if (steps == 1)
    multipliers.front().load(kept);

  b.forEach(0, panelCount, [&](Term panel) {
    b.forbidUnrolling();
    Terms sums = b.loop(
        0, steps, Terms(4 * multipliers.size(), b.zeros(b.getF32Type(), 1)),
        [&](Term step, ArrayRef<Term> running) {
          if (steps > 1)
            b.forbidUnrolling();
          Term unit = panel * steps + step;
          b.waitForCopies(shape.tile.buffers - 1);
          b.syncWarp();
          Terms next = b.onlyIf(hasSlab(step), running, [&] {
            SharedRows own = steps == 1 ? kept : findRows(step);
            Terms all;
            for (auto [product, multiplier] : llvm::enumerate(multipliers))
              all.append(multiplier.multiply(
                  own,
                  getBuffer(unit) +
                      shape.countRecordBytes(static_cast<int64_t>(product)),
                  running.slice(product * 4, 4)));
            return all;
          });
          b.syncWarp();
          fetch(unit + shape.tile.buffers);
          return next;
        });
    for (int64_t odd : {0, 1}) {
      Term number = lane % 4 * 2 + odd;
      b.ifElse(number < count, [&] {
        for (int64_t product : llvm::seq(shape.countProducts()))
          for (int64_t far : {0, 1})
            b.store(sums[product * 4 + far * 2 + odd], b.getF32Type(),
                    getSum(number, warp, product,
                           panel * width + lane / 4 + far * 8));
      });
    }
  });
}

/// For each product, null unless its scales apply at the end.
DirectMatmul::Terms DirectMatmul::loadScales(Term column) {
  Terms scales;
  for (auto [product, own] : llvm::enumerate(shape.layouts)) {
    Type type = own.getScheme().getScaleType();
    scales.push_back(
        own.hasScalesAtEnd()
            ? b.load(type, 1,
                     getPacked(static_cast<int64_t>(product)) +
                         own.getScalesOffset(b.index(0), b.index(0),
                                             firstPanel + column / width,
                                             b.index(0)) +
                         FragmentsAttr::getScalePlace(column % width) *
                             exec::getElementBytes(type))
            : Term());
  }
  return scales;
}

DirectMatmul::Terms DirectMatmul::addUp(Term row, Term column,
                                        ArrayRef<Term> scales) {
  Terms totals;
  for (auto [product, own, scale] : llvm::enumerate(shape.layouts, scales)) {
    Term total;
    // The smallest part first.
    for (int64_t part : llvm::reverse(llvm::seq(shape.parts))) {
      Terms sums = llvm::map_to_vector(llvm::seq(warps), [&](int64_t other) {
        return b.load(b.getF32Type(), 1,
                      getSum(row * shape.parts + part, b.index(other),
                             static_cast<int64_t>(product), column));
      });
      for (size_t next = 0; next + 1 < sums.size(); next += 2)
        sums.push_back(sums[next] + sums[next + 1]);
      total = total ? total + sums.back() : sums.back();
    }
    totals.push_back(!scale                             ? total
                     : own.getScheme().dividesByScale() ? total / scale
                                                        : total * scale);
  }
  return totals;
}

void DirectMatmul::emit() {
  findPlace();
  if (!hasConstantWeights())
    fillRing();

  // A thread finishes one element at a time. Usually it has only one, and
  // starts on its loads now.
  struct Element {
    Term isReal, row, column;
    Position position;
    Terms scales;
  };
  auto findElement = [&](Term number) -> Element {
    Term last = -firstPanel * width + (layout.getColumns() - 1),
         row = number / shape.getColumns(),
         column = number % shape.getColumns(),
         isReal = (row < rows.total) & (column <= last);
    row = row.min(rows.total - 1);
    column = column.min(last);
    return {isReal, row, column, locate(row, firstPanel * width + column),
            loadScales(column)};
  };
  auto finish = [&](const Element &element) {
    b.ifElse(element.isReal, [&] {
      elements.store(
          computeResult(element.position,
                        addUp(element.row, element.column, element.scales)),
          element.position);
    });
  };
  Element own = findElement(elements.state.thread);
  elements.preload(llvm::map_to_vector(ops, [](Value sums) { return sums; }),
                   [&] { elements.emit(context.result, own.position); });

  fetchRows();
  multiply();
  b.syncThreads();
  finish(own);
  if (shape.maxRows.value_or(0) * shape.getColumns() > shape.getThreads())
    b.forEach(1,
              (rows.total * shape.getColumns()).divideCeil(shape.getThreads()),
              [&](Term turn) {
                finish(findElement(turn * shape.getThreads() +
                                   elements.state.thread));
              });
}

Grid quant_peft::planDirectMatmul(const MatmulGrid &matmul) {
  return DirectMatmul(matmul).createGrid();
}
