//===- CrossEntropy.cpp - The loss of logits ------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "CrossEntropy.h"

#include "quant-peft/Analysis/GradientMark.h"
#include "quant-peft/Analysis/LinalgMatchers.h"
#include "quant-peft/Dialect/Exec/KernelInterface.h"

#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Transforms/RegionUtils.h"

using namespace mlir;
using namespace mlir::quant_peft;

/// Each chunk unpacks the whole head twice, so small ones are slow.
static constexpr int64_t minRows = 48;
static constexpr int64_t logitsPerChunk = 6 << 20;

static int64_t getWidth(Value tensor) {
  ArrayRef<int64_t> shape = getTensorType(tensor).getShape();
  return shape.empty() ? 0 : shape.back();
}

/// The same for a matrix, if `whole` multiplies each row by a matrix.
static std::optional<Contraction> restrictToRows(const Contraction &whole) {
  if (whole.kernel.size() != 2 || whole.input.empty() || whole.output.empty() ||
      !whole.getBatchAxes().empty() || whole.getContractedAxes().size() != 1 ||
      ArrayRef(whole.input).drop_back() != ArrayRef(whole.output).drop_back())
    return std::nullopt;
  Contraction rows{{0, 1}, {1, 2}, {0, 2}};
  if (whole.kernel.back() == whole.input.back())
    std::swap(rows.kernel[0], rows.kernel[1]);
  return rows;
}

namespace {
/// Computes some rows of tensors, each seen as a matrix along its last axis.
class RowChunk {
public:
  /// `loop` goes through the chunks.
  RowChunk(TensorBuilder &builder, Operation *loop, Term rows, Term first,
           OpFoldResult count)
      : b(builder), loop(loop), rows(rows), first(first), count(count) {}

  /// By repeating the ops behind `tensor`, back to a contraction's input.
  Value compute(Value tensor);

  /// What it has taken of a tensor that is computed outside the loop.
  struct Slice {
    Value tensor;
    tensor::ExtractSliceOp op;
  };
  SmallVector<Slice> slices;

private:
  Value slice(Value tensor);
  Value repeat(Operation *op);
  Value repeatLayer(LayerOpInterface layer);
  Value repeatMap(linalg::LinalgOp op);

  TensorBuilder &b;
  Operation *loop;
  Term rows, first;
  OpFoldResult count;
  DenseMap<Value, Value> computed;
};
} // namespace

Value RowChunk::slice(Value tensor) {
  for (Slice &known : slices)
    if (known.tensor == tensor)
      return known.op;
  OpBuilder::InsertPoint inLoop = b.saveInsertionPoint();
  b.setInsertionPoint(loop);
  Value matrix = b.reshape(
      tensor, {getAsOpFoldResult(rows), b.getIndexAttr(getWidth(tensor))});
  b.restoreInsertionPoint(inLoop);
  Value part = b.slice(matrix, 0, first, count);
  slices.push_back({tensor, part.getDefiningOp<tensor::ExtractSliceOp>()});
  return part;
}

Value RowChunk::compute(Value tensor) {
  if (Value known = computed.lookup(tensor))
    return known;
  Operation *op = tensor.getDefiningOp();
  Value part = op && op->getNumResults() == 1 ? repeat(op) : Value();
  return computed[tensor] = part ? part : slice(tensor);
}

Value RowChunk::repeat(Operation *op) {
  Value result = op->getResult(0);
  if (Value source = exec::isBufferView(op) ? op->getOperand(0) : Value())
    return getWidth(source) == getWidth(result) ? compute(source) : Value();
  if (auto layer = dyn_cast<LayerOpInterface>(op))
    return layer.getExperts() ? Value() : repeatLayer(layer);
  auto structured = dyn_cast<linalg::LinalgOp>(op);
  if (isMapLike(structured) && !getGradientMark(op))
    return repeatMap(structured);
  std::optional<MatchedContraction> matched =
      structured ? matchContraction(structured) : std::nullopt;
  std::optional<Contraction> rows = matched && !matched->init
                                        ? restrictToRows(matched->contraction)
                                        : std::nullopt;
  if (!rows || getWidth(matched->input) <= 0)
    return {};
  Type type = getElementTypeOrSelf(result);
  return b.convert(b.contract(*rows, slice(matched->input), matched->kernel,
                              getSumType(type)),
                   type);
}

Value RowChunk::repeatLayer(LayerOpInterface layer) {
  std::optional<Contraction> rows = restrictToRows(layer.getContraction());
  if (!rows || getWidth(layer.getInput()) <= 0)
    return {};
  Value input = slice(layer.getInput());
  Operation *copy = b.clone(*layer);
  copy->setOperand(0, input);
  if (copy->hasAttr("equation"))
    copy->setAttr("equation", b.getStringAttr(rows->getEquation()));
  Value result = copy->getResult(0);
  result.setType(getTensorType(result).clone(
      {getTensorType(input).getDimSize(0), getWidth(result)}));
  return result;
}

