//===- LaunchGenerator.h - Kernels and their launches -----------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_CONVERSION_EXECTONVVM_LAUNCHGENERATOR_H
#define QUANT_PEFT_LIB_CONVERSION_EXECTONVVM_LAUNCHGENERATOR_H

#include "TileChoice.h"
#include "quant-peft/Codegen/Emitters/PlanGenerator.h"
#include "quant-peft/Conversion/ExecToNVVM/GridGenerator.h"

namespace mlir::quant_peft {

/// Generates the host's code for a plan, and a nested module with the GPU's.
/// The grids of a group's members become one where they can: its blocks are
/// those of each member in turn.
class LaunchGenerator : public PlanGenerator {
public:
  LaunchGenerator(ModuleOp module, CudaBuilder &builder);

  LogicalResult generate();

private:
  /// One member's grid, as the host has planned it.
  struct Part {
    size_t member, number;
    Grid grid;
    Term firstBlock, workspaceOffset;
  };

  LLVM::LLVMFuncOp generateLauncher(const KernelGroup &group,
                                    size_t number) override;
  void handleChecks(Address frame, int64_t numEarlier) override;
  Term readFlag(Address frame, Address flag) override;

  SmallVector<SmallVector<Part, 1>, 0> planParts(const KernelGroup &group,
                                                 ValueRange values);
  Grid unite(MutableArrayRef<Part> parts);
  LLVM::LLVMFuncOp declareKernel(StringRef name, const Grid &grid,
                                 ArrayRef<Type> arguments);
  void generateKernel(const KernelGroup &group, ArrayRef<Part> parts,
                      const Grid &whole, StringRef name);
  Term mayProceed(const ThreadState &state);
  void launch(Address frame, const std::string &name, const Grid &grid,
              ValueRange arguments);
  Value addressString(const std::string &text);

  CudaBuilder &b;
  TileChooser tiles;
  ModuleOp device;
  /// The kernels that must not run after a check has failed.
  DenseSet<StringAttr> guarded;
  bool fits = true;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_CONVERSION_EXECTONVVM_LAUNCHGENERATOR_H
