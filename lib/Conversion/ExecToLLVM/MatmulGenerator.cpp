//===- MatmulGenerator.cpp - Blocks and epilogues -------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// A work item is a block of rows times a run of panels, of each matmul in the
// kernel. The fused elementwise ops run over its sums, and may end in the tiles
// for the next matmul.
//
// With experts, an item takes some runs of one expert's panels. It looks
// through all rows for those that have chosen this expert, and makes blocks of
// them.
//
//===----------------------------------------------------------------------===//

#include "BlockProduct.h"
#include "TileWriter.h"
#include "quant-peft/Analysis/Remarks.h"
#include "quant-peft/Conversion/ExecToLLVM/KernelGenerator.h"

using namespace mlir;
using namespace mlir::quant_peft;
using exec::PanelsAttr;

static constexpr int64_t width = PanelsAttr::width;
/// The fewest that weights are decoded ahead for.
static constexpr int64_t rowsPerDecoding = 64;
static constexpr int64_t maxBlockRows = 256;

namespace {
class MatmulGenerator : public KernelGenerator {
public:
  MatmulGenerator(const GeneratorContext &context, exec::MatmulOp matmul,
                  const MatmulRows &rows);

  Term countItems() override {
    if (experts)
      return countChosen() * countParts();
    return rowBlocks * (panels.getBatches() * panelRuns);
  }
  int64_t getGrain() override;
  void emitItem(Term item) override;
  void explainChoices() override {
    explain(products.front().getOp().getLoc(), Choice::Generate,
            "a work item takes {0} rows and {1} panels, and {2}", block.maxRows,
            block.maxPanels,
            tiles.isQuantized() ? "multiplies bytes"
            : mayExpand()       ? "expands weights to floats for many rows"
                                : "decodes weights in registers");
  }

private:
  bool mayExpand() {
    return products.front().shouldExpand().getConstant() != 0;
  }
  /// With few rows, each stands for its expert. Otherwise all count as chosen.
  Term hasFewRows() { return rows.total <= panels.getBatches(); }
  Term countChosen() { return rows.total.min(panels.getBatches()); }
  /// The items of an expert. Each has to look through all rows.
  Term countParts() {
    constexpr int64_t enoughItems = 256;
    return hasFewRows().select(
        b.index(panelRuns),
        std::min(panelRuns,
                 llvm::divideCeilSigned(enoughItems, panels.getBatches())));
  }
  void chooseBlock();
  void emitRun(Term run);
  void emitExpert(Term item);
  Position locateColumn(Position position, const LaneIndex &column);
  void bindSums(Term row, Term column);
  void finishPanel(const Position &position, Term row, Term panel);
  void computeRecords(const Position &position, Term row);
  void writeRecords(Term row, Term rowInAll);

  CpuBuilder &b;
  CpuEmitter &elements;
  const CpuTuning &tuning;
  /// What the elementwise ops give, and what packs that, if anything does.
  Value result;
  std::optional<TileWriter> writer;
  /// Null without. With them, `rows.perBatch` is only an estimate.
  Value experts;
  /// They have the same rows, and equally many columns.
  SmallVector<BlockProduct, 2> products;
  exec::TilesAttr tiles;
  PanelsAttr panels;
  MatmulRows rows;
  MatmulBlock block;
  int64_t panelRuns;
  Term rowBlocks;
};
} // namespace

MatmulGenerator::MatmulGenerator(const GeneratorContext &context,
                                 exec::MatmulOp matmul, const MatmulRows &rows)
    : b(context.b), elements(context.elements), tuning(b.chip.getTuning()),
      result(context.result), experts(matmul.getExperts()),
      tiles(matmul.getTilesAttr()),
      panels(cast<PanelsAttr>(matmul.getRightOperand())), rows(rows) {
  for (auto op : matmul->getBlock()->getOps<exec::MatmulOp>())
    products.emplace_back(b, elements, op, rows);
  if (auto packing = result.getDefiningOp<exec::TileRowsOp>()) {
    writer.emplace(b, elements, packing, context.output);
    result = packing.getInput();
  }
  chooseBlock();
  if (writer && block.maxPanels * width % writer->getSlotsPerRecord())
    block.maxPanels *= 2;
  panelRuns =
      llvm::divideCeilSigned(panels.getPanelsPerBatch(), block.maxPanels);
}

