//===- RoundedStrip.cpp - Transposed weights as bytes ---------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "RoundedStrip.h"

using namespace mlir;
using namespace mlir::quant_peft;
using exec::DepthAttr;
using exec::PanelsAttr;

static constexpr int64_t width = PanelsAttr::width, chunk = DepthAttr::chunk,
                         quadSlots = 4;

RoundedStrip::RoundedStrip(CpuBuilder &builder, exec::MatmulOp matmul,
                           int64_t numPanels)
    : b(builder), tiles(matmul.getTilesAttr()),
      stored(cast<PanelsAttr>(matmul.getPanels())), reader(builder, stored),
      lanes(numPanels * width) {}

void RoundedStrip::roundBlock(Address batch, Term firstPanel, Term block,
                              Address target) {
  Type f32 = b.getF32Type(), i32 = b.getI32Type();
  Address floats = b.allocateOnStack(DepthAttr::block * chunk * 4);
  constexpr int64_t panelsPerBlock = DepthAttr::block / width, panelsAhead = 8;
  b.forEach(0, lanes / chunk, [&](Term piece) {
    Term number =
        (firstPanel * (width / chunk) + piece).min(reader.countChunks() - 1);
    // As integers, magnitudes keep their order.
    Terms size =
        b.loop(0, panelsPerBlock, b.zeros(i32, chunk),
               [&](Term half, ArrayRef<Term> running) -> Terms {
                 Term panel = block * panelsPerBlock + half,
                      largest = running[0];
                 PanelReader::Chunk source = reader.locateChunk(
                     batch + panel.min(stored.getPanelsPerBatch() - 1) *
                                 stored.getPanelBytes(),
                     number);
                 b.prefetch(source.group.record +
                            panelsAhead * stored.getPanelBytes());
                 b.prefetch(source.slots + panelsAhead * stored.getPanelBytes(),
                            2 * stored.getChunkBytes());
                 for (int64_t column : llvm::seq(width)) {
                   Term weights = reader.readColumn(source, b.index(column));
                   // The scale of a column of padding may stand for infinity.
                   if (stored.getColumns() % DepthAttr::block)
                     weights = (panel * width + column < stored.getColumns())
                                   .select(weights, 0);
                   b.store(weights, f32,
                           floats + (half * width + column) * (chunk * 4));
                   largest = largest.max(weights.abs().bitcast(i32));
                 }
                 return {largest};
               });
    Term largest = size[0].bitcast(f32),
         inverse = largest.like(largestLevel) / largest;
    constexpr float finite = std::numeric_limits<float>::max();
    inverse = (inverse < finite).select(inverse, finite);
    b.store(largest * (1.0 / largestLevel), f32, target + piece * (chunk * 4));
    for (int64_t first = 0; first < DepthAttr::block; first += quadSlots) {
      // The addition leaves the level and its bias in the low bits.
      Term quad;
      for (int64_t slot : llvm::seq(quadSlots)) {
        Term bits =
            b.multiplyAdd(
                 b.load(f32, chunk, floats + (first + slot) * (chunk * 4)),
                 inverse, inverse.like(0x1p23 + largestLevel + 1))
                .bitcast(i32);
        quad = slot ? quad | bits << 8 * slot : bits & 0xff;
      }
      b.store(quad, i32, target + (piece * (chunk * 4) + (4 + first) * lanes));
    }
  });
}

RoundedStrip::Terms
RoundedStrip::accumulate(ArrayRef<Address> records, Address block,
                         function_ref<Term(int64_t)> loadTotal) {
  Type f32 = b.getF32Type();
  Terms sums = BlockDot(b, tiles, lanes, -largestLevel, largestLevel)
                   .multiply({records, block + lanes * 4, 0, DepthAttr::block,
                              /*isDecoded=*/true});
  Term steps = b.load(f32, lanes, block);
  for (auto [row, record, sum] : llvm::enumerate(records, sums))
    sum = b.multiplyAdd(
        sum.to(f32) * b.load(f32, 1, record + exec::TilesAttr::stepOffset),
        steps, loadTotal(static_cast<int64_t>(row)));
  return sums;
}
