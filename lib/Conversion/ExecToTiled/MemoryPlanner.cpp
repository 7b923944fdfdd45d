//===- MemoryPlanner.cpp - Tiles and blocks that fit ----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// Local memory holds the windows, and then what lives as long as a tile. A
// block that is left to us moves the fewest bytes, is as large as fits, and has
// the shape that Pallas asks of blocks on a TPU.
//
//===----------------------------------------------------------------------===//

#include "GridSketch.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "llvm/Support/SaveAndRestore.h"

#include <numeric>

using namespace mlir;
using namespace mlir::quant_peft;
using llvm::divideCeilSigned;
using tiled::assume;
using Shape = SmallVector<int64_t>;
using Axis = GridSketch::Axis;

static constexpr std::array<int64_t, 2> tpuTile = {tiled::sublanes,
                                                   tiled::lanes};
/// Ascend's vector unit works on two stretches of 256 bytes at a time.
static constexpr int64_t minStagedBytes = 512;
static constexpr int64_t maxLocalMemory = 1 << 30, maxAlignment = 4096;
/// Stands for any extent that cannot fit.
static constexpr int64_t tooLong = maxLocalMemory + 1;
/// Bounds the search on arrays of many axes.
static constexpr int64_t maxTrials = 1 << 14;

static ArrayRef<int64_t> getTile(const TilingOptions &options) {
  return options.tile.empty() ? ArrayRef<int64_t>(tpuTile) : options.tile;
}

LogicalResult quant_peft::verifyTilingOptions(const TilingOptions &options,
                                              Location location) {
  auto error = [&] { return emitError(location); };
  for (auto [name, shape] : {std::pair("tile", getTile(options)),
                             std::pair("block", ArrayRef(options.block))})
    if (llvm::any_of(shape, [](int64_t extent) {
          return extent < 1 || extent > maxLocalMemory;
        }))
      return error() << name << " " << tiled::spellShape(shape)
                     << " needs extents from 1 to 2^30";
  if (options.localMemory < 1 || options.localMemory > maxLocalMemory ||
      options.scratch < 0 || options.scratch > maxLocalMemory)
    return error()
           << "local memory and scratch need from 1 to 2^30 bytes, but got "
           << options.localMemory << " and " << options.scratch;
  if (options.alignment > maxAlignment || options.alignment < 1 ||
      !llvm::isPowerOf2_64(options.alignment))
    return error() << "the alignment must be a power of two up to "
                   << maxAlignment << ", but is " << options.alignment;
  if (!isPermutationVector(options.gridOrder))
    return error() << "the grid order " << tiled::spellShape(options.gridOrder)
                   << " must name each axis from 0 once";
  return options.block.empty()
             ? success()
             : tiled::verifyTiling(error, options.block, getTile(options));
}

static int64_t multiply(int64_t lhs, int64_t rhs,
                        int64_t limit = int64_t(1) << 56) {
  int64_t product = 0;
  return llvm::MulOverflow(lhs, rhs, product) ? limit
                                              : std::min(product, limit);
}

static int64_t countElements(ArrayRef<int64_t> shape) {
  return std::accumulate(
      shape.begin(), shape.end(), int64_t(1),
      [](int64_t lhs, int64_t rhs) { return multiply(lhs, rhs); });
}

static int64_t findMultiple(int64_t lhs, int64_t rhs) {
  return multiply(lhs / std::gcd(lhs, rhs), rhs, tooLong);
}

static int64_t roundUp(int64_t count, int64_t unit) {
  return divideCeilSigned(count, unit) * unit;
}

/// The largest divisor of `number` that is at most `limit`, or 1.
static int64_t findDivisor(int64_t number, int64_t limit) {
  int64_t divisor = std::clamp<int64_t>(limit, 1, number);
  while (number % divisor)
    --divisor;
  return divisor;
}

namespace {
class MemoryPlanner {
public:
  MemoryPlanner(GridSketch &sketch, const TilingOptions &options)
      : sketch(sketch), options(options), grid(sketch.grid),
        rank(grid.getRank()), extents(grid.getStaticExtents()) {
    std::ranges::replace(extents, 0, 1);
  }
  LogicalResult run();

private:
  /// A shape for the last axes, on all of the grid's.
  Shape spread(ArrayRef<int64_t> shape) const;
  int64_t getGroupMultiple(int64_t axis) const;
  void chooseTile(int64_t groupsPerRow);
  LogicalResult chooseSmallestBlock();
  /// Whether the block's extent on `axis` is left to us.
  bool isFree(int64_t axis) const {
    return given.empty() || axis < sketch.padding;
  }
  int64_t getLongestBlock(int64_t axis) const;
  void growBlock(int64_t budget);
  /// Tries each number of blocks on `axes`, and keeps what is best in `best`.
  void search(ArrayRef<int64_t> axes, int64_t budget);
  void chooseBlock(int64_t budget);
  void fitTileToScratch(int64_t bytes);
  /// `wanted`, with the axes that the result lacks moved to the end.
  Shape completeOrder(ArrayRef<int64_t> wanted) const;
  void placeBuffers();