void MatmulGenerator::chooseBlock() {
  int64_t height = tiles.getHeight(),
          fewest =
              llvm::any_of(products, std::mem_fn(&BlockProduct::isDecodedAhead))
                  ? rowsPerDecoding
                  : 16,
          limit = mayExpand() ? tuning.expandedRows
                              : std::clamp<int64_t>(tuning.rowBlockBytes /
                                                        tiles.getRowBytes(),
                                                    fewest, maxBlockRows);
  // After a short sum the epilogue sets the pace, and likes long rows.
  bool hasByteStrips = tiles.isQuantized() && rows.perBatch.getConstant() != 1;
  int64_t stripsPerRun =
      hasByteStrips
          ? std::clamp<int64_t>(1024 / panels.getDepth().getSize(), 1, 4)
          : 1;
  // Rounding transposed weights takes as long as 16 rows do.
  bool roundsWeights =
      tiles.isQuantized() && products.front().getOp().getTransposed();
  limit = roundsWeights ? maxBlockRows : limit / stripsPerRun;
  // Blocks of equal size, where the rows are known.
  if (int64_t count = experts ? 0 : rows.perBatch.getConstant().value_or(0))
    limit = llvm::divideCeilSigned(count, llvm::divideCeilSigned(count, limit));
  block.maxRows = llvm::divideCeilSigned(limit, height) * height;
  rowBlocks = rows.perBatch.divideCeil(block.maxRows);

  // Long runs reuse activations, but there must be enough to keep threads even.
  constexpr int64_t minItems = 32;
  if (mayExpand()) {
    int64_t strips = llvm::divideCeilSigned(panels.getPanelsPerBatch(),
                                            tuning.panelsPerStrip);
    block.panelsPerStrip =
        llvm::divideCeilSigned(panels.getPanelsPerBatch(), strips);
    stripsPerRun =
        std::clamp<int64_t>(panels.getBatches() * strips *
                                rowBlocks.getConstant().value_or(1) / minItems,
                            1, tuning.expandedPanels / block.panelsPerStrip);
  } else if (hasByteStrips) {
    block.panelsPerStrip =
        std::min(tuning.integerPanelsPerStrip, panels.getPanelsPerBatch());
  }
  block.maxPanels = block.panelsPerStrip * stripsPerRun;
}

int64_t MatmulGenerator::getGrain() {
  int64_t blockRows = std::clamp<int64_t>(
      rows.perBatch.getConstant().value_or(1), 1, block.maxRows);
  return std::max<int64_t>(
      1,
      tuning.minTaskCost / (std::ssize(products) * blockRows * block.maxPanels *
                            width * panels.getDepth().getSize()));
}

/// Extends the position of a row by the current lanes of columns.
Position MatmulGenerator::locateColumn(Position position,
                                       const LaneIndex &column) {
  SmallVector<Term> extents = elements.getExtents(result);
  position.append(
      elements.indices
          .delinearize(column, ArrayRef(extents).drop_front(position.size()))
          .value_or(Position()));
  return position;
}

/// `row` and `column` count within the block.
void MatmulGenerator::bindSums(Term row, Term column) {
  for (const BlockProduct &product : products)
    elements.bind(product.getOp(),
                  b.load(b.getF32Type(), elements.indices.lanes,
                         product.getSums(b.index(0), row) + column * 4));
}

void MatmulGenerator::finishPanel(const Position &position, Term row,
                                  Term panel) {
  IndexAlgebra &indices = elements.indices;
  Term inAll = block.firstPanel + panel;
  auto finish = [&](Term step, int64_t lanes) {
    elements.withLanes(lanes, [&] {
      Position whole = locateColumn(
          position, indices.consecutive(indices.uniform(inAll) * width +
                                        indices.uniform(step) * lanes));
      bindSums(row, panel * width + step * lanes);
      elements.store(elements.emit(result, whole), whole);
    });
  };

  // A vector must not run past the end of the innermost axis.
  int64_t columns = panels.getColumns(), innermost = 1;
  for (int64_t size :
       getTensorType(result).getShape().drop_front(position.size()))
    innermost = size == 1 ? innermost : size;
  if (innermost == columns)
    return b.ifElse(
        columns % width ? inAll < columns / width
                        : b.constant(b.getI1Type(), 1),
        [&] { finish(b.index(0), width); },
        [&] { finish(b.index(0), columns % width); });
  int64_t lanes = std::gcd(innermost, width);
  b.forEach(0, (-inAll * width + columns).min(width) / lanes,
            [&](Term step) { finish(step, lanes); });
}

/// Leaves the results in place of the first product's sums.
void MatmulGenerator::computeRecords(const Position &position, Term row) {
  IndexAlgebra &indices = elements.indices;
  b.forEach(0, block.panelCount, [&](Term panel) {
    elements.withLanes(width, [&] {
      bindSums(row, panel * width);
      Term values = elements.emit(
          result,
          locateColumn(position,
                       indices.consecutive(
                           indices.uniform(block.firstPanel + panel) * width)));
      b.store(b.splat(values, width), b.getF32Type(),
              products.front().getSums(panel, row));
    });
  });
}

