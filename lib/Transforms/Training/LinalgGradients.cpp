//===- LinalgGradients.cpp - Gradients of linalg ops ----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// For each value that a body reads, a new op over the same loops runs the body
// backwards. Its result, one term for each point of the loops, is then summed
// into the places that were read.
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Transforms/Training/Tape.h"

#include "quant-peft/Analysis/LinalgMatchers.h"

#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/Transforms/RegionUtils.h"

using namespace mlir;
using namespace mlir::quant_peft;
using Access = TensorBuilder::Access;

void quant_peft::differentiateContraction(Tape &tape,
                                          const Contraction &contraction,
                                          Value cotangent, Value input,
                                          Value source,
                                          function_ref<Value()> kernel) {
  Type sumType =
      getSumType({cotangent.getType(), input.getType(), source.getType()});
  tape.add(source, [&] {
    Contraction whole = contraction;
    Value rows = tape.b.repeatForKernel(whole, tape.recall(input), source);
    return tape.b.contract({whole.input, whole.output, whole.kernel}, rows,
                           cotangent, sumType);
  });
  tape.add(input, [&] {
    return tape.b.contract(
        {contraction.output, contraction.kernel, contraction.input}, cotangent,
        kernel(), sumType);
  });
}

/// Constants, where any operand's type says so.
static TensorBuilder::Shape getLoopExtents(TensorBuilder &b,
                                           linalg::LinalgOp op) {
  TensorBuilder::Shape extents(op.getNumLoops());
  for (OpOperand &operand : llvm::reverse(op->getOpOperands()))
    for (auto [axis, index] :
         llvm::enumerate(op.getMatchingIndexingMap(&operand).getResults()))
      if (auto loop = dyn_cast<AffineDimExpr>(index))
        if (OpFoldResult &known = extents[loop.getPosition()];
            !known || ShapedType::isStatic(op.getShape(&operand)[axis]))
          known = b.getShape(operand.get())[axis];
  return extents;
}

namespace {
class BodyGradient {
public:
  BodyGradient(Tape &tape, linalg::LinalgOp op)
      : tape(tape), b(tape.b), op(op), body(*op.getBlock()),
        result(op->getResult(0)), loops(getLoopExtents(b, op)),
        seed(body.getTerminator()->getOperand(0)) {}
  LogicalResult run();

private:
  using Build = function_ref<Value(IRMapping &, ArrayRef<Term>)>;

  Access access(Value tensor, OpOperand &like) {
    return {tensor,
            llvm::to_vector(op.getMatchingIndexingMap(&like).getResults())};
  }
  Access accessLikeResult(Value tensor) {
    return access(tensor, *op.getDpsInitOperand(0));
  }
  LogicalResult matchCombiner();
  Value replay(ArrayRef<Access> extras, Build build);
  void dropUnusedInputs(linalg::GenericOp generic);
  Value findTerms(Value leaf);
  Value gather(Value terms, OpOperand &operand);

  Tape &tape;
  TensorBuilder &b;
  linalg::LinalgOp op;
  Block &body;
  Value result;
  TensorBuilder::Shape loops;
  /// The scalar that each point gives or combines, and its cotangents.
  Value seed;
  Access cotangent;
  bool hasFailed = false;
};
} // namespace

/// Inputs keep what computes them alive, and need their forward values.
void BodyGradient::dropUnusedInputs(linalg::GenericOp generic) {
  for (Operation &inner :
       llvm::make_early_inc_range(llvm::reverse(*generic.getBody())))
    if (isOpTriviallyDead(&inner))
      inner.erase();
  SmallVector<AffineMap> maps = generic.getIndexingMapsArray();
  for (unsigned number :
       llvm::reverse(llvm::seq<unsigned>(generic.getInputs().size()))) {
    if (!generic.getBody()->getArgument(number).use_empty())
      continue;
    generic.getBody()->eraseArgument(number);
    generic.getInputsMutable().erase(number);
    maps.erase(maps.begin() + number);
  }
  generic.setIndexingMapsAttr(b.getAffineMapArrayAttr(maps));

  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPoint(generic);
  generic->walk([&](Operation *user) {
    for (OpOperand &use : user->getOpOperands())
      use.set(tape.recall(use.get()));
  });
}

