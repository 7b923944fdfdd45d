//===- Experts.cpp - Rows that pick their kernels -------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Codegen/Builders/Experts.h"

using namespace mlir;
using namespace mlir::quant_peft;

/// Rows are counted in runs of so many, so that none looks at all earlier ones.
static constexpr int64_t runLength = 128;

void quant_peft::requireExpertsForRows(TensorBuilder &b,
                                       LayerOpInterface layer) {
  TensorBuilder::Shape rows = b.getShape(layer.getInput());
  rows.pop_back();
  for (auto [own, other] : llvm::zip(rows, b.getShape(layer.getExperts())))
    b.require(layer, b.term(own).equals(b.term(other)),
              "experts for each row of its input");
}

Value quant_peft::checkExperts(TensorBuilder &b, LayerOpInterface layer) {
  int64_t count = layer.getKernel().getType().getDimSize(0);
  return b.map(layer.getExperts(), [&](ArrayRef<Term> x) {
    Term number = x[0].to(b.getI64Type());
    b.require(layer, (number >= 0) & (number < count),
              "experts from 0 to " + Twine(count - 1));
    return number.to(b.getI32Type());
  });
}

/// For each position in `shape`, the sum of `term` of the loops' indices, of
/// which the last is below `steps`.
static Value sumIndices(TensorBuilder &b, const TensorBuilder::Shape &shape,
                        OpFoldResult steps,
                        function_ref<Term(ArrayRef<Term>)> term) {
  Value zero = b.constant(b.getI32Type(), 0);
  int64_t rank = std::ssize(shape);
  return b
      .reduce(rank + 1, b.along(b.fill(steps, zero), rank),
              b.whole(b.fill(shape, zero)),
              [&](ArrayRef<Term> x) -> SmallVector<Value> {
                auto loops =
                    llvm::map_to_vector(llvm::seq(rank + 1), [&](int64_t loop) {
                      return b.loopIndex(loop);
                    });
                return {x[1] + term(loops).to(b.getI32Type())};
              })
      .front();
}

ExpertBlocks::ExpertBlocks(TensorBuilder &builder, Value experts, int64_t count)
    : b(builder), experts(experts), count(count) {
  Type index = b.getIndexType(), i32 = b.getI32Type();
  Value line = b.flatten(experts);
  bool isStatic = getTensorType(line).hasStaticShape();
  Term rows = b.countElements(b.getShape(line)),
       size =
           (rows >= 48 * count)
               .select(b.index(64), (rows > 2 * count).select(b.index(16), 1));
  height = b.toExtent(size, isStatic);
  numBlocks = b.toExtent((rows / size + count).min(rows), isStatic);
  OpFoldResult all = b.getIndexAttr(count),
               runs = b.toExtent(rows.divideCeil(runLength), isStatic),
               length = b.toExtent(rows.min(runLength), isStatic);
  auto getExpert = [&](Term row) {
    return b.extract(line, row.min(rows - 1)).to(index).clamp(0, count - 1);
  };

  Value inRuns = sumIndices(b, {runs, all}, length, [&](ArrayRef<Term> at) {
    Term row = at[0] * runLength + at[2];
    return (row < rows) & getExpert(row).equals(at[1]);
  });
  Value totals = sumIndices(b, {all}, runs, [&](ArrayRef<Term> at) {
    return b.extract(inRuns, {at[1], at[0]});
  });
  Value firstBlocks = sumIndices(b, {all}, all, [&](ArrayRef<Term> at) {
    return (at[1] < at[0])
        .select((b.extract(totals, at[1]) + (size - 1).to(i32)) / size.to(i32),
                0);
  });
  Value inEarlierRuns =
      sumIndices(b, b.getShape(line), runs, [&](ArrayRef<Term> at) {
        return (at[1] < at[0] / runLength)
            .select(b.extract(inRuns, {at[1], getExpert(at[0])}), 0);
      });
  Value inOwnRun =
      sumIndices(b, b.getShape(line), length, [&](ArrayRef<Term> at) {
        Term row = at[0] / runLength * runLength + at[1];
        return (row < at[0]) & getExpert(row).equals(getExpert(at[0]));
      });
  places = b.map({inEarlierRuns, inOwnRun}, [&](ArrayRef<Term> x) {
    return b.extract(firstBlocks, getExpert(b.loopIndex(0))) * size.to(i32) +
           x[0] + x[1];
  });
  sources = b.scatter(ScatterKind::Replace,
                      b.fill({numBlocks, height}, b.constant(i32, -1)), places,
                      b.generate(b.getShape(line), {}, [&](ArrayRef<Term>) {
                        return b.loopIndex(0).to(i32);
                      }));
  // A spare block takes the first row's expert, which is read in any case.
  owners =
      b.generate(numBlocks, b.selecting(sources, 0), [&](ArrayRef<Term> first) {
        return getExpert(first[0].to(index).max(0)).to(i32);
      });
}

Value ExpertBlocks::gather(Value rows) const {
  TensorBuilder::Shape shape = b.getShape(rows), all = b.getShape(experts);
  OpFoldResult width = shape.pop_back_val();
  Term sharers = b.countElements(ArrayRef(all).drop_front(shape.size()));
  Value matrix = b.reshape(
      rows,
      {b.toExtent(b.countElements(shape), getTensorType(rows).hasStaticShape()),
       width});
  return b.generate(
      {numBlocks, height, width}, b.whole(sources), [&](ArrayRef<Term> x) {
        Term row = x[0].to(b.getIndexType()).max(0) / sharers;
        return (x[0] < 0).select(0, b.extract(matrix, {row, b.loopIndex(2)}));
      });
}

Value ExpertBlocks::restore(Value blocks) const {
  TensorBuilder::Shape shape = b.getShape(experts);
  Value own = b.reshape(places, shape);
  shape.push_back(b.getShape(blocks).back());
  return b.generate(shape, b.whole(own), [&](ArrayRef<Term> x) {
    Term place = x[0].to(b.getIndexType());
    return b.extract(blocks, {place / b.term(height), place % b.term(height),
                              b.loopIndex(std::ssize(shape) - 1)});
  });
}

Value ExpertBlocks::sumOuterProducts(Value lhs, Value rhs) const {
  Type f32 = b.getF32Type();
  Value parts = b.contract({{0, 1, 2}, {0, 1, 3}, {0, 2, 3}}, gather(lhs),
                           gather(rhs), f32);
  Value owns = b.generate(
      {b.getIndexAttr(count), numBlocks}, b.along(owners, 1),
      [&](ArrayRef<Term> x) {
        return x[0].to(b.getIndexType()).equals(b.loopIndex(0)).to(f32);
      });
  return b.splitLastAxis(
      b.contract({{0, 1}, {1, 2}, {0, 2}}, owns, b.mergeAxes(parts, 1), f32),
      {b.getShape(lhs).back(), b.getShape(rhs).back()});
}
