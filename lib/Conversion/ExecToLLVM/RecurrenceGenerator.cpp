//===- RecurrenceGenerator.cpp - Recurrences by chunks --------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// A work item takes some columns of one head's state through all tokens, and
// keeps them in the first cache. A chunk of tokens goes over them twice: to
// read what all its keys and queries see, and to add all its writes. What the
// tokens of a chunk see of each other follows from the products of their keys.
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Conversion/ExecToLLVM/KernelGenerator.h"

#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;
using namespace mlir::quant_peft;
using Terms = KernelBuilder::Terms;

/// Its keys and queries have as many sums as keep a core's multipliers busy.
static constexpr int64_t chunkTokens = 4;

namespace {
class RecurrenceGenerator : public KernelGenerator {
public:
  RecurrenceGenerator(const GeneratorContext &context, exec::RecurrenceOp op)
      : b(context.b), elements(context.elements), indices(elements.indices),
        op(op), f32(b.getF32Type()),
        extents(elements.getExtents(op.getValue())),
        depth(op.getKey().getType().getDimSize(3)),
        features(op.getValue().getType().getDimSize(3)),
        registerLanes(b.chip.getTuning().registerLanes),
        columns(std::gcd(features, chunkTokens * registerLanes)),
        decaysEvenly(
            llvm::all_of(op.getDecay().getType().getShape().take_back(2),
                         [](int64_t extent) { return extent == 1; })) {}

  Term countItems() override {
    return extents[0] * extents[2] * (features / columns);
  }
  int64_t getGrain() override {
    return std::max<int64_t>(
        1, b.chip.getTuning().minTaskCost /
               (8 * depth * columns * extents[1].getConstant().value_or(1)));
  }
  void emitItem(Term item) override;

private:
  Position locate(Term token) {
    return {sequence, indices.uniform(token), head};
  }
  Term emitAt(Value tensor, Term token, ArrayRef<LaneIndex> rest) {
    Position position = locate(token);
    llvm::append_range(position, rest);
    return elements.emit(tensor, position);
  }
  /// The queries of a chunk come first, and then its keys.
  Address getVector(int64_t number) const {
    return vectors + number * depth * 4;
  }
  Term loadAcross(int64_t vector, Term row, int64_t lanes) {
    return b.splat(b.load(f32, 1, getVector(vector) + row * 4), lanes);
  }
  Address getState(Term row, Term column) const {
    return state + (row * columns + column) * 4;
  }
  void forEachRow(function_ref<void(Term, const LaneIndex &)> body);
  void stage(Value tensor, Term token, int64_t vector);
  Term multiply(int64_t lhs, int64_t rhs);
  void decayUnevenly(Term token);
  void takeChunk(Term first, int64_t count);

  CpuBuilder &b;
  CpuEmitter &elements;
  IndexAlgebra &indices;
  exec::RecurrenceOp op;
  Type f32;
  SmallVector<Term> extents;
  int64_t depth, features, registerLanes, columns;
  /// Whether a token has one decay for all of a head's state.
  bool decaysEvenly;
  LaneIndex sequence, head, firstColumn;
  Address state, vectors;
};
} // namespace

/// With all of the item's columns as lanes.
void RecurrenceGenerator::forEachRow(
    function_ref<void(Term, const LaneIndex &)> body) {
  elements.withLanes(columns, [&] {
    b.forEach(0, depth,
              [&](Term row) { body(row, indices.consecutive(firstColumn)); });
  });
}

void RecurrenceGenerator::stage(Value tensor, Term token, int64_t vector) {
  int64_t lanes = std::gcd(depth, registerLanes);
  elements.withLanes(lanes, [&] {
    b.forEach(0, depth / lanes, [&](Term step) {
      b.store(
          b.splat(emitAt(tensor, token,
                         indices.consecutive(indices.uniform(step) * lanes)),
                  lanes),
          f32, getVector(vector) + step * (lanes * 4));
    });
  });
}

Term RecurrenceGenerator::multiply(int64_t lhs, int64_t rhs) {
  int64_t lanes = std::gcd(depth, 2 * registerLanes);
  Terms sum = b.loop(0, depth / lanes, b.zeros(f32, lanes),
                     [&](Term step, ArrayRef<Term> running) -> Terms {
                       auto load = [&](int64_t vector) {
                         return b.load(f32, lanes,
                                       getVector(vector) + step * (lanes * 4));
                       };
                       return {b.multiplyAdd(load(lhs), load(rhs), running[0])};
                     });
  return b.reduceLanes(vector::CombiningKind::ADD, sum[0]);
}

