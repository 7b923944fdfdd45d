//===- Grid.h - The values that codes can have ------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_WEIGHTS_GRID_H
#define QUANT_PEFT_LIB_WEIGHTS_GRID_H

#include "Groups.h"

namespace mlir::quant_peft {

/// The values of a group are `level * step + origin`.
struct Grid {
  float step = 0, origin = 0;

  float getInverseStep() const {
    return std::abs(step) < std::numeric_limits<float>::min() ? 0 : 1 / step;
  }
};

/// Every scheme in one form, which is exact up to rounding. A *level* is a
/// code, or the NormalFloat that it stands for.
class Levels {
public:
  explicit Levels(SchemeAttr scheme)
      : low(scheme.isNormalFloat() ? -1
                                   : static_cast<float>(scheme.getMinCode())),
        high(scheme.isNormalFloat() ? 1
                                    : static_cast<float>(scheme.getMaxCode())),
        scaling(scheme.getScaling()), isNormalFloat(scheme.isNormalFloat()) {}

  Grid getGrid(GroupScale group) const {
    if (scaling == Scaling::Divisor)
      return {1 / group.scale, 0};
    return {group.scale, scaling == Scaling::StepAndMinimum
                             ? group.offset - low * group.scale
                             : -group.offset * group.scale};
  }

  /// The inverse, for a grid whose origin the scheme can express.
  GroupScale getScale(Grid grid) const {
    if (scaling == Scaling::Divisor)
      return {1 / grid.step, 0};
    return {grid.step, scaling == Scaling::StepAndMinimum
                           ? grid.origin + low * grid.step
                           : std::nearbyint(-grid.origin / grid.step) + 0.f};
  }

  /// Replaces each by the nearest level.
  void round(MutableArrayRef<float> scaled) const {
    if (isNormalFloat) {
      for (float &value : scaled)
        value = nf4::values[findNormalFloat(value)];
      return;
    }
    // Copies, which the stores cannot change, let the loop be vectorized.
    const float lowest = low, highest = high;
    for (float &value : scaled)
      value = roundToEven(std::min(highest, std::max(lowest, value)));
  }

  char getCode(float level) const {
    return static_cast<char>(isNormalFloat ? findNormalFloat(level) - 8
                                           : static_cast<int>(level));
  }

  float low, high;

private:
  Scaling scaling;
  bool isNormalFloat;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_WEIGHTS_GRID_H
