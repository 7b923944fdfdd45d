//===- RowGenerator.cpp - Kernels with row values -------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// A work item is a row of the result: first its row values, then its elements.
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Conversion/ExecToLLVM/KernelGenerator.h"

using namespace mlir;
using namespace mlir::quant_peft;

namespace {
class RowGenerator : public KernelGenerator {
public:
  explicit RowGenerator(const GeneratorContext &context)
      : b(context.b), elements(context.elements), result(context.result),
        rows(b, elements, result, /*batches=*/1),
        length(getTensorType(result).getShape().back()) {}

  Term countItems() override { return rows.total; }
  int64_t getGrain() override {
    constexpr int64_t costPerValue = 8;
    return std::max<int64_t>(1, b.chip.getTuning().minTaskCost / costPerValue /
                                    length);
  }
  void emitItem(Term row) override {
    elements.bindRowValues(row);
    Position position = rows.locate(row);
    position.emplace_back();
    elements.forEachVector(elements.indices.constant(0), b.index(length),
                           elements.getWidths(b.chip.getTuning().registerLanes),
                           [&](const LaneIndex &index, Term) {
                             position.back() = index;
                             elements.store(elements.emit(result, position),
                                            position);
                           });
  }

private:
  CpuBuilder &b;
  CpuEmitter &elements;
  Value result;
  MatmulRows rows;
  int64_t length;
};
} // namespace

Generated quant_peft::generateRows(const GeneratorContext &context) {
  return std::make_unique<RowGenerator>(context);
}