  int64_t align(int64_t bytes) const {
    return roundUp(bytes, options.alignment);
  }
  int64_t countBytes(tiled::AllocOp buffer, ArrayRef<int64_t> shape) const {
    return align(
        multiply(countElements(shape),
                 exec::getElementBytes(buffer.getType().getElementType())));
  }
  Shape getShape(const GridSketch::Window &window) const;
  /// The tile, as far as the block decides it.
  Shape fitTileToBlock() const;
  /// Of all buffers but `scratch`.
  int64_t countWindowBytes() const;

  GridSketch &sketch;
  const TilingOptions &options;
  tiled::GridOp grid;
  int64_t rank;
  Shape extents, tile, block;
  /// A block that we choose is a multiple of `step`, or `whole`.
  Shape step, whole;
  /// Empty if the block is left to us.
  Shape given;

  struct Choice {
    Shape block, order;
    /// The bytes that are moved, and then the steps.
    std::pair<double, double> cost = {INFINITY, INFINITY};
  } best;
  int64_t trials = 0;
};
} // namespace

Shape MemoryPlanner::spread(ArrayRef<int64_t> shape) const {
  Shape all(rank, 1);
  for (auto [index, extent] : llvm::enumerate(shape)) {
    int64_t axis = std::max(
        rank - std::ssize(shape) + static_cast<int64_t>(index), sketch.padding);
    if (axis < rank)
      all[axis] = multiply(all[axis], extent, tooLong);
  }
  return all;
}

int64_t MemoryPlanner::getGroupMultiple(int64_t axis) const {
  int64_t multiple = 1;
  for (const GridSketch::Window &window : sketch.windows)
    multiple =
        findMultiple(multiple, std::max<int64_t>(window.groups[axis], 1));
  return multiple;
}

Shape MemoryPlanner::getShape(const GridSketch::Window &window) const {
  Shape shape;
  for (auto [extent, group] : llvm::zip(block, window.groups))
    shape.push_back(group ? divideCeilSigned(extent, group) : 1);
  return shape;
}

Shape MemoryPlanner::fitTileToBlock() const {
  Shape fitted = tile;
  for (auto [axis, length, extent] : llvm::zip(sketch.axes, fitted, block))
    if (axis.kind == Axis::Reduced ||
        (axis.kind == Axis::Rows && options.tile.empty()))
      length = extent;
  return fitted;
}

int64_t MemoryPlanner::countWindowBytes() const {
  int64_t bytes = 0;
  auto add = [&](tiled::AllocOp buffer, ArrayRef<int64_t> shape) {
    bytes =
        std::min<int64_t>(bytes + buffer.getSlots() * countBytes(buffer, shape),
                          int64_t(1) << 60);
  };
  for (const GridSketch::Window &window : sketch.windows)
    add(window.buffer, getShape(window));
  for (const GridSketch::Temporary &temporary : sketch.temporaries)
    add(temporary.buffer, tiled::keepAxes(fitTileToBlock(), temporary.axes));
  return bytes;
}

void MemoryPlanner::chooseTile(int64_t groupsPerRow) {
  tile = spread(getTile(options));
  step.clear();
  whole.clear();
  for (int64_t axis : llvm::seq(rank)) {

    int64_t groups = getGroupMultiple(axis), usual = 1;
    Axis::Kind kind = sketch.axes[axis].kind;
    if (axis == rank - 1)
      usual =
          findMultiple(multiply(groups, groupsPerRow, tooLong), tiled::lanes);
    else if (kind == Axis::Listed)
      usual = tiled::lanes;
    else if (axis == rank - 2)
      usual = tiled::sublanes;
    int64_t unit = sketch.draw && axis >= sketch.padding
                       ? sketch.draw.getUnit()[axis - sketch.padding]
                       : 0;
    bool isStatic = ShapedType::isStatic(extents[axis]);
    int64_t &length = tile[axis];
    if (unit) {
      length = unit;
    } else if (kind == Axis::Stepped || kind == Axis::Listed) {
      length = 1;
      usual = findMultiple(usual, groups);
    } else {
      if (kind == Axis::Contracted)
        length = tiled::lanes;
      length = findMultiple(
          length,
          given.empty() && groups > 1 && axis == rank - 1 ? usual : groups);
      if (isStatic)
        length = std::min(length, extents[axis]);
    }
    step.push_back(findMultiple(length, usual));
    whole.push_back(!isStatic ? tooLong
                    : extents[axis] % length
                        ? roundUp(extents[axis], step.back())
                        : extents[axis]);
  }
}

