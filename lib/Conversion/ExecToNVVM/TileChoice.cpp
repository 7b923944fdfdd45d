//===- TileChoice.cpp - Which tile a matmul gets --------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// The model counts cycles. Its constants are fitted to an H100, and the other
// chips differ by their rows in the table of chips.
//
//===----------------------------------------------------------------------===//

#include "TileChoice.h"

#include "quant-peft/Analysis/Remarks.h"

#include "llvm/Support/FormatVariadic.h"

#include <cmath>

using namespace mlir;
using namespace mlir::quant_peft;
using exec::FragmentsAttr;
using llvm::divideCeilSigned;

/// Stands in for any number.
static constexpr int64_t manyRows = 2048;
static constexpr int64_t minSlabsPerSplit = 2, maxSplitTiles = 128,
                         mostPerProcessor = 8;
/// Each block of the direct engine reads all rows.
static constexpr int64_t maxDirectBytes = 64 << 10;
static constexpr size_t numSuggestions = 12;

namespace {
/// The matmuls of one launch.
class Search {
public:
  Search(ArrayRef<func::FuncOp> kernels, const CudaChip &chip,
         std::optional<int64_t> maxRows)
      : problems(kernels.begin(), kernels.end()), first(problems.front()),
        chip(chip), maxRows(maxRows), rows(maxRows.value_or(manyRows)),
        slabs(first.getLayout().getNumSlabs()) {}

  std::optional<Tiling> fit(MatmulTile tile) const;
  /// The most promising first.
  SmallVector<Tiling> listDirect() const;
  int64_t countWaves(Tiling tiling) const;
  SmallVector<Tiling> listTiled() const;
  int64_t countColumns() const;
  void report(Location location, const Tiling &tiling,
              ArrayRef<Tiling> others) const;

private:
  template <typename Count>
  auto findLargest(const Tiling &tiling, Count count) const {
    return std::ranges::max(
        llvm::map_to_vector(problems, [&](const MatmulProblem &problem) {
          return count(MatmulShape(problem, tiling));
        }));
  }
  int64_t countSharedBytes(const Tiling &tiling) const {
    return findLargest(tiling, [&](const MatmulShape &shape) {
      return shape.getSharedBytes(rows);
    });
  }
  /// Also sets the tiling's count of column tiles.
  int64_t countTiles(Tiling &tiling) const;
  std::optional<Tiling> fitDirect(MatmulTile tile) const;
  void fitToFormats(MatmulTile &tile) const;
  bool shareOut(Tiling &tiling) const;
  double estimateCycles(Tiling tiling) const;

  SmallVector<MatmulProblem, 3> problems;
  const MatmulProblem &first;
  const CudaChip &chip;
  std::optional<int64_t> maxRows;
  int64_t rows, slabs;
};
} // namespace

int64_t Search::countColumns() const {
  int64_t columns = 0;
  for (const MatmulProblem &problem : problems)
    columns += problem.countProducts() * problem.getLayout().getColumns();
  return columns;
}

int64_t Search::countTiles(Tiling &tiling) const {
  tiling.columnTiles = 0;
  for (const MatmulProblem &problem : problems)
    tiling.columnTiles += MatmulShape(problem, tiling).getColumnTiles();
  return first.getLayout().getBatches() * tiling.columnTiles *
         divideCeilSigned(rows, tiling.tile.rows);
}

//===----------------------------------------------------------------------===//
// What fits
//===----------------------------------------------------------------------===//

