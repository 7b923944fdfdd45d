//===- BlockProduct.cpp - The sums of one work item -----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "BlockProduct.h"

#include "ExpandedStrip.h"
#include "RoundedStrip.h"
#include "TileMultiplier.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

using namespace mlir;
using namespace mlir::quant_peft;
using exec::PanelsAttr;

static constexpr int64_t width = PanelsAttr::width;
static constexpr int64_t sumBytes = width * 4, indexBytes = 8;
/// With fewer, a block does not last long enough to fetch the next weights.
static constexpr int64_t minRowsToFetchAhead = 24;
/// A float matrix with no more columns, such as a router's, takes so little
/// time that it can sum in one order however many rows there are.
static constexpr int64_t maxOrderedColumns = 512;
/// Weights that are decoded ahead stay in L1.
static constexpr int64_t decodedBytes = 16 << 10;

BlockProduct::BlockProduct(CpuBuilder &builder, CpuEmitter &elements,
                           exec::MatmulOp matmul, const MatmulRows &rows)
    : b(builder), elements(elements), matmul(matmul),
      tiles(matmul.getTilesAttr()),
      panels(cast<PanelsAttr>(matmul.getRightOperand())), rows(rows),
      decodesAhead(tiles.isQuantized() && !matmul.getTransposed() &&
                   rows.perBatch.getConstant().value_or(INT64_MAX) >=
                       minRowsToFetchAhead &&
                   TileMultiplier::shouldDecodeAhead(builder.chip, panels)) {}

Term BlockProduct::shouldExpand() {
  if (tiles.isQuantized() || matmul.getTransposed() || matmul.getWindows())
    return b.constant(b.getI1Type(), !tiles.isQuantized());
  return rows.perBatch > tiles.getHeight();
}

Address BlockProduct::getSums(Term panel, Term row) const {
  return allSums + (row * block.maxPanels + panel) * sumBytes;
}

/// The offset in bytes of an element of the rows, in the image that they view.
Term BlockProduct::findInWindows(Term row, Term depth) {
  Position position = rows.locate(row);
  position.push_back(elements.indices.uniform(depth));
  return elements.locateInArgument(matmul.getRows(), position).second;
}

TileRecords BlockProduct::getTile(Term row, int64_t height) {
  if (matmul.getExperts()) {
    Term sharers =
        b.multiply(ArrayRef(elements.getExtents(matmul.getExperts()))
                       .drop_front(matmul.getRows().getType().getRank() - 1));
    auto own = llvm::map_to_vector(llvm::seq(height), [&](int64_t offset) {
      Term place = b.load(b.getIndexType(), 1,
                          block.places + (row + offset) * indexBytes);
      return elements.getAddress(matmul.getRows()) +
             place / sharers * tiles.getRowBytes();
    });
    return {own,
            [this](Term record) { return record * tiles.getRecordBytes(); },
            b.index(0)};
  }
  if (!matmul.getWindows()) {
    Term first = block.batch * rows.perBatch + block.firstRow + row;
    return TileRecords::interleave(b, tiles,
                                   elements.getAddress(matmul.getRows()) +
                                       first * tiles.getRowBytes(),
                                   height);
  }
  Position origin(matmul.getRows().getType().getRank(),
                  elements.indices.constant(0));
  auto [image, corner] = elements.locateInArgument(matmul.getRows(), origin);
  auto windows = llvm::map_to_vector(llvm::seq(height), [&](int64_t offset) {
    return image +
           (b.load(b.getIndexType(), 1, starts + (row + offset) * indexBytes) -
            corner);
  });
  return {windows,
          [this](Term record) {
            return findInWindows(b.index(0), record * tiles.getRecordBytes());
          },
          b.index(0)};
}

/// Lets the tile at `row` fetch its share of the weights that come next, so
/// that memory is busy while the block is multiplied.
void BlockProduct::prefetchShare(Term row, Address first, int64_t bytes) {
  constexpr int64_t line = 64;
  int64_t lines = llvm::divideCeilSigned(bytes, line);
  Term perRow = (block.rowCount + (lines - 1)) / block.rowCount;
  b.forEach(row * perRow, ((row + tiles.getHeight()) * perRow).min(lines),
            [&](Term number) { b.prefetchForLater(first + number * line); });
}

Address BlockProduct::getBatch() {
  return elements.getAddress(matmul.getPacked()) +
         block.batch * (matmul.getPanels().getByteSize() / panels.getBatches());
}

/// Calls `body` with each tile's first row in the block.
void BlockProduct::forEachFullTile(function_ref<void(Term)> body) {
  int64_t height = tiles.getHeight();
  b.forEach(0, block.rowCount / height,
            [&](Term tile) { body(tile * height); });
}

