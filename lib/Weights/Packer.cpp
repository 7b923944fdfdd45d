//===- Packer.cpp - Panels of weights -------------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Groups.h"

using namespace mlir;
using namespace mlir::quant_peft;
using exec::FragmentsAttr;
using exec::PanelsAttr;

HostTensor quant_peft::expandScales(const HostTensor &scale,
                                    ArrayRef<int64_t> valueShape, int64_t depth,
                                    ArrayRef<int64_t> order) {
  SmallVector<int64_t> shape = applyPermutation(valueShape, order);
  HostTensor ordered = transposeLeading(scale, llvm::to_vector(order));
  // The last axes are the depth, where there is one scale per group.
  shape.pop_back_n(exec::countDepthAxes(shape, depth));
  llvm::append_range(shape, ordered.getShape().drop_front(shape.size()));
  return ordered.broadcast(shape);
}

/// Kernels rely on zero points being the integers that they count as.
static HostTensor roundZeroPoints(const HostTensor &scale, SchemeAttr scheme) {
  HostTensor rounded(scale.getType());
  const ScaleCodec codec(scheme);
  for (int64_t group : llvm::seq(scale.getNumElements() / 2)) {
    GroupScale value = codec.load(scale, group);
    value.offset = std::clamp(std::nearbyint(value.offset),
                              static_cast<float>(scheme.getMinCode()),
                              static_cast<float>(scheme.getMaxCode() + 1));
    codec.store(rounded, group, value);
  }
  return rounded;
}

/// Copies a group's scale, and any offset, to `place` among a panel's.
static void packScale(char *target, int64_t place, const HostTensor &scales,
                      int64_t group, SchemeAttr scheme) {
  static_assert(PanelsAttr::width == FragmentsAttr::width);
  int64_t size = exec::getElementBytes(scheme.getScaleType()),
          parts = scheme.getNumScaleParts();
  for (int64_t part : llvm::seq(parts))
    std::memcpy(target + (part * PanelsAttr::width + place) * size,
                scales.at(group * parts + part), size);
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

static HostTensor packPanels(const HostTensor &ordered,
                             const std::optional<HostTensor> &scales,
                             PanelsAttr panels) {
  HostTensor packed(panels.getPackedType());
  const int64_t depth = panels.getDepth().getSize(),
                groupSize = panels.getDepth().getGroup();
  const int64_t groups = panels.getDepth().getNumGroups(),
                groupBytes = panels.getGroupBytes();
  const int64_t scaleBytes = panels.getScaleBytes();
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
          packScale(record, lane, *scales, column * groups + group,
                    panels.getScheme());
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

static HostTensor packFragments(const HostTensor &codes,
                                const HostTensor &scales,
                                FragmentsAttr layout) {
  constexpr int64_t width = FragmentsAttr::width,
                    stepSlots = FragmentsAttr::stepSlots;
  std::array<std::array<std::pair<int64_t, int64_t>, stepSlots>, width> places;
  for (int64_t column : llvm::seq(width))
    for (int64_t slot : llvm::seq(stepSlots))
      places[column][slot] = layout.locate(column, slot);

  HostTensor packed(layout.getPackedType());
  char *start = packed.mutableAt(0);
  const int64_t depth = layout.getDepth().getSize(),
                groupSize = layout.getDepth().getGroup(),
                groups = layout.getDepth().getNumGroups(),
                groupSlots = layout.getSlotsPerGroup(),
                segmentSlots = layout.getSlotsPerSegment(),
                perBatch = layout.getPanelsPerBatch(),
                bias = layout.getCodeBias();

  auto packSegment = [&](int64_t batch, int64_t panel, int64_t firstSlot,
                         int64_t lane) {
    // Padding has the code 0, and the last scale so that it never computes NaN.
    int64_t column = panel * width + lane,
            group = std::min(firstSlot / groupSlots, groups - 1),
            source = batch * layout.getColumns() +
                     std::min(column, layout.getColumns() - 1),
            step = firstSlot / stepSlots, inStep = firstSlot % stepSlots,
            first = group * groupSize + firstSlot - group * groupSlots,
            count = column < layout.getColumns()
                        ? std::min(depth, (group + 1) * groupSize) - first
                        : 0;
    packScale(start + layout.getScalesOffset(batch, step, panel, inStep),
              FragmentsAttr::getScalePlace(lane), scales,
              source * groups + group, layout.getScheme());
    char *record = start + layout.getRecordOffset(batch, step, panel);
    for (int64_t slot : llvm::seq(segmentSlots)) {
      auto code = static_cast<int8_t>(
          slot < count ? *codes.at(source * depth + first + slot) : 0);
      auto [word, bit] = places[lane][inStep + slot];
      char &byte = record[word * 4 + bit / 8];
      byte =
          static_cast<char>(byte | ((code + bias) & (2 * bias - 1)) << bit % 8);
    }
  };
  llvm::parallelFor(0, layout.getBatches() * perBatch, [&](int64_t panel) {
    for (int64_t slot = 0; slot < layout.getNumSteps() * stepSlots;
         slot += segmentSlots)
      for (int64_t lane : llvm::seq(width))
        packSegment(panel / perBatch, panel % perBatch, slot, lane);
  });
  return packed;
}

HostTensor quant_peft::pack(const HostTensor &values, const HostTensor *scale,
                            exec::PackedLayout layout,
                            ArrayRef<int64_t> order) {
  HostTensor ordered = values.transpose(order);
  std::optional<HostTensor> scales;
  if (scale)
    scales =
        expandScales(layout.getScheme().hasZeroPoint()
                         ? roundZeroPoints(*scale, layout.getScheme())
                         : *scale,
                     values.getShape(), layout.getDepth().getSize(), order);
  if (auto fragments = dyn_cast<FragmentsAttr>(layout))
    return packFragments(ordered, *scales, fragments);
  return packPanels(ordered, scales, cast<PanelsAttr>(layout));
}
