//===- RecurrenceGrid.cpp - Recurrences in registers ----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// Some threads of a warp hold one column of a head's state in their registers,
// and take it through all tokens. They load a chunk of tokens at a time, so
// that they wait for memory once for all of those.
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Conversion/ExecToNVVM/GridGenerator.h"

using namespace mlir;
using namespace mlir::quant_peft;
using Terms = KernelBuilder::Terms;

static constexpr int64_t threads = 4 * warpSize;
/// Of the state, for each thread, and of keys that it loads ahead.
static constexpr int64_t usualRows = 4, rowsAhead = 16;

namespace {
class Recurrence {
public:
  Recurrence(GridContext context, exec::RecurrenceOp op)
      : b(context.b), elements(context.elements), op(op),
        extents(elements.getExtents(op.getValue())),
        depth(op.getKey().getType().getDimSize(3)),
        members(std::min<int64_t>(
            warpSize,
            llvm::PowerOf2Ceil(llvm::divideCeilSigned(depth, usualRows)))),
        rows(llvm::divideCeilSigned(depth, members)),
        jobs(extents[0] * extents[2] * extents[3]) {}

  Grid createGrid() {
    return {"recurrence", (jobs * members).divideCeil(threads), threads,
            [*this]() mutable { emit(); }};
  }

private:
  /// What this thread needs of a token.
  struct Token {
    Terms query, key, decay;
    Term value, erasure;
  };

  Term getRow(int64_t number) const { return member + number * members; }
  Terms loadRows(function_ref<Term(LaneIndex)> load);
  Token loadToken(Term number);
  Term read(ArrayRef<Term> vector, ArrayRef<Term> state);
  Terms takeChunk(Term first, int64_t count, ArrayRef<Term> state);
  void store(Term condition, Term value, Term row);
  void emit();

  CudaBuilder &b;
  CudaEmitter &elements;
  exec::RecurrenceOp op;
  SmallVector<Term> extents;
  int64_t depth, members, rows;
  Term jobs, member, isReal;
  LaneIndex sequence, head, column;
};
} // namespace

/// Rows past the depth are zeros.
Terms Recurrence::loadRows(function_ref<Term(LaneIndex)> load) {
  return llvm::map_to_vector(llvm::seq(rows), [&](int64_t number) {
    Term row = getRow(number);
    if ((number + 1) * members <= depth)
      return load(elements.indices.uniform(row));
    return (row < depth)
        .select(load(elements.indices.uniform(row.min(depth - 1))), 0);
  });
}

Recurrence::Token Recurrence::loadToken(Term number) {
  LaneIndex token = elements.indices.uniform(number),
            zero = elements.indices.constant(0);
  auto loadVector = [&](Value tensor) {
    return loadRows([&](LaneIndex row) {
      return elements.emit(tensor, {sequence, token, head, row});
    });
  };
  ArrayRef<int64_t> shape = op.getDecay().getType().getShape();
  return {
      loadVector(op.getQuery()), loadVector(op.getKey()),
      loadRows([&](LaneIndex row) {
        return elements.emit(op.getDecay(),
                             {sequence, token, head, shape[3] == 1 ? zero : row,
                              shape[4] == 1 ? zero : column});
      }),
      elements.emit(op.getValue(), {sequence, token, head, column}),
      op.getErasure() ? elements.emit(op.getErasure(), {sequence, token, head})
                      : Term()};
}

Term Recurrence::read(ArrayRef<Term> vector, ArrayRef<Term> state) {
  Term sum = b.zeros(b.getF32Type(), 1);
  for (auto [share, entry] : llvm::zip_equal(vector, state))
    sum = b.multiplyAdd(share, entry, sum);
  return b.reduceThreads(sum, members, std::plus());
}

void Recurrence::store(Term condition, Term value, Term row) {
  b.ifElse(isReal & condition, [&] {
    elements.store(value,
                   {sequence, head, elements.indices.uniform(row), column});
  });
}

Terms Recurrence::takeChunk(Term first, int64_t count, ArrayRef<Term> state) {
  b.forbidUnrolling();
  auto tokens = llvm::map_to_vector<0>(llvm::seq(count), [&](int64_t number) {
    return loadToken(first + number);
  });
  Terms next(state);
  for (auto [number, token] : llvm::enumerate(tokens)) {
    for (auto [entry, decay] : llvm::zip_equal(next, token.decay))
      entry = entry * decay;
    Term written = token.erasure
                       ? token.value - token.erasure * read(token.key, next)
                       : token.value;
    for (auto [entry, key] : llvm::zip_equal(next, token.key))
      entry = b.multiplyAdd(key, written, entry);
    store(member.equals(0), read(token.query, next), first + number + depth);
  }
  return next;
}

void Recurrence::emit() {
  Term thread = elements.state.block * threads + elements.state.thread,
       job = thread / members;
  member = elements.state.thread % members;
  isReal = job < jobs;
  Position at = locateItem(elements.indices, job.min(jobs - 1),
                           {extents[0], extents[2], extents[3]});
  std::tie(sequence, head, column) = std::tuple(at[0], at[1], at[2]);
  Terms state = loadRows([&](LaneIndex row) {
    return elements.emit(op.getState(), {sequence, head, row, column});
  });

  int64_t count = std::clamp<int64_t>(rowsAhead / rows, 1, usualRows);
  Term chunks = extents[1] / count;
  auto takeChunks = [&](Term first, Term end, int64_t size) {
    state = b.loop(first, end, state, [&](Term chunk, ArrayRef<Term> running) {
      return takeChunk(chunk * size, size, running);
    });
  };
  takeChunks(b.index(0), chunks, count);
  takeChunks(chunks * count, extents[1], 1);
  for (int64_t number : llvm::seq(rows))
    store(getRow(number) < depth, state[number], getRow(number));
}

Grids quant_peft::planRecurrence(GridContext context, exec::RecurrenceOp op) {
  return {Recurrence(context, op).createGrid()};
}