std::optional<Tiling> Search::fitDirect(MatmulTile tile) const {
  if (!maxRows || rows * first.parts > SharedRows::tileRows ||
      rows * first.parts * first.rowBytes > maxDirectBytes ||
      first.getLayout().getBatches() > 1 || first.hasExperts)
    return std::nullopt;
  int64_t steps = divideCeilSigned(slabs, tile.warps), products = 1;
  for (const MatmulProblem &problem : problems)
    products = std::max(products, problem.countProducts());
  tile.rows = SharedRows::tileRows;
  tile.warps = divideCeilSigned(slabs, steps);
  tile.panels = divideCeilSigned(tile.panels, products) * products;
  tile.buffers = std::min(tile.buffers, tile.panels / products * steps);
  Tiling tiling{tile};
  while (countSharedBytes(tiling) > chip.sharedBytes)
    if (tiling.tile.buffers-- <= MatmulTile::minBuffers)
      return std::nullopt;
  tiling.tile.blocks = countTiles(tiling);
  // The spare room is for the next launch, which then fetches its weights.
  int64_t registers =
      findLargest(tiling, std::mem_fn(&MatmulShape::countRegisters));
  tiling.blocksPerProcessor = 1;
  while (tiling.blocksPerProcessor < mostPerProcessor &&
         CudaChip::countRegisters(tile.warps * warpSize,
                                  tiling.blocksPerProcessor + 1) >= registers)
    ++tiling.blocksPerProcessor;
  return tiling;
}

/// Keeps a thread's registers within what one block for each processor allows.
void Search::fitToFormats(MatmulTile &tile) const {
  if (first.type.isInteger()) {
    tile.engine = MatmulTile::Warps;
    tile.rows = std::min<int64_t>(tile.rows, 64);
  }
  while (tile.rows > SharedRows::tileRows && tile.rows / 2 >= rows)
    tile.rows /= 2;
  int64_t fewestWarps = tile.usesWarpGroups() ? 4 : 1, mostPanels = 0;
  for (const MatmulProblem &problem : problems) {
    // A warp has one product, and a warp group one format.
    fewestWarps = std::max(
        fewestWarps, tile.usesWarpGroups() && !llvm::all_equal(problem.layouts)
                         ? 8
                         : problem.countProducts());
    mostPanels =
        std::max(mostPanels, problem.countProducts() *
                                 problem.getLayout().getPanelsPerBatch());
  }
  tile.warps = std::max(tile.warps, fewestWarps);
  while (tile.warps * tile.panels / 2 >= mostPanels &&
         (tile.panels > 1 || tile.warps > fewestWarps))
    (tile.panels > 1 ? tile.panels : tile.warps) /= 2;

  for (const MatmulProblem &problem : problems) {
    for (FragmentsAttr layout : problem.layouts) {
      SchemeAttr scheme = layout.getScheme();
      // Short segments, offsets, tables and 8-bit codes take more registers
      // than two panels leave.
      if (tile.rows >= 64 &&
          (layout.getSlotsPerSegment() < FragmentsAttr::slabSlots ||
           layout.getBits() > 4 || !problem.isPlain()))
        tile.panels = 1;
      // The products of several terms are alive together.
      if (scheme.hasMinimum() || scheme.hasTable())
        tile.rows =
            std::min<int64_t>(tile.rows, tile.usesWarpGroups() ? 64 : 32);
      // So are those of several segments, if each is a single instruction.
      if (tile.usesWarpGroups() && scheme.hasBlockScales() &&
          layout.getSlotsPerSegment() == FragmentsAttr::tileSlots)
        tile.rows = std::min<int64_t>(tile.rows, scheme.hasMinimum() ? 32 : 64);
    }
  }
}

