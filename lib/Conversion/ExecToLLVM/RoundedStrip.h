//===- RoundedStrip.h - Transposed weights as bytes -------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_ROUNDEDSTRIP_H
#define QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_ROUNDEDSTRIP_H

#include "BlockDot.h"
#include "PanelReader.h"

namespace mlir::quant_peft {

/// A layer's scales differ along its columns, so a sum over those cannot use
/// its codes as they are. This rounds a strip of the transposed weights again,
/// a block of 32 columns at a time, to bytes on the stack.
class RoundedStrip {
public:
  using Terms = CpuBuilder::Terms;
  RoundedStrip(CpuBuilder &builder, exec::MatmulOp matmul, int64_t numPanels);

  /// A block is its steps, and then its levels.
  int64_t getBlockBytes() const { return lanes * (4 + exec::DepthAttr::block); }
  /// For the transposed panels from `firstPanel` on, in the packed `batch`.
  void roundBlock(Address batch, Term firstPanel, Term block, Address target);
  /// The products of one record of each row, plus what `loadTotal` gives.
  Terms accumulate(ArrayRef<Address> records, Address block,
                   function_ref<Term(int64_t)> loadTotal);

private:
  /// Two products of 7 by 8 bits fit the 16 in which AVX2 adds them.
  static constexpr int64_t largestLevel = 63;

  CpuBuilder &b;
  exec::TilesAttr tiles;
  exec::PanelsAttr stored;
  PanelReader reader;
  int64_t lanes;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_ROUNDEDSTRIP_H