/// A tensor over all loops. `build` gets the body's values, and the elements of
/// `extras`.
Value BodyGradient::replay(ArrayRef<Access> extras, Build build) {
  SmallVector<Access> inputs = {accessLikeResult(result)};
  for (OpOperand *operand : op.getOpOperandsMatchingBBargs())
    inputs.push_back(access(operand->get(), *operand));
  llvm::append_range(inputs, extras);
  Value terms = b.generate(loops, inputs, [&](ArrayRef<Term> x) {
    IRMapping values;
    values.map(body.getArguments(), x.drop_front());
    for (Operation &inner : body.without_terminator())
      if (inner.getNumResults())
        b.clone(inner, values);
    // What the op stored need not be computed again.
    if (Value yielded = body.back().getOperand(0);
        yielded.getParentBlock() == &body && yielded.getDefiningOp())
      values.map(yielded, x[0]);
    return build(values, x.take_back(extras.size()));
  });
  dropUnusedInputs(terms.getDefiningOp<linalg::GenericOp>());
  std::optional<MappedOperand> copied = matchRearrangement(terms);
  return copied && copied->map.isIdentity() &&
                 copied->tensor.getType() == terms.getType()
             ? copied->tensor
             : terms;
}

/// Of the ones in `flags` that have the same indices on the `kept` axes, leaves
/// only the first.
static Value keepFirst(TensorBuilder &b, Value flags, ArrayRef<int64_t> kept) {
  TensorBuilder::Shape shape = b.getShape(flags);
  auto getPlace = [&] {
    return b.linearize(b.loopIndices(shape.size()), shape);
  };
  auto extents =
      llvm::map_to_vector(kept, [&](int64_t axis) { return shape[axis]; });
  Value none = b.fill(extents, b.countElements(shape).to(b.getI64Type()));
  Value first = b.reduce(std::ssize(shape), b.whole(flags), b.along(none, kept),
                         [&](ArrayRef<Term> x) -> SmallVector<Value> {
                           Term place = (x[0] > 0).select(getPlace(), x[1]);
                           return {arith::MinSIOp::create(b, place, x[1])};
                         })
                    .front();
  return b.generate(shape, {b.whole(flags), b.along(first, kept)},
                    [&](ArrayRef<Term> x) {
                      return getPlace().equals(x[1]).select(x[0], 0);
                    });
}

/// Finds `seed` and `cotangent` for a reduction.
LogicalResult BodyGradient::matchCombiner() {
  Operation *combiner = seed.getDefiningOp();
  Value running = body.getArguments().back(), init = op.getDpsInits().front();
  if (!isa_and_present<arith::AddFOp, arith::MaximumFOp, arith::MinimumFOp,
                       arith::MaxNumFOp, arith::MinNumFOp>(combiner) ||
      !running.hasOneUse() || *running.user_begin() != combiner ||
      (tape.isActive(init) && !isa<arith::AddFOp>(combiner)))
    return reportNoRule(op)
           << " for a reduction that is no sum, maximum or minimum";
  Value total = std::exchange(
      seed, combiner->getOperand(combiner->getOperand(0) == running));
  if (isa<arith::AddFOp>(combiner)) {
    tape.add(init, [&] { return cotangent.tensor; });
    return success();
  }
  // Equal extremes share the cotangent, except in a pooling window.
  Type sumType = getSumType(result.getType());
  Value winners = replay({}, [&](IRMapping &values, ArrayRef<Term>) {
    return b.term(values.lookupOrDefault(seed))
        .equals(values.lookup(total))
        .to(sumType);
  });
  SmallVector<unsigned> parallel;
  op.getParallelDims(parallel);
  auto kept = llvm::to_vector_of<int64_t>(parallel);
  if (!llvm::all_of(op.getIndexingMapsArray(), [](AffineMap map) {
        return map.isProjectedPermutation(/*allowZeroInResults=*/true);
      }))
    winners = keepFirst(b, winners, kept);
  Access counts = b.along(sumOverOthers(b, winners, kept), kept);
  cotangent = b.whole(b.generate(
      loops, {b.whole(winners), counts, cotangent}, [&](ArrayRef<Term> x) {
        return (x[0] > 0).select(x[2].to(sumType) / x[1], 0).to(x[2].getType());
      }));
  return success();
}

