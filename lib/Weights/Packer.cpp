//===- Packer.cpp - Panels of weights -------------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Weights/Quantizer.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "llvm/Support/Parallel.h"

using namespace mlir;
using namespace mlir::quant_peft;
using exec::PanelsAttr;

/// The scales as `[batch, column, group]`.
static HostTensor expandScales(const HostTensor &scale,
                               ArrayRef<int64_t> valueShape, PanelsAttr panels,
                               ArrayRef<int64_t> order) {
  SmallVector<int64_t> shape = applyPermutation(valueShape, order);
  HostTensor ordered = scale.transpose(order);
  // The last axes are the depth, where there is one scale per group.
  int64_t depth = 1;
  for (size_t axis = shape.size(); depth < panels.getDepth().getSize();) {
    depth *= shape[--axis];
    shape[axis] = ordered.getShape()[axis];
  }
  return ordered.broadcast(shape);
}

template <int64_t slotsPerWord>
static void packCodes(char *slots, int64_t lane, const char *codes,
                      int64_t count) {
  constexpr bool isNibble = slotsPerWord == 8;
  for (int64_t first = 0; first < count; first += slotsPerWord) {
    uint32_t word = 0;
    for (int64_t slot = 0; slot < slotsPerWord; ++slot) {
      int code = first + slot < count ? codes[first + slot] : 0;
      uint32_t field =
          isNibble ? (code + PanelsAttr::nibbleBias) & 0xf : code & 0xff;
      word |= field << PanelsAttr::getBitOffset(slot, slotsPerWord);
    }
    std::memcpy(slots + first / slotsPerWord * PanelsAttr::wordRowBytes +
                    lane * sizeof(word),
                &word, sizeof(word));
  }
}

static void packFloats(char *slots, int64_t lane, const char *values,
                       int64_t count, int64_t size) {
  for (int64_t slot = 0; slot < count; ++slot)
    std::memcpy(slots + (slot * PanelsAttr::width + lane) * size,
                values + slot * size, size);
}

HostTensor quant_peft::pack(const HostTensor &values, const HostTensor *scale,
                            PanelsAttr panels, ArrayRef<int64_t> order) {
  HostTensor ordered = values.transpose(order);
  std::optional<HostTensor> scales;
  if (scale)
    scales = expandScales(*scale, values.getShape(), panels, order);
  HostTensor packed(RankedTensorType::get(
      panels.getByteSize(), IntegerType::get(panels.getContext(), 8)));

  const int64_t depth = panels.getDepth().getSize(),
                groupSize = panels.getDepth().getGroup();
  const int64_t groups = panels.getDepth().getNumGroups(),
                groupBytes = panels.getGroupBytes();
  const int64_t scaleBytes = panels.getScaleBytes(),
                scaleSize = scaleBytes / PanelsAttr::width;
  const int64_t bits = panels.getElementType().getIntOrFloatBitWidth();
  const int64_t perBatch = panels.getPanelsPerBatch();
  llvm::parallelFor(0, panels.getBatches() * perBatch, [&](int64_t panel) {
    int64_t firstColumn = panel % perBatch * PanelsAttr::width;
    char *start = packed.mutableAt(panel * panels.getPanelBytes());
    for (int64_t lane : llvm::seq(PanelsAttr::width)) {
      // Padding repeats the last column, so that it never computes NaN.
      int64_t column = panel / perBatch * panels.getColumns() +
                       std::min(firstColumn + lane, panels.getColumns() - 1);
      for (int64_t group : llvm::seq(groups)) {
        char *record = start + group * groupBytes;
        if (scales)
          std::memcpy(record + lane * scaleSize,
                      scales->at(column * groups + group), scaleSize);
        const char *source = ordered.at(column * depth + group * groupSize);
        int64_t count = std::min(groupSize, depth - group * groupSize);
        if (bits == 4)
          packCodes<8>(record + scaleBytes, lane, source, count);
        else if (bits == 8)
          packCodes<4>(record + scaleBytes, lane, source, count);
        else
          packFloats(record, lane, source, count, bits / 8);
      }
    }
  });
  return packed;
}
