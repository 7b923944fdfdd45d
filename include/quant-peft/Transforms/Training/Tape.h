//===- Tape.h - Reverse-mode differentiation --------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// A tape holds the ops that depend on the parameters. Unwinding it builds, for
// each op from the last, what its results' cotangents add to its operands'.
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_TRANSFORMS_TRAINING_TAPE_H
#define QUANT_PEFT_TRANSFORMS_TRAINING_TAPE_H

#include "quant-peft/Codegen/Builders/TensorBuilder.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/IR/IRMapping.h"

namespace mlir::quant_peft {

class Tape {
public:
  /// New ops go where `builder` stands.
  Tape(TensorBuilder &builder, ArrayRef<Value> parameters);

  /// Rewrites the ops of `function` that have no rule of their own, but a
  /// simpler form.
  static void prepare(func::FuncOp function);

  /// Takes note of the ops from `first` up to the builder's place.
  void record(Block::iterator first);
  /// From now on, keeps only the activations through which all others flow.
  void recomputeBetweenCheckpoints();
  /// Propagates cotangents through the recorded ops.
  LogicalResult unwind();

  bool isActive(Value value) const { return active.contains(value); }
  /// Whether a scalar op takes the mean of its two slopes at a tie.
  bool takesMeanSlope(Operation *op) const { return kinks.contains(op); }
  /// Does nothing unless `value` is active, and then calls `cotangent`.
  void add(Value value, function_ref<Value()> cotangent);
  /// Null if nothing has been added.
  Value findCotangent(Value value) const { return cotangents.lookup(value); }
  /// The same, or zeros.
  Value getCotangent(Value value);
  /// A value of the forward pass, for a rule to read.
  Value recall(Value value);
  Value zerosLike(Value value);

  TensorBuilder &b;

private:
  SmallVector<Operation *> ops;
  DenseSet<Value> active, parameterOnly;
  DenseMap<Value, Value> cotangents;
  DenseSet<Value> checkpoints, forgotten;
  DenseSet<Operation *> kinks;
  IRMapping recomputed;
};

} // namespace mlir::quant_peft

#include "quant-peft/Transforms/Training/Differentiable.h.inc"

namespace mlir::quant_peft {

/// Attach this to an `Op` with one result to make `rule` its gradient rule. The
/// rule gets the result's cotangent.
template <typename Op, LogicalResult (*rule)(Tape &, Op, Value)>
struct GradientModel
    : DifferentiableOpInterface::FallbackModel<GradientModel<Op, rule>> {
  LogicalResult differentiate(Operation *op, Tape &tape) const {
    return rule(tape, cast<Op>(op), tape.findCotangent(op->getResult(0)));
  }
};

/// Attaches the rules of our ops and of upstream's, as each pass that takes
/// gradients does by itself.
void registerGradientModels(DialectRegistry &registry);

/// Reports a module whose marks for gradients have been dropped.
LogicalResult checkHasGradientMarks(ModuleOp module);

/// Sums `terms` over all but the axes `kept`.
Value sumOverOthers(TensorBuilder &b, Value terms, ArrayRef<int64_t> kept);

inline bool isLoss(Value result) {
  auto type = dyn_cast<RankedTensorType>(result.getType());
  return type && type.getRank() == 0 && type.getElementType().isFloat();
}

/// The rules. Each reports an op that has none.
LogicalResult differentiate(Tape &tape, Operation *op);
LogicalResult differentiateLinalg(Tape &tape, linalg::LinalgOp op);
/// What `cotangent` adds to that of an operand of a scalar op, from the values
/// that `get` gives for the op's operands and result. Null if that is zero.
FailureOr<Value> differentiateScalar(const Tape &tape, OpOperand &operand,
                                     Term cotangent,
                                     function_ref<Term(Value)> get);
InFlightDiagnostic reportNoRule(Operation *op);

/// Adds the cotangents of both operands of a contraction. `kernel` gives the
/// floats that `source` stands for.
void differentiateContraction(Tape &tape, const Contraction &contraction,
                              Value cotangent, Value input, Value source,
                              function_ref<Value()> kernel);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_TRANSFORMS_TRAINING_TAPE_H
