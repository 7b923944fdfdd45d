//===- KernelGenerator.h - The code of one kernel ---------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_KERNELGENERATOR_H
#define QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_KERNELGENERATOR_H

#include "ElementEmitter.h"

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
std::unique_ptr<KernelGenerator> createMatmulGenerator(KernelBuilder &builder,
                                                       ElementEmitter &elements,
                                                       exec::MatmulOp matmul,
                                                       Value result);

std::unique_ptr<KernelGenerator>
createTileRowsGenerator(KernelBuilder &builder, ElementEmitter &elements,
                        exec::TileRowsOp op, Address output);

/// For any other kernel.
std::unique_ptr<KernelGenerator> createLoopGenerator(KernelBuilder &builder,
                                                     ElementEmitter &elements,
                                                     Value result);

/// The rows of a packed left operand, which are all of its axes but the last.
class TiledRows {
public:
  TiledRows(ElementEmitter &elements, Value packed, exec::TilesAttr tiles)
      : elements(elements), extents(elements.getExtents(packed)) {
    total = extents.pop_back_val().like(1);
    for (const Term &extent : extents)
      total = total * extent;
    perBatch = total / tiles.getBatches();
  }

  /// The position of a row, counted over all batches.
  Position locate(Term row) const {
    return elements.indices.delinearize(elements.indices.uniform(row), extents)
        .value_or(Position());
  }

  Term total, perBatch;

private:
  ElementEmitter &elements;
  SmallVector<Term> extents;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_CONVERSION_EXECTOLLVM_KERNELGENERATOR_H
