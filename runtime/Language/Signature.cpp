//===- Signature.cpp - What a language model's file says of itself --------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Signature.h"

#include "quant-peft/Support/Json.h"

#include <charconv>
#include <cstring>
#include <nlohmann/json.hpp>

using namespace qpf;
using namespace qpf::runtime;

static bool isWithin(const nlohmann::json &value, int64_t least) {
  return value.is_number_integer() && value >= least && value <= INT32_MAX;
}

static Status readMetadata(const std::string &text, Signature &signature) {
  QPF_TRY(checkJsonNesting(text));
  auto whole = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  auto fields = whole.find("quant_peft.language");
  if (fields == whole.end() || !fields->is_object())
    return fail("its metadata does not say so");
  if (!isWithin((*fields)["context"], 1) ||
      !isWithin((*fields)["sequences"], 1))
    return fail("its limits are malformed");
  signature.context = (*fields)["context"];
  signature.sequences = (*fields)["sequences"];
  for (const nlohmann::json &token : (*fields)["end_tokens"])
    if (isWithin(token, 0))
      signature.endTokens.push_back(token);
  return ok();
}

/// The N of a name that is `prefix` and N.
static std::optional<int64_t> readSuffix(std::string_view name,
                                         std::string_view prefix) {
  int64_t number = 0;
  if (name.starts_with(prefix))
    std::from_chars(name.begin() + prefix.size(), name.end(), number);
  return number > 0 ? std::optional(number) : std::nullopt;
}

static std::optional<size_t>
find(const std::vector<Manifest::Parameter> &parameters, std::string_view name,
     std::string_view dtype, size_t rank) {
  for (const Manifest::Parameter &each : parameters)
    if (each.name == name && each.spec.dtype == dtype &&
        each.spec.shape.size() == rank)
      return &each - parameters.data();
  return std::nullopt;
}

static Status readGroup(Signature &signature, size_t table) {
  std::string name(signature.getName(table).substr(std::strlen("pages/")));
  Signature::Group &group = signature.groups.emplace_back(
      table, std::vector<size_t>(), readSuffix(name, "last_"), name == "state");
  for (int64_t place = 0; place < signature.function->input_count; ++place) {
    if (!signature.getName(place).starts_with("cache/" + name + "/"))
      continue;
    TensorSpec page = signature.getInput(place);
    if (page.shape.size() != 4 ||
        std::exchange(page.shape[1], 1) != TensorSpec::dynamic ||
        !page.getByteSize() || (!group.isState && page.shape[2] != pageSize))
      return fail("'", signature.getName(place), "' is not made of pages");
    group.layers.push_back(place);
  }
  signature.hasState |= group.isState;
  return ok();
}

static Status readFunction(Signature &signature) {
  const Manifest::Function &function = *signature.function->signature;
  auto tokens = find(function.inputs, "tokens", "I32", 2),
       start = find(function.inputs, "start", "I32", 1),
       wanted = find(function.inputs, "wanted", "I32", 1),
       logits = find(function.results, "logits", "F32", 2);
  if (!tokens || !start || !wanted || !logits)
    return fail("it has not the inputs and results of one");
  signature.tokens = *tokens;
  signature.start = *start;
  signature.wanted = *wanted;
  signature.logits = *logits;
  signature.slots = find(function.inputs, "adapters/slots", "I32", 1);
  signature.vocabulary = function.results[*logits].spec.shape[1];
  signature.isBatched = signature.getInput(*tokens).shape[0] != 1;
  auto bestLogits = find(function.results, "best/logits", "F32", 2),
       bestTokens = find(function.results, "best/tokens", "I32", 2),
       total = find(function.results, "best/total", "F32", 1);
  if (bestLogits && bestTokens && total)
    signature.best = {*bestLogits, *bestTokens, *total,
                      function.results[*bestLogits].spec.shape[1]};

  for (size_t place = 0; place < function.inputs.size(); ++place) {
    std::string_view name = signature.getName(place);
    if (name.starts_with("pages/")) {
      QPF_TRY(readGroup(signature, place));
    } else if (name.starts_with("length/")) {
      std::optional<int64_t> limit = readSuffix(name, "length/switch_");
      signature.length = place;
      signature.longestShort = limit.value_or(INT64_MAX);
      signature.hasDynamicAngles = !limit;
    } else if (name.starts_with("adapters/") && place != signature.slots) {
      signature.factors.push_back(place);
    }
  }
  signature.hasExperts =
      std::ranges::any_of(function.launches, [](const auto &launch) {
        return launch.second.find("experts") != std::string::npos;
      });
  return ok();
}

static Status readAll(const Module &module, Signature &signature) {
  QPF_TRY(readMetadata(module.getManifest().metadata, signature));
  Result<const Function *> function = module.findFunction("main");
  if (!function)
    return function.getFailure();
  signature.function = *function;
  signature.isOnGpu = module.getManifest().target == "cuda";
  return readFunction(signature);
}

Result<Signature> Signature::read(const Module &module) {
  Signature signature;
  if (Status status = readAll(module, signature); !status)
    return fail("the file is no language model of `quant-peft compile`: ",
                status.getMessage());
  return signature;
}