Value RowChunk::repeatMap(linalg::LinalgOp op) {
  if (op.hasIndexSemantics() ||
      op.payloadUsesValueFromOperand(op.getDpsInitOperand(0)) ||
      !op.getIndexingMapsArray().back().isIdentity())
    return {};
  AffineExpr column = b.getAffineDimExpr(op.getNumLoops() - 1);
  SmallVector<TensorBuilder::Access> inputs;
  for (OpOperand *operand : op.getDpsInputOperands()) {
    AffineMap map = op.getMatchingIndexingMap(operand);
    TensorBuilder::Access &input =
        inputs.emplace_back(TensorBuilder::Access{operand->get(), {}});
    if (map.isIdentity()) {
      input = b.whole(compute(operand->get()));
      continue;
    }
    // Otherwise it must be the same for all rows, as a bias is.
    for (auto [index, extent] :
         llvm::zip(map.getResults(), op.getShape(operand))) {
      if (extent != 1 && index != column)
        return {};
      input.indices.push_back(extent == 1 ? b.getAffineConstantExpr(0)
                                          : b.getAffineDimExpr(1));
    }
  }
  return b.generate(
      {count, b.getIndexAttr(getWidth(op->getResult(0)))}, inputs,
      [&](ArrayRef<Term> x) {
        IRMapping values;
        values.map(op.getRegionInputArgs(), x);
        for (Operation &inner : op.getBlock()->without_terminator())
          b.clone(inner, values);
        return values.lookupOrDefault(op.getBlock()->back().getOperand(0));
      });
}

namespace {
/// The parts of a softmax that the loss and its gradient share.
class RowSoftmax {
public:
  RowSoftmax(TensorBuilder &builder, Value given)
      : b(builder), logits(b.convert(given, getSumType(given.getType()))) {
    Value lowest = b.fill(b.getShape(logits).front(),
                          b.constant(getElementTypeOrSelf(logits), -INFINITY));
    largest = b.reduce(2, b.whole(logits), b.whole(lowest),
                       [](ArrayRef<Term> x) -> SmallVector<Value> {
                         return {x[1].max(x[0])};
                       })
                  .front();
    Value powers = b.generate(
        b.getShape(logits), {b.whole(logits), b.whole(largest)},
        [](ArrayRef<Term> x) { return (x[0] - x[1]).apply<math::ExpOp>(); });
    sums = sumOverOthers(b, powers, 0);
  }

  Value getLosses(Value targets) {
    return b.map({targets, largest, sums}, [&](ArrayRef<Term> x) {
      Term chosen = b.extract(
          logits, {b.loopIndex(0),
                   x[0].to(b.getIndexType()).clamp(0, getWidth(logits) - 1)});
      return (x[0] < 0)
          .select(0, x[2].apply<math::LogOp>() - (chosen - x[1]))
          .to(b.getF64Type());
    });
  }

  /// Computing the powers again is cheaper than storing them.
  Value getGradient(Value targets) {
    return b.generate(
        b.getShape(logits),
        {b.whole(logits), b.whole(largest), b.whole(sums), b.whole(targets)},
        [&](ArrayRef<Term> x) {
          Term share = (x[0] - x[1]).apply<math::ExpOp>() / x[2];
          Term isTarget = b.loopIndex(1).to(b.getI32Type()).equals(x[3]);
          return (x[3] < 0).select(0, isTarget.select(share - 1, share));
        });
  }

private:
  TensorBuilder &b;
  Value logits, largest, sums;
};
} // namespace

/// The values with gradients that all chunks read, and not just in slices.
static SmallVector<Value> findSharedSources(const Tape &tape, scf::ForOp loop) {
  SetVector<Value> shared;
  visitUsedValuesDefinedAbove(
      loop.getRegion(), loop.getRegion(), [&](OpOperand *use) {
        if (tape.isActive(use->get()) &&
            !isa<tensor::ExtractSliceOp, tensor::DimOp>(use->getOwner()))
          shared.insert(use->get());
      });
  return shared.takeVector();
}

/// Makes `loop` carry a tensor, which starts as zeros and which `update` takes
/// from one chunk to the next. Returns the last.
static Value carry(TensorBuilder &b, scf::ForOp &loop,
                   function_ref<Value()> zeros,
                   function_ref<Value(Value)> update) {
  b.setInsertionPoint(loop);
  IRRewriter rewriter(b);
  loop = cast<scf::ForOp>(*loop.replaceWithAdditionalIterOperands(
      rewriter, zeros(), /*replaceInitOperandUsesInLoop=*/false));
  Operation *yield = loop.getBody()->getTerminator();
  b.setInsertionPoint(yield);
  yield->getOpOperands().back().set(update(loop.getRegionIterArgs().back()));
  b.setInsertionPointAfter(loop);
  return loop.getResults().back();
}