/// The same with its height. A dynamic row count gets code for every height.
void BlockProduct::forShortTile(function_ref<void(Term, int64_t)> body) {
  int64_t height = tiles.getHeight();
  Term fullTiles = block.rowCount / height;
  std::optional<int64_t> lastHeight =
      matmul.getExperts() ? std::nullopt
                          : (rows.perBatch % height).getConstant();
  for (int64_t rest : llvm::seq<int64_t>(1, height))
    if (lastHeight.value_or(rest) == rest)
      b.ifElse((block.rowCount % height).equals(rest),
               [&] { body(fullTiles * height, rest); });
}

void BlockProduct::forEachTile(function_ref<void(Term, int64_t)> body) {
  forEachFullTile([&](Term row) { body(row, tiles.getHeight()); });
  forShortTile(body);
}

void BlockProduct::storeSums(ArrayRef<Term> sums, Address target) {
  for (auto [row, sum] : llvm::enumerate(sums))
    b.store(sum, b.getF32Type(), target + row * block.maxPanels * sumBytes);
}

void BlockProduct::multiplyDirectly() {
  int64_t together = tiles.isQuantized() ? block.panelsPerStrip : 1;
  bool isOrdered =
      !panels.getScheme() && panels.getColumns() <= maxOrderedColumns;
  b.forEach(0, block.panelCount.divideCeil(together), [&](Term strip) {
    // Past the end, a strip takes the last panel again.
    Term panel = strip * together;
    Terms others;
    for (int64_t next : llvm::seq<int64_t>(1, together))
      others.push_back((block.panelCount - panel - 1).min(next) *
                       panels.getPanelBytes());
    Address weights =
        getBatch() + (block.firstPanel + panel) * panels.getPanelBytes();
    int64_t stripBytes = together * panels.getPanelBytes();
    auto multiply = [&](Term row, int64_t height, bool prefetches) {
      TileMultiplier kernel(b, tiles, panels, others, prefetches);
      TileRecords tile = getTile(row, height);
      storeSums(isOrdered ? kernel.multiplyByStretches(
                                tile, weights,
                                ExpandedStrip::countStretchSlots(b, matmul))
                          : kernel.multiply(tile, weights),
                getSums(panel, row));
    };
    auto multiplyFew = [&](Term row, int64_t height) {
      multiply(row, height, /*prefetches=*/true);
    };
    if (!tiles.isQuantized())
      return forEachTile(multiplyFew);
    b.ifElse(
        block.rowCount < minRowsToFetchAhead,
        [&] {
          forEachFullTile(
              [&](Term row) { multiplyFew(row, tiles.getHeight()); });
        },
        [&] {
          if (decodesAhead)
            return multiplyDecoded(panel, weights);
          forEachFullTile([&](Term row) {
            prefetchShare(row, weights + stripBytes, stripBytes);
            multiply(row, tiles.getHeight(), /*prefetches=*/false);
          });
        });
    forShortTile(multiplyFew);
  });
}

/// Adds a tile times some decoded blocks to its sums at `target`.
void BlockProduct::accumulateStretch(const TileRecords &tile, Address target,
                                     int64_t lanes, Address decoded,
                                     Term blocks, int64_t blockBytes,
                                     Accumulate accumulate) {
  auto locate = [&](size_t row) {
    return target + row * block.maxPanels * sumBytes;
  };
  // The integer sums take all registers. LLVM would spill these as well, but
  // with many moves.
  b.forEach(0, blocks, [&](Term next) {
    Terms sums = accumulate(tile.locate(next), decoded + next * blockBytes,
                            [&](int64_t row) {
                              return b.load(b.getF32Type(), lanes, locate(row));
                            });
    for (auto [row, sum] : llvm::enumerate(sums))
      LLVM::StoreOp::create(b, sum, locate(row), sumBytes / 2,
                            /*isVolatile=*/true);
  });
}

static int64_t countBlocksPerStretch(int64_t blocks, int64_t blockBytes) {
  return llvm::divideCeilSigned(
      blocks, llvm::divideCeilSigned(blocks * blockBytes, decodedBytes));
}

/// The full tiles times one panel, whose weights they decode only once.
void BlockProduct::multiplyDecoded(Term panel, Address weights) {
  assert(block.panelsPerStrip == 1 && "only quads take several panels at once");
  TileMultiplier kernel(b, tiles, panels, /*others=*/{}, /*prefetches=*/false);
  int64_t height = tiles.getHeight(), blocks = tiles.getRecordsPerRow(),
          blockBytes = kernel.getDecodedBlockBytes(),
          perStretch = countBlocksPerStretch(blocks, blockBytes),
          stretchBytes = panels.getPanelBytes() * perStretch / blocks;
  Address decoded = b.allocateOnStack(perStretch * blockBytes);
  forEachFullTile([&](Term row) {
    storeSums(Terms(height, b.zeros(b.getF32Type(), width)),
              getSums(panel, row));
  });
  b.forEach(0, llvm::divideCeilSigned(blocks, perStretch), [&](Term stretch) {
    Term first = stretch * perStretch,
         count = (-first + blocks).min(perStretch);
    b.forEach(0, count, [&](Term next) {
      kernel.decodeBlock(weights, first + next, decoded + next * blockBytes);
    });
    forEachFullTile([&](Term row) {
      prefetchShare(row, weights + (stretch + 1) * stretchBytes, stretchBytes);
      accumulateStretch(
          getTile(row, height).skip(first), getSums(panel, row), width, decoded,
          count, blockBytes,
          std::bind_front(&TileMultiplier::accumulateDecoded, &kernel));
    });
  });
}

