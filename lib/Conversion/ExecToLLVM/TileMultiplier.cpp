//===- TileMultiplier.cpp - One tile times one panel ----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "TileMultiplier.h"

using namespace mlir;
using namespace mlir::quant_peft;
using exec::DepthAttr;
using exec::TilesAttr;
using Terms = CpuBuilder::Terms;

Term TileMultiplier::readScales(const PanelGroup &group,
                                Term (PanelReader::*read)(const PanelGroup &)) {
  Terms parts = {(reader.*read)(group)};
  for (const Term &distance : others) {
    PanelGroup other = group;
    other.panel = group.panel + distance;
    other.record = group.record + distance;
    parts.push_back((reader.*read)(other));
  }
  return b.concatenate(parts);
}

void TileMultiplier::prefetchAhead(Address first, int64_t bytes) {
  if (!prefetches)
    return;
  reader.prefetchAhead(first, bytes);
  for (const Term &distance : others)
    reader.prefetchAhead(first + distance, bytes);
}

//===----------------------------------------------------------------------===//
// int8 activations
//===----------------------------------------------------------------------===//

Terms TileMultiplier::accumulateBlock(const BlockDot::Piece &block,
                                      ArrayRef<Term> sums) {
  Terms dots = makeDot().multiply(block);
  for (auto [row, dot] : llvm::enumerate(dots)) {
    Term step =
        b.load(b.getF32Type(), 1, block.records[row] + TilesAttr::stepOffset);
    dot = dot.to(b.getF32Type());
    dot = sums[row] ? b.multiplyAdd(dot, step, sums[row]) : dot * step;
  }
  return dots;
}

/// Integer products know no offsets. Those multiply a row's corrections
/// instead.
Term TileMultiplier::findOffsetFactors(const PanelGroup &group, Term steps) {
  Term offsets = readScales(group, &PanelReader::loadOffsets);
  return (panels.getScheme().hasZeroPoint() ? -offsets * steps : offsets) *
         makeDot().getSumPerCorrection();
}

/// For each row, the corrections of one group, each times its step.
Terms TileMultiplier::sumCorrections(const TileRecords &records, int64_t size) {
  Type f32 = b.getF32Type();
  return b.loop(
      0, llvm::divideCeilSigned(size, DepthAttr::block),
      Terms(records.getHeight(), b.constant(f32, -0.0)),
      [&](Term block, ArrayRef<Term> running) {
        Terms next(running);
        for (auto [record, sum] : llvm::zip(records.locate(block), next))
          sum = b.multiplyAdd(makeDot().loadCorrection(record, 0),
                              b.load(f32, 1, record + TilesAttr::stepOffset),
                              sum);
        return next;
      });
}

bool TileMultiplier::hasShortGroups() const {
  SchemeAttr scheme = panels.getScheme();
  return tiles.isQuantized() &&
         panels.getDepth().getGroup() <= DepthAttr::block &&
         (scheme.hasOffsets() || scheme.hasBlockScales() ||
          tiles.getCorrections() > 1);
}

std::pair<Term, Term>
TileMultiplier::readStepsAndFactors(const PanelGroup &group) {
  Term steps = readScales(group, &PanelReader::loadSteps);
  return {steps, panels.getScheme().hasOffsets()
                     ? findOffsetFactors(group, steps)
                     : Term()};
}

/// For a block that has one or two groups. Their scales come first, so that the
/// activations' step is applied only once.
Terms TileMultiplier::accumulatePieces(ArrayRef<BlockDot::Piece> pieces,
                                       ReadScales read, ArrayRef<Term> totals) {
  Type f32 = b.getF32Type();
  ArrayRef<Address> records = pieces.front().records;
  BlockDot dot = makeDot();
  Terms sums(records.size());
  for (const BlockDot::Piece &piece : pieces) {
    Terms dots = dot.multiply(piece);
    auto [steps, factors] = read(piece.firstSlot);
    for (auto [record, product, sum] : llvm::zip(records, dots, sums)) {
      sum = sum ? b.multiplyAdd(product.to(f32), steps, sum)
                : product.to(f32) * steps;
      if (factors)
        sum = b.multiplyAdd(factors,
                            dot.repeatCorrection(record, piece.firstSlot), sum);
    }
  }
  for (auto [record, sum, total] : llvm::zip(records, sums, totals))
    sum = b.multiplyAdd(sum, b.load(f32, 1, record + TilesAttr::stepOffset),
                        total);
  return sums;
}