/// Sets all but the tile's shape, for its count of blocks per processor.
/// Returns whether a processor holds so many.
bool Search::shareOut(Tiling &tiling) const {
  MatmulTile &tile = tiling.tile;
  int64_t perProcessor = tiling.blocksPerProcessor, tiles = countTiles(tiling);
  tile.blocks = std::min(tile.blocks, chip.countResident(perProcessor));
  tiling.splits = 1;
  // Clusters are counted out while compiling, and so are other splits'
  // counters.
  if (maxRows && !first.hasExperts &&
      (chip.hasBulkCopies || tiles <= maxSplitTiles))
    for (int64_t splits = 2;
         splits <= std::min(chip.maxSplits, slabs / minSlabsPerSplit); ++splits)
      if (tiles * splits <=
          std::min(tile.blocks,
                   chip.countResident(perProcessor,
                                      chip.hasBulkCopies ? splits : 1)))
        tiling.splits = splits;
  // A thread that fails a check ends, and would be missed at the next tile.
  tiling.isPersistent =
      chip.hasBulkCopies &&
      (!maxRows || tiles > chip.countResident(perProcessor)) &&
      llvm::none_of(problems, std::mem_fn(&MatmulProblem::hasChecks));
  if (tiling.isPersistent)
    tile.blocks = chip.countResident(perProcessor);
  else
    tile.buffers = std::clamp(divideCeilSigned(slabs, tiling.splits),
                              MatmulTile::minBuffers, tile.buffers);

  // With two buffers, warp groups cannot take turns.
  while (countSharedBytes(tiling) > chip.countSharedBytes(perProcessor))
    if (tile.buffers-- <= MatmulTile::minBuffers + tile.usesWarpGroups())
      return false;
  return llvm::all_of(problems, [&](const MatmulProblem &problem) {
    return MatmulShape(problem, tiling).fitsProcessor(chip);
  });
}

std::optional<Tiling> Search::fit(MatmulTile tile) const {
  if (tile.engine == MatmulTile::Direct)
    return fitDirect(tile);
  for (fitToFormats(tile); tile.rows >= SharedRows::tileRows; tile.rows /= 2) {
    for (int64_t count = std::min(
             divideCeilSigned(tile.blocks, chip.processors), mostPerProcessor);
         count > 0; --count)
      if (Tiling tiling{.tile = tile, .blocksPerProcessor = count};
          shareOut(tiling))
        return tiling;
  }
  return std::nullopt;
}

//===----------------------------------------------------------------------===//
// What is fast
//===----------------------------------------------------------------------===//

/// The instructions of a warp for one record, and its cycles at a tensor core.
static std::pair<double, double> countWork(const MatmulShape &shape,
                                           const CudaChip &chip) {
  FragmentsAttr layout = shape.layouts.back();
  SchemeAttr scheme = layout.getScheme();
  auto rows = static_cast<double>(shape.tile.rows),
       parts = static_cast<double>(shape.parts),
       segments = static_cast<double>(FragmentsAttr::slabSlots) /
                  static_cast<double>(layout.getSlotsPerSegment());
  double terms = scheme.hasMinimum() || scheme.hasTable() ? 2 : 1,
         instructions =
             (scheme.hasFastPath() && !scheme.hasTable() ? 90 : 220) +
             terms * segments * (rows / 2 + 8),
         rate = shape.tile.usesWarpGroups() ? 2048 : chip.productsPerCycle;
  if (!shape.tile.usesWarpGroups())
    instructions += rows * (shape.type.isInteger() ? 5 : parts * (terms + 0.5));
  return {instructions, FragmentsAttr::width * FragmentsAttr::slabSlots * rows *
                            parts * terms / (rate / 4)};
}

