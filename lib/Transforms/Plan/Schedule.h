//===- Schedule.h - What a plan does, and in which buffers ------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_TRANSFORMS_PLAN_SCHEDULE_H
#define QUANT_PEFT_LIB_TRANSFORMS_PLAN_SCHEDULE_H

#include "quant-peft/Analysis/Extents.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

#include <deque>

namespace mlir::quant_peft {

struct Buffer {
  Term size;
  /// The steps during which it holds something that is needed.
  int64_t first = 0, last = 0;
  bool isWritable = true;
  /// Where it lives: in the caller's input or result, in a global, in another
  /// buffer, or else at an offset into the arena.
  std::optional<unsigned> binding = {};
  FlatSymbolRefAttr global = {};
  Buffer *host = nullptr;
  Term offset = {};

  bool isInArena() const { return !binding && !global && !host; }
  Buffer *getPlace() { return host ? host->getPlace() : this; }
};

struct Action {
  /// A call of a kernel, a loop or a branch. Null for a copy.
  Operation *op;
  /// A copy has one, and so has what decides by a condition.
  SmallVector<Buffer *> inputs;
  Buffer *output = nullptr;
  SmallVector<Value> extents = {};
  std::vector<std::vector<Action>> regions = {};
};

/// Gives each tensor of a function a buffer, and finds the copies that this
/// takes. Steps are numbered in the order of the text.
class Schedule {
public:
  /// `builder` makes the ops for sizes.
  Schedule(func::FuncOp function, SymbolTable &symbols, ScalarBuilder &builder)
      : function(function), symbols(symbols), b(builder), extents(builder) {}

  LogicalResult build();

  /// In the order of their first steps.
  std::deque<Buffer> buffers;
  std::vector<Action> actions;

private:
  void findLastUses(ArrayRef<Operation *> ops);
  LogicalResult bindArguments();
  void planBlock(Block &block);
  Buffer *chooseOutput(func::CallOp call, ArrayRef<Buffer *> inputs);
  void planCall(func::CallOp call);
  void planControl(Operation *op);
  void planYield(Operation *yield, ArrayRef<Buffer *> state, int64_t start);
  void planResults();
  /// As if all `(source, target)` pairs were copied at one time.
  void copyTogether(MutableArrayRef<std::pair<Buffer *, Buffer *>> copies,
                    int64_t step);

  Buffer *createBuffer(Value tensor, int64_t first);
  void place(Value tensor, Buffer *buffer);
  Buffer *getBuffer(Value tensor) const {
    return bufferOf.lookup(exec::getViewedTensor(tensor));
  }
  /// Whether `user` may overwrite `operand`, which is one of its `inputs`.
  bool isFree(Value operand, Operation *user, ArrayRef<Buffer *> inputs) const;
  void copy(Buffer *source, Buffer *target);

  func::FuncOp function;
  SymbolTable &symbols;
  ScalarBuilder &b;
  ExtentResolver extents;

  DenseMap<Operation *, int64_t> steps;
  /// For a call, the operands of the others in its launch.
  DenseMap<Operation *, SmallVector<Value>> readBeside;
  DenseMap<Value, int64_t> lastUse;
  DenseMap<Value, Buffer *> bufferOf;
  /// The donated argument's buffer for each result that has one.
  DenseMap<unsigned, Buffer *> donors;
  /// Where a tensor that is returned to a donor, or yielded, has to end up.
  DenseMap<Value, Buffer *> finalPlaces;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_TRANSFORMS_PLAN_SCHEDULE_H
