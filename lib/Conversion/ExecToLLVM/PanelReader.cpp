//===- PanelReader.cpp - Decodes packed weights ---------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "PanelReader.h"

using namespace mlir;
using namespace mlir::quant_peft;
using exec::DepthAttr;
using exec::PanelsAttr;

Term PanelReader::loadSteps(Address group, int64_t lanes) {
  Term scales = b.load(scheme.getScaleType(), lanes, group);
  return scheme.dividesByScale() ? scales.like(1) / scales : scales;
}

/// Words whose fields are all in two's complement.
Term PanelReader::loadWords(Address from, int64_t lanes) {
  Term words = b.load(b.getI32Type(), lanes, from);
  return scheme.getBits() == 4
             ? words ^
                   static_cast<int32_t>(0x11111111u * PanelsAttr::nibbleBias)
             : words;
}

Term PanelReader::extractCodes(Term words, Term::Operand bitOffset) {
  int64_t spare = 32 - scheme.getBits();
  return (words << (b.index(spare) - bitOffset).to(b.getI32Type()) >> spare)
      .to(b.getF32Type());
}

void PanelReader::forEachSlot(Address chunk,
                              function_ref<void(int64_t, Term)> visit) {
  Term words;
  for (int64_t slot : llvm::seq(DepthAttr::chunk)) {
    Address row = chunk + slot * panels.getBytesPerSlot();
    if (!scheme) {
      visit(slot, b.load(panels.getElementType(), PanelsAttr::width, row));
      continue;
    }
    if (slot % panels.getSlotsPerWord() == 0)
      words = loadWords(row, PanelsAttr::width);
    visit(slot, extractCodes(words, PanelsAttr::getBitOffset(
                                        slot, panels.getSlotsPerWord())));
  }
}

void PanelReader::prefetchAhead(Address weights, int64_t bytes) {
  b.prefetch(weights + b.target.getTuning().prefetchBytes, bytes);
}

int64_t PanelReader::countChunks() const {
  DepthAttr depth = panels.getDepth();
  int64_t lastStart = (depth.getNumGroups() - 1) * depth.getSlotsPerGroup();
  return llvm::divideCeilSigned(lastStart + depth.getLastGroupSize(),
                                DepthAttr::chunk);
}

PanelReader::Chunk PanelReader::locateChunk(Address panel, Term number) {
  int64_t perGroup = panels.getDepth().getSlotsPerGroup() / DepthAttr::chunk;
  Address group = panel + number / perGroup * panels.getGroupBytes();
  return {group, group + panels.getScaleBytes() +
                     number % perGroup *
                         (DepthAttr::chunk * panels.getBytesPerSlot())};
}

Term PanelReader::readColumn(Chunk chunk, Term column) {
  // Each lane gets the word of its slot, and shifts its own code out of that.
  int64_t perWord = panels.getSlotsPerWord(), spare = 32 - scheme.getBits();
  SmallVector<Term> words;
  SmallVector<int32_t> shifts;
  for (int64_t slot : llvm::seq(DepthAttr::chunk)) {
    if (slot % perWord == 0)
      words.push_back(b.splat(
          loadWords(chunk.slots + slot * panels.getBytesPerSlot() + column * 4,
                    1),
          perWord));
    shifts.push_back(
        static_cast<int32_t>(spare - PanelsAttr::getBitOffset(slot, perWord)));
  }
  Term codes = b.concatenate(words) << Value(
                   arith::ConstantOp::create(b, b.getI32VectorAttr(shifts))) >>
               spare;
  return codes.to(b.getF32Type()) *
         loadSteps(chunk.group +
                       column * exec::getElementBytes(scheme.getScaleType()),
                   1);
}

Term PanelReader::readExactly(Address panel, Term depth, Term column,
                              int64_t lanes) {
  int64_t groupSize = panels.getDepth().getGroup();
  Address group = panel + depth / groupSize * panels.getGroupBytes();
  Term slot = depth % groupSize;
  if (!scheme) {
    Type element = panels.getElementType();
    return b.load(element, lanes,
                  group + slot * panels.getBytesPerSlot() +
                      column * exec::getElementBytes(element));
  }
  int64_t perWord = panels.getSlotsPerWord();
  Term words =
      loadWords(group + panels.getScaleBytes() +
                    slot / perWord * PanelsAttr::wordRowBytes + column * 4,
                lanes);
  Term codes = extractCodes(words, PanelsAttr::getBitOffset(slot, perWord));
  Term scales =
      b.load(scheme.getScaleType(), lanes,
             group + column * exec::getElementBytes(scheme.getScaleType()));
  return scheme.dividesByScale() ? codes / scales : codes * scales;
}
