//===- TiledUpdates.cpp - Scatter and pruning on tiles --------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "TiledLowerings.h"

#include "quant-peft/Conversion/QuantPeftToLinalg/Pruning.h"
#include "quant-peft/Conversion/QuantPeftToLinalg/Scatter.h"
#include "quant-peft/Dialect/Tiled/Tiled.h"

#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace mlir::quant_peft;

//===----------------------------------------------------------------------===//
// Scatter
//===----------------------------------------------------------------------===//

static Value scatterLine(TensorBuilder &b, Value line, Value targets,
                         Value updates, TensorBuilder::MultiBody combine) {
  auto scatter = exec::ScatterOp::create(b, line.getType(), line, targets,
                                         updates, /*axis=*/0, /*unique=*/false);
  Type element = getElementTypeOrSelf(line);
  b.buildScalarRegion(scatter.getCombiner(), {element, element}, combine);
  return scatter;
}

/// Each update gets the row-major number of its target.
static Value scatterFlat(TensorBuilder &b, ScatterOp op, Value data,
                         Value targets, Value updates) {
  TensorBuilder::Shape shape = b.getShape(data), part = b.getShape(targets);
  Type word = b.getI32Type();
  Value numbers = b.map(targets, [&](ArrayRef<Term> target) {
    Term number = b.constant(word, 0);
    for (int64_t axis : llvm::seq<int64_t>(std::ssize(shape)))
      number = number * b.term(shape[axis]).to(word) +
               (axis == op.getPositiveAxis() ? target[0] : b.loopIndex(axis))
                   .to(word);
    return number.to(b.getIndexType());
  });
  if (!getTensorType(updates).hasStaticShape() ||
      getTensorType(updates).getShape() != getTensorType(targets).getShape())
    updates = tensor::ExtractSliceOp::create(
        b, updates, TensorBuilder::Shape(part.size(), b.getIndexAttr(0)), part,
        TensorBuilder::Shape(part.size(), b.getIndexAttr(1)));
  Value line = b.flatten(data);
  numbers = b.flatten(numbers);
  return b.reshape(scatterLine(b, line, numbers, b.flatten(updates),
                               [&](ArrayRef<Term> x) -> SmallVector<Value> {
                                 return {combine(op.getKind(), x[0], x[1])};
                               }),
                   shape);
}

Value quant_peft::lowerForTiles(TensorBuilder &b, ScatterOp op) {
  // With that, an index of any width keeps to 32 bits, and stays out of range
  // if it was.
  constexpr int64_t limit = (1 << 30) - 1;
  b.require(op, b.countElements(b.getShape(op.getData())) <= limit,
            "fewer than 2^30 elements on the tiled target");
  op.getIndicesMutable().assign(b.map(op.getIndices(), [&](ArrayRef<Term> x) {
    return x[0]
        .to(b.getIndexType())
        .clamp(-limit - 1, limit)
        .to(b.getI32Type());
  }));
  return lowerScatter(b, op, [&](Value data, Value targets, Value updates) {
    return scatterFlat(b, op, data, targets, updates);
  });
}

Value quant_peft::raiseUpdates(TensorBuilder &b, scf::ForOp loop) {
  auto write = dyn_cast_if_present<tensor::InsertOp>(
      loop.getBody()->getTerminator()->getPrevNode());
  auto reads = llvm::to_vector(loop.getOps<tensor::ExtractOp>());
  if (!write || write.getIndices().size() != 1 || reads.size() < 2 ||
      reads.size() > 3 || !isZeroInteger(loop.getLowerBound()))
    return {};
  // Our importer reads the target, the old value and the update, in this order.
  // An assignment may not read the old value.
  tensor::ExtractOp target = reads.front(), update = reads.back(),
                    old = reads.size() == 3 ? reads[1] : nullptr;
  auto place = write.getIndices().front().getDefiningOp<arith::IndexCastOp>();
  auto goesThroughAll = [&](tensor::ExtractOp read) {
    return llvm::equal(read.getIndices(), ValueRange(loop.getInductionVar())) &&
           loop.isDefinedOutsideOfLoop(read.getTensor()) &&
           getConstantIntValue(loop.getUpperBound()) ==
               read.getTensor().getType().getDimSize(0);
  };
  if (!place || place.getIn() != target || !target->hasOneUse() ||
      !place->getResult(0).hasNUses(reads.size() - 1) ||
      !loop.getInductionVar().hasNUses(2) || !goesThroughAll(target) ||
      !goesThroughAll(update) ||
      update.getType() != write.getScalar().getType() ||
      (old && (old.getTensor() != write.getDest() ||
               old.getIndices().front() != place)) ||
      !exec::findChecks(loop).empty())
    return {};

  Value targets = b.map(target.getTensor(), [&](ArrayRef<Term> x) {
    return x[0].to(b.getIndexType()).clamp(0, INT32_MAX);
  });
  return scatterLine(
      b, loop.getInitArgs().front(), targets, update.getTensor(),
      [&](ArrayRef<Term> x) -> SmallVector<Value> {
        IRMapping mapping;
        if (old)
          mapping.map(old.getResult(), Value(x[0]));
        mapping.map(update.getResult(), Value(x[1]));
        for (Operation &op : loop.getBody()->without_terminator())
          if (!isa<tensor::ExtractOp, tensor::InsertOp>(op) && &op != place)
            b.clone(op, mapping);
        return {mapping.lookupOrDefault(write.getScalar())};
      });
}

