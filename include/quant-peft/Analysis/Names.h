//===- Names.h - Names in JAX's locations -----------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_ANALYSIS_NAMES_H
#define QUANT_PEFT_ANALYSIS_NAMES_H

#include "mlir/IR/Operation.h"
#include "llvm/ADT/DenseSet.h"

#include <string>

namespace mlir::quant_peft {

/// Turns a path into a pytree, such as `state[0].mu['kernel']`, into a name
/// such as `state/0/mu/kernel`.
std::string joinTreePath(StringRef path);

/// The modules that enclose an op, such as `Llama/layers_0/q_proj`, without
/// what JAX adds for transformations, equations and primitives. May be empty.
std::string getModulePath(Location location);

/// The location of a kernel that serves several layers.
Location joinLayers(ArrayRef<Location> layers);
/// The module paths of kernels that run as one, such as `mlp/gate+up`.
std::string nameLayers(ArrayRef<Location> locations);

/// Whether a weight or a module is named as PEFT, gemma.peft, Flax NNX,
/// diffusers and their kin name a factor of a low-rank adapter.
bool namesLoraFactor(llvm::StringRef name);

/// The functions that stand for the regions of StableHLO's custom calls. They
/// may be public, but are not for callers.
llvm::DenseSet<Operation *> findCalledComputations(Operation *module);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_ANALYSIS_NAMES_H
