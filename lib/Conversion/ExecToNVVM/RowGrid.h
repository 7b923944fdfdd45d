//===- RowGrid.h - Kernels that go row by row -------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_CONVERSION_EXECTONVVM_ROWGRID_H
#define QUANT_PEFT_LIB_CONVERSION_EXECTONVVM_ROWGRID_H

#include "quant-peft/Conversion/ExecToNVVM/GridGenerator.h"

namespace mlir::quant_peft {

/// Lets a team of threads compute a row of a kernel's result: first its row
/// values, and then its elements. The kernel is elementwise otherwise, and may
/// end in `exec.slab_rows`.
class RowTeam {
public:
  using Terms = KernelBuilder::Terms;
  /// The shared memory that a team of several warps needs.
  static constexpr int64_t sharedBytes = 2 * warpSize * 8;

  /// The `members` are a part of a warp, or else all threads of the block.
  RowTeam(const GridContext &context, int64_t members, Term member,
          Address slots);

  /// `partBytes` is the distance between the parts of an `f32`. A team that
  /// `isSpare` only takes part in its warp's shuffles.
  void emit(Term row, Address target, int64_t partBytes, Term isSpare = {});

private:
  /// A member's share of so many vectors.
  struct Share {
    /// Past the end, it has the last vector again.
    LaneIndex first;
    Term isReal;
  };
  using ShareBody = function_ref<Term(const Share &, Term state)>;

  int64_t chooseLanes(int64_t length, int64_t limit) const;
  Term forEachShare(int64_t length, int64_t lanes, Term state, ShareBody body);
  Term reduce(linalg::LinalgOp op, const Position &position);
  Term compute(Position row, const Share &share);
  void storeParts(Term values, Address target, int64_t partBytes);
  void storeBytes(Term values, Term slot, Address target);

  CudaBuilder &b;
  CudaEmitter &elements;
  Value result;
  /// Null unless the kernel ends in one.
  exec::SlabRowsOp layout;
  int64_t members;
  Term member;
  Address slots;
  int64_t numReductions = 0;
  /// By length and lanes. Equal indices let a second pass reuse the loads.
  std::map<std::pair<int64_t, int64_t>, SmallVector<Share>> shares;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_CONVERSION_EXECTONVVM_ROWGRID_H
