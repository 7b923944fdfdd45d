//===- ExpandedStrip.cpp - Weights expanded to f32 ------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "ExpandedStrip.h"

#include "IntegerDot.h"

using namespace mlir;
using namespace mlir::quant_peft;
using exec::DepthAttr;
using exec::PanelsAttr;

static constexpr int64_t width = PanelsAttr::width,
                         chunkSlots = DepthAttr::chunk, indexBytes = 8;

static int64_t countAllChunks(CpuBuilder &b, exec::MatmulOp matmul) {
  return PanelReader(b, cast<PanelsAttr>(matmul.getRightOperand()))
      .countChunks();
}

static int64_t countStretches(CpuBuilder &b, exec::MatmulOp matmul) {
  return llvm::divideCeilSigned(countAllChunks(b, matmul) * chunkSlots,
                                b.chip.getTuning().expandedSlots);
}

int64_t ExpandedStrip::countStretchSlots(CpuBuilder &b, exec::MatmulOp matmul) {
  return llvm::divideCeilSigned(
             countAllChunks(b, matmul),
             std::max<int64_t>(countStretches(b, matmul), 1)) *
         chunkSlots;
}

ExpandedStrip::ExpandedStrip(CpuBuilder &builder, exec::MatmulOp matmul,
                             int64_t numPanels)
    : b(builder), tiles(matmul.getTilesAttr()),
      stored(cast<PanelsAttr>(matmul.getPanels())), reader(builder, stored),
      isTransposed(matmul.getTransposed()), numPanels(numPanels),
      numChunks(countAllChunks(b, matmul)),
      numStretches(countStretches(b, matmul)),
      chunksPerStretch(countStretchSlots(b, matmul) / chunkSlots),
      floats(b.allocateOnStack(chunksPerStretch * chunkSlots * numPanels *
                               width * 4)) {}

Term ExpandedStrip::countChunks(Term stretch) {
  return (stretch * -chunksPerStretch + numChunks).min(chunksPerStretch);
}

Address ExpandedStrip::locate(Term chunk, Term::Operand slot,
                              Term::Operand column) {
  return floats +
         ((chunk * chunkSlots + slot) * (numPanels * width) + column) * 4;
}

void ExpandedStrip::expand(Address panel, Term stretch, Term column) {
  b.forEach(0, countChunks(stretch), [&](Term chunk) {
    PanelReader::Chunk source =
        reader.locateChunk(panel, stretch * chunksPerStretch + chunk);
    reader.prefetchAhead(source.slots, chunkSlots * stored.getBytesPerSlot());
    Term steps = stored.getScheme() ? reader.loadSteps(source.group) : Term();
    Term offsets = reader.loadOffsets(source.group);
    reader.forEachSlot(source.slots, offsets, [&](int64_t slot, Term levels) {
      b.store(steps ? reader.scale(levels, steps, offsets) : levels,
              b.getF32Type(), locate(chunk, slot, column));
    });
  });
}

/// A word of codes holds consecutive slots, so it spreads over the lanes as it
/// is, and nothing has to be shuffled.
void ExpandedStrip::expandTransposed(Address batch, Term firstPanel,
                                     Term stretch) {
  constexpr int64_t chunksPerPanel = width / chunkSlots;
  int64_t stretchBytes =
      llvm::divideCeilSigned(chunksPerStretch, chunksPerPanel) *
      stored.getPanelBytes();
  b.forEach(0, countChunks(stretch), [&](Term chunk) {
    Term first = (stretch * chunksPerStretch + chunk) * chunkSlots;
    Address panel = batch + first / width * stored.getPanelBytes();
    b.forEach(0, numPanels * chunksPerPanel, [&](Term piece) {
      PanelReader::Chunk source = reader.locateChunk(
          panel,
          (firstPanel * chunksPerPanel + piece).min(reader.countChunks() - 1));
      b.prefetch(source.slots + stretchBytes,
                 chunkSlots * stored.getBytesPerSlot());
      for (int64_t slot : llvm::seq(chunkSlots)) {
        Term weights = reader.readColumn(source, first % width + slot);
        // The scale of a column of padding may stand for infinity.
        if (stored.getColumns() % chunkSlots)
          weights = (first + slot < stored.getColumns()).select(weights, 0);
        b.store(weights, b.getF32Type(),
                locate(chunk, slot, piece * chunkSlots));
      }
    });
  });
}

void ExpandedStrip::fill(Address batch, Term firstPanel, Term stretch) {
  if (isTransposed)
    return expandTransposed(batch, firstPanel, stretch);
  b.forEach(0, numPanels, [&](Term panel) {
    expand(batch + (firstPanel + panel).min(stored.getPanelsPerBatch() - 1) *
                       stored.getPanelBytes(),
           stretch, panel * width);
  });
  // Packed rows have zeros where the weights are only padding.
  DepthAttr depth = stored.getDepth();
  if (offsets && depth.getSize() != numChunks * chunkSlots)
    b.forEach(0, countChunks(stretch) * chunkSlots, [&](Term slot) {
      b.ifElse(findDepth(stretch, slot).second, [&] {
        b.store(b.zeros(b.getF32Type(), numPanels * width), b.getF32Type(),
                locate(b.index(0), slot, 0));
      });
    });
}

std::pair<Term, Term> ExpandedStrip::findDepth(Term stretch, Term slot) {
  DepthAttr depth = stored.getDepth();
  slot = stretch * (chunksPerStretch * chunkSlots) + slot;
  Term within = slot % depth.getSlotsPerGroup(),
       index = slot / depth.getSlotsPerGroup() * depth.getGroup() + within;
  return {index.min(depth.getSize() - 1),
          (within >= depth.getGroup()) | (index >= depth.getSize())};
}

void ExpandedStrip::useOffsets(Term stretch,
                               function_ref<Term(Term)> findOffset) {
  offsets = b.allocateOnStack(chunksPerStretch * chunkSlots * indexBytes);
  b.forEach(0, countChunks(stretch) * chunkSlots, [&](Term slot) {
    b.store(findOffset(findDepth(stretch, slot).first), b.getIndexType(),
            offsets + slot * indexBytes);
  });
}

ExpandedStrip::Terms ExpandedStrip::multiply(const TileRecords &tile,
                                             Term stretch) {
  int64_t height = tile.getHeight();
  return b.loop(
      0, countChunks(stretch),
      Terms(height, b.zeros(b.getF32Type(), numPanels * width)),
      [&](Term chunk, ArrayRef<Term> running) {
        SmallVector<Address> records =
            offsets ? tile.rows
                    : tile.locate(stretch * chunksPerStretch + chunk);
        // A stretch of a tile is too short for the hardware's prefetcher.
        if (!offsets)
          b.prefetch(records.front() + height * tiles.getRowBytes(),
                     height * tiles.getRecordBytes());
        Terms next(running);
        for (int64_t slot : llvm::seq(chunkSlots)) {
          Term weights =
              b.load(b.getF32Type(), numPanels * width, locate(chunk, slot, 0));
          Term offset =
              offsets
                  ? b.load(b.getIndexType(), 1,
                           offsets + (chunk * chunkSlots + slot) * indexBytes)
                  : b.index(slot * 4);
          for (auto [record, sum] : llvm::zip(records, next)) {
            Term activation = b.load(b.getF32Type(), 1, record + offset);
            sum = pinFloats(b, b.multiplyAdd(weights, activation, sum));
          }
        }
        return next;
      });
}