LogicalResult MemoryPlanner::chooseSmallestBlock() {
  // Groups may widen a block, but the tiles of a sampler decide its values.
  if (sketch.draw && sketch.draw.getBlock() &&
      failed(tiled::verifyTiling([&] { return emitError(grid.getLoc()); },
                                 given, tile)))
    return failure();
  block.clear();
  for (int64_t axis : llvm::seq(rank))
    block.push_back(std::min(
        isFree(axis)
            ? step[axis]
            : roundUp(given[axis], sketch.axes[axis].kind == Axis::Stepped
                                       ? step[axis]
                                       : tile[axis]),
        whole[axis]));
  return success();
}

/// A dynamic axis may be short, so it leaves room for the others.
int64_t MemoryPlanner::getLongestBlock(int64_t axis) const {
  int64_t limit =
      std::min(whole[axis], sketch.axes[axis].longestBlock.value_or(tooLong));
  bool yields = !sketch.temporaries.empty() ||
                (axis == rank - 1 &&
                 ArrayRef(block).drop_back() != ArrayRef(whole).drop_back());
  return ShapedType::isDynamic(extents[axis]) && yields
             ? std::min(limit, roundUp(tiled::assumedExtent, step[axis]))
             : limit;
}

void MemoryPlanner::growBlock(int64_t budget) {
  for (int64_t axis : llvm::reverse(llvm::seq(rank))) {
    if (!isFree(axis))
      continue;
    int64_t limit = getLongestBlock(axis);
    auto fits = [&](int64_t steps) {
      block[axis] = std::min(steps * step[axis], limit);
      return countWindowBytes() <= budget;
    };
    int64_t low = divideCeilSigned(block[axis], step[axis]),
            high = divideCeilSigned(limit, step[axis]);
    while (low < high) {
      int64_t middle = (low + high + 1) / 2;
      if (fits(middle))
        low = middle;
      else
        high = middle - 1;
    }
    fits(low);
  }
}

void MemoryPlanner::search(ArrayRef<int64_t> axes, int64_t budget) {
  llvm::SaveAndRestore saved(block);
  if (!axes.empty()) {
    int64_t axis = axes.front(), extent = assume(extents[axis]);
    // From the shortest block on, each that needs fewer steps than the last.
    while (countWindowBytes() <= budget && trials < maxTrials) {
      search(axes.drop_front(), budget);
      int64_t steps = divideCeilSigned(extent, block[axis]);
      if (steps == 1 || block[axis] >= getLongestBlock(axis))
        return;
      block[axis] =
          std::min(roundUp(divideCeilSigned(extent, steps - 1), step[axis]),
                   getLongestBlock(axis));
    }
    return;
  }
  ++trials;
  growBlock(budget);
  double steps = 1;
  for (auto [extent, length] : llvm::zip(extents, block))
    steps *= divideCeilSigned(assume(extent), length);
  SmallVector<Shape, 2> orders = {completeOrder(options.gridOrder)};
  if (options.gridOrder.empty() && sketch.axes[rank - 2].kind == Axis::Rows)
    orders.push_back(completeOrder({1, 0}));
  for (const Shape &order : orders)
    if (std::pair cost(grid.countMovedBytes(block, order), steps);
        cost < best.cost)
      best = {block, order, cost};
}

/// A longer last axis never moves more, so that one just takes what is left.
void MemoryPlanner::chooseBlock(int64_t budget) {
  search({}, budget);
  if (best.cost.first > grid.countMovedBytes(Shape(rank, tooLong), best.order))
    search(llvm::filter_to_vector(llvm::seq(rank - 1),
                                  [&](int64_t axis) { return isFree(axis); }),
           budget);
  block = best.block;
}

/// Values are staged a tile at a time, so the tile takes the scratch's size.
void MemoryPlanner::fitTileToScratch(int64_t bytes) {
  int64_t capacity =
      bytes / exec::getElementBytes(sketch.scratch.getType().getElementType());
  for (int64_t &length : tile)
    length = findDivisor(length, capacity / (countElements(tile) / length));
  for (int64_t axis : llvm::reverse(llvm::seq(rank)))
    tile[axis] *=
        findDivisor(block[axis] / tile[axis], capacity / countElements(tile));
}

