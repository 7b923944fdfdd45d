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

Term PanelReader::loadSteps(Address group) {
  Term scales = b.load(scheme.getScaleType(), PanelsAttr::width, group);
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