/// The cotangent of a scalar that the body reads, or null if that is zero.
Value BodyGradient::findTerms(Value leaf) {
  DenseSet<Value> dependent = {leaf};
  auto dependsOnLeaf = [&](Operation *inner) {
    return inner
        ->walk([&](Operation *user) -> WalkResult {
          return success(llvm::none_of(user->getOperands(), [&](Value operand) {
            return dependent.contains(operand);
          }));
        })
        .wasInterrupted();
  };
  // The bits of a float depend on it too, so that editing them is an error.
  for (Operation &inner : body.without_terminator())
    if (dependsOnLeaf(&inner) && !isa<arith::FPToSIOp, arith::FPToUIOp>(inner))
      dependent.insert_range(
          llvm::make_filter_range(inner.getResults(), [](Value each) {
            return !each.getType().isInteger(1);
          }));

  bool isReached = false;
  Value terms =
      replay(cotangent, [&](IRMapping &values, ArrayRef<Term> given) -> Value {
        DenseMap<Value, Term> known = {{seed, given[0]}};
        auto get = [&](Value value) {
          return b.term(values.lookupOrDefault(value));
        };
        for (Operation &inner : llvm::reverse(body.without_terminator())) {
          auto carrier = llvm::find_if(inner.getResults(), [&](Value each) {
            return dependent.contains(each) && known.contains(each);
          });
          if (carrier == inner.result_end() || *carrier == leaf)
            continue;
          if (inner.getNumRegions() && !std::exchange(hasFailed, true))
            reportNoRule(&inner);
          for (OpOperand &operand : inner.getOpOperands()) {
            if (hasFailed || !dependent.contains(operand.get()))
              continue;
            FailureOr<Value> part =
                differentiateScalar(tape, operand, known[*carrier], get);
            hasFailed = failed(part);
            if (Value added = part.value_or(Value())) {
              Term &total = known[operand.get()];
              total = total ? total + added : b.term(added);
            }
          }
        }
        isReached = known.contains(leaf);
        return isReached ? known[leaf] : given[0];
      });
  return isReached && !hasFailed ? terms : Value();
}

/// A reshape to `shape`, which differs only in its axes of extent 1. Unlike
/// the extents themselves, that tells which dynamic ones are equal.
static Value restoreUnitAxes(TensorBuilder &b, Value tensor,
                             TensorBuilder::Shape shape) {
  auto isUnit = [](OpFoldResult extent) {
    return isa<Attribute>(extent) && isOneInteger(extent);
  };
  TensorBuilder::Shape own = b.getShape(tensor);
  llvm::erase_if(own, isUnit);
  auto others = llvm::make_filter_range(shape, std::not_fn(isUnit));
  if (std::ssize(own) == llvm::range_size(others))
    llvm::copy(own, others.begin());
  return b.reshape(tensor, shape);
}

