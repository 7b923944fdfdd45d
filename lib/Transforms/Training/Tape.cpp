//===- Tape.cpp - Reverse-mode differentiation ----------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Transforms/Training/Tape.h"

#include "Idioms.h"
#include "quant-peft/Transforms/OpInputs.h"

#include "quant-peft/Analysis/GradientMark.h"
#include "quant-peft/Analysis/LinalgMatchers.h"
#include "quant-peft/Dialect/Exec/KernelInterface.h"

#include "mlir/Dialect/Linalg/Transforms/Transforms.h"
#include "mlir/Transforms/WalkPatternRewriteDriver.h"

using namespace mlir;
using namespace mlir::quant_peft;

#include "quant-peft/Transforms/Training/Differentiable.cpp.inc"

LogicalResult quant_peft::checkHasGradientMarks(ModuleOp module) {
  if (!module->hasAttr(inferenceAttrName))
    return success();
  return emitError(UnknownLoc::get(module.getContext()))
         << "this model was imported for inference, which dropped its "
            "stop_gradient; import it again with the option for-training";
}

InFlightDiagnostic quant_peft::reportNoRule(Operation *op) {
  return emitError(op->getLoc())
         << "'" << op->getName() << "' has no gradient rule"
         << (isa<scf::ForOp>(op) ? "; to unroll it, import the model with the "
                                   "option for-training"
                                 : "");
}

Value quant_peft::sumOverOthers(TensorBuilder &b, Value terms,
                                ArrayRef<int64_t> kept) {
  RankedTensorType type = getTensorType(terms);
  TensorBuilder::Shape whole = b.getShape(terms),
                       shape = llvm::map_to_vector(
                           kept, [&](int64_t axis) { return whole[axis]; });
  Value zeros = b.fill(shape, b.constant(getSumType(type), 0));
  return b
      .reduce(type.getRank(), b.whole(terms), b.along(zeros, kept),
              [](ArrayRef<Term> x) -> SmallVector<Value> {
                return {x[1] + x[0].to(x[1].getType())};
              })
      .front();
}

Tape::Tape(TensorBuilder &builder, ArrayRef<Value> parameters)
    : b(builder), active(llvm::from_range, parameters), parameterOnly(active) {}

/// A mask has an element for each row and key, but mostly comes from a few
/// comparisons of their positions. Storing it would undo what attention's
/// kernels save.
static void keepUnstored(Value mask) {
  Operation *op = mask ? mask.getDefiningOp() : nullptr;
  if (!op || !isa<RankedTensorType>(mask.getType()) ||
      op->hasAttr(unstoredAttrName) ||
      llvm::count_if(getTensorType(mask).getShape(),
                     [](int64_t extent) { return extent != 1; }) < 2)
    return;
  if (auto map = dyn_cast<linalg::LinalgOp>(op); isMapLike(map)) {
    if (!llvm::all_of(*map.getBlock(), [](Operation &inner) {
          return isa<arith::ArithDialect, linalg::LinalgDialect>(
              inner.getDialect());
        }))
      return;
    op->setDiscardableAttr(unstoredAttrName, UnitAttr::get(op->getContext()));
  } else if (!exec::isBufferView(op) && !isa<tensor::ExtractSliceOp>(op)) {
    return;
  }
  for (Value operand : op->getOperands())
    keepUnstored(operand);
}

void Tape::prepare(func::FuncOp function) {
  RewritePatternSet patterns(function.getContext());
  linalg::populateElementwiseToLinalgConversionPatterns(patterns);
  linalg::populateDecomposePadPatterns(patterns);
  walkAndApplyPatterns(function, std::move(patterns));
  function.walk([](AttentionOp op) {
    keepUnstored(op.getMask());
    keepUnstored(op.getBias());
  });
}

void Tape::record(Block::iterator first) {
  for (Operation &op : llvm::make_range(first, b.getInsertionPoint())) {
    SetVector<Value> inputs = getInputs(&op);
    if (llvm::all_of(
            inputs, [&](Value input) { return parameterOnly.contains(input); }))
      parameterOnly.insert_range(op.getResults());
    if (stopsGradient(&op) || isa<tensor::DimOp>(op) ||
        llvm::none_of(inputs, [&](Value input) { return isActive(input); }))
      continue;
    ops.push_back(&op);
    kinks.insert_range(findCancellingKinks(&op));
    // Codes carry the cotangent of the floats that they stand for.
    for (Value result : op.getResults())
      if (getElementTypeOrSelf(result).isFloat() || isa<QuantizeOp>(op))
        active.insert(result);
  }
}

void Tape::recomputeBetweenCheckpoints() {
  auto isActivation = [&](Value value) {
    return isActive(value) && !parameterOnly.contains(value) &&
           isa<TensorType>(value.getType());
  };
  DenseSet<Value> live;
  for (Operation *op : llvm::reverse(ops)) {
    if (live.size() == 1)
      checkpoints.insert(*live.begin());
    for (Value result : op->getResults())
      if (live.erase(result) && !checkpoints.contains(result))
        forgotten.insert(result);
    live.insert_range(llvm::make_filter_range(getInputs(op), isActivation));
  }
}

Value Tape::recall(Value value) {
  if (!forgotten.contains(value))
    return value;
  if (!recomputed.contains(value)) {
    // The barrier keeps the copies from being merged with their originals.
    for (Value input : getInputs(value.getDefiningOp())) {
      if (checkpoints.contains(input) && !recomputed.contains(input))
        recomputed.map(input, b.barrier(input));
      recall(input);
    }
    b.clone(*value.getDefiningOp(), recomputed);
  }
  return recomputed.lookup(value);
}

Value Tape::zerosLike(Value value) {
  Value zero = b.constant(getElementTypeOrSelf(value), 0);
  return isa<TensorType>(value.getType()) ? b.fill(b.getShape(value), zero)
                                          : zero;
}

void Tape::add(Value value, function_ref<Value()> cotangent) {
  if (!isActive(value))
    return;
  Value sum = cotangent(), earlier = findCotangent(value);
  if (Type type = getElementTypeOrSelf(value); isa<TensorType>(value.getType()))
    sum = b.convert(sum, type.isFloat() ? type : b.getF32Type());
  if (isa<TensorType>(value.getType()))
    sum = b.castTo(sum, getTensorType(value).clone(getElementTypeOrSelf(sum)));
  if (earlier)
    sum = isa<TensorType>(value.getType())
              ? b.map({earlier, sum},
                      [](ArrayRef<Term> x) { return x[0] + x[1]; })
              : b.term(earlier) + sum;
  cotangents[value] = sum;
}

Value Tape::getCotangent(Value value) {
  Value known = findCotangent(value);
  return known ? known : zerosLike(value);
}

LogicalResult Tape::unwind() {
  while (!ops.empty()) {
    Operation *op = ops.pop_back_val();
    if (llvm::none_of(op->getResults(),
                      [&](Value result) { return findCotangent(result); }))
      continue;

    b.setLoc(op->getLoc());
    if (failed(differentiate(*this, op)))
      return failure();
  }
  return success();
}
