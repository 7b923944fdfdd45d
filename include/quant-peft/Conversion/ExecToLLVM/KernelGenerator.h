//===- KernelGenerator.h - A kernel's CPU code ------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_CONVERSION_EXECTOLLVM_KERNELGENERATOR_H
#define QUANT_PEFT_CONVERSION_EXECTOLLVM_KERNELGENERATOR_H

#include "quant-peft/Conversion/ExecToLLVM/CpuEmitter.h"

namespace mlir::quant_peft {

/// Generates a kernel as independent work items. How they are spread over
/// threads never changes a result.
class KernelGenerator {
public:
  virtual ~KernelGenerator() = default;

  virtual Term countItems() = 0;
  /// The fewest items that are worth a thread.
  virtual int64_t getGrain() = 0;
  /// The same, if it depends on the extents.
  virtual Term chooseGrain(CpuBuilder &b) { return b.index(getGrain()); }
  virtual void emitItem(Term item) = 0;
  /// Emits remarks on how the work is cut up.
  virtual void explainChoices() {}
};
using Generated = std::unique_ptr<KernelGenerator>;

/// Both in one kernel. A `condition` on its extents selects `special`.
Generated chooseGenerator(CpuBuilder &b, Term condition, Generated special,
                          Generated general);

struct GeneratorContext {
  CpuBuilder &b;
  CpuEmitter &elements;
  /// What the kernel returns, and where that goes. It comes from the op that
  /// shapes the kernel, by elementwise ops if that is an anchor.
  Value result;
  Address output;
};

} // namespace mlir::quant_peft

#include "quant-peft/Conversion/ExecToLLVM/CpuKernel.h.inc"

namespace mlir::quant_peft {

/// Attach this to `Op` to make `create` its generator.
template <typename Op, Generated (*create)(const GeneratorContext &, Op)>
struct CpuKernelModel
    : CpuKernelOpInterface::ExternalModel<CpuKernelModel<Op, create>, Op> {
  Generated createGenerator(Operation *op,
                            const GeneratorContext &context) const {
    return create(context, cast<Op>(op));
  }
};

Generated generateAttention(const GeneratorContext &, exec::AttentionOp op);
Generated generateGroups(const GeneratorContext &, exec::MapGroupsOp op);
Generated generateHistogram(const GeneratorContext &, exec::HistogramOp op);
Generated generateKeyGradient(const GeneratorContext &, exec::KeyGradientOp op);
Generated generateMatmul(const GeneratorContext &, exec::MatmulOp op);
Generated generateQueryGradient(const GeneratorContext &,
                                exec::QueryGradientOp op);
Generated generateRecurrence(const GeneratorContext &, exec::RecurrenceOp op);
Generated generateScatter(const GeneratorContext &, exec::ScatterOp op);
Generated generateSort(const GeneratorContext &, exec::SortOp op);
Generated generateTileRows(const GeneratorContext &, exec::TileRowsOp op);
/// For a loop of insertions, which one thread runs as it is written.
Generated generateUpdates(const GeneratorContext &, scf::ForOp loop);
/// For an elementwise kernel with row values.
Generated generateRows(const GeneratorContext &);
/// For a contraction that tiles of registers suit. Null for any other kernel.
Generated generateProduct(const GeneratorContext &);
/// For any other kernel.
Generated generateLoops(const GeneratorContext &);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_CONVERSION_EXECTOLLVM_KERNELGENERATOR_H
