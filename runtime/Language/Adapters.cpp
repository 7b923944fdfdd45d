//===- Adapters.cpp - The adapters that an engine holds -------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Adapters.h"

#include <algorithm>

using namespace qpf;
using namespace qpf::runtime;

TensorSpec Adapters::getSpec(size_t place) const {
  TensorSpec spec = signature.getInput(place);
  if (signature.slots && !spec.shape.empty())
    spec.shape.erase(spec.shape.begin());
  return spec;
}

Result<Lease> Adapters::takeSlot() {
  if (slots.countFree() == 0) {
    int64_t count = slots.size() + 1 + slots.size() / 4;
    QPF_TRY(resizeAll(factors, count));
    slots.grow(count);
  }
  return slots.take();
}

Status Adapters::start() {
  for (size_t place : signature.factors) {
    TensorSpec spec = getSpec(place);
    std::optional<uint64_t> bytes = spec.getByteSize();
    if (!bytes || spec.dtype != "F32")
      return fail("'", signature.getName(place),
                  "' is no factor of an adapter");
    // Without slots, each part is a tensor of its own.
    factors.emplace_back(
        context, 1,
        *bytes + (signature.slots ? 0 : -*bytes % format::bufferAlignment));
  }
  Result<Lease> first = takeSlot();
  if (!first)
    return first.getFailure();
  neutral = *first;
  for (size_t number = 0; number < factors.size(); ++number) {
    uint64_t bytes = factors[number].getBytesEach();
    std::vector<float> values(
        bytes / sizeof(float),
        signature.getName(signature.factors[number]).ends_with("/gain"));
    QPF_TRY(context.copy(factors[number].locate(0), values.data(), bytes));
  }
  return ok();
}

Result<Lease> Adapters::load(std::span<const char *const> names,
                             const qpf_tensor *tensors) {
  if (factors.empty())
    return fail("the model was compiled without room for an adapter");
  std::map<std::string_view, const qpf_tensor *> given;
  for (const char *name : names)
    given[name] = tensors++;
  std::vector<Bytes> values;
  for (size_t place : signature.factors) {
    std::string_view name = signature.getName(place);
    auto found = given.extract(name);
    if (!found || !found.mapped()->data)
      return fail("the adapter lacks '", name, "'");
    TensorSpec spec = runtime::getSpec(*found.mapped());
    if (spec != getSpec(place))
      return fail("the adapter's '", name, "' is ", spec.str(),
                  ", but the model takes ", getSpec(place).str());
    values.emplace_back(static_cast<const char *>(found.mapped()->data),
                        *spec.getByteSize());
  }
  if (!given.empty())
    return fail("the model takes no '", given.begin()->first, "'");
  Result<Lease> slot = takeSlot();
  for (size_t number = 0; slot && number < values.size(); ++number)
    QPF_TRY(context.copy(factors[number].locate(**slot), values[number].data(),
                         values[number].size()));
  return slot;
}