void RecurrenceGenerator::decayUnevenly(Term token) {
  ArrayRef<int64_t> shape = op.getDecay().getType().getShape();
  forEachRow([&](Term row, const LaneIndex &column) {
    Term decay =
        emitAt(op.getDecay(), token,
               {shape[3] == 1 ? indices.constant(0) : indices.uniform(row),
                shape[4] == 1 ? indices.constant(0) : column});
    Address place = getState(row, b.index(0));
    b.store(b.load(f32, columns, place) * decay, f32, place);
  });
}

void RecurrenceGenerator::takeChunk(Term first, int64_t count) {
  if (!decaysEvenly)
    decayUnevenly(first);
  // `kept[i][j]` is what is left at token i of what was there before token j.
  SmallVector<Terms> kept(count), seen(2 * count);
  Terms erasures;
  int64_t reads = op.getErasure() ? 2 * count : count;
  for (int64_t i : llvm::seq(count)) {
    stage(op.getQuery(), first + i, i);
    stage(op.getKey(), first + i, count + i);
    Term decay = decaysEvenly
                     ? emitAt(op.getDecay(), first + i,
                              {indices.constant(0), indices.constant(0)})
                     : b.constant(f32, 1);
    for (int64_t j : llvm::seq(i))
      kept[i].push_back(kept[i - 1][j] * decay);
    kept[i].append({decay, b.constant(f32, 1)});
    for (int64_t j : llvm::seq(i + 1))
      seen[i].push_back(multiply(i, count + j) * kept[i][j + 1]);
    for (int64_t j : llvm::seq(op.getErasure() ? i : 0))
      seen[count + i].push_back(multiply(count + i, count + j) *
                                kept[i][j + 1]);
    if (op.getErasure())
      erasures.push_back(emitAt(op.getErasure(), first + i, {}));
  }

  int64_t lanes = std::min(columns, registerLanes * chunkTokens / count);
  auto takeColumns = [&](Term step) {
    LaneIndex column =
        indices.consecutive(firstColumn + indices.uniform(step) * lanes);
    Terms sums = b.loop(
        0, depth, Terms(reads, b.zeros(f32, lanes)),
        [&](Term row, ArrayRef<Term> running) {
          Term old = b.load(f32, lanes, getState(row, step * lanes));
          return llvm::map_to_vector(llvm::seq(reads), [&](int64_t vector) {
            return b.multiplyAdd(loadAcross(vector, row, lanes), old,
                                 running[vector]);
          });
        });
    Terms written;
    auto read = [&](int64_t vector) {
      Term sum = sums[vector] * kept[vector % count][0];
      for (auto [earlier, share] : llvm::zip(written, seen[vector]))
        sum = b.multiplyAdd(earlier, b.splat(share, lanes), sum);
      return sum;
    };
    for (int64_t i : llvm::seq(count)) {
      Term value = b.splat(emitAt(op.getValue(), first + i, column), lanes);
      written.push_back(op.getErasure() ? value - read(count + i) * erasures[i]
                                        : value);
      elements.store(read(i), {sequence, head,
                               indices.uniform(first + (depth + i)), column});
    }
    for (auto [i, each] : llvm::enumerate(written))
      each = each * kept.back()[i + 1];
    b.forEach(0, depth, [&](Term row) {
      Address place = getState(row, step * lanes);
      Term next = b.load(f32, lanes, place) * kept.back()[0];
      for (int64_t i : llvm::seq(count))
        next =
            b.multiplyAdd(loadAcross(count + i, row, lanes), written[i], next);
      b.store(next, f32, place);
    });
  };
  elements.withLanes(lanes,
                     [&] { b.forEach(0, columns / lanes, takeColumns); });
}

void RecurrenceGenerator::emitItem(Term item) {
  Position at = locateItem(
      indices, item, {extents[0], extents[2], b.index(features / columns)});
  std::tie(sequence, head, firstColumn) =
      std::tuple(at[0], at[1], at[2] * columns);
  state = b.allocateOnStack(depth * columns * 4);
  vectors = b.allocateOnStack(2 * chunkTokens * depth * 4);
  forEachRow([&](Term row, const LaneIndex &column) {
    b.store(
        b.splat(elements.emit(op.getState(),
                              {sequence, head, indices.uniform(row), column}),
                columns),
        f32, getState(row, b.index(0)));
  });
  Term chunks = decaysEvenly ? extents[1] / chunkTokens : b.index(0);
  b.forEach(0, chunks,
            [&](Term chunk) { takeChunk(chunk * chunkTokens, chunkTokens); });
  b.forEach(chunks * chunkTokens, extents[1],
            [&](Term token) { takeChunk(token, 1); });
  forEachRow([&](Term row, const LaneIndex &column) {
    elements.store(b.load(f32, columns, getState(row, b.index(0))),
                   {sequence, head, indices.uniform(row), column});
  });
}

Generated quant_peft::generateRecurrence(const GeneratorContext &context,
                                         exec::RecurrenceOp op) {
  return std::make_unique<RecurrenceGenerator>(context, op);
}
