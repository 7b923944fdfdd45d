//===- TiledMatmul.cpp - A matmul cut into tiles --------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "TiledMatmul.h"

using namespace mlir;
using namespace mlir::quant_peft;
using exec::FragmentsAttr;

TiledMatmul::TiledMatmul(const MatmulGrid &matmul) : MatmulGrid(matmul) {
  // A vector must not run past the end of the innermost axis. A few sums are
  // better spread over all threads.
  if (!columnExtents.empty() &&
      shape.maxRows.value_or(typicalExtent) * shape.getColumns() >
          shape.getThreads() * 2)
    lanes = elements.chooseLanes(
        ops.front(), columnExtents[findLastLongAxis(columnExtents)]);
}

/// Blocks that run together share their weights, which then stream only once.
SmallVector<Term> TiledMatmul::getGridExtents() const {
  return {batches, b.index(shape.getColumnTiles()),
          shape.hasOneRowTile() ? b.index(1)
                                : rows.perBatch.divideCeil(shape.tile.rows)};
}

TiledMatmul::Work TiledMatmul::locateWork(Term tile, Term split, Term splits) {
  auto at = llvm::map_to_vector(
      locateItem(elements.indices, tile, getGridExtents()),
      [&](const LaneIndex &index) { return elements.indices.getBase(index); });
  auto getCount = [&](Term total, Term first, int64_t size) {
    if (total.getConstant().value_or(INT64_MAX) <= size)
      return total;
    return (total % size).getConstant() == 0 ? b.index(size)
                                             : (total - first).min(size);
  };
  Term slabs = b.index(layout.getNumSlabs());
  Work work;
  work.batch = at[0];
  work.firstPanel = at[1] * shape.getPanels();
  work.panelCount = getCount(b.index(layout.getPanelsPerBatch()),
                             work.firstPanel, shape.getPanels());
  work.firstRow = work.batch * rows.perBatch + at[2] * shape.tile.rows;
  work.rowCount =
      getCount(rows.perBatch, at[2] * shape.tile.rows, shape.tile.rows);
  work.firstSlab = split * slabs / splits;
  work.slabCount = (slabs % splits).getConstant() == 0
                       ? slabs / splits
                       : (split + 1) * slabs / splits - work.firstSlab;
  return work;
}

Address TiledMatmul::getRecords(const Work &work, Term slab,
                                int64_t product) const {
  return getPacked(product) +
         shape.layouts[product].getRecordOffset(
             findWeights(work.batch), work.firstSlab + slab, work.firstPanel);
}

Term TiledMatmul::advanceBuffer(Term number, int64_t distance) const {
  int64_t rest = shape.tile.buffers - distance;
  return (number < rest).select(number + distance, number - rest);
}

Address TiledMatmul::getBuffer(Term number) const {
  return b.getSharedMemory() +
         (number * shape.getBufferBytes()).to(b.getIndexType());
}

//===----------------------------------------------------------------------===//
// Products
//===----------------------------------------------------------------------===//

TiledMatmul::Terms TiledMatmul::getZeros() const {
  return Terms(shape.tile.panels * shape.tile.rows / 2,
               b.zeros(b.getF32Type(), 1));
}

TiledMatmul::Terms TiledMatmul::withOwnProduct(
    ArrayRef<Term> sums,
    function_ref<Terms(SlabMultiplier &, int64_t, Term)> body) {
  Term thread = elements.state.thread;
  auto run = [&](int64_t product, Term skip) {
    SlabMultiplier multiplier(b, shape.layouts[product], shape.type,
                              shape.parts, shape.tile, thread % warpSize);
    return body(multiplier, product, skip);
  };
  if (shape.countProducts() == 1)
    return run(0, b.index(0));
  if (llvm::all_equal(shape.layouts))
    return run(0, thread / warpSize / getWarpsPerProduct());
  return b.chooseAll(
      b.getWarpIndex(thread) < getWarpsPerProduct(), sums,
      [&] { return run(0, b.index(0)); }, [&] { return run(1, b.index(0)); });
}

TiledMatmul::Terms
TiledMatmul::multiply(Term buffer, ArrayRef<Term> sums,
                      std::optional<TensorCores::Turns> turns) {
  Term warp = elements.state.thread / warpSize % getWarpsPerProduct();
  return withOwnProduct(
      sums, [&](SlabMultiplier &multiplier, int64_t product, Term skip) {
        SharedRows slab =
            SharedRows::swizzled(b, getBuffer(buffer), shape.tile.rows);
        multiplier.turns = turns;
        return multiplier.multiply(
            slab,
            getBuffer(buffer) + shape.getRecordsOffset(product) +
                (skip * shape.getPanels() + warp * shape.tile.panels) *
                    shape.layouts[product].getRecordBytes(),
            sums);
      });
}

