//===- WorkEstimate.cpp - What a kernel has to do -------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "WorkEstimate.h"

#include "quant-peft/Dialect/Exec/Exec.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;
using namespace mlir::quant_peft;

namespace {
/// Walks backwards, passing on how many elements of each tensor are needed.
class Demand {
public:
  explicit Demand(Block &kernel);
  int64_t getBytes(Value tensor) const {
    return counts.lookup(tensor) *
           exec::getElementBytes(getElementTypeOrSelf(tensor));
  }

  /// The part of the result that is written.
  Value written;

private:
  void add(Value value, int64_t count) {
    if (auto type = dyn_cast<RankedTensorType>(value.getType()))
      counts[value] =
          std::min(counts.lookup(value) + count, type.getNumElements());
  }

  DenseMap<Value, int64_t> counts;
};
} // namespace

Demand::Demand(Block &kernel) : written(kernel.getTerminator()->getOperand(0)) {
  constexpr int64_t all = INT64_MAX / 2;
  if (auto update = written.getDefiningOp<tensor::InsertSliceOp>()) {
    written = update.getSource();
  } else if (auto scatter = written.getDefiningOp<exec::ScatterOp>()) {
    written = scatter.getUpdates();
    add(scatter.getIndices(), all);
  }
  add(written, all);
  for (Operation &op : llvm::reverse(kernel.without_terminator())) {
    int64_t count = op.getNumResults() ? counts.lookup(op.getResult(0)) : 0;
    auto structured = dyn_cast<linalg::LinalgOp>(op);
    if (count && (isa<exec::MatmulOp, exec::TileRowsOp>(op) ||
                  (structured && structured.getNumReductionLoops())))
      count = all;
    for (Value operand : op.getOperands().take_front(
             isa<exec::AttentionOp>(op) ? 1 : op.getNumOperands()))
      add(operand, count);
    op.walk([&](tensor::ExtractOp gather) { add(gather.getTensor(), count); });
  }
}

static StringRef findKind(func::FuncOp kernel) {
  StringRef kind = "elementwise";
  for (Operation &op : kernel.getOps()) {
    if (auto structured = dyn_cast<linalg::LinalgOp>(op);
        structured && structured.getNumReductionLoops())
      kind = "reduction";
    if (!isa<exec::UnpackOp>(op) &&
        llvm::is_contained({"exec", "tiled", "scf"},
                           op.getName().getDialectNamespace()))
      kind = op.getName().stripDialect();
  }
  return kind;
}

qpf::Manifest::Work quant_peft::estimateWork(func::FuncOp kernel,
                                             const CpuTarget &target) {
  qpf::Manifest::Work work{findKind(kernel).str()};
  auto isDynamic = [](Type type) {
    return isa<ShapedType>(type) && !cast<ShapedType>(type).hasStaticShape();
  };
  if (llvm::any_of(kernel.getArgumentTypes(), isDynamic) ||
      llvm::any_of(kernel.getOps(), [&](Operation &op) {
        return llvm::any_of(op.getResultTypes(), isDynamic);
      }))
    return work;

  Demand demand(kernel.front());
  work.bytes = demand.getBytes(demand.written);
  for (Value argument : kernel.getArguments())
    work.bytes += demand.getBytes(argument);
  for (auto matmul : kernel.getOps<exec::MatmulOp>()) {
    work.products = matmul.getType().getNumElements() *
                    matmul.getRightOperand().getDepth().getSize();
    work.cycles = work.products /
                  target.getProductsPerCycle(
                      matmul.getTiles() && matmul.getTilesAttr().isQuantized());
  }
  return work;
}
