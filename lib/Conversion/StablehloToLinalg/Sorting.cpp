//===- Sorting.cpp - Rules for sort and top_k -----------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// A merge sort of indices. In each pass, every element of the result finds its
// own source by a binary search, so that a pass is an ordinary parallel kernel
// on any target. That takes n log(n)^2 steps, and is stable.
//
//===----------------------------------------------------------------------===//

#include "Rules.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/StringSwitch.h"

using namespace mlir;
using namespace mlir::quant_peft;

static constexpr int64_t selectionBlock = 16;

/// The bits in an index that is not negative.
static Term getBitWidth(TensorBuilder &b, Term index) {
  Term zeros = index.to(b.getI64Type()).apply<math::CountLeadingZerosOp>();
  return b.index(64) - toIndex(b, zeros, /*isUnsigned=*/false);
}

Value quant_peft::forEachPowerOfTwo(TensorBuilder &b, Term limit, Value state,
                                    function_ref<Value(Value, Term)> step) {
  return b
      .loop(0, getBitWidth(b, (limit - 1).max(0)), b.term(state),
            [&](Term exponent, ArrayRef<Term> current) {
              return ScalarBuilder::Terms{
                  b.term(step(current[0], b.index(1) << exponent))};
            })
      .front();
}

Term quant_peft::findFirst(TensorBuilder &b, Term low, Term high,
                           function_ref<Term(Term)> holds) {
  // One step too many asks about the last index again, and changes nothing.
  return b
      .loop(0, getBitWidth(b, (high - low).max(0)), {low, high},
            [&](Term, ArrayRef<Term> range) -> ScalarBuilder::Terms {
              Term middle = ((range[0] + range[1]) >> 1).min(high - 1),
                   isPast = holds(middle);
              return {isPast.select(range[0], (middle + 1).min(range[1])),
                      isPast.select(middle.max(range[0]), range[1])};
            })
      .front();
}

/// findOrder() with all elements taking part.
static Value mergeRuns(TensorBuilder &b, ArrayRef<OpFoldResult> shape,
                       int64_t axis, Term needed, Precedes precedes) {
  Term length = b.term(shape[axis]);
  Type indexType = b.getIntegerType(
      llvm::isInt<32>(length.getConstant().value_or(INT64_MAX)) ? 32 : 64);

  // Merges each two runs of `width`, of which only `needed` are in order.
  auto merge = [&](Value order, Term width) {
    return b.generate(shape, {}, [&](ArrayRef<Term>) {
      Values position = b.loopIndices(shape.size());
      Term index = b.term(position[axis]), first = index & -(width * 2),
           second = first + width, rank = index - first,
           run = width.min(needed), numFirst = run.min(length - first),
           numSecond = run.min(length - second).max(0);
      auto locate = [&](Term place) {
        Values at = position;
        at[axis] = place.min(length - 1);
        at[axis] = b.extract(order, at).to(b.getIndexType());
        return at;
      };
      auto secondPrecedes = [&](Term taken) {
        Values candidate = locate(second + rank - taken);
        return precedes(candidate, locate(first + taken));
      };

      // How many of the elements before this one come from the first run.
      Term most = rank.min(numFirst),
           fewest = (rank < needed).select((rank - numSecond).max(0), most),
           taken = findFirst(b, fewest, most, [&](Term count) {
             Values last = locate(second + rank - 1 - count);
             return precedes(last, locate(first + count));
           });
      Term isSecond = (rank - taken < numSecond) &
                      ((taken >= numFirst) | secondPrecedes(taken));
      Term place = isSecond.select(second + rank - taken, first + taken);
      return b.term(locate(place)[axis]).to(indexType);
    });
  };
  Value unsorted = b.generate(shape, {}, [&](ArrayRef<Term>) {
    return b.loopIndex(axis).to(indexType);
  });
  return forEachPowerOfTwo(b, length, unsorted, merge);
}

