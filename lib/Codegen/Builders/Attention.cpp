//===- Attention.cpp - The plain lowering of attention --------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Codegen/Builders/Attention.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;
using namespace mlir::quant_peft;

void quant_peft::requireAttentionExtents(TensorBuilder &b,
                                         AttentionOpInterface op) {
  TensorBuilder::Shape scores = b.getShape(op.getQuery()),
                       keys = b.getShape(op.getKey());
  scores.back() = keys.end()[-2];
  auto requireEqual = [&](ArrayRef<OpFoldResult> lhs, Value rhs) {
    if (!rhs)
      return;
    for (auto [left, right] : llvm::zip(lhs, b.getShape(rhs)))
      b.require(op, b.term(left).equals(b.term(right)),
                "operands whose extents agree");
  };
  requireEqual(ArrayRef(keys).drop_back(2), op.getQuery());
  requireEqual(ArrayRef(keys).drop_back(), op.getValue());
  requireEqual(scores, op.getMask());
  requireEqual(scores, op.getBias());
  if (auto gradient = dyn_cast<AttentionGradientOp>(*op)) {
    requireEqual(ArrayRef(scores).drop_back(), gradient.getMixed());
    requireEqual(ArrayRef(scores).drop_back(), gradient.getCotangent());
  }
}

namespace {
/// Attention with whole matrices of scores.
class PlainAttention {
public:
  PlainAttention(TensorBuilder &builder, AttentionOpInterface op)
      : b(builder), op(op), f32(b.getF32Type()),
        last(op.getQuery().getType().getRank() - 1) {
    requireAttentionExtents(b, op);
    products = multiplyPairs(op.getQuery(), op.getKey());
  }

  /// The softmax. With `isSafe`, it is 0 where all scores are minus infinity.
  Value computeShares(bool isSafe);
  /// For each row and key, `ofRows · ofKeys`.
  Value multiplyPairs(Value ofRows, Value ofKeys) {
    return b.contract({labelRows(last + 1), labelKeys(), labelRows(last)},
                      ofRows, ofKeys, f32);
  }
  Value sumOverKeys(Value weights, Value ofKeys) {
    return b.contract({labelRows(last), labelKeys(), labelRows(last + 1)},
                      weights, ofKeys, f32);
  }
  Value sumOverRows(Value weights, Value ofRows) {
    return b.contract({labelRows(last), labelRows(last + 1), labelKeys()},
                      weights, ofRows, f32);
  }
  Value differentiateScores(AttentionGradientOp gradient, Value shares);
  Value differentiateProducts(Value scoreGradient);

private:
  /// The keys have the label `last`, and the depth or the features the next.
  Contraction::Labels labelRows(unsigned inner) const {
    Contraction::Labels labels = llvm::to_vector(llvm::seq(last));
    labels.push_back(inner);
    return labels;
  }
  Contraction::Labels labelKeys() {
    Contraction::Labels labels = llvm::to_vector(
        llvm::seq<unsigned>(op.getKey().getType().getRank() - 2));
    labels.append({last, last + 1});
    return labels;
  }
  /// The tanh of a soft cap.
  Term squash(Term product, float cap) {
    return (product * op.getScale().convertToFloat() / cap)
        .apply<math::TanhOp>();
  }
  Value computeScores();
  TensorBuilder::Access reduceRows(Value tensor, double start,
                                   function_ref<Term(Term, Term)> combine);

  TensorBuilder &b;
  AttentionOpInterface op;
  Type f32;
  unsigned last;
  Value products;
};
} // namespace

Value PlainAttention::computeScores() {
  SmallVector<Value> operands = {products};
  for (Value optional : {Value(op.getBias()), Value(op.getMask())})
    if (optional)
      operands.push_back(optional);
  return b.map(operands, [&](ArrayRef<Term> x) {
    std::optional<APFloat> cap = op.getSoftCap();
    Term score =
        cap ? squash(x[0], cap->convertToFloat()) * cap->convertToFloat()
            : x[0] * op.getScale().convertToFloat();
    if (op.getBias())
      score = (score + x[1].to(f32)).to(x[1].getType()).to(f32);
    return op.getMask() ? x.back().select(score, getHiddenScore(op)) : score;
  });
}

