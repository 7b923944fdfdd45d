//===- AttentionRows.cpp - Attention for a block of rows ------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "AttentionRows.h"

#include "ManyRows.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;
using namespace mlir::quant_peft;

void AttentionRows::storeFeatures(Term row, int64_t first, Term values) {
  int64_t lanes =
      std::min(registerLanes, getTensorType(result).getShape().back() - first);
  b.ifElse(firstRow + row < numRows, [&] {
    elements.withLanes(lanes, [&] {
      Position position = locateRow(row);
      position.push_back(
          elements.indices.consecutive(elements.indices.constant(first)));
      elements.bind(op->getResult(0),
                    b.round(b.getLanes(values, 0, lanes),
                            getElementTypeOrSelf(op->getResult(0))));
      elements.store(elements.emit(result, position), position);
    });
  });
}

Term AttentionRows::readMask(Term row, Term firstKey, Term isHidden) {
  Type word = b.getI32Type();
  Term existing = b.constant(word, -1);
  if ((numKeys % tileKeys).getConstant() != 0)
    existing = existing.shiftRightLogical(
        (firstKey + tileKeys - numKeys).max(0).to(word));
  if (!op.getMask())
    return existing;
  Term bits = b.term(Value(LLVM::BitcastOp::create(
      b, word, readAlongKeys(op.getMask(), row, firstKey, tileKeys))));
  return isHidden.select(bits ^ -1, bits) & existing;
}

void AttentionRows::addKeys(Term isHidden) {
  // The mask is read along its rows, for several tiles at a time.
  constexpr int64_t tilesPerStretch = 16;
  Type word = b.getI32Type();
  Address bits = b.allocateOnStack(tilesPerStretch * height * 4);
  Term tiles = numKeys.divideCeil(tileKeys);
  b.forEach(0, tiles.divideCeil(tilesPerStretch), [&](Term stretch) {
    Term first = stretch * tilesPerStretch,
         count = (tiles - first).min(tilesPerStretch);
    b.forEach(0, height, [&](Term row) {
      b.forEach(0, count, [&](Term tile) {
        b.store(readMask(row, (first + tile) * tileKeys, isHidden), word,
                bits + (tile * height + row) * 4);
      });
    });
    b.forEach(0, count, [&](Term tile) {
      Address own = bits + tile * height * 4;
      Term seen =
          b.reduceLanes(vector::CombiningKind::OR, b.load(word, height, own));
      b.ifElse(seen.equals(0) ^ 1, [&] {
        addTile({(first + tile) * tileKeys, own, seen, isHidden});
      });
    });
  });
}

void AttentionRows::emitItem(Term item) {
  SmallVector<Term> extents = batchExtents;
  extents.push_back(countBlocks().max(1));
  batch = locateItem(elements.indices, item, extents);
  // Later rows tend to see more, and long items should come first.
  firstRow = begin + (extents.back() - 1 -
                      elements.indices.getBase(batch.pop_back_val())) *
                         height;
  start();
  // Hidden keys matter only to a row that has seen nothing much larger.
  bool mayMatter = op.getMask() && getHiddenScore(op) != -INFINITY;
  b.forEach(0, mayMatter ? 2 : 1, [&](Term pass) {
    Term isHidden = pass.equals(1);
    b.ifElse(mayMatter
                 ? (isHidden ^ 1) | (findLowestMaximum() - getHiddenScore(op) <
                                     vanishingDistance)
                 : isHidden ^ 1,
             [&] { addKeys(isHidden); });
  });
  finish();
}

namespace {
/// The items of one generator, and then those of another.
class Sequence : public KernelGenerator {
public:
  Sequence(CpuBuilder &b, Generated first, Generated second)
      : b(b), first(std::move(first)), second(std::move(second)) {}

  Term countItems() override {
    return first->countItems() + second->countItems();
  }
  int64_t getGrain() override { return 1; }
  void emitItem(Term item) override {
    Term own = first->countItems();
    b.ifElse(
        item < own, [&] { first->emitItem(item); },
        [&] { second->emitItem(item - own); });
  }

private:
  CpuBuilder &b;
  Generated first, second;
};
} // namespace

/// A last block that would be half empty is a narrow one instead.
static Generated
generateManyRows(CpuBuilder &b, Term rows,
                 function_ref<std::unique_ptr<AttentionRows>(int64_t)> create) {
  auto wide = create(rows.getConstant().value_or(typicalExtent));
  int64_t lanes = b.chip.getTuning().registerLanes,
          half = wide->height / lanes / 2 * lanes;
  Term rest = rows % wide->height;
  rest = (rest <= half).select(rest, 0);
  if (rest.getConstant() == 0)
    return wide;
  auto narrow = create(rest.getConstant().value_or(half));
  narrow->begin = wide->end = rows - rest;
  return std::make_unique<Sequence>(b, std::move(wide), std::move(narrow));
}

Generated quant_peft::generateAttention(const GeneratorContext &context,
                                        exec::AttentionOp op) {
  constexpr int64_t maxFewRows = 8;
  CpuBuilder &b = context.b;
  auto few = createFewRows(b, context.elements, op, context.result);
  Term rows = few->numRows;
  return chooseGenerator(b, rows <= maxFewRows, std::move(few),
                         generateManyRows(b, rows, [&](int64_t expected) {
                           return std::make_unique<ManyRows>(
                               b, context.elements, op, context.result,
                               expected);
                         }));
}
