//===- MatmulGrid.cpp - Blocks of a quantized matmul ----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// If there are too few tiles to fill the GPU, the depth is split too. Each
// block then leaves its sums in the workspace, and the last to finish adds all
// of them in the order of the depth, so the result does not depend on which
// that is.
//
//===----------------------------------------------------------------------===//

#include "GridGenerator.h"
#include "MatmulBlock.h"

using namespace mlir;
using namespace mlir::quant_peft;
using exec::FragmentsAttr;

static constexpr int64_t minStepsPerSplit = 2, maxSplits = 16;
/// A dynamic row count gets a kernel for up to each of these, and one for more.
static constexpr std::array<int64_t, 3> rowClasses = {8, 16, 64};
static constexpr int64_t manyRows = 2048;

namespace {
class Matmul {
public:
  /// For a batch of at most `maxRows`, or of any number.
  Matmul(GridContext context, exec::MatmulOp op,
         std::optional<int64_t> maxRows);
  Grid createGrid(Term isChosen);

private:
  SmallVector<Term> getGridExtents() const {
    return {b.index(layout.getBatches()), b.index(columnTiles),
            rows.perBatch.divideCeil(shape.tile.rows), b.index(splits)};
  }
  int64_t getPartialBytes() const {
    return shape.tile.rows * shape.getColumns() * 4;
  }
  MatmulWork locateWork();
  void prefetch();
  void forEachSum(const MatmulWork &work, int64_t lanes,
                  function_ref<void(Term, Term)> body);
  void emit();

  CudaBuilder &b;
  CudaEmitter &elements;
  exec::MatmulOp op;
  MatmulShape shape;
  FragmentsAttr layout;
  MatmulRows rows;
  int64_t columnTiles, splits = 1;
  /// Of the current block, counted over all batches.
  Term firstRow;
};
} // namespace

Matmul::Matmul(GridContext context, exec::MatmulOp op,
               std::optional<int64_t> maxRows)
    : b(context.b), elements(context.elements), op(op),
      shape(op, b.target, maxRows.value_or(manyRows)), layout(shape.layout),
      rows(b, elements, op.getRows(), layout.getBatches()),
      columnTiles(llvm::divideCeilSigned(layout.getPanelsPerBatch(),
                                         shape.getPanels())) {
  if (!maxRows)
    return;
  int64_t tiles = layout.getBatches() * columnTiles *
                  llvm::divideCeilSigned(*maxRows, shape.tile.rows);
  if (tiles <= CudaEmitter::maxCounters)
    splits =
        std::clamp<int64_t>(std::min(shape.tile.blocks / tiles,
                                     layout.getNumSteps() / minStepsPerSplit),
                            1, maxSplits);
}

Grid Matmul::createGrid(Term isChosen) {
  Term blocks = isChosen.select(b.multiply(getGridExtents()), 0);
  return {shape.tile.usesWarpGroups ? "matmul_wgmma" : "matmul_mma",
          blocks,
          shape.getThreads(),
          [*this]() mutable { emit(); },
          shape.getSharedBytes(),
          splits > 1 ? blocks * getPartialBytes() : Term(),
          [*this]() mutable { prefetch(); }};
}

/// Blocks that run together share their weights, which then stream only once.
MatmulWork Matmul::locateWork() {
  auto at = llvm::map_to_vector(
      locateItem(elements.indices, elements.state.block, getGridExtents()),
      [&](const LaneIndex &index) { return elements.indices.getBase(index); });
  auto getCount = [&](Term total, Term first, int64_t size) {
    return (total % size).getConstant() == 0 ? b.index(size)
                                             : (total - first).min(size);
  };
  MatmulWork work;
  work.batch = at[0];
  work.firstPanel = at[1] * shape.getPanels();
  work.panelCount = getCount(b.index(layout.getPanelsPerBatch()),
                             work.firstPanel, shape.getPanels());
  work.rowCount =
      getCount(rows.perBatch, at[2] * shape.tile.rows, shape.tile.rows);
  work.firstStep = at[3] * layout.getNumSteps() / splits;
  work.stepCount = (at[3] + 1) * layout.getNumSteps() / splits - work.firstStep;
  firstRow = work.batch * rows.perBatch + at[2] * shape.tile.rows;
  work.rows = elements.getAddress(op.getRows()) +
              firstRow * (op.getRows().getType().getShape().back() * 2);
  work.packed = elements.getAddress(op.getPacked());
  return work;
}

