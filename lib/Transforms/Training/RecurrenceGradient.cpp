//===- RecurrenceGradient.cpp - The rule for a recurrence -----------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// The gradient G of the state obeys a recurrence too, from the last token to
// the first. With u for what a token writes, and S' for its state before that:
//
//   G += outer(query, dy)     du = key · G     G -= erasure * outer(key, du)
//   dquery = S · dy           dkey = G · u - erasure * (S' · du)
//
// So each gradient is another recurrence, on the states or on their transposes,
// and no state is ever stored.
//
//===----------------------------------------------------------------------===//

#include "RecurrenceGradient.h"

#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;
using namespace mlir::quant_peft;

namespace {
/// Operands of a recurrence. Null stands for zeros.
struct Steps {
  Value query, key, value, logDecay, erasure = {};
};

class Backward {
public:
  Backward(Tape &tape, RecurrenceOp op);
  void addCotangents();

private:
  Value rearrange(Value tensor, int64_t factor, int64_t more,
                  function_ref<Term(Term)> findSource);
  Value interleave(Value first, Value second);
  RecurrenceOp runForward(const Steps &steps, Value first);
  std::pair<Value, Value> runBackward(Steps steps, const Steps &after,
                                      Value first);
  Value recallErased();
  Value sumDecayTerms(Value terms);

  Value transposeLast(Value tensor) {
    auto order = llvm::to_vector(llvm::seq(getTensorType(tensor).getRank()));
    std::swap(order.back(), order.end()[-2]);
    return b.transpose(tensor, order);
  }
  /// `lhs + sign * rhs * factor`. `factor` has the first axes of the others.
  Value addProduct(Value lhs, double sign, Value rhs, Value factor) {
    return b.generate(
        b.getShape(rhs),
        {b.whole(lhs ? lhs : tape.zerosLike(rhs)), b.whole(rhs),
         b.whole(factor)},
        [&](ArrayRef<Term> x) { return x[0] + x[1] * x[2] * sign; });
  }
  Value dot(Value lhs, Value rhs) {
    return sumOverOthers(b, addProduct({}, 1, lhs, rhs), {0, 1, 2});
  }

  Tape &tape;
  TensorBuilder &b;
  RecurrenceOp op;
  Steps given;
  Value state;
  Term tokens;
};
} // namespace

Backward::Backward(Tape &tape, RecurrenceOp op)
    : tape(tape), b(tape.b), op(op),
      given{tape.recall(op.getQuery()), tape.recall(op.getKey()),
            tape.recall(op.getValue()), tape.recall(op.getLogDecay()),
            op.getErasure() ? tape.recall(op.getErasure()) : Value()},
      state(tape.recall(op.getState())),
      tokens(b.term(b.getShape(given.query)[1])) {}

/// Gives `tokens * factor + more` steps. One whose source is out of range is 0.
Value Backward::rearrange(Value tensor, int64_t factor, int64_t more,
                          function_ref<Term(Term)> findSource) {
  TensorBuilder::Shape shape = b.getShape(tensor);
  Term last = b.term(shape[1]) - 1;
  shape[1] = b.toExtent(tokens * factor + more,
                        !op.getQuery().getType().isDynamicDim(1));
  return b.generate(shape, {}, [&](ArrayRef<Term>) {
    SmallVector<Value> position = b.loopIndices(shape.size());
    Term source = findSource(b.loopIndex(1)), nearest = source.clamp(0, last);
    position[1] = nearest;
    return source.equals(nearest).select(b.extract(tensor, position), 0);
  });
}

/// Two steps for each token, from the last token to the first.
Value Backward::interleave(Value first, Value second) {
  auto spread = [&](Value tensor, int64_t turn) {
    return rearrange(tensor, 2, 0, [&](Term step) {
      return (step % 2).equals(turn).select(tokens - 1 - step / 2, -1);
    });
  };
  if (!first || !second)
    return spread(first ? first : second, first ? 0 : 1);
  return b.map({spread(first, 0), spread(second, 1)},
               [](ArrayRef<Term> x) { return x[0] + x[1]; });
}

RecurrenceOp Backward::runForward(const Steps &steps, Value first) {
  return RecurrenceOp::create(b, steps.value.getType(), first.getType(),
                              steps.query, steps.key, steps.value,
                              steps.logDecay, first, steps.erasure);
}

/// Each token reads and writes by `steps`, and then writes by `after` if that
/// has a key. Returns what was read, and the last state.
std::pair<Value, Value> Backward::runBackward(Steps steps, const Steps &after,
                                              Value first) {
  auto reverse = [&](Value tensor, int64_t stride = 1) {
    return rearrange(tensor, 1, 0,
                     [&](Term step) { return (tokens - 1 - step) * stride; });
  };
  // A token's decay comes after its steps.
  steps.logDecay =
      rearrange(steps.logDecay, 1, 0, [](Term step) { return step + 1; });
  for (Value Steps::*part : {&Steps::query, &Steps::key, &Steps::value,
                             &Steps::logDecay, &Steps::erasure})
    if (steps.*part || after.*part)
      steps.*part = after.key ? interleave(steps.*part, after.*part)
                              : reverse(steps.*part);
  RecurrenceOp run = runForward(steps, first);
  return {reverse(run.getMixed(), after.key ? 2 : 1), run.getLast()};
}

