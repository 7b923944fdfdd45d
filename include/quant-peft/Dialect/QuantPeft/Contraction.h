//===- Contraction.h - The axes of an einsum --------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_DIALECT_QUANTPEFT_CONTRACTION_H
#define QUANT_PEFT_DIALECT_QUANTPEFT_CONTRACTION_H

#include "mlir/IR/AffineMap.h"
#include "mlir/IR/Diagnostics.h"

namespace mlir::quant_peft {

/// An einsum of two operands, as one label per axis. Labels count from 0, and
/// each occurs once in at least two of the three terms, or in the kernel alone.
struct Contraction {
  using Labels = SmallVector<unsigned>;
  Labels input, kernel, output;

  static constexpr StringLiteral denseEquation = "...i,io->...o";
  /// The letters of the alphabet, in both cases.
  static constexpr unsigned maxLabels = 52;

  static FailureOr<Contraction> parse(std::optional<Location> location,
                                      StringRef equation, int64_t inputRank,
                                      int64_t kernelRank);
  std::string getEquation() const;

  unsigned getNumLabels() const;
  bool isDense() const;

  /// The kernel's axes, ascending, that are shared with input and output, with
  /// the output alone, and not with the output.
  SmallVector<int64_t> getBatchAxes() const;
  SmallVector<int64_t> getFeatureAxes() const;
  SmallVector<int64_t> getContractedAxes() const;
  /// The contracted axes that the input lacks too.
  SmallVector<int64_t> getUnpairedAxes() const;

  /// The labels of the kernel's `axes`.
  Labels getKernelLabels(ArrayRef<int64_t> axes) const;
  /// The output's labels that the kernel lacks, and those that it has.
  Labels getRowLabels() const;
  Labels getBiasLabels() const;

  /// Where each of `labels` stands in `term`.
  static SmallVector<int64_t> findAxes(ArrayRef<unsigned> labels,
                                       ArrayRef<unsigned> term);
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_DIALECT_QUANTPEFT_CONTRACTION_H
