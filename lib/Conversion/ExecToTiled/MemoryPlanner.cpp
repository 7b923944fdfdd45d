//===- MemoryPlanner.cpp - Tiles and blocks that fit ----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// Local memory holds two slots for each window, and then the scratch buffer. A
// block that is left to us is the largest that fits, growing from the last
// axis, and has the shape that Pallas asks of blocks on a TPU.
//
//===----------------------------------------------------------------------===//

#include "GridSketch.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

#include <numeric>

using namespace mlir;
using namespace mlir::quant_peft;
using llvm::divideCeilSigned;
using Shape = SmallVector<int64_t>;

static constexpr std::array<int64_t, 2> tpuTile = {tiled::sublanes,
                                                   tiled::lanes};
/// Ascend's vector unit works on two stretches of 256 bytes at a time.
static constexpr int64_t minStagedBytes = 512;
static constexpr int64_t maxLocalMemory = 1 << 30, maxAlignment = 4096;
/// Stands for any extent that cannot fit.
static constexpr int64_t tooLong = maxLocalMemory + 1;
/// A dynamic last axis may be short, so it leaves room for the others.
static constexpr int64_t dynamicRow = 2048;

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
  void growBlock(int64_t budget);
  void fitTileToScratch(int64_t bytes);
  Shape chooseOrder();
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

int64_t MemoryPlanner::countWindowBytes() const {
  int64_t bytes = 0;
  for (const GridSketch::Window &window : sketch.windows)
    bytes = std::min(bytes + 2 * countBytes(window.buffer, getShape(window)),
                     int64_t(1) << 60);
  return bytes;
}

void MemoryPlanner::chooseTile(int64_t groupsPerRow) {
  tile = spread(getTile(options));
  step.clear();
  whole.clear();
  for (int64_t axis : llvm::seq(rank)) {

    int64_t groups = getGroupMultiple(axis), usual = 1;
    if (axis == rank - 1)
      usual =
          findMultiple(multiply(groups, groupsPerRow, tooLong), tiled::lanes);
    else if (axis == rank - 2)
      usual = tiled::sublanes;
    int64_t unit = sketch.draw && axis >= sketch.padding
                       ? sketch.draw.getUnit()[axis - sketch.padding]
                       : 0;
    bool isStatic = ShapedType::isStatic(extents[axis]);
    int64_t &length = tile[axis];
    if (unit) {
      length = unit;
    } else {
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
    block.push_back(
        std::min(given.empty() ? step[axis] : roundUp(given[axis], tile[axis]),
                 whole[axis]));
  return success();
}

void MemoryPlanner::growBlock(int64_t budget) {
  for (int64_t axis : llvm::reverse(llvm::seq(rank))) {
    int64_t limit = whole[axis];
    if (axis == rank - 1 && ShapedType::isDynamic(extents[axis]) &&
        ArrayRef(block).drop_back() != ArrayRef(whole).drop_back())
      limit = roundUp(dynamicRow, step[axis]);
    auto fits = [&](int64_t steps) {
      block[axis] = std::min(steps * step[axis], limit);
      return countWindowBytes() <= budget;
    };
    int64_t low = 1, high = divideCeilSigned(limit, step[axis]);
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

Shape MemoryPlanner::chooseOrder() {
  int64_t shift = rank - std::ssize(options.gridOrder);
  Shape order =
      llvm::to_vector(llvm::seq<int64_t>(std::max<int64_t>(shift, 0)));
  for (int64_t axis : options.gridOrder)
    if (axis + shift >= 0)
      order.push_back(axis + shift);
  auto isSequential = [&](int64_t axis) { return grid.isSequential(axis); };
  Shape last = llvm::filter_to_vector(order, isSequential);
  llvm::erase_if(order, isSequential);
  order.append(last);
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
  if (given.empty())
    growBlock(room - reserved);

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
  grid.setOrder(chooseOrder());
  grid.setMemory(options.localMemory);
  grid.setAlignment(options.alignment);
  if (sketch.scratch)
    grid.setScratch(Shape{smallest, reserved, largest});
  sketch.tiles.setShape(tile);
  placeBuffers();
  return success();
}

LogicalResult quant_peft::planMemory(GridSketch &sketch,
                                     const TilingOptions &options) {
  return MemoryPlanner(sketch, options).run();
}
