//===- Quantizer.cpp - Quantization on the host ---------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Weights/Quantizer.h"

#include "Groups.h"

#include <atomic>
#include <numeric>

using namespace mlir;
using namespace mlir::quant_peft;

namespace {
/// Numbers the magnitudes of SFP8 in ascending order. These codes never leave
/// the host, so they are not gemma.peft's.
class Sfp8Codes {
public:
  Sfp8Codes() {
    // Up to the floor's power of two, the step is that of the floor.
    float power = std::ldexp(1.f, std::ilogb(sfp8::floor)), value = power / 4;
    while (value <= sfp8::largest) {
      magnitudes.push_back(value);
      power = value >= 2 * power ? value : power;
      value += power / (power < sfp8::finePower ? 4.f : 8.f);
    }
  }

  int8_t encode(float value) const {
    float size = std::abs(value);
    int64_t code = size >= sfp8::underflow;
    if (size >= sfp8::smallest) {
      int exponent = std::ilogb(std::max(size, sfp8::floor));
      float step =
          std::ldexp(size < sfp8::finePower ? 0.25f : 0.125f, exponent);
      code = llvm::lower_bound(magnitudes, std::nearbyint(size / step) * step) -
             magnitudes.begin();
    }
    return static_cast<int8_t>(value < 0 ? -code : code);
  }

  float decode(int8_t code) const {
    return code < 0 ? -magnitudes[-code] : magnitudes[code];
  }

private:
  SmallVector<float, 128> magnitudes = {0, sfp8::smallest};
};

/// The first value of largest magnitude, and the range.
struct Extremes {
  float largest, low, high;
};

/// The arithmetic of a scheme, on one value.
class Rounding {
public:
  explicit Rounding(SchemeAttr scheme)
      : format(scheme.getFormat()), scaling(scheme.getScaling()),
        low(static_cast<float>(scheme.getMinCode())),
        high(static_cast<float>(scheme.getMaxCode())),
        compute(scheme.dividesByScale()
                    ? scheme.getScaleType()
                    : Float32Type::get(scheme.getContext())),
        step(scheme.isFromGgml() ? Float32Type::get(scheme.getContext())
                                 : scheme.getScaleType()),
        largest(APFloat::getLargest(scheme.getScaleType().getFloatSemantics())
                    .convertToFloat()) {}

  float narrow(float value) const { return compute.round(value); }

  /// What codes are found with. ggml's formats narrow it only afterwards.
  GroupScale findScale(Extremes extremes) const {
    float size = std::abs(extremes.largest);
    switch (scaling) {
    case Scaling::Divisor:
      return {findDivisor(size)};
    case Scaling::Step:
      return {format == CodeFormat::Q4_0
                  ? extremes.largest / low
                  : step.round(format == CodeFormat::Nf4 ? size : size / high)};
    case Scaling::StepAndMinimum:
      return {(extremes.high - extremes.low) / (high - low), extremes.low};
    case Scaling::StepAndZeroPoint:
      float bottom = std::min(0.f, extremes.low),
            scale = step.round((std::max(0.f, extremes.high) - bottom) /
                               (high - low));
      return {scale, saturate(low - bottom * getMultiplier(scale))};
    }
    llvm_unreachable("unknown scaling");
  }

  float getMultiplier(float scale) const {
    if (scaling == Scaling::Divisor)
      return scale;
    return std::abs(scale) < smallestNormal ? 0 : 1 / scale;
  }

  int8_t encode(float value, float multiplier, float offset) const {
    float scaled = narrow(value * multiplier);
    auto toNibble = [](float biased) {
      return static_cast<int8_t>(
          static_cast<int>(std::clamp(biased, 0.f, 15.f)) - 8);
    };
    switch (format) {
    case CodeFormat::Int4:
    case CodeFormat::Int8:
      return static_cast<int8_t>(
          roundToEven(std::clamp(scaled, low - offset, high - offset)) +
          offset);
    case CodeFormat::Q4_0:
      return toNibble(scaled + 8.5f);
    case CodeFormat::Q4_1:
      return toNibble((value - offset) * multiplier + 0.5f);
    case CodeFormat::Q8_0:
      return static_cast<int8_t>(std::round(std::clamp(scaled, low, high)));
    case CodeFormat::Nf4:
      return static_cast<int8_t>(findNormalFloat(scaled) - 8);
    case CodeFormat::Sfp8:
      return sfp8Codes.encode(scaled);
    }
    llvm_unreachable("unknown code format");
  }

  float decode(int8_t code, GroupScale group) const {
    float level = format == CodeFormat::Sfp8  ? sfp8Codes.decode(code)
                  : format == CodeFormat::Nf4 ? nf4::values[code + 8]
                                              : static_cast<float>(code);
    if (scaling == Scaling::Divisor)
      return level / group.scale;
    return scaling == Scaling::StepAndMinimum
               ? (level - low) * group.scale + group.offset
               : (level - group.offset) * group.scale;
  }

private:
  float saturate(float scaled) const {
    return roundToEven(std::clamp(scaled, low, high));
  }

  float findDivisor(float size) const {
    if (format == CodeFormat::Sfp8)
      return sfp8::largest / std::max(size, sfp8::floor);
    if (size < smallestNormal)
      return 1;
    return std::min(
        narrow(size > 0x1p126f ? high / size : high * narrow(1 / size)),
        largest);
  }