/// For the first `size` slots of a block.
Terms TileMultiplier::accumulateShortGroups(const TileRecords &tile,
                                            Address panel, Term block,
                                            int64_t size,
                                            ArrayRef<Term> totals) {
  int64_t groupSize = panels.getDepth().getGroup(),
          blockBytes = panels.getPanelBytes() / tiles.getRecordsPerRow();
  prefetchAhead(panel + block * blockBytes, blockBytes);
  auto getGroup = [&](int64_t first) {
    return PanelGroup(panels, panel,
                      block * tiles.getCorrections() + first / groupSize);
  };
  SmallVector<Address> records = tile.locate(block);
  SmallVector<BlockDot::Piece, 2> pieces;
  for (int64_t first = 0; first < size; first += groupSize)
    pieces.push_back(
        {records, getGroup(first).record + panels.getScaleBytes(), first,
         panels.getDepth().pad(std::min(groupSize, size - first))});
  return accumulatePieces(
      pieces,
      [&](int64_t first) { return readStepsAndFactors(getGroup(first)); },
      totals);
}

//===----------------------------------------------------------------------===//
// Blocks that are decoded ahead
//===----------------------------------------------------------------------===//

/// Bytes have nothing to decode, and with quads a strip has the registers to
/// share what it decodes.
bool TileMultiplier::shouldDecodeAhead(const CpuChip &chip,
                                       exec::PanelsAttr panels) {
  DepthAttr depth = panels.getDepth();
  return chooseDotKind(chip) == DotKind::Pairs &&
         panels.getScheme().getBits() < 8 &&
         depth.getSize() % DepthAttr::block == 0 &&
         depth.getGroup() <= DepthAttr::block;
}

/// A group is its steps, any factors, and its levels.
int64_t TileMultiplier::getDecodedGroupBytes() {
  return panels.getScheme().getNumGroupParts() * lanes * 4 +
         panels.getDepth().getGroup() * makeDot().getDecodedBytesPerSlot();
}

int64_t TileMultiplier::getDecodedBlockBytes() {
  return tiles.getCorrections() * getDecodedGroupBytes();
}

void TileMultiplier::decodeBlock(Address panel, Term block, Address target) {
  int64_t size = panels.getDepth().getGroup(), partBytes = lanes * 4;
  for (int64_t number : llvm::seq(tiles.getCorrections())) {
    PanelGroup group(panels, panel, block * tiles.getCorrections() + number);
    Address own = target + number * getDecodedGroupBytes();
    auto [steps, factors] = readStepsAndFactors(group);
    b.store(steps, b.getF32Type(), own);
    if (factors)
      b.store(factors, b.getF32Type(), own + partBytes);
    makeDot().decode(
        {{}, group.record + panels.getScaleBytes(), number * size, size},
        own + (factors ? 2 : 1) * partBytes);
  }
}

Terms TileMultiplier::accumulateDecoded(ArrayRef<Address> records,
                                        Address decoded,
                                        function_ref<Term(int64_t)> loadTotal) {
  int64_t size = panels.getDepth().getGroup(), partBytes = lanes * 4,
          parts = panels.getScheme().getNumGroupParts();
  auto locate = [&](int64_t first, int64_t part) {
    return decoded + (first / size * getDecodedGroupBytes() + part * partBytes);
  };
  SmallVector<BlockDot::Piece, 2> pieces;
  for (int64_t first = 0; first < DepthAttr::block; first += size)
    pieces.push_back(
        {records, locate(first, parts), first, size, /*isDecoded=*/true});
  auto read = [&](int64_t first) {
    auto load = [&](int64_t part) {
      return part < parts ? b.load(b.getF32Type(), lanes, locate(first, part))
                          : Term();
    };
    return std::pair(load(0), load(1));
  };
  if (hasShortGroups())
    return accumulatePieces(
        pieces, read,
        llvm::map_to_vector(llvm::seq(std::ssize(records)), loadTotal));
  Terms sums = accumulateBlock(pieces.front(), Terms(records.size()));
  Term steps = read(0).first;
  for (auto [row, sum] : llvm::enumerate(sums))
    sum = b.multiplyAdd(sum, steps, loadTotal(static_cast<int64_t>(row)));
  return sums;
}

//===----------------------------------------------------------------------===//
// Float activations
//===----------------------------------------------------------------------===//

/// `sums` may hold several sets of rows, which then take the slots in turn.
/// `steps` is null unless each weight is scaled.
Terms TileMultiplier::accumulateChunk(ArrayRef<Address> records, Address chunk,
                                      Term steps, Term offsets,
                                      ArrayRef<Term> sums) {
  int64_t height = std::ssize(records);
  Terms next(sums);
  reader.forEachSlot(chunk, offsets, [&](int64_t slot, Term levels) {
    Term weights = steps ? reader.scale(levels, steps, offsets) : levels;
    for (int64_t row : llvm::seq(height)) {
      Term &sum = next[(slot * height + row) % next.size()];
      Term activation = b.load(b.getF32Type(), 1, records[row] + slot * 4);
      sum = pin(b, b.multiplyAdd(weights, activation, sum));
    }
  });
  return next;
}

//===----------------------------------------------------------------------===//
// Groups
//===----------------------------------------------------------------------===//

