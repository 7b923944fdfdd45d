//===- AdapterSites.cpp - Where adapters can go ---------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "AdapterSites.h"

#include "quant-peft/Analysis/WeightPath.h"

#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;
using namespace mlir::quant_peft;

Contraction WeightUse::getContraction() const {
  if (auto layer = dyn_cast<LayerOpInterface>(op))
    return layer.getContraction();
  auto rank =
      static_cast<unsigned>(cast<EmbedOp>(op).getIds().getType().getRank());
  Contraction lookup{llvm::to_vector(llvm::seq(rank + 1)),
                     {rank, rank + 1},
                     llvm::to_vector(llvm::seq(rank))};
  lookup.output.push_back(rank + 1);
  return lookup;
}

bool Site::matches(const NamePattern &pattern) const {
  auto matchesPath = [&](WeightUse use) {
    StringAttr own = getLayerPath(use.op);
    return own && pattern.matches(own);
  };
  return llvm::any_of(uses, matchesPath) ||
         (!isTied && pattern.matches(weight, "/."));
}

/// The stored floats or codes behind a kernel, however it is quantized.
static std::optional<WeightPath> findStored(Value kernel) {
  kernel = skipReordering(kernel, "kernel");
  while (isa_and_present<QuantizeOp, DequantizeOp, SimulateQuantOp>(
      kernel.getDefiningOp()))
    kernel = kernel.getDefiningOp()->getOperand(0);
  std::optional<WeightPath> path = WeightPath::trace(skipPrecomputed(kernel));
  if (path)
    path->conversions.clear();
  return path;
}

/// A weight's name without what Flax puts around it.
static StringRef dropWrappers(StringRef weight) {
  weight.consume_front("variables/");
  weight.consume_front("params/");
  weight.consume_back("/value");
  return weight;
}

/// The module that a weight's name gives, or the empty string.
static StringRef getDeclaringModule(StringRef weight) {
  size_t last = weight.find_last_of("/.");
  return last == StringRef::npos ? "" : weight.take_front(last);
}

/// Tells the modules that read one weight apart. A path also has the loops,
/// branches and methods through which a module was called, and those do not
/// count. Empty for the module that declares the weight.
static std::string identifyReader(StringRef path, StringRef weight) {
  SmallVector<StringRef> scopes, declaring;
  llvm::SplitString(path, scopes, "/.");
  // Flax's variables may lie within a larger state.
  if (size_t start = weight.rfind("/params/"); start != StringRef::npos)
    weight = weight.drop_front(start + 1);
  llvm::SplitString(getDeclaringModule(dropWrappers(weight)), declaring, "/.");
  llvm::erase_if(scopes, [](StringRef scope) {
    return scope.starts_with("branch_") ||
           llvm::is_contained({"body", "checkpoint", "closed_call", "cond",
                               "rematted_computation", "scan", "while"},
                              scope);
  });
  ArrayRef<StringRef> unseen = declaring;
  for (StringRef scope : scopes)
    if (!unseen.empty() && scope == unseen.front())
      unseen = unseen.drop_front();
  return unseen.empty() && !declaring.empty() ? "" : llvm::join(scopes, "/");
}

SmallVector<Site> quant_peft::findSites(ModuleOp module) {
  llvm::MapVector<std::tuple<const void *, StringAttr, int>, Site> sites;
  DenseMap<StringRef, llvm::SmallDenseSet<std::pair<StringAttr, int>>> readers;
  module.walk([&](Operation *op) {
    auto layer = dyn_cast<LayerOpInterface>(op);
    if (!layer && !isa<EmbedOp>(op))
      return;
    Value kernel = op->getOperand(layer ? 1 : 0);
    std::optional<WeightPath> stored = findStored(kernel);
    StringAttr path = getLayerPath(op);
    Site found{{},
               path ? path.getValue() : "",
               stored ? stored->getOriginalName() : ""};
    auto reader = StringAttr::get(module.getContext(),
                                  identifyReader(found.path, found.weight));
    readers[found.weight].insert({reader, isa<EmbedOp>(op)});
    const void *identity = stored ? stored->getKey().getAsOpaquePointer()
                                  : kernel.getAsOpaquePointer();
    if (layer || getTensorType(kernel).getRank() == 2)
      sites.try_emplace({identity, reader, !layer}, found)
          .first->second.uses.push_back({op});
  });
  for (Site &site : llvm::make_second_range(sites))
    site.isTied = !site.path.empty() && readers[site.weight].size() > 1;
  return llvm::to_vector(llvm::make_second_range(sites));
}

/// Where gemma.peft and PEFT put an adapter: beside its kernel.
StringRef quant_peft::findOwner(const Site &site) {
  if (site.weight.empty() || site.isTied)
    return site.path.empty() ? "layer" : site.path;
  StringRef name = dropWrappers(site.weight), module = getDeclaringModule(name);
  if (module.empty())
    return site.path.empty() ? name : site.path;
  return llvm::is_contained({"kernel", "w", "weight"},
                            name.substr(module.size() + 1))
             ? module
             : name;
}