  static constexpr float smallestNormal = std::numeric_limits<float>::min();
  CodeFormat format;
  Scaling scaling;
  float low, high;
  FloatCodec compute, step;
  float largest;
  Sfp8Codes sfp8Codes;
};

/// Sums squares by rows, so that the total does not depend on the threads.
class ErrorSums {
public:
  explicit ErrorSums(int64_t rows) : signal(rows), noise(rows) {}

  /// `get` gives a value, and what it has become.
  template <typename Getter>
  void add(int64_t row, int64_t begin, int64_t end, Getter get) {
    double groupSignal = 0, groupNoise = 0;
    for (int64_t i = begin; i < end; ++i) {
      std::pair<double, double> values = get(i);
      groupSignal += values.first * values.first;
      groupNoise +=
          (values.second - values.first) * (values.second - values.first);
    }
    signal[row] += groupSignal;
    noise[row] += groupNoise;
  }

  double getRelativeError() const {
    double total = std::reduce(signal.begin(), signal.end());
    return total > 0
               ? std::sqrt(std::reduce(noise.begin(), noise.end()) / total)
               : 0;
  }

private:
  std::vector<double> signal, noise;
};
} // namespace

FailureOr<QuantizedTensor>
quant_peft::quantize(const HostTensor &input, SchemeAttr scheme,
                     ArrayRef<int64_t> axes,
                     function_ref<void(ArrayRef<int64_t>)> onOverflow) {
  RowView view(input.getShape(), scheme, axes);
  HostTensor values = input.transpose(view.order);
  HostTensor codes(values.getType().clone(scheme.getCodeType()));
  HostTensor scales(RankedTensorType::get(
      scheme.getScaleShape(input.getShape(), axes), scheme.getScaleType()));
  scales = view.arrange(scales);
  const FloatCodec valueCodec(input.getType().getElementType());
  const ScaleCodec scaleCodec(scheme);
  const Rounding rounding(scheme);
  ErrorSums errors(view.rows);
  std::atomic<int64_t> overflow = -1;

  view.forEachGroup(
      [&](int64_t row, int64_t group, int64_t begin, int64_t end) {
        Extremes extremes{0, INFINITY, -INFINITY};
        int64_t position = begin;
        for (int64_t i = begin; i < end; ++i) {
          float value = rounding.narrow(valueCodec.load(values.at(i)));
          if (std::abs(value) > std::abs(extremes.largest))
            std::tie(extremes.largest, position) = std::pair(value, i);
          extremes.low = std::min(extremes.low, value);
          extremes.high = std::max(extremes.high, value);
        }
        GroupScale found = rounding.findScale(extremes),
                   stored = scaleCodec.round(found);
        scaleCodec.store(scales, group, found);
        if (std::isinf(stored.scale) || std::isinf(stored.offset) ||
            std::isinf(extremes.largest)) {
          overflow = position;
          return;
        }
        float multiplier = rounding.getMultiplier(found.scale);
        errors.add(row, begin, end, [&](int64_t i) {
          float value = valueCodec.load(values.at(i));
          int8_t code =
              rounding.encode(rounding.narrow(value), multiplier, found.offset);
          *codes.mutableAt(i) = code;
          return std::pair(value, rounding.decode(code, stored));
        });
      });

  if (overflow >= 0) {
    onOverflow(applyPermutation(
        delinearize(overflow, computeStrides(values.getShape())),
        invertPermutationVector(view.order)));
    return failure();
  }
  values = input; // Frees the transposed copy before the next is made.
  return QuantizedTensor{view.restore(codes), view.restore(scales),
                         errors.getRelativeError()};
}

double quant_peft::measureError(const HostTensor &input,
                                const QuantizedTensor &quantized,
                                SchemeAttr scheme, ArrayRef<int64_t> axes) {
  RowView view(input.getShape(), scheme, axes);
  HostTensor values = view.arrange(input),
             codes = view.arrange(quantized.codes),
             scales = view.arrange(quantized.scale);
  const FloatCodec valueCodec(input.getType().getElementType());
  const ScaleCodec scaleCodec(scheme);
  const Rounding rounding(scheme);
  ErrorSums errors(view.rows);
  view.forEachGroup(
      [&](int64_t row, int64_t group, int64_t begin, int64_t end) {
        GroupScale scale = scaleCodec.load(scales, group);
        errors.add(row, begin, end, [&](int64_t i) {
          return std::pair(
              valueCodec.load(values.at(i)),
              rounding.decode(static_cast<int8_t>(*codes.at(i)), scale));
        });
      });
  return errors.getRelativeError();
}

HostTensor quant_peft::simulate(const QuantizedTensor &quantized,
                                SchemeAttr scheme, ArrayRef<int64_t> axes,
                                Type elementType) {
  RowView view(quantized.codes.getShape(), scheme, axes);
  HostTensor codes = quantized.codes.transpose(view.order);
  HostTensor scales = view.arrange(quantized.scale);
  HostTensor values(codes.getType().clone(elementType));
  const FloatCodec valueCodec(elementType);
  const ScaleCodec scaleCodec(scheme);
  const Rounding rounding(scheme);
  view.forEachGroup([&](int64_t, int64_t group, int64_t begin, int64_t end) {
    GroupScale scale = scaleCodec.load(scales, group);
    for (int64_t i = begin; i < end; ++i)
      valueCodec.store(values.mutableAt(i),
                       valueCodec.round(rounding.decode(
                           static_cast<int8_t>(*codes.at(i)), scale)) +
                           0.f);
  });
  return view.restore(values);
}