/// The sums over one group of `size` values, before its scales.
Terms TileMultiplier::multiplyGroup(const TileRecords &records,
                                    const PanelGroup &group, int64_t size,
                                    bool isInOrder) {
  int64_t height = records.getHeight();
  Address slots = group.record + panels.getScaleBytes();
  Term steps = scalesEachWeight() ? reader.loadSteps(group) : Term(),
       offsets = tiles.isQuantized() ? Term() : reader.loadOffsets(group);
  // With few rows, separate sums keep the FMAs from waiting for each other.
  int64_t sets =
      tiles.isQuantized() || isInOrder ? 1 : std::max<int64_t>(1, 4 / height);
  int64_t recordWeightBytes =
      tiles.getSlotsPerRecord() * panels.getBytesPerSlot();
  Terms sums(sets * height, b.zeros(b.getF32Type(), lanes));
  sums = b.loop(0, llvm::divideCeilSigned(size, tiles.getSlotsPerRecord()),
                sums, [&](Term record, ArrayRef<Term> running) {
                  SmallVector<Address> left = records.locate(record);
                  Address right = slots + record * recordWeightBytes;
                  prefetchAhead(right, recordWeightBytes);
                  return tiles.isQuantized()
                             ? accumulateBlock({left, right}, running)
                             : accumulateChunk(left, right, steps, offsets,
                                               running);
                });
  for (int64_t index = std::ssize(sums) - 1; index >= height; --index)
    sums[index - height] = sums[index - height] + sums[index];
  sums.truncate(height);
  return sums;
}

/// Adds what multiplyGroup() gave to `totals`.
Terms TileMultiplier::scaleGroup(const TileRecords &records,
                                 const PanelGroup &group, int64_t size,
                                 Terms sums, ArrayRef<Term> totals) {
  if (scalesEachWeight()) {
    for (auto [sum, total] : llvm::zip(sums, totals))
      sum = sum + total;
    return sums;
  }
  Term steps = readScales(group, &PanelReader::loadSteps);
  Terms next(totals);
  if (tiles.isQuantized() && panels.getScheme().hasOffsets()) {
    Term factors = findOffsetFactors(group, steps);
    for (auto [total, correction] :
         llvm::zip(next, sumCorrections(records, size)))
      total = b.multiplyAdd(factors, correction, total);
  }
  for (auto [sum, total] : llvm::zip(sums, next))
    total = b.multiplyAdd(sum, steps, total);
  return next;
}

Terms TileMultiplier::multiplyByStretches(const TileRecords &tile,
                                          Address panel, int64_t stretch) {
  auto add = [&](Term number, int64_t size, ArrayRef<Term> totals) {
    Term first = number * stretch;
    Terms sums = multiplyGroup(
        tile.skip(first / tiles.getSlotsPerRecord()),
        {panels, panel + first * panels.getBytesPerSlot(), b.index(0)}, size,
        /*isInOrder=*/true);
    for (auto [sum, total] : llvm::zip(sums, totals))
      sum = sum + total;
    return sums;
  };
  int64_t depth = panels.getDepth().getSize();
  Terms totals = b.loop(0, depth / stretch,
                        Terms(tile.getHeight(), b.zeros(b.getF32Type(), lanes)),
                        [&](Term number, ArrayRef<Term> running) {
                          return add(number, stretch, running);
                        });
  return depth % stretch
             ? add(b.index(depth / stretch), depth % stretch, totals)
             : totals;
}

Terms TileMultiplier::multiply(const TileRecords &tile, Address panel) {
  DepthAttr depth = panels.getDepth();
  if (!panels.getScheme())
    return multiplyGroup(tile, {panels, panel, b.index(0)}, depth.getSize());

  int64_t stride = hasShortGroups() ? DepthAttr::block : depth.getGroup(),
          groupRecords = depth.getSlotsPerGroup() / tiles.getSlotsPerRecord();
  auto accumulateGroup = [&](Term group, int64_t size, ArrayRef<Term> totals) {
    if (hasShortGroups())
      return accumulateShortGroups(tile, panel, group, size, totals);
    PanelGroup weights(panels, panel, group);
    prefetchAhead(weights.record, panels.getScaleBytes());
    TileRecords records = tile.skip(group * groupRecords);
    return scaleGroup(records, weights, size,
                      multiplyGroup(records, weights, size), totals);
  };
  int64_t fullGroups = depth.getSize() / stride,
          rest = depth.getSize() % stride;
  Terms totals = b.loop(0, fullGroups,
                        Terms(tile.getHeight(), b.zeros(b.getF32Type(), lanes)),
                        [&](Term group, ArrayRef<Term> running) {
                          return accumulateGroup(group, stride, running);
                        });
  return rest ? accumulateGroup(b.index(fullGroups), rest, totals) : totals;
}
