//===- StagedStrip.cpp - Weights expanded to f32 --------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "StagedStrip.h"

#include "IntegerDot.h"

using namespace mlir;
using namespace mlir::quant_peft;
using exec::DepthAttr;
using exec::PanelsAttr;

static constexpr int64_t width = PanelsAttr::width,
                         chunkSlots = DepthAttr::chunk;

StagedStrip::StagedStrip(CpuBuilder &builder, exec::MatmulOp matmul,
                         int64_t numPanels)
    : b(builder), tiles(matmul.getTilesAttr()),
      stored(cast<PanelsAttr>(matmul.getPanels())), reader(builder, stored),
      isTransposed(matmul.getTransposed()), numPanels(numPanels),
      numChunks(PanelReader(builder, cast<PanelsAttr>(matmul.getRightOperand()))
                    .countChunks()),
      numStages(llvm::divideCeilSigned(numChunks * chunkSlots,
                                       builder.target.getTuning().stagedSlots)),
      chunksPerStage(llvm::divideCeilSigned(numChunks, numStages)),
      floats(b.allocateOnStack(chunksPerStage * chunkSlots * numPanels * width *
                               4)) {}

Term StagedStrip::countChunks(Term stage) {
  return (stage * -chunksPerStage + numChunks).min(chunksPerStage);
}

Address StagedStrip::locate(Term chunk, Term::Operand slot,
                            Term::Operand column) {
  return floats +
         ((chunk * chunkSlots + slot) * (numPanels * width) + column) * 4;
}

void StagedStrip::expand(Address panel, Term stage, Term column) {
  b.forEach(0, countChunks(stage), [&](Term chunk) {
    PanelReader::Chunk source =
        reader.locateChunk(panel, stage * chunksPerStage + chunk);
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
void StagedStrip::expandTransposed(Address batch, Term firstPanel, Term stage) {
  constexpr int64_t chunksPerPanel = width / chunkSlots;
  int64_t stageBytes = llvm::divideCeilSigned(chunksPerStage, chunksPerPanel) *
                       stored.getPanelBytes();
  b.forEach(0, countChunks(stage), [&](Term chunk) {
    Term first = (stage * chunksPerStage + chunk) * chunkSlots;
    Address panel = batch + first / width * stored.getPanelBytes();
    b.forEach(0, numPanels * chunksPerPanel, [&](Term piece) {
      PanelReader::Chunk source = reader.locateChunk(
          panel,
          (firstPanel * chunksPerPanel + piece).min(reader.countChunks() - 1));
      b.prefetch(source.slots + stageBytes,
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

void StagedStrip::fill(Address batch, Term firstPanel, Term stage) {
  if (isTransposed)
    return expandTransposed(batch, firstPanel, stage);
  b.forEach(0, numPanels, [&](Term panel) {
    expand(batch + (firstPanel + panel).min(stored.getPanelsPerBatch() - 1) *
                       stored.getPanelBytes(),
           stage, panel * width);
  });
}

StagedStrip::Terms StagedStrip::multiply(Address tile, Term stage,
                                         ArrayRef<Term> sums) {
  int64_t tileBytes = std::ssize(sums) * tiles.getRecordBytes();
  return b.loop(
      0, countChunks(stage), sums, [&](Term chunk, ArrayRef<Term> running) {
        Address records = tile + (stage * chunksPerStage + chunk) * tileBytes;
        // A stage of a tile is too short for the hardware's prefetcher.
        b.prefetch(records + std::ssize(sums) * tiles.getRowBytes(), tileBytes);
        Terms next(running);
        for (int64_t slot : llvm::seq(chunkSlots)) {
          Term weights =
              b.load(b.getF32Type(), numPanels * width, locate(chunk, slot, 0));
          for (auto [row, sum] : llvm::enumerate(next)) {
            Term activation =
                b.load(b.getF32Type(), 1,
                       records + (row * tiles.getRecordBytes() + slot * 4));
            sum = pinFloats(b, b.multiplyAdd(weights, activation, sum));
          }
        }
        return next;
      });
}
