//===- TileRowsGenerator.cpp - Packs activations --------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// A work item is a row. Whatever produces the activations is fused in. If that
// transposes them, an item is the rows that share the input's cache lines.
//
//===----------------------------------------------------------------------===//

#include "TileWriter.h"
#include "quant-peft/Conversion/ExecToLLVM/KernelGenerator.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"

using namespace mlir;
using namespace mlir::quant_peft;
using exec::DepthAttr;
using exec::TilesAttr;

/// Whether an op of the kernel reads across an operand as it writes along its
/// result.
static bool hasTranspose(Block &kernel) {
  return llvm::any_of(
      kernel.getOps<linalg::LinalgOp>(), [](linalg::LinalgOp op) {
        ArrayRef<AffineExpr> written =
            op.getIndexingMapsArray().back().getResults();
        return !written.empty() &&
               llvm::any_of(op.getIndexingMapsArray(), [&](AffineMap map) {
                 return map.getNumResults() > 1 &&
                        llvm::is_contained(map.getResults().drop_back(),
                                           written.back());
               });
      });
}

namespace {
class TileRowsGenerator : public KernelGenerator {
public:
  TileRowsGenerator(CpuBuilder &builder, CpuEmitter &elements,
                    exec::TileRowsOp op, Address output)
      : b(builder), elements(elements), input(op.getInput()),
        tiles(op.getTiles()), writer(b, elements, op, output),
        rows(writer.rows), rowsPerItem(elements.getRowValues().empty() &&
                                               hasTranspose(*op->getBlock())
                                           ? 16
                                           : 1) {}

  Term countItems() override { return rows.total.divideCeil(rowsPerItem); }
  int64_t getGrain() override {
    constexpr int64_t costPerValue = 8;
    return std::max<int64_t>(1, b.chip.getTuning().minTaskCost / costPerValue /
                                    rowsPerItem / tiles.getDepth().getSize());
  }
  void emitItem(Term item) override;

private:
  CpuBuilder &b;
  CpuEmitter &elements;
  Value input;
  TilesAttr tiles;
  TileWriter writer;
  const MatmulRows &rows;
  int64_t rowsPerItem;
};
} // namespace

void TileRowsGenerator::emitItem(Term item) {
  IndexAlgebra &indices = elements.indices;
  Term firstRow = item * rowsPerItem,
       rowCount = rowsPerItem == 1 ? b.index(1)
                                   : (rows.total - firstRow).min(rowsPerItem);
  elements.bindRowValues(firstRow);
  DepthAttr depth = tiles.getDepth().mergeGroups();
  int64_t perRecord = tiles.getSlotsPerRecord();
  auto emitGroup = [&](Term group, int64_t size) {
    auto emitRecord = [&](Term record, int64_t count) {
      LaneIndex first = indices.uniform(group) * depth.getGroup() +
                        indices.uniform(record) * perRecord;
      b.forEach(0, rowCount, [&](Term offset) {
        Term row = firstRow + offset;
        Position position = rows.locate(row);
        writer.write(row,
                     group * (depth.getSlotsPerGroup() / perRecord) + record,
                     count, [&](int64_t slot) {
                       return elements.emitFlat(
                           input, position,
                           indices.consecutive(first + indices.constant(slot)));
                     });
      });
    };
    b.forEach(0, size / perRecord,
              [&](Term record) { emitRecord(record, perRecord); });
    if (size % perRecord)
      emitRecord(b.index(size / perRecord), size % perRecord);
  };
  int64_t fullGroups = depth.getSize() / depth.getGroup();
  b.forEach(0, fullGroups,
            [&](Term group) { emitGroup(group, depth.getGroup()); });
  emitGroup(b.index(fullGroups), depth.getSize() % depth.getGroup());
}

Generated quant_peft::generateTileRows(const GeneratorContext &context,
                                       exec::TileRowsOp op) {
  return std::make_unique<TileRowsGenerator>(context.b, context.elements, op,
                                             context.output);
}
