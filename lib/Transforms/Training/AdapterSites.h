//===- AdapterSites.h - Where adapters can go -------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_TRANSFORMS_TRAINING_ADAPTERSITES_H
#define QUANT_PEFT_LIB_TRANSFORMS_TRAINING_ADAPTERSITES_H

#include "quant-peft/Analysis/NamePattern.h"
#include "quant-peft/Dialect/QuantPeft/QuantPeft.h"

#include "mlir/IR/BuiltinOps.h"

namespace mlir::quant_peft {

/// A layer, or a lookup, which is a layer on rows that have a single 1.
struct WeightUse {
  Operation *op;

  bool isLookup() const { return isa<EmbedOp>(op); }
  Value getKernel() const { return op->getOperand(isLookup() ? 0 : 1); }
  Contraction getContraction() const;
  /// Null unless it is a layer with experts.
  Value getExperts() const {
    auto layer = dyn_cast<LayerOpInterface>(op);
    return layer ? layer.getExperts() : Value();
  }
};

/// The uses of one weight by one module, which share an adapter.
struct Site {
  SmallVector<WeightUse> uses;
  StringRef path, weight;
  /// Whether a lookup or another module reads the same weight.
  bool isTied = false;

  std::string name = {};
  int64_t rank = 0;
  bool isBatched = false;
  RankedTensorType a = {}, b = {};

  bool isLookup() const { return uses.front().isLookup(); }
  bool matches(const NamePattern &pattern) const;
};

SmallVector<Site> findSites(ModuleOp module);

/// Where gemma.peft and PEFT put an adapter: beside its kernel.
StringRef findOwner(const Site &site);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_TRANSFORMS_TRAINING_ADAPTERSITES_H
