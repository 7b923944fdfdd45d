//===- Outliers.cpp - Inputs that int8 would blur -------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Outliers.h"

#include "quant-peft/Analysis/LinalgMatchers.h"
#include "quant-peft/Weights/Evaluator.h"

using namespace mlir;
using namespace mlir::quant_peft;

/// GPT-2's largest gain is 14 times the median, and SmolLM2's twice.
static constexpr double maxGainRatio = 8;
/// Between a norm and its layer there are only views, a bias and a choice of
/// rows.
static constexpr size_t maxVisitedValues = 64;

/// The nearest vector of weights that `input` is multiplied by, or null.
static Value findGain(Value input) {
  SetVector<Value> visited;
  visited.insert(input);
  for (size_t next = 0; next < std::min(visited.size(), maxVisitedValues);
       ++next) {
    Operation *op = visited[next].getDefiningOp();
    if (!op || isa<LayerOpInterface>(op))
      continue;
    SmallVector<MappedOperand> factors;
    if (isa_and_present<arith::MulFOp>(matchScalarOp(visited[next], factors))) {
      for (const MappedOperand &factor : factors) {
        Value gain = skipRearrangements(factor).tensor;
        if (getTensorType(gain).hasStaticShape() &&
            getTensorType(gain).getNumElements() ==
                getTensorType(input).getShape().back() &&
            getConstantKey(gain))
          return gain;
      }
    }
    op->walk([&](Operation *inner) {
      for (Value operand : inner->getOperands())
        if (isa<RankedTensorType>(operand.getType()) &&
            getElementTypeOrSelf(operand).isFloat() &&
            !operand.getDefiningOp<tensor::EmptyOp>())
          visited.insert(operand);
    });
  }
  return {};
}

bool quant_peft::hasOutliers(Value input, const WeightStore &store) {
  Value gain = getTensorType(input).getRank() ? findGain(input) : Value();
  if (!gain || !hasData(gain, store))
    return false;
  QuantizationErrors errors;
  Evaluator evaluator(store, errors);
  // A fault in the weights is reported when they are written.
  ScopedDiagnosticHandler quiet(input.getContext(), [](Diagnostic &) {});
  FailureOr<HostTensor> data = evaluator.evaluate(gain);
  if (failed(data) || data->getNumElements() == 0)
    return false;
  auto sizes = llvm::map_to_vector(
      llvm::seq(data->getNumElements()),
      [&](int64_t index) { return std::abs(data->loadNumber(index)); });
  llvm::sort(sizes);
  return sizes.back() > maxGainRatio * sizes[sizes.size() / 2];
}
