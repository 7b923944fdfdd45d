//===- BlockProduct.h - The sums of one work item ---------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_BLOCKPRODUCT_H
#define QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_BLOCKPRODUCT_H

#include "TileRecords.h"
#include "quant-peft/Conversion/ExecToLLVM/CpuEmitter.h"

namespace mlir::quant_peft {

/// Some rows times a run of panels. Both count within their batch.
struct MatmulBlock {
  /// The most that it has, and the panels that are multiplied side by side.
  int64_t maxRows = 1, maxPanels = 1, panelsPerStrip = 1;
  Term batch = {}, firstRow = {}, rowCount = {}, firstPanel = {},
       panelCount = {};
  /// With experts, an index for each row of the block with its place among all.
  Address places = {};
};

/// Multiplies a block of one matmul, and leaves the sums on the stack.
class BlockProduct {
public:
  using Terms = CpuBuilder::Terms;

  BlockProduct(CpuBuilder &builder, CpuEmitter &elements, exec::MatmulOp matmul,
               const MatmulRows &rows);

  exec::MatmulOp getOp() const { return matmul; }
  /// Expanding weights to floats pays once several tiles share them.
  Term shouldExpand();
  /// Whether it decodes weights once for all the rows of a block.
  bool isDecodedAhead() const { return decodesAhead; }

  void multiply(const MatmulBlock &given);
  /// The 16 floats of a panel and a row of the block.
  Address getSums(Term panel, Term row) const;

private:
  void forEachFullTile(function_ref<void(Term)> body);
  void forShortTile(function_ref<void(Term, int64_t)> body);
  void forEachTile(function_ref<void(Term, int64_t)> body);
  Term findInWindows(Term row, Term depth);
  TileRecords getTile(Term row, int64_t height);
  void prefetchShare(Term row, Address first, int64_t bytes);
  Address getBatch();
  void storeSums(ArrayRef<Term> sums, Address target);
  void multiplyDirectly();
  using Accumulate = function_ref<Terms(ArrayRef<Address>, Address,
                                        function_ref<Term(int64_t)>)>;
  void accumulateStretch(const TileRecords &tile, Address target, int64_t lanes,
                         Address decoded, Term blocks, int64_t blockBytes,
                         Accumulate accumulate);
  void multiplyDecoded(Term panel, Address weights);
  void multiplyRounded();
  void multiplyExpanded();

  CpuBuilder &b;
  CpuEmitter &elements;
  exec::MatmulOp matmul;
  exec::TilesAttr tiles;
  /// As they are multiplied, which is not always as they are stored.
  exec::PanelsAttr panels;
  MatmulRows rows;
  bool decodesAhead;

  MatmulBlock block;
  Address allSums;
  /// For windows, an index for each row with the offset at which it starts.
  Address starts;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_BLOCKPRODUCT_H