void TiledMatmul::storeSums(const Work &work, ArrayRef<Term> unscaled) {
  Term warp = elements.state.thread / warpSize,
       lane = elements.state.thread % warpSize;
  Terms sums = withOwnProduct(unscaled, [&](SlabMultiplier &multiplier,
                                            int64_t product, Term skip) {
    FragmentsAttr own = shape.layouts[product];
    if (!own.hasScalesAtEnd())
      return Terms(unscaled);
    Address packed(
        b, skip.equals(0).select(Value(getPacked(product)),
                                 Value(getPacked(shape.countProducts() - 1))));
    return multiplier.scaleOnce(unscaled, [&](int64_t panel) {
      Term real = (warp % getWarpsPerProduct() * shape.tile.panels + panel)
                      .min(work.panelCount - 1);
      return packed + own.getScalesOffset(findWeights(work.batch), b.index(0),
                                          work.firstPanel + real, b.index(0));
    });
  });
  int64_t pitch = shape.getSumsPitch(), count = shape.tile.rows / 2;
  Address corner =
      b.getSharedMemory() + shape.getSumsOffset() +
      (lane % 4 * 2 * pitch +
       (warp * shape.tile.panels * FragmentsAttr::width + lane / 4) * 4);
  for (int64_t index : llvm::seq<int64_t>(std::ssize(sums))) {
    int64_t row = index % count / 4 * 8 + index % 2,
            column = index / count * FragmentsAttr::width + index / 2 % 2 * 8;
    b.store(sums[index], b.getF32Type(), corner + (row * pitch + column * 4));
  }
}

//===----------------------------------------------------------------------===//
// Sums
//===----------------------------------------------------------------------===//

Term TiledMatmul::loadSums(Address shared, Term row, Term column) {
  return b.load(b.getF32Type(), lanes,
                shared + shape.getSumsOffset() +
                    (row * shape.getSumsPitch() + column * 4),
                lanes * 4);
}

void TiledMatmul::storePartial(const Work &work, const Crew &crew, Term place) {
  b.forEachShare(work.rowCount * (shape.getSumsPitch() / vectorBytes),
                 crew.thread, crew.threads, [&](Term piece) {
                   b.store(
                       b.load(b.getF32Type(), 4,
                              b.getSharedMemory() + shape.getSumsOffset() +
                                  piece * vectorBytes,
                              vectorBytes),
                       b.getF32Type(),
                       elements.state.workspace +
                           (place * getPartialBytes() + piece * vectorBytes),
                       vectorBytes);
                 });
}

Term TiledMatmul::addPartials(Term firstPlace, Term splits, Term row,
                              Term column) {
  Term total;
  for (int64_t split :
       llvm::seq(splits.getConstant().value_or(maxSplitsAtRunTime))) {
    Term sums = b.loadFresh(
        b.getF32Type(), lanes,
        elements.state.workspace +
            ((firstPlace + (splits - 1).min(split)) * getPartialBytes() +
             row * shape.getSumsPitch() + column * 4));
    total = total ? (splits > split).select(total + sums, total) : sums;
  }
  return total;
}

/// No load may pass a store, so a few vectors are computed before any is
/// stored.
void TiledMatmul::finish(const Work &work, const Crew &crew, SumsReader read) {
  int64_t perRow = shape.getColumns() / lanes,
          turns =
              std::min(shape.maxRows.value_or(typicalExtent), shape.tile.rows) *
              perRow / crew.threads;
  int64_t numInputs =
      llvm::count_if(ops.front()->getBlock()->getArgumentTypes(),
                     llvm::IsaPred<RankedTensorType>) -
      1 - shape.countProducts();
  int64_t batch =
      elements.hasChecks() || numInputs > 2 || shape.splits > maxSplitsAtRunTime
          ? 1
          : std::clamp<int64_t>(turns, 1, 4 / shape.countProducts());
  Term count = work.rowCount * perRow,
       firstColumn = work.firstPanel * FragmentsAttr::width;
  b.forEach(0, count.divideCeil(crew.threads * batch), [&](Term turn) {
    b.forbidUnrolling();
    elements.withLanes(lanes, [&] {
      SmallVector<std::tuple<Term, Position, Term>, 4> results;
      auto compute = [&](Term isReal, Term row, Term column) {
        Position position = locate(work.firstRow + row, firstColumn + column);
        Terms sums = llvm::map_to_vector(
            llvm::seq(shape.countProducts()), [&](int64_t product) {
              return read(row, column + product * shape.getColumns());
            });
        results.emplace_back(isReal, position, computeResult(position, sums));
      };
      auto store = [&] {
        for (const auto &[isReal, position, value] : results)
          b.ifElse(isReal, [&] { elements.store(value, position); });
      };
      for (int64_t each : llvm::seq(batch)) {
        Term number = (turn * batch + each) * crew.threads + crew.thread,
             column = number % perRow * lanes,
             isReal = (number < count) &
                      (firstColumn + column < layout.getColumns());
        if (batch == 1)
          return b.ifElse(isReal, [&] {
            compute(b.constant(b.getI1Type(), 1), number / perRow, column);
            store();
          });
        compute(isReal, isReal.select(number / perRow, 0),
                isReal.select(column, 0));
      }
      store();
    });
  });
}