//===----------------------------------------------------------------------===//
// Pruning
//===----------------------------------------------------------------------===//

/// Each pass counts the keys below eight candidates, one for each sublane, and
/// so learns three more bits of the lower key. The higher is the same, or else
/// the next.
static std::array<Term, 2> selectByCounting(TensorBuilder &b,
                                            const PrunedTensor &tensor,
                                            std::array<Term, 2> positions) {
  constexpr int bitsPerPass = 3;
  static_assert(1 << bitsPerPass == tiled::sublanes);
  using Terms = ArrayRef<Term>;
  Type word = b.getI32Type();
  b.require(tensor.op, b.countElements(b.getShape(tensor.values)) <= INT32_MAX,
            "fewer than 2^31 elements on the tiled target");
  Value keys = b.map(b.flatten(tensor.values), [&](Terms x) {
    tensor.requireFinite(b, x[0], /*isSorted=*/true);
    return tensor.getSortKey(b, x[0]);
  });
  auto repeat = [&](ArrayRef<int64_t> shape, int64_t number) {
    return b.fill(b.getShape(shape), b.constant(word, number));
  };
  auto fold = [&](int64_t loops, ArrayRef<TensorBuilder::Access> inputs,
                  Value start, function_ref<Term(Terms)> body) {
    return b
        .reduce(loops, inputs, b.whole(start),
                [&](Terms x) -> SmallVector<Value> { return {body(x)}; })
        .front();
  };
  Term lowPosition = positions[0].to(word);

  // The step is a tensor, so that the passes share their kernels.
  int unused = tensor.countUnusedBits(), shift = sortKeyBits - bitsPerPass;
  Value low = repeat({}, 0), step = repeat({}, 1 << shift);
  for (; shift > unused - bitsPerPass; shift -= bitsPerPass) {
    Value candidates = b.generate(
        b.getShape(tiled::sublanes), {b.whole(low), b.whole(step)},
        [&](Terms x) { return x[0] + b.loopIndex(0).to(word) * x[1]; });
    Value counts = fold(2, {b.along(keys, 1), b.along(candidates, 0)},
                        repeat(tiled::sublanes, 0),
                        [&](Terms x) { return x[2] + (x[0] < x[1]).to(word); });
    low = fold(1, {b.whole(counts), b.whole(candidates)}, repeat({}, 0),
               [&](Terms x) {
                 return x[2].max((x[0] <= lowPosition).select(x[1], 0));
               });
    step = b.map(
        step, [&](Terms x) { return (x[0] >> bitsPerPass).max(1 << unused); });
  }
  Value upToLow = fold(1, {b.whole(keys), b.whole(low)}, repeat({}, 0),
                       [&](Terms x) { return x[2] + (x[0] <= x[1]).to(word); });
  Value next = fold(
      1, {b.whole(keys), b.whole(low)}, repeat({}, INT32_MAX),
      [&](Terms x) { return x[2].min((x[0] > x[1]).select(x[0], INT32_MAX)); });
  Term lowKey = b.extract(low, {});
  return {lowKey, (b.extract(upToLow, {}) > positions[1].to(word))
                      .select(lowKey, b.extract(next, {}))};
}

SmallVector<Value> quant_peft::lowerForTiles(LoweringBuilder &b, PruneOp op) {
  return lowerPruning(b, op, selectByCounting);
}

SmallVector<Value> quant_peft::lowerForTiles(LoweringBuilder &b,
                                             ResetOptimizerOp op) {
  return lowerPruning(b, op, selectByCounting);
}
