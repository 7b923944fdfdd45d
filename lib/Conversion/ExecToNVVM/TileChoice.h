//===- TileChoice.h - Which tile a matmul gets ------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_CONVERSION_EXECTONVVM_TILECHOICE_H
#define QUANT_PEFT_LIB_CONVERSION_EXECTONVVM_TILECHOICE_H

#include "MatmulShape.h"

namespace mlir::quant_peft {

/// Takes the tile from the chip's table, or else the one that a model of the
/// chip finds fastest. Either is then cut down to what a processor holds.
class TileChooser {
public:
  explicit TileChooser(const CudaChip &chip) : chip(chip) {}

  /// For the `kernels` of one launch, with at most `maxRows` in a batch, or
  /// with any number.
  Tiling choose(ArrayRef<func::FuncOp> kernels, std::optional<int64_t> maxRows);
  /// The most rows that are worth a direct kernel when their number is dynamic.
  int64_t countDirectRows(ArrayRef<func::FuncOp> kernels) const;

private:
  const CudaChip &chip;
  std::map<std::pair<SmallVector<Operation *>, std::optional<int64_t>>, Tiling>
      chosen;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_CONVERSION_EXECTONVVM_TILECHOICE_H
