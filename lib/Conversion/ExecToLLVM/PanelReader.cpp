//===- PanelReader.cpp - Decodes packed weights ---------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "PanelReader.h"

#include "IntegerDot.h"

using namespace mlir;
using namespace mlir::quant_peft;
using exec::DepthAttr;
using exec::PanelsAttr;

Term PanelReader::loadSteps(Address group, int64_t lanes) {
  Term scales = b.load(scheme.getScaleType(), lanes, group);
  return scheme.dividesByScale() ? scales.like(1) / scales : scales;
}

Term PanelReader::loadOffsets(Address group, int64_t lanes) {
  if (!scheme || !scheme.hasOffsets())
    return {};
  return b.load(scheme.getScaleType(), lanes,
                group + panels.getScalePartBytes());
}

Term PanelReader::scale(Term levels, Term steps, Term offsets) {
  return scheme.hasMinimum() ? b.multiplyAdd(levels, steps, offsets)
                             : levels * steps;
}

/// Words whose fields are all in two's complement, unless they keep their bias.
Term PanelReader::loadWords(Address from, int64_t lanes) {
  Term words = b.load(b.getI32Type(), lanes, from);
  return scheme.getBits() == 4 && !keepsBias()
             ? words ^
                   static_cast<int32_t>(0x11111111u * PanelsAttr::nibbleBias)
             : words;
}

Term PanelReader::extractLevels(Term words, Term bitOffsets, Term offsets) {
  if (scheme.isNormalFloat())
    return lookUpNibbles(b, nf4::values, words.shiftRightLogical(bitOffsets));
  if (keepsBias())
    return (words.shiftRightLogical(bitOffsets) & 15).to(b.getF32Type());
  int64_t spare = 32 - scheme.getBits();
  Term codes = (words << (bitOffsets.like(spare) - bitOffsets) >> spare)
                   .to(b.getF32Type());
  return scheme.hasZeroPoint() ? codes - offsets : codes;
}

void PanelReader::forEachSlot(Address chunk, Term offsets,
                              function_ref<void(int64_t, Term)> visit) {
  Term words;
  SmallVector<Term> found;
  for (int64_t slot : llvm::seq(DepthAttr::chunk)) {
    Address row = chunk + slot * panels.getBytesPerSlot();
    if (!scheme) {
      visit(slot, b.load(panels.getElementType(), PanelsAttr::width, row));
      continue;
    }
    if (slot % panels.getSlotsPerWord() == 0)
      words = loadWords(row, PanelsAttr::width);
    Term bit =
        b.constant(b.getI32Type(),
                   PanelsAttr::getBitOffset(slot, panels.getSlotsPerWord()));
    if (scheme.isNormalFloat() && slot % 4 == 0)
      found = lookUpBytes(b, nf4::values, words.shiftRightLogical(bit));
    visit(slot,
          found.empty() ? extractLevels(words, bit, offsets) : found[slot % 4]);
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
  int64_t perWord = panels.getSlotsPerWord();
  SmallVector<Term> words;
  SmallVector<int32_t> shifts;
  for (int64_t slot : llvm::seq(DepthAttr::chunk)) {
    if (slot % perWord == 0)
      words.push_back(b.splat(
          loadWords(chunk.slots + slot * panels.getBytesPerSlot() + column * 4,
                    1),
          perWord));
    shifts.push_back(
        static_cast<int32_t>(PanelsAttr::getBitOffset(slot, perWord)));
  }
  Address scales =
      chunk.group + column * exec::getElementBytes(scheme.getScaleType());
  Term offsets = loadOffsets(scales, 1);
  Term levels = extractLevels(
      b.concatenate(words),
      b.term(Value(arith::ConstantOp::create(b, b.getI32VectorAttr(shifts)))),
      offsets);
  return scale(levels, loadSteps(scales, 1), offsets);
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
  Address scales =
      group + column * exec::getElementBytes(scheme.getScaleType());
  Term offsets = loadOffsets(scales, lanes),
       stored = b.load(scheme.getScaleType(), lanes, scales);
  Term levels = extractLevels(
      words, PanelsAttr::getBitOffset(slot, perWord).to(b.getI32Type()),
      offsets);
  return scheme.dividesByScale() ? levels / stored
                                 : scale(levels, stored, offsets);
}
