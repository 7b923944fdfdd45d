//===- MatmulGrid.cpp - What all matmul kernels share ---------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "MatmulGrid.h"

#include "TileChoice.h"

using namespace mlir;
using namespace mlir::quant_peft;

/// A dynamic row count gets a direct kernel, one for up to each of these, and
/// one for more.
static constexpr std::array<int64_t, 2> rowClasses = {16, 64};

static func::FuncOp getKernel(const GridContext &context) {
  return context.result.getDefiningOp()->getParentOfType<func::FuncOp>();
}

/// Those of the rows.
static Term countBatches(const GridContext &context, exec::MatmulOp op) {
  return op.getExperts() ? context.elements.getExtent(op.getExperts(), 0)
                         : context.b.index(op.getPanels().getBatches());
}

MatmulGrid::MatmulGrid(const GridContext &context, const Tiling &tiling)
    : context(context), b(context.b), elements(context.elements),
      ops(getKernel(context).getOps<exec::MatmulOp>()),
      shape(MatmulProblem(getKernel(context)), tiling),
      layout(shape.getLayout()), batches(countBatches(context, ops.front())),
      rows(b, elements, ops.front().getRows(), batches.max(1)),
      columnExtents(
          ArrayRef(elements.getExtents(ops.front()))
              .drop_front(ops.front().getRows().getType().getRank() - 1)) {}

Grid MatmulGrid::describeGrid() const {
  return {.name = "matmul_" + MatmulTile::engineNames[shape.tile.engine].str(),
          .blocks = {},
          .threads = shape.getAllThreads(b.chip),
          .emit = {},
          .sharedBytes = shape.getSharedBytes(/*rows=*/0),
          .blocksPerProcessor = shape.blocksPerProcessor};
}

Address MatmulGrid::getPacked(int64_t product) const {
  return elements.getAddress(
      exec::getViewedTensor(exec::MatmulOp(ops[product]).getPacked()));
}

Address MatmulGrid::getRows() const {
  return elements.getAddress(
      exec::getViewedTensor(exec::MatmulOp(ops.front()).getRows()));
}

Term MatmulGrid::findWeights(Term batch) const {
  Value experts = exec::MatmulOp(ops.front()).getExperts();
  if (!experts)
    return batch;
  return b
      .load(b.getI32Type(), 1,
            elements.getAddress(exec::getViewedTensor(experts)) + batch * 4)
      .to(b.getIndexType());
}

bool MatmulGrid::hasConstantWeights() const {
  return llvm::all_of(ops, [](exec::MatmulOp op) {
    return isConstantArgument(op.getPacked()) && !op.getExperts();
  });
}

Position MatmulGrid::locate(Term row, Term column) {
  IndexAlgebra &indices = elements.indices;
  Position position = rows.locate(row);
  position.append(*indices.delinearize(
      indices.consecutive(indices.uniform(column / indices.lanes) *
                          indices.lanes),
      columnExtents));
  return position;
}

Term MatmulGrid::computeResult(const Position &position, ArrayRef<Term> sums) {
  for (auto [op, sum] : llvm::zip_equal(ops, sums))
    elements.bind(op, sum);
  return elements.emit(context.result, position);
}

Grids quant_peft::planMatmul(GridContext context, exec::MatmulOp op) {
  auto plan = [&](std::optional<int64_t> maxRows, Term isChosen) {
    Tiling tiling = context.tiles->choose(context.siblings, maxRows);
    MatmulGrid matmul(context, tiling);
    Grid grid = tiling.tile.engine == MatmulTile::Direct
                    ? planDirectMatmul(matmul)
                : context.b.chip.hasBulkCopies ? planStreamingMatmul(matmul)
                                               : planCopyingMatmul(matmul);
    grid.onlyIf(isChosen);
    return grid;
  };

  Term count = MatmulRows(context.b, context.elements, op.getRows(),
                          countBatches(context, op).max(1))
                   .perBatch;
  if (std::optional<int64_t> known = count.getConstant())
    return {plan(std::max<int64_t>(*known, 1), count > 0)};
  SmallVector<int64_t> limits(rowClasses.begin(), rowClasses.end());
  if (int64_t few = context.tiles->countDirectRows(context.siblings))
    limits.insert(limits.begin(), few);
  Grids grids;
  int64_t fewer = 0;
  for (int64_t limit : limits)
    grids.push_back(
        plan(limit, (count > std::exchange(fewer, limit)) & (count <= limit)));
  grids.push_back(plan(std::nullopt, count > fewer));
  return grids;
}
