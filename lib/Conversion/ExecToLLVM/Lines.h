//===- Lines.h - Matrices with a lane for each row --------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_LINES_H
#define QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_LINES_H

#include "quant-peft/Conversion/ExecToLLVM/CpuBuilder.h"

namespace mlir::quant_peft {

/// Arithmetic on the stack for a block of a few registers of rows. A *line* has
/// one float for each of those rows.
class Lines {
public:
  using Terms = CpuBuilder::Terms;
  /// The lines whose sums are in registers at once.
  static constexpr int64_t group = 4;

  /// For blocks that suit so many `rows` in all.
  Lines(CpuBuilder &builder, int64_t rows);

  /// An ordinary matrix, whose numbers multiply whole lines.
  struct Matrix {
    Address first;
    int64_t columns = 0, pitch = 0;
    Address locate(Term row, Term::Operand column) const {
      return first + (row * pitch + column) * 4;
    }
  };

  /// Rounds up to whole registers.
  int64_t pad(int64_t count) const {
    return llvm::divideCeilSigned(count, registerLanes) * registerLanes;
  }
  Matrix allocateMatrix(int64_t rows, int64_t columns) {
    return {b.allocateOnStack(rows * pad(columns) * 4), columns, pad(columns)};
  }
  Address allocate(int64_t count) {
    return b.allocateOnStack(count * lanes * 4);
  }
  Address allocateZeros(int64_t count);
  Address get(Address lines, Term::Operand number) {
    return lines + b.asIndex(number) * (lanes * 4);
  }
  /// Passes the offset in bytes of each register within a line.
  void forEachRegister(function_ref<void(Term)> body);

  /// A line for each of `count` columns. `read` gives a register of a row, from
  /// some first column on.
  Address transposeRows(int64_t count, function_ref<Term(Term, int64_t)> read);
  /// The reverse. `adjust` first gets each register of a line, with its offset.
  void readRows(Address lines, int64_t count,
                function_ref<Term(Term, Term)> adjust,
                function_ref<void(Term, int64_t, Term)> take);

  /// Sets a line at `target` to each row of `matrix` times `lines`, for so many
  /// `groups` of rows.
  void multiplyRows(Address target, const Matrix &matrix, Term groups,
                    Address lines);
  /// Adds to a line at `target` each column of those rows times `lines`. First,
  /// any `decays` multiply what is there.
  void addColumns(Address target, const Matrix &matrix, Term groups,
                  Address lines, Address decays = {});

  /// The rows of a block.
  int64_t lanes;

private:
  Terms transpose(Terms square);
  Term loadRegister(Address first, int64_t number) {
    return b.load(f32, registerLanes, first + number * registerLanes * 4);
  }
  void accumulate(Address target, Terms totals, Address lines, Term steps,
                  int64_t unrolled,
                  function_ref<Address(Term, int64_t)> locateFactor);

  CpuBuilder &b;
  Type f32;
  /// A line is `width` registers.
  int64_t registerLanes, width;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_LINES_H