/// The first `needed` elements lie in the `needed` blocks whose own first ones
/// come first, so only those are sorted. `precedes` must break all ties.
static Value sortBestBlocks(TensorBuilder &b, ArrayRef<OpFoldResult> shape,
                            int64_t axis, int64_t needed, Precedes precedes) {
  Term length = b.term(shape[axis]);
  auto along = [&](Term extent) {
    Shape other(shape);
    other[axis] = toExtent(extent);
    return other;
  };
  auto moveTo = [&](ValueRange position, Term index) {
    Values moved = position;
    moved[axis] = index;
    return moved;
  };
  auto read = [&](Value indices, ValueRange position) {
    return b.extract(indices, position).to(b.getIndexType());
  };

  Term numBlocks = length.divideCeil(selectionBlock);
  Value leaders = b.generate(along(numBlocks), {}, [&](ArrayRef<Term>) {
    Values position = b.loopIndices(shape.size());
    Term first = b.term(position[axis]) * selectionBlock;
    auto challenge = [&](Term index, ArrayRef<Term> best) {
      return ScalarBuilder::Terms{
          precedes(moveTo(position, index), moveTo(position, best[0]))
              .select(index, best[0])};
    };
    return b
        .loop(first + 1, (first + selectionBlock).min(length), first, challenge)
        .front()
        .to(b.getI64Type());
  });
  Value blocks = mergeRuns(b, along(numBlocks), axis, b.index(needed),
                           [&](ValueRange x, ValueRange y) {
                             Values left = moveTo(x, read(leaders, x));
                             return precedes(left, moveTo(y, read(leaders, y)));
                           });

  // Candidates from past the end of the last block come last.
  Term numCandidates = b.index(needed * selectionBlock);
  auto locate = [&](ValueRange candidate) {
    Term number = b.term(candidate[axis]);
    return read(blocks, moveTo(candidate, number / selectionBlock)) *
               selectionBlock +
           number % selectionBlock;
  };
  Value order =
      mergeRuns(b, along(numCandidates), axis, b.index(needed),
                [&](ValueRange x, ValueRange y) {
                  Term left = locate(x), right = locate(y);
                  Values first = moveTo(x, left.min(length - 1));
                  Term isAhead =
                      precedes(first, moveTo(y, right.min(length - 1)));
                  return (left < length) & ((right >= length) | isAhead);
                });
  return b.generate(shape, {}, [&](ArrayRef<Term>) {
    Values position = b.loopIndices(shape.size());
    position[axis] = b.term(position[axis]).min(numCandidates - 1);
    return locate(moveTo(position, read(order, position)))
        .min(length - 1)
        .to(b.getI64Type());
  });
}

Value quant_peft::findOrder(TensorBuilder &b, ArrayRef<OpFoldResult> shape,
                            int64_t axis, Term needed, Precedes precedes) {
  int64_t few = needed.getConstant().value_or(0);
  if (few == 0 ||
      2 * few * selectionBlock > getConstantIntValue(shape[axis]).value_or(0))
    return mergeRuns(b, shape, axis, needed, precedes);
  return sortBestBlocks(b, shape, axis, few, [&](ValueRange x, ValueRange y) {
    Term isAhead = precedes(x, y);
    return (b.term(x[axis]) < y[axis]).select(precedes(y, x) ^ 1, isAhead);
  });
}

/// The elements of `tensor` that `order` names, for each position in `shape`.
static Value take(TensorBuilder &b, Value tensor, Value order, int64_t axis,
                  ArrayRef<OpFoldResult> shape) {
  return b.generate(shape, {}, [&](ArrayRef<Term>) {
    Values position = b.loopIndices(shape.size());
    position[axis] = b.extract(order, position).to(b.getIndexType());
    return b.extract(tensor, position);
  });
}

/// How far along `axis` the results of `op` are used, if slices alone take from
/// them, as in the decomposition of `top_k`.
static std::optional<int64_t> findUsedLength(SourceOp &op, int64_t axis) {
  int64_t length = 0;
  for (Operation *user : op->getUsers()) {
    auto limits = user->getAttrOfType<DenseI64ArrayAttr>("limit_indices");
    if (SourceOp(user).getKind() != "slice" || !limits || axis >= limits.size())
      return std::nullopt;
    length = std::clamp<int64_t>(limits[axis], length, INT32_MAX);
  }
  return length;
}

/// The one op of a comparator that only compares two floats, or null. NaNs
/// would make that no order, in which a merge loses elements, so they are put
/// last.
static Operation *findPlainComparison(Block &comparator) {
  SourceOp only(&comparator.front());
  bool isPlain = comparator.getOperations().size() == 2 &&
                 only.getKind() == "compare" && only->getNumOperands() == 2 &&
                 only.readEnum("compare_type") != "TOTALORDER" &&
                 llvm::all_of(only->getOperands(), [&](Value operand) {
                   return operand.getParentBlock() == &comparator &&
                          getElementTypeOrSelf(operand).isFloat();
                 });
  return isPlain ? &comparator.front() : nullptr;
}

/// Whether the first element of each pair in `arguments` comes first.
static Term applyComparator(TensorBuilder &b, SourceOp &op, Block &comparator,
                            ArrayRef<Term> arguments) {
  Term precedes =
      b.term(applyBody(b, op, comparator, arguments, b.getI1Type())[0]);
  Operation *comparison = findPlainComparison(comparator);
  if (!comparison)
    return precedes;
  unsigned first =
      cast<BlockArgument>(comparison->getOperand(0)).getArgNumber() / 2 * 2;
  return (arguments[first].isNaN() ^ 1) &
         (arguments[first + 1].isNaN() | precedes);
}

