//===- SpecialFunctions.cpp - CHLO's rarer math ---------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "SpecialFunctions.h"

#include "mlir/Dialect/Math/IR/Math.h"

#include <numbers>

using namespace mlir;
using namespace mlir::quant_peft;
using std::numbers::pi;

static constexpr double infinity = std::numeric_limits<double>::infinity();

/// The asymptotic series below are accurate to about 1e-13 from here up.
static constexpr int seriesShift = 10;

static Term log(Term x) { return x.apply<math::LogOp>(); }

/// `coefficients` start with the highest power.
static Term evaluatePolynomial(Term x, ArrayRef<double> coefficients) {
  Term sum = x.like(coefficients.front());
  for (double coefficient : coefficients.drop_front())
    sum = sum * x + coefficient;
  return sum;
}

/// Pi times the distance from the nearest integer, which is exact before the
/// product and so keeps the poles sharp.
static Term getReducedAngle(Term x) {
  return (x - x.apply<math::RoundEvenOp>()) * pi;
}

/// Refines Winitzki's closed form by Halley's method.
Term quant_peft::buildInverseErf(Term x) {
  constexpr double shape = 0.147;
  Term size = x.abs();
  Term gap = (-size * size).apply<math::Log1pOp>();
  Term middle = gap / 2 + 2 / (pi * shape);
  Term root = ((middle * middle - gap / shape).apply<math::SqrtOp>() - middle)
                  .max(0)
                  .apply<math::SqrtOp>();
  for (int step = 0; step < 3; ++step) {
    Term excess = (size > 0.5)
                      .select((-size + 1) - root.apply<math::ErfcOp>(),
                              root.apply<math::ErfOp>() - size);
    Term slope =
        (-root * root).apply<math::ExpOp>() * (2 * std::numbers::inv_sqrtpi);
    root = root - excess / (slope + root * excess);
  }
  return size.equals(1).select(infinity, root).apply<math::CopySignOp>(x);
}

/// Stirling's series, after reflecting and shifting the argument.
Term quant_peft::buildLogGamma(Term x) {
  Term reflect = x < 0.5;
  Term z = reflect.select(-x + 1, x);
  Term shifted = z + seriesShift;
  Term inverse = z.like(1) / shifted;
  Term ratio = z.like(1);
  for (int step = 0; step < seriesShift; ++step)
    ratio = ratio * ((z + step) * inverse);
  Term series =
      evaluatePolynomial(inverse * inverse, {1.0 / 1188, -1.0 / 1680,
                                             1.0 / 1260, -1.0 / 360, 1.0 / 12});
  Term value = (z - 0.5) * log(shifted) - shifted + std::log(2 * pi) / 2 +
               series * inverse - log(ratio);
  value = (z.equals(1) | z.equals(2)).select(0, value);
  Term mirrored =
      -log(getReducedAngle(x).apply<math::SinOp>().abs() / pi) - value;
  return x.abs().equals(infinity).select(infinity,
                                         reflect.select(mirrored, value));
}

/// The derivative of the same series.
Term quant_peft::buildDigamma(Term x) {
  Term reflect = x < 0.5;
  Term z = reflect.select(-x + 1, x);
  Term inverse = z.like(1) / (z + seriesShift);
  Term square = inverse * inverse;
  Term value =
      log(z + seriesShift) - inverse / 2 -
      square * evaluatePolynomial(square, {1.0 / 132, -1.0 / 240, 1.0 / 252,
                                           -1.0 / 120, 1.0 / 12});
  for (int step = 0; step < seriesShift; ++step)
    value = value - z.like(1) / (z + step);
  Term angle = getReducedAngle(x);
  Term mirrored = value - z.like(pi) / angle.apply<math::TanOp>();
  mirrored = angle.equals(0).select(std::numeric_limits<double>::quiet_NaN(),
                                    mirrored);
  return reflect.select(mirrored, value);
}