void BlockProduct::multiplyRounded() {
  RoundedStrip strip(b, matmul, block.panelsPerStrip);
  int64_t blocks = tiles.getRecordsPerRow(), blockBytes = strip.getBlockBytes(),
          perStretch = countBlocksPerStretch(blocks, blockBytes),
          lanes = block.panelsPerStrip * width;
  Address rounded = b.allocateOnStack(perStretch * blockBytes);
  b.forEach(0, block.rowCount * block.maxPanels, [&](Term number) {
    b.store(b.zeros(b.getF32Type(), width), b.getF32Type(),
            allSums + number * sumBytes);
  });
  b.forEach(0, llvm::divideCeilSigned(blocks, perStretch), [&](Term stretch) {
    Term first = stretch * perStretch,
         count = (-first + blocks).min(perStretch);
    b.forEach(0, block.panelCount.divideCeil(block.panelsPerStrip),
              [&](Term number) {
                Term panel = number * block.panelsPerStrip;
                b.forEach(0, count, [&](Term next) {
                  strip.roundBlock(getBatch(), block.firstPanel + panel,
                                   first + next, rounded + next * blockBytes);
                });
                forEachTile([&](Term row, int64_t height) {
                  accumulateStretch(
                      getTile(row, height).skip(first), getSums(panel, row),
                      lanes, rounded, count, blockBytes,
                      std::bind_front(&RoundedStrip::accumulate, &strip));
                });
              });
  });
}

void BlockProduct::multiplyExpanded() {
  ExpandedStrip strip(b, matmul, block.panelsPerStrip);
  int64_t lanes = block.panelsPerStrip * width;
  b.forEach(0, strip.getNumStretches(), [&](Term stretch) {
    if (matmul.getWindows())
      strip.useOffsets(stretch, [&](Term depth) {
        return findInWindows(b.index(0), depth);
      });
    Term strips = block.panelCount.divideCeil(block.panelsPerStrip);
    b.forEach(0, strips, [&](Term number) {
      Term panel = number * block.panelsPerStrip;
      strip.fill(getBatch(), block.firstPanel + panel, stretch);
      // After the last stretch comes the next item's first.
      Term wraps = (number + 1).equals(strips),
           ends = wraps & (stretch + 1).equals(strip.getNumStretches()),
           nextPanel = (wraps ^ ends).select(0, panel + block.panelsPerStrip),
           nextStretch = ends.select(0, wraps.select(stretch + 1, stretch));
      Address next = getBatch() +
                     (block.firstPanel + nextPanel) * panels.getPanelBytes() +
                     nextStretch * strip.getStretchBytes();
      forEachTile([&](Term row, int64_t height) {
        if (!matmul.getTransposed())
          b.forEach(0, block.panelsPerStrip, [&](Term other) {
            prefetchShare(row, next + other * panels.getPanelBytes(),
                          strip.getStretchBytes());
          });
        // A sum of each stretch by itself loses less than one long sum.
        Terms sums = strip.multiply(getTile(row, height), stretch);
        Address target = getSums(panel, row);
        b.ifElse(
            stretch > 0,
            [&] {
              Terms totals = sums;
              for (auto [offset, total] : llvm::enumerate(totals))
                total = total + b.load(b.getF32Type(), lanes,
                                       getSums(panel, row + offset));
              storeSums(totals, target);
            },
            [&] { storeSums(sums, target); });
      });
    });
  });
}

void BlockProduct::multiply(const MatmulBlock &given) {
  block = given;
  allSums = b.allocateOnStack(block.maxPanels * block.maxRows * sumBytes);
  if (matmul.getWindows()) {
    starts = b.allocateOnStack(block.maxRows * indexBytes);
    b.forEach(0, block.rowCount, [&](Term row) {
      b.store(findInWindows(block.batch * rows.perBatch + block.firstRow + row,
                            b.index(0)),
              b.getIndexType(), starts + row * indexBytes);
    });
  }
  if (matmul.getTransposed() && tiles.isQuantized())
    return multiplyRounded();
  b.ifElse(
      shouldExpand(), [&] { multiplyExpanded(); }, [&] { multiplyDirectly(); });
}