double Search::estimateCycles(Tiling tiling) const {
  auto real = [](int64_t number) { return static_cast<double>(number); };
  int64_t blocks = countTiles(tiling) * tiling.splits,
          resident = chip.countResident(tiling.blocksPerProcessor);
  MatmulShape shape(first, tiling);
  const MatmulTile &tile = tiling.tile;
  auto [instructions, products] = countWork(shape, chip);

  // A slab takes what its warps need of a processor, what one needs alone, or
  // what its bytes need to arrive.
  int64_t together =
      divideCeilSigned(std::min(blocks, resident), chip.processors);
  double bytes = real(shape.getRecordsOffset(shape.countProducts())),
         perSlab = std::max(
             {1.25 *
                  real(divideCeilSigned(together * tile.warps, 4) *
                       tile.panels) *
                  std::max(instructions, products),
              real(tile.panels) * (2 * instructions + products) + 150,
              real(together) * bytes / 36, 1400 / real(tile.buffers - 1)});
  double sums =
             real(tile.rows * tile.warps * tile.panels * FragmentsAttr::width),
         ending = 600 + sums / 12;
  if (tiling.splits > 1)
    ending += chip.hasBulkCopies ? 1500 + real(together) * sums / 4
                                 : 2000 + real(tiling.splits) * sums / 8;
  // Persistent blocks split the tiles of the last wave.
  double waves = real(divideCeilSigned(blocks, resident));
  if (tiling.isPersistent || !maxRows)
    waves = (waves + 2 * real(blocks) / real(resident)) / 3;
  double computing =
             waves * perSlab * real(divideCeilSigned(slabs, tiling.splits)),
         reading = 0;
  for (const MatmulProblem &problem : problems)
    for (FragmentsAttr layout : problem.layouts)
      reading += real(layout.getByteSize()) / chip.bytesPerCycle /
                 real(chip.processors);
  return std::pow(std::pow(computing, 4) + std::pow(reading, 4), 0.25) +
         waves * ending;
}

static void addOnce(SmallVectorImpl<Tiling> &tilings,
                    std::optional<Tiling> tiling) {
  if (tiling &&
      !llvm::is_contained(llvm::map_range(tilings, std::mem_fn(&Tiling::tile)),
                          tiling->tile))
    tilings.push_back(*tiling);
}

SmallVector<Tiling> Search::listTiled() const {
  SmallVector<Tiling> tilings;
  auto addAllSharings = [&](MatmulTile tile) {
    fitToFormats(tile);
    Tiling alone{tile};
    int64_t tiles = countTiles(alone), most = chip.countResident(4);
    for (tile.blocks = tiles;
         maxRows && tile.blocks <= std::min(most, tiles * chip.maxSplits);
         tile.blocks += tiles)
      addOnce(tilings, fit(tile));
    for (tile.blocks = chip.processors;
         tile.blocks <= most && (!maxRows || tile.blocks < tiles);
         tile.blocks += chip.processors)
      addOnce(tilings, fit(tile));
  };
  int64_t tallest = std::clamp<int64_t>(llvm::PowerOf2Ceil(rows), 8, 128);
  for (int64_t height = tallest; height >= std::max<int64_t>(tallest / 4, 8);
       height /= 2) {
    int64_t buffers = height >= 64 ? 5 : 6;
    for (int64_t warps : {8, 4, 2}) {
      if (chip.hasWarpGroups && warps >= 4 && height >= 16)
        addAllSharings({MatmulTile::WarpGroups, height, warps, 1, buffers, 0});
      for (int64_t panels : {1, 2})
        addAllSharings({MatmulTile::Warps, std::min<int64_t>(height, 64), warps,
                        panels, buffers, 0});
    }
  }
  auto ranked = llvm::map_to_vector(llvm::enumerate(tilings), [&](auto each) {
    return std::pair(estimateCycles(each.value()), each.index());
  });
  llvm::sort(ranked);
  return llvm::map_to_vector(ranked,
                             [&](auto rank) { return tilings[rank.second]; });
}

/// Short blocks are best, as long as they all run at once and each warp has two
/// slabs. Half of a processor's threads are left for the next launch.
SmallVector<Tiling> Search::listDirect() const {
  constexpr int64_t mostPanels = 16, panelsInWaves = 4;
  SmallVector<Tiling> tilings, inWaves;
  // With eight slabs for each, a longer ring does as well as more warps.
  bool isMiddling = slabs >= 32 && slabs < 64;
  int64_t usual =
              isMiddling && chip.sharedBytesPerProcessor > 128 << 10 ? 16 : 8,
          usualRecords = slabs < 64 ? 4 : 8,
          panels = divideCeilSigned(countColumns(), FragmentsAttr::width);
  for (int64_t warps : std::array<int64_t, 4>{usual, 8, 16, 4}) {
    for (int64_t perProcessor : {32, 16, 8}) {
      int64_t wanted = divideCeilSigned(
          panels,
          chip.processors *
              std::max<int64_t>(perProcessor / std::min(warps, slabs), 1));
      for (int64_t records : std::array<int64_t, 4>{usualRecords, 4, 8, 2}) {
        std::optional<Tiling> tiling = fitDirect(
            {MatmulTile::Direct, rows, warps,
             wanted > mostPanels ? panelsInWaves : wanted,
             std::max(records / first.countProducts(), MatmulTile::minBuffers),
             0});
        addOnce(tiling && countWaves(*tiling) > 1 && wanted <= mostPanels
                    ? inWaves
                    : tilings,
                tiling);
      }
    }
  }
  tilings.append(inWaves);
  return tilings;
}

