//===- AttentionGrid.cpp - Attention shared out among blocks --------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// With few rows, as in decoding, blocks also take turns at the tiles of keys,
// so that a short live part is still spread over all of them. The last to
// finish merges their partial results.
//
//===----------------------------------------------------------------------===//

#include "AttentionBlock.h"

using namespace mlir;
using namespace mlir::quant_peft;
using Terms = KernelBuilder::Terms;
using Partial = AttentionBlock::Partial;

static constexpr int64_t maxSplits = 16, maxFewRows = 8;
/// In f32, the exponential of anything less is 0.
static constexpr float minExponent = -104;

namespace {
class Attention {
public:
  Attention(GridContext context, exec::AttentionOp op,
            std::shared_ptr<AttentionBlock> block);

  Grid createGrid();

private:
  SmallVector<Term> getGridExtents() const;
  int64_t getPartialsBytes() const {
    return block->getRows() * block->getPartialBytes();
  }
  Partial sumHiddenKeys(Term row, Term feature);
  void finish(Term row, Term feature, Address partials);
  void emit();

  CudaBuilder &b;
  CudaEmitter &elements;
  exec::AttentionOp op;
  std::shared_ptr<AttentionBlock> block;
  Term splits;
};
} // namespace

Attention::Attention(GridContext context, exec::AttentionOp op,
                     std::shared_ptr<AttentionBlock> given)
    : b(context.b), elements(context.elements), op(op), block(std::move(given)),
      splits(b.index(1)) {
  Term blocks = b.multiply(getGridExtents());
  splits = (b.index(b.chip.processors) / blocks.max(1))
               .min(block->numKeys.divideCeil(block->getTileKeys()))
               .clamp(1, maxSplits);
}

SmallVector<Term> Attention::getGridExtents() const {
  SmallVector<Term> extents = block->batchExtents;
  extents.append({block->numRows.divideCeil(block->getRows()), splits});
  return extents;
}

Grid Attention::createGrid() {
  Term blocks = b.multiply(getGridExtents());
  return {"attention",
          blocks,
          block->threads,
          [*this]() mutable { emit(); },
          std::max(block->getSharedBytes(), getPartialsBytes()),
          (splits > 1).select(blocks * getPartialsBytes(), 0)};
}

Partial Attention::sumHiddenKeys(Term row, Term feature) {
  Term zero = b.zeros(b.getF32Type(), 1);
  Terms sums = b.loop(
      0, block->numKeys, {zero, zero}, [&](Term key, ArrayRef<Term> running) {
        return b.onlyIf(
            block->isVisible(row, key) ^ 1, running, [&]() -> Terms {
              return {running[0] + 1,
                      running[1] +
                          elements.emit(
                              op.getValue(),
                              block->locateKey(
                                  key, elements.indices.uniform(feature))) *
                              block->getHeadroom()};
            });
      });
  return {(sums[0] > 0).select(zero.like(getHiddenScore(op)), -INFINITY),
          sums[0] * block->getHeadroom(), sums[1]};
}

void Attention::finish(Term row, Term feature, Address partials) {
  Term offset = row * block->getPartialBytes(),
       zero = b.zeros(b.getF32Type(), 1);
  auto unpack = [](const Partial &partial) -> Terms {
    return {partial.largest, partial.sum, partial.mixed};
  };
  auto mergeSplits = [&] {
    SmallVector<Partial> parts;
    for (int64_t split : llvm::seq(splits.getConstant().value_or(maxSplits))) {
      Partial part = block->loadPartial(
          partials + ((splits - 1).min(split) * getPartialsBytes() + offset),
          feature,
          /*isFresh=*/true);
      Term isReal = splits > split;
      parts.push_back({part.largest, isReal.select(part.sum, 0),
                       isReal.select(part.mixed, 0)});
    }
    return unpack(block->merge(parts));
  };
  Terms merged = b.chooseAll(splits > 1, Terms(3, zero), mergeSplits, [&] {
    return unpack(block->loadPartial(b.getSharedMemory() + offset, feature,
                                     /*isFresh=*/false));
  });
  Partial whole{merged[0], merged[1], merged[2]};
  Term value = whole.mixed / whole.sum;
  // With a finite score, hidden keys count if the row sees nothing much larger.
  if (float hidden = getHiddenScore(op); std::isfinite(hidden))
    value =
        b.onlyIf(-whole.largest + hidden > minExponent, value, [&]() -> Terms {
           Partial all = block->merge({whole, sumHiddenKeys(row, feature)});
           return {all.mixed / all.sum};
         }).front();
  value = (block->numKeys > 0).select(value, 0);
  elements.finish(op, b.round(value, op.getType().getElementType()),
                  block->locateRow(row, elements.indices.uniform(feature)));
}

void Attention::emit() {
  const ThreadState &state = elements.state;
  block->batch = locateItem(elements.indices, state.block, getGridExtents());
  Term split = elements.indices.getBase(block->batch.pop_back_val());
  block->firstRow =
      elements.indices.getBase(block->batch.pop_back_val()) * block->getRows();
  block->run(split, splits);
  b.syncThreads();

  Term rows = (block->numRows - block->firstRow).min(block->getRows());
  Address partials =
      state.workspace + (state.block - split) * getPartialsBytes();
  Term finishes =
      b.onlyIf(splits > 1, b.constant(b.getI1Type(), 1), [&]() -> Terms {
         elements.forEachShare(
             rows * (block->features + 2), block->threads, [&](Term word) {
               b.store(
                   b.load(b.getF32Type(), 1, b.getSharedMemory() + word * 4),
                   b.getF32Type(),
                   partials + (split * getPartialsBytes() + word * 4));
             });
         return {elements.isLastToArrive(state.block / splits, splits)};
       }).front();
  b.ifElse(finishes, [&] {
    elements.forEachShare(
        rows * block->features, block->threads, [&](Term number) {
          finish(number / block->features, number % block->features, partials);
        });
  });
}

Grids quant_peft::planAttention(GridContext context, exec::AttentionOp op) {
  std::shared_ptr<AttentionBlock> few = createFewRowsAttention(context, op),
                                  many = createTensorAttention(context, op);
  if (!many)
    many = createScalarAttention(context, op);
  Grids grids = {Attention(context, op, few).createGrid(),
                 Attention(context, op, many).createGrid()};
  // The kernel for few rows reads a key before it asks whether there is one.
  Term areFew = (few->numRows <= maxFewRows) & (few->numKeys > 0);
  grids[0].waitsForLoads = true;
  grids[0].onlyIf(areFew);
  grids[1].onlyIf(areFew ^ 1);
  return grids;
}
