//===- GridGenerator.h - Kernels as grids of threads ------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_CONVERSION_EXECTONVVM_GRIDGENERATOR_H
#define QUANT_PEFT_CONVERSION_EXECTONVVM_GRIDGENERATOR_H

#include "quant-peft/Conversion/ExecToNVVM/CudaEmitter.h"

namespace mlir::quant_peft {

class TileChooser;

/// A `format::DeviceTensor`, from which bulk copies take boxes.
struct MappedTensor {
  Address data;
  std::array<Term, 3> extents;
  std::array<int64_t, 3> box;
};

/// One launch. A kernel may take several, which run in order.
struct Grid {
  /// Says in the kernel's symbol what it does.
  std::string name;
  /// May be 0.
  Term blocks;
  int64_t threads;
  /// Emits the code of one thread.
  std::function<void()> emit;
  int64_t sharedBytes = 0;
  /// May be null.
  Term workspaceBytes = {};

  /// What it takes beyond `sharedBytes` in this launch, or null.
  Term moreSharedBytes = {};
  /// If not 0, so many blocks are meant to share a processor, which limits
  /// their registers.
  int64_t blocksPerProcessor = 0;
  /// Whether it lasts as long as its chain of loads, however many blocks fit.
  bool waitsForLoads = false;
  /// If set, it runs in place of the launch's prologue whenever it has blocks.
  bool computesRows = false;

  /// With bulk copies: neighbouring blocks that run together, and see each
  /// other's shared memory.
  int64_t clusterSize = 1;
  std::optional<MappedTensor> mapped = {};
  /// Comes first. The launch before may still be at work, so it may read only
  /// constants. A grid that has one admits the next launch itself.
  std::function<void()> start = {};
  /// Follows `start` in place of `emit` if an earlier check has failed.
  std::function<void()> cancel = {};

  void onlyIf(Term condition) { blocks = condition.select(blocks, 0); }
};
using Grids = SmallVector<Grid, 1>;

/// The functions below are called once on the host, which takes the sizes, and
/// once in each launch's own code. So only a grid's callbacks may use a GPU.
struct GridContext {
  CudaBuilder &b;
  CudaEmitter &elements;
  /// What the kernel returns, and where that goes.
  Value result;
  Address output;
  TileChooser *tiles = nullptr;
  /// The kernels of this launch that multiply the same rows, this one included.
  ArrayRef<func::FuncOp> siblings = {};
  /// The kernel that gives those rows, if a matmul may compute them itself.
  const GridContext *prologue = nullptr;
};

} // namespace mlir::quant_peft

#include "quant-peft/Conversion/ExecToNVVM/CudaKernel.h.inc"

namespace mlir::quant_peft {

/// Attach this to `Op` to make `plan` its generator.
template <typename Op, Grids (*plan)(GridContext, Op)>
struct CudaKernelModel
    : CudaKernelOpInterface::ExternalModel<CudaKernelModel<Op, plan>, Op> {
  Grids planGrids(Operation *op, const GridContext &context) const {
    return plan(context, cast<Op>(op));
  }
};

/// Each of these takes the op that shapes the kernel. Those that may have an
/// epilogue take one from which `result` comes by elementwise ops.
Grids planMatmul(GridContext context, exec::MatmulOp op);
Grids planAttention(GridContext context, exec::AttentionOp op);
Grids planQueryGradient(GridContext context, exec::QueryGradientOp op);
Grids planKeyGradient(GridContext context, exec::KeyGradientOp op);
Grids planRecurrence(GridContext context, exec::RecurrenceOp op);
Grids planGroups(GridContext context, exec::MapGroupsOp op);
Grids planScatter(GridContext context, exec::ScatterOp op);
Grids planHistogram(GridContext context, exec::HistogramOp op);
/// For `exec.slab_rows`, and for an elementwise kernel with row values.
Grids planRows(GridContext context);
inline Grids planSlabRows(GridContext context, exec::SlabRowsOp) {
  return planRows(context);
}
/// These two return nothing if `op` does not suit them.
Grids planContraction(GridContext context, linalg::LinalgOp op);
Grids planReduction(GridContext context, linalg::LinalgOp op);
/// For any kernel: a thread computes a vector of the result.
Grids planElements(GridContext context);

/// A grid in which a thread runs `body` for each number below `count`.
Grid mapNumbers(GridContext context, StringRef name, Term count,
                const std::function<void(Term)> &body);
/// A grid in which `body` runs once for each position in `extents`, with as
/// many lanes on the last axis that is longer than 1 as suit `tensor`.
Grid mapPositions(GridContext context, StringRef name, Value tensor,
                  SmallVector<Term> extents,
                  std::function<void(Position)> body);

/// Whether `tensor` is an argument for which every launch passes weights.
bool isConstantArgument(Value tensor);

/// The last axis that is longer than 1, or else 0.
inline int64_t findLastLongAxis(ArrayRef<Term> extents) {
  int64_t last = std::max<int64_t>(std::ssize(extents) - 1, 0);
  while (last > 0 && extents[last].getConstant() == 1)
    --last;
  return last;
}

/// A stand-in for an extent when sizes are chosen.
inline int64_t estimate(Term extent) {
  return std::max<int64_t>(extent.getConstant().value_or(typicalExtent), 1);
}

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_CONVERSION_EXECTONVVM_GRIDGENERATOR_H