int64_t Search::countWaves(Tiling tiling) const {
  int64_t perProcessor = std::min(
      {tiling.blocksPerProcessor,
       chip.threadsPerProcessor /
           MatmulShape(first, tiling).getAllThreads(chip),
       chip.sharedBytesPerProcessor / (countSharedBytes(tiling) + (1 << 10))});
  return tiling.isPersistent
             ? 1
             : divideCeilSigned(
                   countTiles(tiling) * tiling.splits,
                   chip.countResident(perProcessor,
                                      chip.hasBulkCopies ? tiling.splits : 1));
}

/// `quant-peft tune` reads the second remark.
void Search::report(Location location, const Tiling &tiling,
                    ArrayRef<Tiling> others) const {
  MatmulShape shape(first, tiling);
  const MatmulTile &tile = tiling.tile;
  explain(location, Choice::Generate,
          "a tile has {0} rows and {1} columns, uses {2} with {3} buffers, and "
          "splits the depth {4} ways; {5} rows take {6} waves",
          tile.rows, shape.getColumns() * shape.countProducts(),
          MatmulTile::engineNames[tile.engine], tile.buffers, tiling.splits,
          rows, countWaves(tiling));
  auto spell = [](const Tiling &other) {
    const MatmulTile &tile = other.tile;
    return llvm::formatv(
               "{0} {1} {2} {3} {4} {5}", MatmulTile::engineNames[tile.engine],
               tile.rows, tile.warps, tile.panels,
               std::max(tile.buffers, MatmulTile::minBuffers), tile.blocks)
        .str();
  };
  explain(location, Choice::Generate,
          "{0} rows of {1} x {2} times {3} x {4} of {5} could take: {6}", rows,
          first.parts, first.type, first.getLayout().getDepth().getSize(),
          countColumns(), first.getLayout().getScheme(),
          llvm::join(llvm::map_range(others.take_front(numSuggestions), spell),
                     ", "));
}

Tiling TileChooser::choose(ArrayRef<func::FuncOp> kernels,
                           std::optional<int64_t> maxRows) {
  auto [entry, isNew] =
      chosen.try_emplace({llvm::to_vector_of<Operation *>(kernels), maxRows});
  if (!isNew)
    return entry->second;
  Search search(kernels, chip, maxRows);
  SmallVector<Tiling> tilings = search.listDirect();
  if (tilings.empty())
    tilings = search.listTiled();
  exec::MatmulOp op =
      *func::FuncOp(kernels.front()).getOps<exec::MatmulOp>().begin();
  std::optional<MatmulTile> listed =
      chip.findTile(maxRows.value_or(manyRows),
                    op.getPanels().getDepth().getSize(), search.countColumns());
  entry->second =
      (listed ? search.fit(*listed) : std::nullopt).value_or(tilings.front());
  entry->second.maxRows = maxRows;
  search.report(op.getLoc(), entry->second, tilings);
  return entry->second;
}

int64_t TileChooser::countDirectRows(ArrayRef<func::FuncOp> kernels) const {
  // Rows are computed one after another.
  int64_t rows = 4;
  while (rows && Search(kernels, chip, rows).listDirect().empty())
    rows /= 2;
  return rows;
}