Shape MemoryPlanner::completeOrder(ArrayRef<int64_t> wanted) const {
  int64_t shift = rank - std::ssize(wanted);
  Shape order =
      llvm::to_vector(llvm::seq<int64_t>(std::max<int64_t>(shift, 0)));
  for (int64_t axis : wanted)
    if (axis + shift >= 0)
      order.push_back(axis + shift);
  tiled::GridOp op = grid;
  AffineMap written = op.getCopyOut().getMap();
  auto isSummed = [&](int64_t axis) {
    return !written.isFunctionOfDim(axis) && extents[axis] != 1;
  };
  Shape summed(llvm::make_filter_range(order, isSummed));
  llvm::erase_if(order, isSummed);
  order.append(summed);
  return order;
}

void MemoryPlanner::placeBuffers() {
  int64_t end = 0;
  auto place = [&](tiled::AllocOp buffer, ArrayRef<int64_t> shape) {
    buffer.getResult().setType(tiled::BufferType::get(
        grid.getContext(), buffer.getType().getContents().clone(shape)));
    buffer.setOffset(std::exchange(end, end + buffer.getBytes()));
  };
  for (const GridSketch::Window &window : sketch.windows)
    place(window.buffer, getShape(window));
  for (const GridSketch::Temporary &temporary : sketch.temporaries)
    place(temporary.buffer, tiled::keepAxes(tile, temporary.axes));
  if (sketch.scratch)
    place(sketch.scratch, tile);
}

LogicalResult MemoryPlanner::run() {
  if (!options.block.empty())
    given = spread(options.block);
  else if (sketch.draw && sketch.draw.getBlock())
    given = spread(*sketch.draw.getBlock());
  // A block of scales fills a TPU's lanes too, if there is room for that.
  int64_t room = options.localMemory / options.alignment * options.alignment;
  for (int64_t groupsPerRow = tiled::lanes; groupsPerRow; groupsPerRow /= 2) {
    chooseTile(groupsPerRow);
    if (failed(chooseSmallestBlock()))
      return failure();
    if (!given.empty() ||
        countWindowBytes() +
                (sketch.scratch ? countBytes(sketch.scratch, tile) : 0) <=
            room)
      break;
  }

  // A draw fills exactly one tile, and groups fix its shape too.
  bool isElastic = sketch.scratch && !sketch.draw &&
                   llvm::all_of(llvm::seq(rank), [&](int64_t axis) {
                     return getGroupMultiple(axis) == 1;
                   });
  int64_t tileBytes = sketch.scratch ? countBytes(sketch.scratch, tile) : 0,
          smallest = isElastic ? align(minStagedBytes) : tileBytes,
          reserved =
              isElastic && options.scratch ? align(options.scratch) : smallest;
  if (isElastic && options.scratch && options.scratch < minStagedBytes)
    return emitError(grid.getLoc())
           << "this kernel needs at least " << smallest
           << " bytes of scratch, but has " << options.scratch;
  if (countWindowBytes() + reserved > room)
    return emitError(grid.getLoc())
           << "this kernel needs " << countWindowBytes() + reserved
           << " bytes of local memory for "
           << (given.empty() ? "its smallest block, " : "the block ")
           << tiled::spellShape(ArrayRef(block).drop_front(sketch.padding))
           << ", but has " << options.localMemory;
  if (!options.scratch && countWindowBytes() + tileBytes <= room)
    reserved = std::max(reserved, tileBytes);
  chooseBlock(room - reserved);
  tile = fitTileToBlock();

  int64_t largest = smallest;
  if (isElastic) {
    // With enough memory, a block that we choose would be the whole array.
    Shape staged;
    for (auto [extent, length] : llvm::zip(extents, block))
      staged.push_back(ShapedType::isDynamic(extent) ||
                               (!given.empty() && length < extent)
                           ? length
                           : extent);
    largest = std::max(smallest, countBytes(sketch.scratch, staged));
    reserved = std::min(largest,
                        options.scratch ? reserved : room - countWindowBytes());
    fitTileToScratch(reserved);
  }
  grid.setBlock(block);
  grid.setOrder(best.order);
  grid.setMemory(options.localMemory);
  grid.setAlignment(options.alignment);
  if (sketch.scratch)
    grid.setScratch(Shape{smallest, reserved, largest});
  for (auto tiles : grid.getOps<tiled::TilesOp>()) {
    Shape shape = tile;
    for (auto [number, axis] : llvm::enumerate(sketch.axes))
      if (axis.kind == Axis::Reduced && tiles.runsOnce())
        shape[number] = 1;
    tiles.setShape(shape);
  }
  placeBuffers();
  return success();
}

LogicalResult quant_peft::planMemory(GridSketch &sketch,
                                     const TilingOptions &options) {
  return MemoryPlanner(sketch, options).run();
}
