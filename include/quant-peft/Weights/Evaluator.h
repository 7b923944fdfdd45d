//===- Evaluator.h - Computes globals while compiling -----------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_WEIGHTS_EVALUATOR_H
#define QUANT_PEFT_WEIGHTS_EVALUATOR_H

#include "quant-peft/Weights/Quantizer.h"
#include "quant-peft/Weights/WeightStore.h"

namespace mlir::quant_peft {

struct WeightPath;

/// A value is known at compile time if it is a WeightPath, or comes from such
/// by `quantize`, `simulate_quant`, `exec.pack` and precomputed maps. Returns a
/// key that is equal for values with the same data, or null for any other
/// value.
Attribute getConstantKey(Value value);

/// Marks the maps behind `value` as precomputed, if that makes it known at
/// compile time. Returns whether it now is.
bool precompute(Value value);

/// Whether `store` has the weights that such a value comes from.
bool hasData(Value value, const WeightStore &store);

/// The relative error of each quantization, by getQuantizationKey().
using QuantizationErrors = DenseMap<Attribute, double>;

/// Computes values that are known at compile time. The data that it has read
/// leaves memory with it, so use one for each global.
class Evaluator {
public:
  Evaluator(const WeightStore &store, QuantizationErrors &errors)
      : store(store), errors(errors) {}
  Evaluator(const Evaluator &) = delete;
  Evaluator &operator=(const Evaluator &) = delete;
  ~Evaluator();

  FailureOr<HostTensor> evaluate(Value value);
  /// The values of a layer's weight, and then their nearest codes.
  FailureOr<std::pair<HostTensor, QuantizedTensor>>
  quantizeWeight(const WeightPath &path, SchemeAttr scheme,
                 ArrayRef<int64_t> axes);

private:
  FailureOr<HostTensor> readWeight(WeightOp op);
  FailureOr<HostTensor> follow(const WeightPath &path);
  FailureOr<QuantizedTensor> quantizeOperand(Operation *op, SchemeAttr scheme,
                                             ArrayRef<int64_t> axes);

  const WeightStore &store;
  QuantizationErrors &errors;
  SmallVector<qpf::Bytes> touched;
  DenseMap<Operation *, QuantizedTensor> quantized;
  /// Set on the way down to the weight of a layer, which must be finite.
  bool isLayerWeight = false;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_WEIGHTS_EVALUATOR_H
