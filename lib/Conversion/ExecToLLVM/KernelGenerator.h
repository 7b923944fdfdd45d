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

std::unique_ptr<KernelGenerator>
createScatterGenerator(KernelBuilder &builder, ElementEmitter &elements,
                       exec::ScatterOp op, Address output);

std::unique_ptr<KernelGenerator>
createHistogramGenerator(KernelBuilder &builder, ElementEmitter &elements,
                         exec::HistogramOp op, Address output);

/// For a kernel whose `result` comes from `op` by elementwise ops.
std::unique_ptr<KernelGenerator> createGroupGenerator(KernelBuilder &builder,
                                                      ElementEmitter &elements,
                                                      exec::MapGroupsOp op,
                                                      Value result);

/// For a loop of insertions, which one thread runs as it is written.
std::unique_ptr<KernelGenerator> createSerialGenerator(KernelBuilder &builder,
                                                       ElementEmitter &elements,
                                                       scf::ForOp loop);

/// For any other kernel.
std::unique_ptr<KernelGenerator> createLoopGenerator(KernelBuilder &builder,
                                                     ElementEmitter &elements,
                                                     Value result);

/// The position of a work item in a grid of `extents`.
inline Position locateItem(IndexAlgebra &indices, Term item,
                           ArrayRef<Term> extents) {
  Position position = *indices.delinearize(indices.uniform(item), extents);
  // Plain symbols keep the later index expressions small.
  for (LaneIndex &index : position)
    index = indices.uniform(indices.getBase(index));
  return position;
}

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
