//===- ScaleSearch.cpp - Scales with the least squared error --------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Grid.h"
#include "quant-peft/Weights/Methods.h"

using namespace mlir;
using namespace mlir::quant_peft;

/// Sums are split into this many, so that compilers may vectorize them.
static constexpr size_t lanes = 8;

namespace {
/// The search in one group, whose values are in units of the largest, so that
/// no square overflows.
class GroupSearch {
public:
  GroupSearch(SchemeAttr scheme, SmallVector<float, 128> values,
              SmallVector<float, 128> weights);

  /// Never worse than `nearest`.
  GroupScale improve(GroupScale nearest);
  void encode(GroupScale scale, char *codes);

private:
  /// The weighted sum of what `get` gives for each position.
  template <typename Getter>
  float sum(Getter get) const {
    std::array<float, lanes> parts = {};
    for (size_t first = 0; first < values.size(); first += lanes)
      for (size_t lane = 0; lane < lanes; ++lane)
        parts[lane] += weights[first + lane] * get(first + lane);
    return std::accumulate(parts.begin(), parts.end(), 0.f);
  }

  Grid getGrid(GroupScale scale) const {
    Grid grid = levels.getGrid(scale);
    return {grid.step / unit, grid.origin / unit};
  }
  void assignLevels(Grid grid);
  float measure(GroupScale scale);
  void consider(Grid grid);
  void clipBothEnds();
  void clipSymmetrically();

  SchemeAttr scheme;
  Levels levels;
  size_t size;
  SmallVector<float, 128> values, weights, assigned;
  float unit, lowest, highest, totalWeight, totalValue;
  Grid best;
  float bestGain = 0;
};
} // namespace

GroupSearch::GroupSearch(SchemeAttr scheme, SmallVector<float, 128> given,
                         SmallVector<float, 128> givenWeights)
    : scheme(scheme), levels(scheme), size(given.size()),
      values(std::move(given)), weights(std::move(givenWeights)) {
  auto [low, high] = std::ranges::minmax(values);
  unit = std::max({-low, high, std::numeric_limits<float>::min()});
  lowest = low / unit;
  highest = high / unit;
  for (float &value : values)
    value /= unit;
  for (SmallVector<float, 128> *padded : {&values, &weights, &assigned})
    padded->resize(llvm::alignTo(size, lanes));
  totalWeight = sum([](size_t) { return 1.f; });
  totalValue = sum([&](size_t i) { return values[i]; });
}

void GroupSearch::assignLevels(Grid grid) {
  float inverse = grid.getInverseStep();
  for (auto [level, value] : llvm::zip(assigned, values))
    level = (value - grid.origin) * inverse;
  levels.round(assigned);
}

float GroupSearch::measure(GroupScale scale) {
  Grid grid = getGrid(scale);
  assignLevels(grid);
  return sum([&](size_t i) {
    float error = assigned[i] * grid.step + grid.origin - values[i];
    return error * error;
  });
}

/// Rounds to `grid`, and fits a new one to those levels by least squares. Its
/// error is a constant less the gain.
void GroupSearch::consider(Grid grid) {
  assignLevels(grid);
  float centre = scheme.hasMinimum()
                     ? sum([&](size_t i) { return assigned[i]; }) / totalWeight
                     : -grid.origin / grid.step,
        mean = scheme.hasMinimum() ? totalValue / totalWeight : 0;
  float products = sum([&](size_t i) {
    return (assigned[i] - centre) * (values[i] - mean);
  }),
        squares = sum([&](size_t i) {
          return (assigned[i] - centre) * (assigned[i] - centre);
        });
  float step = products / squares;
  if (squares > 0 && products * step > bestGain) {
    bestGain = products * step;
    best = {step, mean - centre * step};
  }
}

/// Finer codes have less to gain from clipping.
static float getClippingRange(SchemeAttr scheme) {
  return scheme.getBits() == 4 ? 1 : 0.125;
}

void GroupSearch::clipBothEnds() {
  constexpr std::array shares = {-0.02f, 0.02f, 0.06f, 0.12f, 0.25f};
  float low = scheme.hasZeroPoint() ? std::min(lowest, 0.f) : lowest,
        high = scheme.hasZeroPoint() ? std::max(highest, 0.f) : highest,
        range = (high - low) * getClippingRange(scheme);
  for (float below : shares) {
    for (float above : shares) {
      float step = (high - low - (below + above) * range) /
                   (levels.high - levels.low),
            zero = levels.low - (low + below * range) / step;
      if (scheme.hasZeroPoint())
        zero = std::clamp(std::nearbyint(zero), levels.low, levels.high);
      consider({step, -zero * step});
    }
  }
}

void GroupSearch::clipSymmetrically() {
  // Only Q4_0 has negative steps, which give the extreme the spare code.
  float full = scheme.getFormat() == CodeFormat::Q4_0
                   ? (highest > -lowest ? highest : lowest) / levels.low
                   : std::max(highest / levels.high, lowest / levels.low);
  // The extreme of a long group lies further from the rest.
  float stride = size > 64 ? 0.035f : 0.02f;
  for (int trial = -6; trial < 18; ++trial)
    consider({full * (1 - static_cast<float>(trial) * stride *
                              getClippingRange(scheme)),
              0});
}

GroupScale GroupSearch::improve(GroupScale nearest) {
  if (lowest == highest)
    return nearest;
  if (scheme.hasOffsets())
    clipBothEnds();
  else
    clipSymmetrically();
  GroupScale found = ScaleCodec(scheme).round(
      levels.getScale({best.step * unit, best.origin * unit}));
  bool isUsable = std::isnormal(found.scale) && std::isfinite(found.offset);
  return isUsable && measure(found) < measure(nearest) ? found : nearest;
}

void GroupSearch::encode(GroupScale scale, char *codes) {
  assignLevels(getGrid(scale));
  for (size_t i : llvm::seq(size))
    codes[i] = levels.getCode(assigned[i]);
}

QuantizedTensor quant_peft::searchScales(const HostTensor &input,
                                         const QuantizedTensor &nearest,
                                         SchemeAttr scheme,
                                         ArrayRef<int64_t> axes,
                                         const HostTensor *importance) {
  RowView view(input.getShape(), scheme, axes);
  HostTensor values = view.arrange(input), given = view.arrange(nearest.scale),
             factors = importance ? view.arrange(*importance) : values;
  HostTensor codes(values.getType().clone(scheme.getCodeType())),
      scales(given.getType());
  const FloatCodec valueCodec(values.getType().getElementType()),
      factorCodec(factors.getType().getElementType());
  const ScaleCodec scaleCodec(scheme);
  view.forEachGroup([&](int64_t, int64_t group, int64_t begin, int64_t end) {
    SmallVector<float, 128> members, weights;
    for (int64_t i = begin; i < end; ++i) {
      members.push_back(valueCodec.load(values.at(i)));
      weights.push_back(importance ? factorCodec.load(factors.at(i)) : 1);
    }
    GroupSearch search(scheme, std::move(members), std::move(weights));
    GroupScale scale = search.improve(scaleCodec.load(given, group));
    scaleCodec.store(scales, group, scale);
    search.encode(scale, codes.mutableAt(begin));
  });
  return {view.restore(codes), view.restore(scales)};
}
