//===- Adapters.h - The adapters that an engine holds -----------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_RUNTIME_LANGUAGE_ADAPTERS_H
#define QUANT_PEFT_RUNTIME_LANGUAGE_ADAPTERS_H

#include "Signature.h"
#include "Stack.h"

namespace qpf::runtime {

/// Each adapter has a slot in every input of the model that is a factor. Slot 0
/// changes nothing, and is that of a null lease.
class Adapters {
public:
  Adapters(Context &context, const Signature &signature)
      : context(context), signature(signature) {}

  /// Fills slot 0.
  Status start();
  Result<Lease> load(std::span<const char *const> names,
                     const qpf_tensor *tensors);
  /// In the order of the signature's factors.
  std::span<const Stack> getFactors() const { return factors; }

private:
  /// Of one adapter's values for an input.
  TensorSpec getSpec(size_t place) const;
  Result<Lease> takeSlot();

  Context &context;
  const Signature &signature;
  std::vector<Stack> factors;
  NumberPool slots;
  Lease neutral;
};

} // namespace qpf::runtime

#endif // QUANT_PEFT_RUNTIME_LANGUAGE_ADAPTERS_H