/// Sorts an operand for each result by the comparator of `op`, and gives the
/// first `kept` along `axis`, or else all.
static Values sortOperands(TensorBuilder &b, SourceOp &op, int64_t axis,
                           OpFoldResult kept = {}) {
  size_t count = op->getNumResults();
  Block *comparator = op.getBody(2 * count, 1);
  if (!op.expect(count && op.getOperands().size() >= count && comparator,
                 "a comparator with two arguments for each operand"))
    return {};
  ArrayRef<Value> operands = op.getOperands().take_front(count);
  axis += axis < 0 ? op.getRank(0) : 0;
  for (size_t i : llvm::seq(count))
    op.expect(op.getShape(i) == op.getShape(0), "operands of one shape");
  if (!op.expectAxes({axis}, op.getRank(0)))
    return {};

  Shape shape = b.getShape(operands.front()), taken = shape;
  for (Value operand : operands.drop_front())
    for (auto [own, first] : llvm::zip(b.getShape(operand), shape))
      op.require(b, b.term(own).equals(b.term(first)), "operands of one shape");
  if (kept)
    taken[axis] = kept;
  if (!op.require(b,
                  (b.term(taken[axis]) >= 0) &
                      (b.term(taken[axis]) <= b.term(shape[axis])),
                  "a k within its axis"))
    return {};

  std::optional<int64_t> used = kept ? std::nullopt : findUsedLength(op, axis);
  Value order =
      findOrder(b, shape, axis, used ? b.index(*used) : b.term(taken[axis]),
                [&](ValueRange left, ValueRange right) {
                  SmallVector<Term> arguments;
                  for (Value operand : operands)
                    arguments.append(
                        {b.extract(operand, left), b.extract(operand, right)});
                  return applyComparator(b, op, *comparator, arguments);
                });
  return llvm::map_to_vector(operands, [&](Value operand) {
    return take(b, operand, order, axis, taken);
  });
}

static Values convertSort(TensorBuilder &b, SourceOp &op) {
  int64_t axis = op->getAttr("dimension") ? op.readInteger("dimension") : -1;
  return sortOperands(b, op, axis);
}

/// The exact answer, as XLA gives it off a TPU. A symbolic k follows the
/// values, the indices and their initial elements.
static Values convertApproximateTopK(TensorBuilder &b, SourceOp &op) {
  constexpr size_t countOperand = 4;
  bool isDynamic = op.getKind() == "dynamic_approx_top_k";
  auto options = op->getAttrOfType<DictionaryAttr>("mhlo.backend_config");
  auto given = options ? options.getAs<IntegerAttr>("reduction_dim") : nullptr;
  int64_t axis = given ? given.getValue().trySExtValue().value_or(-1) : -1;
  if (!op.expect(op->getNumResults() == 2, "two results") ||
      !op.expect(!isDynamic || op.getOperands().size() > countOperand,
                 "an operand for k") ||
      !op.expectAxes({axis}, op.getResultType().getRank()))
    return {};
  OpFoldResult count =
      isDynamic ? op.readIndices(b, countOperand, 1).front()
                : b.getIndexAttr(op.getResultType().getDimSize(axis));
  return op.isValid() ? sortOperands(b, op, axis, count) : Values();
}

/// The result's type says how many there are, unless an operand does.
static Values convertTopK(TensorBuilder &b, SourceOp &op) {
  bool isDynamic = op.getKind() == "dynamic_top_k";
  if (!op.expect(op.getOperands().size() == 1U + isDynamic &&
                     op->getNumResults() == 2 && op.getRank(0) > 0 &&
                     op.getResultType().getRank() == op.getRank(0),
                 "an operand, and two results of its rank"))
    return {};
  Value input = op.getOperand(0);
  int64_t axis = op.getRank(0) - 1;
  Shape shape = b.getShape(input), kept = shape;
  kept.back() = isDynamic
                    ? op.readIndices(b, 1, 1).front()
                    : b.getIndexAttr(op.getResultType().getShape().back());
  Term count = b.term(kept.back());
  op.require(b, (count >= 0) & (count <= b.term(shape.back())),
             "a k within the last axis");
  kept = op.completeShape(b, kept);
  if (!op.isValid())
    return {};

  auto options = op->getAttrOfType<DictionaryAttr>("mhlo.attributes");
  bool wantsSmallest =
      options && options.get("largest") == b.getBoolAttr(false);
  auto getKey = [&](ValueRange position) {
    Term element = b.extract(input, position);
    return element.isFloat() ? getTotalOrder(b, element) : element;
  };
  Value order =
      findOrder(b, shape, axis, count, [&](ValueRange x, ValueRange y) {
        Term first = getKey(wantsSmallest ? y : x),
             second = getKey(wantsSmallest ? x : y);
        return b.term(Value(
            arith::CmpIOp::create(b,
                                  op.isUnsigned(0) ? arith::CmpIPredicate::ugt
                                                   : arith::CmpIPredicate::sgt,
                                  first, second)));
      });
  Value indices = b.generate(kept, {}, [&](ArrayRef<Term>) {
    return b.extract(order, b.loopIndices(kept.size())).to(b.getI32Type());
  });
  return {take(b, input, order, axis, kept), indices};
}

TensorRule quant_peft::findSortingRule(StringRef kind) {
  return llvm::StringSwitch<TensorRule>(kind)
      .Cases({"ApproxTopK", "dynamic_approx_top_k"}, convertApproximateTopK)
      .Case("sort", convertSort)
      .Cases({"top_k", "topk", "dynamic_top_k"}, convertTopK)
      .Default(nullptr);
}
