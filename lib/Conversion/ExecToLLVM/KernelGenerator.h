//===- KernelGenerator.h - The code of one kernel ---------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_KERNELGENERATOR_H
#define QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_KERNELGENERATOR_H

#include "CpuEmitter.h"

#include "quant-peft/Dialect/Tiled/Tiled.h"

namespace mlir::quant_peft {

/// Generates a kernel as independent work items. How they are spread over
/// threads never changes a result.
class KernelGenerator {
public:
  virtual ~KernelGenerator() = default;

  virtual Term countItems() = 0;
  /// The fewest items that are worth a thread.
  virtual int64_t getGrain() = 0;
  virtual void emitItem(Term item) = 0;
};

/// For a kernel whose `result` comes from `matmul` by elementwise ops.
std::unique_ptr<KernelGenerator> createMatmulGenerator(CpuBuilder &builder,
                                                       CpuEmitter &elements,
                                                       exec::MatmulOp matmul,
                                                       Value result);

/// Likewise for attention.
std::unique_ptr<KernelGenerator> createAttentionGenerator(CpuBuilder &builder,
                                                          CpuEmitter &elements,
                                                          exec::AttentionOp op,
                                                          Value result);

std::unique_ptr<KernelGenerator> createTileRowsGenerator(CpuBuilder &builder,
                                                         CpuEmitter &elements,
                                                         exec::TileRowsOp op,
                                                         Address output);

std::unique_ptr<KernelGenerator> createScatterGenerator(CpuBuilder &builder,
                                                        CpuEmitter &elements,
                                                        exec::ScatterOp op,
                                                        Address output);

std::unique_ptr<KernelGenerator> createHistogramGenerator(CpuBuilder &builder,
                                                          CpuEmitter &elements,
                                                          exec::HistogramOp op,
                                                          Address output);

/// For a kernel whose `result` comes from `op` by elementwise ops.
std::unique_ptr<KernelGenerator> createGroupGenerator(CpuBuilder &builder,
                                                      CpuEmitter &elements,
                                                      exec::MapGroupsOp op,
                                                      Value result);

std::unique_ptr<KernelGenerator> createTiledGenerator(CpuBuilder &builder,
                                                      CpuEmitter &elements,
                                                      tiled::GridOp grid,
                                                      Address output);

/// For a loop of insertions, which one thread runs as it is written.
std::unique_ptr<KernelGenerator> createSerialGenerator(CpuBuilder &builder,
                                                       CpuEmitter &elements,
                                                       scf::ForOp loop);

/// For any other kernel.
std::unique_ptr<KernelGenerator>
createLoopGenerator(CpuBuilder &builder, CpuEmitter &elements, Value result);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_KERNELGENERATOR_H