void MatmulGenerator::writeRecords(Term row, Term rowInAll) {
  int64_t slots = writer->getSlotsPerRecord();
  Term first = block.firstPanel * width / slots;
  b.forEach(0, block.panelCount * width / slots, [&](Term own) {
    writer->write(rowInAll, first + own, slots, [&](int64_t slot) {
      return b.load(b.getF32Type(), elements.indices.lanes,
                    products.front().getSums(b.index(0), row) +
                        (own * slots + slot) * 4);
    });
  });
}

/// Multiplies the block's rows by a run of panels.
void MatmulGenerator::emitRun(Term run) {
  block.firstPanel = run * block.maxPanels;
  block.panelCount = panels.getPanelsPerBatch() % block.maxPanels
                         ? (-block.firstPanel + panels.getPanelsPerBatch())
                               .min(block.maxPanels)
                         : b.index(block.maxPanels);
  for (BlockProduct &product : products)
    product.multiply(block);

  auto findPlace = [&](Term row) {
    return experts ? b.load(b.getIndexType(), 1,
                            block.places + row * sizeof(int64_t))
                   : block.batch * rows.perBatch + block.firstRow + row;
  };
  b.forEach(0, block.rowCount, [&](Term row) {
    Position position = rows.locate(findPlace(row));
    if (writer)
      return computeRecords(position, row);
    b.forEach(0, block.panelCount,
              [&](Term panel) { finishPanel(position, row, panel); });
  });
  // Both are long chains, and a core overlaps only the turns of a short loop.
  if (writer)
    b.forEach(0, block.rowCount,
              [&](Term row) { writeRecords(row, findPlace(row)); });
}

void MatmulGenerator::emitExpert(Term item) {
  Type index = b.getIndexType();
  auto getExpert = [&](Term row) {
    return b
        .load(b.getI32Type(), 1,
              elements.getAddress(experts) + row * sizeof(int32_t))
        .to(index);
  };
  Term parts = countParts(), chosen = item / parts, part = item % parts;
  block.batch = hasFewRows().select(getExpert(chosen), chosen);
  block.places =
      b.allocateOnStack(block.maxRows * static_cast<int64_t>(sizeof(int64_t)));
  // Of the rows that stand for one expert, the first does the work.
  Term end =
      b.loop(0, hasFewRows().select(chosen, 0), rows.total,
             [&](Term row, ArrayRef<Term> old) -> CpuBuilder::Terms {
               return {getExpert(row).equals(block.batch).select(0, old[0])};
             })
          .front();
  b.loop(0, end, b.index(0),
         [&](Term row, ArrayRef<Term> found) -> CpuBuilder::Terms {
           b.store(row, index, block.places + found[0] * sizeof(int64_t));
           block.rowCount =
               found[0] +
               getExpert(row).equals(block.batch).select(b.index(1), 0);
           Term isDue = block.rowCount.equals(block.maxRows) |
                        ((row + 1).equals(end) & (block.rowCount > 0));
           b.ifElse(isDue, [&] {
             b.forEach(part * panelRuns / parts, (part + 1) * panelRuns / parts,
                       [&](Term run) { emitRun(run); });
           });
           return {isDue.select(0, block.rowCount)};
         });
}

void MatmulGenerator::emitItem(Term item) {
  if (experts)
    return emitExpert(item);
  // Panels vary fastest, so that a block of rows stays in the cache.
  IndexAlgebra &indices = elements.indices;
  Position at =
      locateItem(indices, item,
                 {b.index(panels.getBatches()), rowBlocks, b.index(panelRuns)});
  block.batch = indices.getBase(at[0]);
  block.firstRow = indices.getBase(at[1]) * block.maxRows;
  block.rowCount = (rows.perBatch - block.firstRow).min(block.maxRows);
  emitRun(indices.getBase(at[2]));
}

Generated quant_peft::generateMatmul(const GeneratorContext &context,
                                     exec::MatmulOp matmul) {
  CpuBuilder &b = context.b;
  MatmulRows rows(b, context.elements,
                  matmul.getExperts() ? matmul.getResult() : matmul.getRows(),
                  matmul.getTilesAttr().getBatches());
  if (matmul.getExperts())
    rows.perBatch = rows.total.divideCeil(matmul.getPanels().getBatches());
  auto generate = [&]() -> Generated {
    return std::make_unique<MatmulGenerator>(context, matmul, rows);
  };
  Generated general = generate();
  if (rows.perBatch.getConstant())
    return general;
  // Decoding is worth the work items that a static single row would get.
  Term isSingle = std::exchange(rows.perBatch, b.index(1)).equals(1);
  return chooseGenerator(b, isSingle, generate(), std::move(general));
}