void Matmul::prefetch() {
  constexpr int64_t lineBytes = 128;
  MatmulWork work = locateWork();
  b.forEach(0, work.stepCount.min(shape.tile.stages), [&](Term step) {
    Address records =
        work.packed + layout.getRecordOffset(work.batch, work.firstStep + step,
                                             work.firstPanel);
    elements.forEachShare(work.panelCount * layout.getRecordBytes() / lineBytes,
                          shape.getThreads(), [&](Term line) {
                            b.prefetchToL2(records + line * lineBytes);
                          });
  });
}

/// Shares out the vectors of sums that are part of the result, by row and
/// column within the block.
void Matmul::forEachSum(const MatmulWork &work, int64_t lanes,
                        function_ref<void(Term, Term)> body) {
  int64_t perRow = shape.getColumns() / lanes;
  elements.forEachShare(
      work.rowCount * perRow, shape.getThreads(), [&](Term number) {
        Term column = number % perRow * lanes;
        b.ifElse(work.firstPanel * FragmentsAttr::width + column <
                     layout.getColumns(),
                 [&] { body(number / perRow, column); });
      });
}

void Matmul::emit() {
  MatmulWork work = locateWork();
  multiplyBlock(b, elements, shape, work);

  // A vector must not run past the end of the innermost axis.
  SmallVector<Term> columnExtents(
      ArrayRef(elements.getExtents(op))
          .drop_front(op.getRows().getType().getRank() - 1));
  int64_t lanes = columnExtents.empty()
                      ? 1
                      : elements.chooseLanes(
                            op, columnExtents[findLastLongAxis(columnExtents)]);
  Type f32 = b.getF32Type();
  Term block = elements.state.block;
  auto loadOwn = [&](Term row, Term column) {
    return b.load(f32, lanes,
                  b.getSharedMemory() +
                      (row * shape.getSumsPitch() + column * 4),
                  lanes * 4);
  };
  auto getPartial = [&](Term some, Term row, Term column) {
    return elements.state.workspace +
           (some * getPartialBytes() + (row * shape.getColumns() + column) * 4);
  };
  auto addPartials = [&](Term row, Term column) {
    Term sum;
    for (int64_t split : llvm::seq(splits)) {
      Term partial = b.loadFresh(
          f32, lanes, getPartial(block / splits * splits + split, row, column));
      sum = sum ? sum + partial : partial;
    }
    return sum;
  };
  auto finish = [&](Term row, Term column) {
    IndexAlgebra &indices = elements.indices;
    Position position = rows.locate(firstRow + row);
    elements.withLanes(lanes, [&] {
      LaneIndex first =
          indices.uniform((work.firstPanel * FragmentsAttr::width + column) /
                          lanes) *
          lanes;
      position.append(
          *indices.delinearize(indices.consecutive(first), columnExtents));
      elements.finish(
          op, splits > 1 ? addPartials(row, column) : loadOwn(row, column),
          position);
    });
  };

  if (splits == 1)
    return forEachSum(work, lanes, finish);
  forEachSum(work, lanes, [&](Term row, Term column) {
    b.store(loadOwn(row, column), f32, getPartial(block, row, column),
            lanes * 4);
  });
  b.ifElse(elements.isLastToArrive(block / splits, b.index(splits)),
           [&] { forEachSum(work, lanes, finish); });
}

Grids quant_peft::planMatmul(GridContext context, exec::MatmulOp op) {
  Term count = MatmulRows(context.b, context.elements, op.getRows(),
                          op.getPanels().getBatches())
                   .perBatch;
  if (std::optional<int64_t> known = count.getConstant())
    return {Matmul(context, op, std::max<int64_t>(*known, 1))
                .createGrid(count > 0)};
  Grids grids;
  int64_t fewer = 0;
  for (int64_t limit : rowClasses)
    grids.push_back(Matmul(context, op, limit)
                        .createGrid((count > std::exchange(fewer, limit)) &
                                    (count <= limit)));
  grids.push_back(Matmul(context, op, std::nullopt).createGrid(count > fewer));
  return grids;
}