TensorBuilder::Access
PlainAttention::reduceRows(Value tensor, double start,
                           function_ref<Term(Term, Term)> combine) {
  TensorBuilder::Shape rows = b.getShape(tensor);
  rows.pop_back();
  return b.whole(b.reduce(last + 1, b.whole(tensor),
                          b.whole(b.fill(rows, b.constant(f32, start))),
                          [&](ArrayRef<Term> x) -> SmallVector<Value> {
                            return {combine(x[1], x[0])};
                          })
                     .front());
}

Value PlainAttention::computeShares(bool isSafe) {
  Value scores = computeScores();
  Value weights = b.generate(
      b.getShape(scores),
      {b.whole(scores),
       reduceRows(scores, -INFINITY,
                  [](Term best, Term x) { return best.max(x); })},
      [&](ArrayRef<Term> x) {
        Term weight = (x[0] - x[1]).apply<math::ExpOp>();
        return isSafe ? x[0].equals(-INFINITY).select(0, weight) : weight;
      });
  return b.generate(b.getShape(scores),
                    {b.whole(weights), reduceRows(weights, 0, std::plus())},
                    [&](ArrayRef<Term> x) {
                      return isSafe ? x[1].equals(0).select(0, x[0] / x[1])
                                    : x[0] / x[1];
                    });
}

Value PlainAttention::differentiateScores(AttentionGradientOp gradient,
                                          Value shares) {
  Value terms =
      b.map({gradient.getMixed(), gradient.getCotangent()},
            [&](ArrayRef<Term> x) { return x[0].to(f32) * x[1].to(f32); });
  SmallVector<TensorBuilder::Access> operands = {
      b.whole(shares),
      b.whole(multiplyPairs(gradient.getCotangent(), op.getValue())),
      reduceRows(terms, 0, std::plus())};
  if (op.getMask())
    operands.push_back(b.whole(op.getMask()));
  return b.generate(b.getShape(shares), operands, [&](ArrayRef<Term> x) {
    Term own = x[0].equals(0).select(0, x[0] * (x[1] - x[2]));
    return op.getMask() ? x[3].select(own, 0) : own;
  });
}

Value PlainAttention::differentiateProducts(Value scoreGradient) {
  return b.map({scoreGradient, products}, [&](ArrayRef<Term> x) {
    Term scaled = x[0] * op.getScale().convertToFloat();
    std::optional<APFloat> cap = op.getSoftCap();
    if (!cap)
      return scaled;
    Term squashed = squash(x[1], cap->convertToFloat());
    return scaled * (-(squashed * squashed) + 1);
  });
}

Value quant_peft::decomposeAttention(TensorBuilder &b, AttentionOp op) {
  PlainAttention plain(b, op);
  Value mixed =
      plain.sumOverKeys(plain.computeShares(/*isSafe=*/false), op.getValue());
  return b.createOrFold<tensor::CastOp>(
      op.getType(), b.convert(mixed, op.getType().getElementType()));
}

SmallVector<Value> quant_peft::decomposeAttention(TensorBuilder &b,
                                                  AttentionGradientOp op) {
  PlainAttention plain(b, op);
  Value shares = plain.computeShares(/*isSafe=*/true),
        weights =
            plain.differentiateProducts(plain.differentiateScores(op, shares));
  SmallVector<Value> gradients = {plain.sumOverKeys(weights, op.getKey()),
                                  plain.sumOverRows(weights, op.getQuery()),
                                  plain.sumOverRows(shares, op.getCotangent())};
  for (auto [gradient, type] : llvm::zip(gradients, op.getResultTypes()))
    gradient = b.castTo(gradient, type);
  return gradients;
}

Value quant_peft::buildBiasGradient(TensorBuilder &b, AttentionGradientOp op) {
  PlainAttention plain(b, op);
  return plain.differentiateScores(op, plain.computeShares(/*isSafe=*/true));
}