/// Sums `terms` into the shape of `operand`.
Value BodyGradient::gather(Value terms, OpOperand &operand) {
  AffineMap map = op.getMatchingIndexingMap(&operand);
  TensorBuilder::Shape shape = b.getShape(operand.get());
  // The loops that index the operand, and whether those read each element once.
  SmallVector<int64_t> kept;
  bool isCovered = true;
  for (auto [index, extent] :
       llvm::zip(map.getResults(), op.getShape(&operand))) {
    auto loop = dyn_cast<AffineDimExpr>(index);
    if (loop && !llvm::is_contained(kept, loop.getPosition()))
      kept.push_back(loop.getPosition());
    else
      isCovered &= extent == 1;
  }
  if (!isCovered) {
    Value positions = b.generate(loops, {}, [&](ArrayRef<Term>) {
      SmallVector<Value> point = b.loopIndices(loops.size());
      auto indices = llvm::map_to_vector(
          llvm::seq(map.getNumResults()), [&](unsigned axis) -> Value {
            return affine::AffineApplyOp::create(b, map.getSubMap(axis), point);
          });
      return b.linearize(indices, shape);
    });
    return b.scatter(ScatterKind::Add, tape.zerosLike(operand.get()), positions,
                     terms);
  }
  auto others = llvm::filter_to_vector(
      llvm::seq<int64_t>(std::ssize(loops)),
      [&](int64_t loop) { return !llvm::is_contained(kept, loop); });
  if (!llvm::all_of(others,
                    [&](int64_t loop) { return isOneInteger(loops[loop]); }))
    return restoreUnitAxes(b, sumOverOthers(b, terms, kept), shape);
  for (int64_t loop : others)
    kept.insert(kept.begin() + std::min<int64_t>(loop, std::ssize(kept)), loop);
  return restoreUnitAxes(b, b.transpose(terms, kept), shape);
}

LogicalResult BodyGradient::run() {
  if (op->hasAttr(straightThroughAttrName)) {
    tape.add(op->getOperand(0), [&] { return tape.findCotangent(result); });
    return success();
  }
  cotangent = accessLikeResult(tape.findCotangent(result));
  if (op.getNumReductionLoops() && failed(matchCombiner()))
    return failure();
  auto addToScalar = [&](Value scalar, Value terms) {
    tape.add(scalar, [&] {
      return b.extract(sumOverOthers(b, terms, {}), {}).to(scalar.getType());
    });
  };

  for (OpOperand *operand : op.getOpOperandsMatchingBBargs()) {
    Value source = operand->get();
    if (!tape.isActive(source) || !getElementTypeOrSelf(source).isFloat() ||
        (op.isDpsInit(operand) && op.getNumReductionLoops()))
      continue;
    Value terms = findTerms(op.getMatchingBlockArgument(operand));
    if (terms && isa<TensorType>(source.getType()))
      tape.add(source, [&] { return gather(terms, *operand); });
    else if (terms)
      addToScalar(source, terms);
  }

  SetVector<Value> captured;
  getUsedValuesDefinedAbove(op->getRegions(), captured);
  for (Value scalar : captured)
    if (tape.isActive(scalar) && scalar.getType().isFloat())
      if (Value terms = findTerms(scalar))
        addToScalar(scalar, terms);

  op->walk([&](tensor::ExtractOp read) {
    Value table = read.getTensor();
    if (!tape.isActive(table) || !read.getType().isFloat())
      return;
    if (read->getBlock() != &body && !std::exchange(hasFailed, true))
      reportNoRule(read->getParentOp());
    if (Value terms = hasFailed ? Value() : findTerms(read))
      tape.add(table, [&] {
        TensorBuilder::Shape shape = b.getShape(table);
        Value positions = replay({}, [&](IRMapping &values, ArrayRef<Term>) {
          auto indices =
              llvm::map_to_vector(read.getIndices(), [&](Value index) {
                return values.lookupOrDefault(index);
              });
          return b.linearize(indices, shape);
        });
        return b.scatter(ScatterKind::Add, tape.zerosLike(table), positions,
                         terms);
      });
  });
  return failure(hasFailed);
}

LogicalResult quant_peft::differentiateLinalg(Tape &tape, linalg::LinalgOp op) {
  if (op->getNumResults() != 1 || !op.hasPureTensorSemantics())
    return reportNoRule(op) << " for several results";
  if (std::optional<MatchedContraction> matched = matchContraction(op)) {
    Value cotangent = tape.findCotangent(op->getResult(0));
    tape.add(op.getDpsInits().front(), [&] { return cotangent; });
    differentiateContraction(tape, matched->contraction, cotangent,
                             matched->input, matched->kernel,
                             [&] { return tape.recall(matched->kernel); });
    return success();
  }
  return BodyGradient(tape, op).run();
}
