//===- Quantizer.cpp - Quantization on the host ---------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Weights/Quantizer.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "llvm/Support/Parallel.h"

#include <atomic>
#include <numeric>

using namespace mlir;
using namespace mlir::quant_peft;

namespace {
/// A tensor seen as rows, each holding the elements along the quantized axes.
struct RowView {
  RowView(ArrayRef<int64_t> shape, SchemeAttr scheme, ArrayRef<int64_t> axes) {
    for (int64_t axis : llvm::seq<int64_t>(std::ssize(shape)))
      if (!llvm::is_contained(axes, axis)) {
        order.push_back(axis);
        rows *= shape[axis];
      }
    for (int64_t axis : axes) {
      order.push_back(axis);
      length *= shape[axis];
    }
    groupSize = scheme.isGrouped() ? scheme.getGroupSize() : length;
  }

  /// Calls `visit(row, group, begin, end)` with flat positions, rows in
  /// parallel.
  template <typename Visitor>
  void forEachGroup(Visitor visit) const {
    llvm::parallelFor(0, rows, [&](int64_t row) {
      int64_t group = row * llvm::divideCeilSigned(length, groupSize);
      for (int64_t begin = row * length, end = begin + length; begin < end;
           begin += groupSize)
        visit(row, group++, begin, std::min(begin + groupSize, end));
    });
  }

  HostTensor restore(const HostTensor &tensor) const {
    return tensor.transpose(invertPermutationVector(order));
  }

  SmallVector<int64_t> order;
  int64_t rows = 1, length = 1, groupSize;
};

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

/// The arithmetic of a scheme, on one value.
class Rounding {
public:
  explicit Rounding(SchemeAttr scheme)
      : divides(scheme.dividesByScale()), isSfp8(!scheme.hasCodes()),
        low(static_cast<float>(scheme.getMinCode())),
        high(static_cast<float>(scheme.getMaxCode())),
        compute(divides ? scheme.getScaleType()
                        : Float32Type::get(scheme.getContext())),
        largest(APFloat::getLargest(scheme.getScaleType().getFloatSemantics())
                    .convertToFloat()) {}

  float narrow(float value) const { return compute.round(value); }

  /// For Q4_0, before it is narrowed.
  float findScale(float extreme) const {
    if (!divides)
      return extreme / low;
    float size = std::abs(extreme);
    if (isSfp8)
      return sfp8::largest / std::max(size, sfp8::floor);
    if (size < smallestNormal)
      return 1;
    return std::min(
        narrow(size > 0x1p126f ? high / size : high * narrow(1 / size)),
        largest);
  }

  float getMultiplier(float scale) const {
    if (divides)
      return scale;
    return std::abs(scale) < smallestNormal ? 0 : 1 / scale;
  }

  int8_t encode(float value, float multiplier) const {
    float scaled = narrow(value * multiplier);
    if (isSfp8)
      return sfp8Codes.encode(scaled);
    if (!divides)
      return static_cast<int8_t>(
          static_cast<int>(std::clamp(scaled + 8.5f, 0.f, 15.f)) - 8);
    // Adding and removing this rounds to the nearest integer, ties to even.
    constexpr float rounder = 0x1.8p23f;
    return static_cast<int8_t>(std::clamp(scaled, low, high) + rounder -
                               rounder);
  }

  float decode(int8_t code, float scale) const {
    if (isSfp8)
      return sfp8Codes.decode(code) / scale;
    return divides ? static_cast<float>(code) / scale
                   : static_cast<float>(code) * scale;
  }

private:
  static constexpr float smallestNormal = std::numeric_limits<float>::min();
  bool divides, isSfp8;
  float low, high;
  FloatCodec compute;
  float largest;
  Sfp8Codes sfp8Codes;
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
      applyPermutation(scheme.getScaleShape(input.getShape(), axes),
                       view.order),
      scheme.getScaleType()));
  const FloatCodec valueCodec(input.getType().getElementType()),
      scaleCodec(scheme.getScaleType());
  const Rounding rounding(scheme);
  std::vector<double> signal(view.rows), noise(view.rows);
  std::atomic<int64_t> overflow = -1;

  view.forEachGroup([&](int64_t row, int64_t group, int64_t begin,
                        int64_t end) {
    float extreme = 0;
    int64_t position = begin;
    for (int64_t i = begin; i < end; ++i) {
      float value = rounding.narrow(valueCodec.load(values.at(i)));
      if (std::abs(value) > std::abs(extreme))
        std::tie(extreme, position) = std::pair(value, i);
    }
    float scale = rounding.findScale(extreme),
          multiplier = rounding.getMultiplier(scale);
    scaleCodec.store(scales.mutableAt(group), scale);
    scale = scaleCodec.round(scale);
    if (std::isinf(scale) || std::isinf(extreme)) {
      overflow = position;
      return;
    }
    double groupSignal = 0, groupNoise = 0;
    for (int64_t i = begin; i < end; ++i) {
      float value = valueCodec.load(values.at(i));
      int8_t code = rounding.encode(rounding.narrow(value), multiplier);
      *codes.mutableAt(i) = code;
      double error = static_cast<double>(rounding.decode(code, scale)) - value;
      groupSignal += static_cast<double>(value) * value;
      groupNoise += error * error;
    }
    signal[row] += groupSignal;
    noise[row] += groupNoise;
  });

  if (overflow >= 0) {
    onOverflow(applyPermutation(
        delinearize(overflow, computeStrides(values.getShape())),
        invertPermutationVector(view.order)));
    return failure();
  }
  values = input; // Frees the transposed copy before the next is made.
  double totalSignal = std::reduce(signal.begin(), signal.end());
  double totalNoise = std::reduce(noise.begin(), noise.end());
  return QuantizedTensor{view.restore(codes), view.restore(scales),
                         totalSignal > 0 ? std::sqrt(totalNoise / totalSignal)
                                         : 0};
}

HostTensor quant_peft::simulate(const QuantizedTensor &quantized,
                                SchemeAttr scheme, ArrayRef<int64_t> axes,
                                Type elementType) {
  RowView view(quantized.codes.getShape(), scheme, axes);
  HostTensor codes = quantized.codes.transpose(view.order);
  HostTensor scales = quantized.scale.transpose(view.order);
  HostTensor values(codes.getType().clone(elementType));
  const FloatCodec valueCodec(elementType), scaleCodec(scheme.getScaleType());
  const Rounding rounding(scheme);
  view.forEachGroup([&](int64_t, int64_t group, int64_t begin, int64_t end) {
    float scale = scaleCodec.load(scales.at(group));
    for (int64_t i = begin; i < end; ++i)
      valueCodec.store(values.mutableAt(i),
                       valueCodec.round(rounding.decode(
                           static_cast<int8_t>(*codes.at(i)), scale)) +
                           0.f);
  });
  return view.restore(values);
}