/// `key · S'`. Each key is the query of the token before, or of an empty step.
Value Backward::recallErased() {
  Value decayed = b.generate(
      b.getShape(given.key),
      {b.whole(given.key), b.broadcasting(b.mergeAxes(given.logDecay, 3))},
      [](ArrayRef<Term> x) { return x[0] * x[1].apply<math::ExpOp>(); });
  auto delay = [&](Value tensor) {
    return rearrange(tensor, 1, 1, [](Term step) { return step - 1; });
  };
  Steps steps{rearrange(decayed, 1, 1, [](Term step) { return step; }),
              delay(given.key), delay(given.value), delay(given.logDecay),
              delay(given.erasure)};
  return b.slice(runForward(steps, state).getMixed(), 1, b.index(0),
                 b.getShape(given.key)[1]);
}

/// The gradient of `log_decay` is the sum of `S' * G`. From a token to the one
/// before, that grows by `terms`, which are `[sequence, token, head, depth]`.
Value Backward::sumDecayTerms(Value terms) {
  Value last = dot(tape.recall(op.getLast()), tape.getCotangent(op.getLast()));
  if (getTensorType(given.logDecay).getDimSize(3) == 1) {
    terms = sumOverOthers(b, terms, {0, 1, 2});
    last = sumOverOthers(b, last, {0, 1});
  }
  terms = b.mergeAxes(terms, 2);
  TensorBuilder::Shape shape = b.getShape(terms);
  OpFoldResult one = b.getIndexAttr(1);
  Value ones =
      b.fill({shape[0], shape[1], one, one}, b.constant(b.getF32Type(), 1));
  Steps sums{ones, ones, b.reshape(terms, {shape[0], shape[1], one, shape[2]}),
             b.fill({shape[0], shape[1], one, one, one},
                    b.constant(b.getF32Type(), 0))};
  return b.reshape(
      runBackward(sums, {}, b.reshape(last, {shape[0], one, one, shape[2]}))
          .first,
      b.getShape(given.logDecay));
}

void Backward::addCotangents() {
  auto [query, key, written, logDecay, erasure] = given;
  Value dy = tape.getCotangent(op.getMixed()),
        dlast = tape.getCotangent(op.getLast()),
        erased = erasure ? recallErased() : Value(),
        across = transposeLast(logDecay);
  if (erasure)
    written = addProduct(written, -1, erased, erasure);
  auto readAcross = [&](Value vector) -> Value {
    return runForward({vector, written, key, across}, transposeLast(state))
        .getMixed();
  };

  auto [dwritten, dfirst] =
      runBackward({key, query, dy, logDecay},
                  {{}, erasure ? key : Value(), {}, {}, erasure}, dlast);
  Steps erasing;
  if (erasure)
    erasing = {{}, dwritten, addProduct({}, -1, key, erasure), {}};
  Value dquery = readAcross(dy),
        dkey = runBackward({written, dy, query, across}, erasing,
                           transposeLast(dlast))
                   .first,
        lost = dkey;
  if (erasure) {
    Value before =
        addProduct(readAcross(dwritten), -1, key, dot(written, dwritten));
    lost = addProduct(dkey, 1, before, erasure);
    dkey = addProduct(dkey, -1, before, erasure);
    tape.add(op.getErasure(), [&] {
      return b.map(dot(erased, dwritten),
                   [](ArrayRef<Term> x) { return -x[0]; });
    });
  }
  tape.add(op.getQuery(), [&] { return dquery; });
  tape.add(op.getKey(), [&] { return dkey; });
  tape.add(op.getValue(), [&] { return dwritten; });
  tape.add(op.getLogDecay(), [&] {
    return sumDecayTerms(
        addProduct(addProduct({}, 1, query, dquery), -1, key, lost));
  });
  tape.add(op.getState(), [&] {
    Value first = rearrange(logDecay, 0, 1, [](Term step) { return step; });
    TensorBuilder::Shape shape = b.getShape(first);
    shape.erase(shape.begin() + 1);
    return b.generate(
        b.getShape(state),
        {b.whole(dfirst), b.broadcasting(b.reshape(first, shape))},
        [](ArrayRef<Term> x) { return x[0] * x[1].apply<math::ExpOp>(); });
  });
}

LogicalResult quant_peft::differentiateRecurrence(Tape &tape, RecurrenceOp op,
                                                  Value) {
  if (op.getLogDecay().getType().getDimSize(4) != 1)
    return reportNoRule(op) << " whose decay varies along its features";
  Backward(tape, op).addCotangents();
  return success();
}