static Value add(TensorBuilder &b, Value lhs, Value rhs) {
  return b.map({lhs, rhs}, [](ArrayRef<Term> x) { return x[0] + x[1]; });
}

/// Differentiates the body of `loop`, and passes the sums over all chunks to
/// `tape`. They are the loop's results after the first.
static LogicalResult differentiateChunks(Tape &tape, scf::ForOp &loop,
                                         const RowChunk &rows, Value logits,
                                         function_ref<Value()> gradient) {
  TensorBuilder &b = tape.b;
  SmallVector<Value> shared = findSharedSources(tape, loop), sources = shared;
  auto slices =
      llvm::filter_to_vector(rows.slices, [&](const RowChunk::Slice &slice) {
        return tape.isActive(slice.tensor) &&
               !llvm::is_contained(shared, slice.op->getOperand(0));
      });
  for (RowChunk::Slice &slice : slices)
    sources.push_back(slice.op);
  Tape inner(b, sources);
  inner.record(loop.getBody()->begin());
  inner.add(logits, gradient);
  if (failed(inner.unwind()))
    return failure();

  llvm::erase_if(shared,
                 [&](Value source) { return !inner.findCotangent(source); });
  for (Value source : shared) {
    Value own = inner.findCotangent(source);
    Type type = getSumType(own.getType());
    carry(
        b, loop,
        [&] { return b.fill(b.getShape(source), b.constant(type, 0)); },
        [&](Value sum) { return add(b, sum, b.convert(own, type)); });
  }
  for (RowChunk::Slice &slice : slices)
    carry(
        b, loop, [&] { return tape.zerosLike(slice.op.getSource()); },
        [&](Value whole) -> Value {
          return tensor::InsertSliceOp::create(
              b, inner.getCotangent(slice.op), whole,
              slice.op.getMixedOffsets(), slice.op.getMixedSizes(),
              slice.op.getMixedStrides());
        });
  b.setInsertionPointAfter(loop);
  ValueRange sums = loop.getResults().drop_front();
  for (auto [source, sum] : llvm::zip(shared, sums))
    tape.add(source, [&] { return sum; });
  for (auto [slice, sum] : llvm::zip(slices, sums.drop_front(shared.size())))
    tape.add(slice.tensor,
             [&] { return b.reshape(sum, b.getShape(slice.tensor)); });
  return success();
}

FailureOr<LossTotals> quant_peft::buildCrossEntropy(TensorBuilder &b,
                                                    Value logits, Value targets,
                                                    Tape *tape) {
  int64_t classes = getWidth(logits);
  TensorBuilder::Shape shape = b.getShape(targets);
  for (auto [given, needed] : llvm::zip(shape, b.getShape(logits)))
    if (isa<Value>(given))
      cf::AssertOp::create(b, b.term(given).equals(b.term(needed)),
                           "there must be one target for each row of logits");
  Term rows = b.countElements(shape);
  targets = b.flatten(targets);
  Value counted = b.map(targets, [&](ArrayRef<Term> x) {
    cf::AssertOp::create(b, x[0] < classes,
                         "a target is not below " + std::to_string(classes) +
                             ", the number of classes");
    return (x[0] >= 0).to(b.getF64Type());
  });
  Value count = sumOverOthers(b, counted, {});

  // Chunks have one size, so the last may overlap the one before. It owns the
  // rows that they share, and overwrites their gradients.
  Term chunks = rows.divideCeil(std::max(minRows, logitsPerChunk / classes)),
       size = (rows + chunks - 1) / chunks.max(1);
  auto loop = scf::ForOp::create(b, b.index(0), chunks, b.index(1),
                                 b.fill({}, b.constant(b.getF64Type(), 0)));
  b.setInsertionPointToStart(loop.getBody());
  Term number = b.term(loop.getInductionVar()),
       first = (number * size).min(rows - size),
       owned =
           (number + 1)
               .equals(chunks)
               .select(size, ((number + 1) * size).min(rows - size) - first);
  Value own = b.map(b.slice(targets, 0, first, getAsOpFoldResult(size)),
                    [&](ArrayRef<Term> x) {
                      return (b.loopIndex(0) < owned).select(x[0], -1);
                    });
  RowChunk chunk(b, loop, rows, first, getAsOpFoldResult(size));
  Value part = chunk.compute(logits);
  RowSoftmax softmax(b, part);
  // The barrier has the sum taken now, while the logits are there.
  Value sum = b.barrier(sumOverOthers(b, softmax.getLosses(own), {}));
  b.setInsertionPoint(
      scf::YieldOp::create(b, add(b, loop.getRegionIterArg(0), sum)));
  if (tape && failed(differentiateChunks(*tape, loop, chunk, part, [&] {
        return softmax.getGradient(own);
      })))
    return failure();
  b.setInsertionPoint(loop->getBlock()->getTerminator());
  return LossTotals{loop.getResult(0), count};
}
