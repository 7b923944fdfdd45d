//===- Recurrence.cpp - Recurrences from tensor ops -----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Codegen/Builders/Recurrence.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

using namespace mlir;
using namespace mlir::quant_peft;

void quant_peft::requireRecurrenceExtents(TensorBuilder &b, RecurrenceOp op) {
  TensorBuilder::Shape query = b.getShape(op.getQuery());
  for (OpOperand &operand : op->getOpOperands().drop_front())
    for (int64_t axis : llvm::seq(&operand == &op.getStateMutable() ? 1 : 2))
      b.require(
          op,
          b.term(b.getShape(operand.get())[axis]).equals(b.term(query[axis])),
          "the same sequences and tokens in all operands");
}

SmallVector<Value> quant_peft::decomposeRecurrence(TensorBuilder &b,
                                                   RecurrenceOp op) {
  requireRecurrenceExtents(b, op);
  Type f32 = b.getF32Type();
  TensorBuilder::Shape whole = b.getShape(op.getValue()),
                       matrices = b.getShape(op.getState());
  auto loop = scf::ForOp::create(
      b, b.index(0), b.term(whole[1]), b.index(1),
      ValueRange{b.fill(whole, b.constant(f32, 0)), op.getState()});
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPointToStart(loop.getBody());
  Term token = b.term(loop.getInductionVar());
  auto take = [&](Value tensor) {
    TensorBuilder::Shape shape = b.getShape(tensor);
    shape.erase(shape.begin() + 1);
    return b.reshape(b.slice(tensor, 1, token, b.getIndexAttr(1)), shape);
  };
  auto read = [&](Value vector, Value state) {
    return b.contract({{0, 1, 2}, {0, 1, 2, 3}, {0, 1, 3}}, vector, state, f32);
  };

  Value key = take(op.getKey()), written = take(op.getValue());
  Value state = b.generate(
      matrices,
      {b.whole(loop.getRegionIterArg(1)),
       b.broadcasting(take(op.getLogDecay()))},
      [](ArrayRef<Term> x) { return x[0] * x[1].apply<math::ExpOp>(); });
  if (op.getErasure())
    written = b.generate(b.getShape(written),
                         {b.whole(written), b.whole(take(op.getErasure())),
                          b.whole(read(key, state))},
                         [](ArrayRef<Term> x) { return x[0] - x[1] * x[2]; });
  state = b.generate(
      matrices, {b.whole(state), b.whole(key), b.along(written, {0, 1, 3})},
      [](ArrayRef<Term> x) { return x[0] + x[1] * x[2]; });

  TensorBuilder::Shape sizes = whole, offsets(4, b.getIndexAttr(0)),
                       ones(4, b.getIndexAttr(1));
  sizes[1] = ones[1];
  offsets[1] = Value(token);
  Value mixed = tensor::InsertSliceOp::create(
      b, b.reshape(read(take(op.getQuery()), state), sizes),
      loop.getRegionIterArg(0), offsets, sizes, ones);
  scf::YieldOp::create(b, ValueRange{mixed, state});
  return loop.getResults();
}
