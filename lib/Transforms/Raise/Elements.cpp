//===- Elements.cpp - Follows an element through views and maps -----------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Elements.h"

#include "quant-peft/Analysis/LinalgMatchers.h"
#include "quant-peft/Dialect/Exec/Exec.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;
using namespace mlir::quant_peft;
using Digit = Element::Digit;
using Digits = SmallVector<Digit>;
using Position = Element::Position;

/// Divides `index`, and returns the remainder. If the last stretch
/// `mayBeShort`, only the quotient has a meaning.
static std::optional<Digits> divide(Digits &index, int64_t divisor,
                                    bool mayBeShort = false) {
  Digits remainder;
  while (divisor > 1 && !index.empty()) {
    Digit &last = index.back();
    if (divisor % last.extent == 0) {
      divisor /= last.extent;
      remainder.insert(remainder.begin(), index.pop_back_val());
      continue;
    }
    if (last.extent % divisor && !(mayBeShort && index.size() == 1))
      return std::nullopt;
    remainder.insert(remainder.begin(), {last.axis, last.stride, divisor});
    last.stride *= divisor;
    last.extent = llvm::divideCeilSigned(last.extent, divisor);
    if (last.extent == 1)
      index.pop_back();
    break;
  }
  return remainder;
}

static std::optional<Position> reshape(Digits flat, ArrayRef<int64_t> shape) {
  Position at(shape.size());
  for (auto [index, extent] : llvm::reverse(llvm::zip(at, shape))) {
    std::optional<Digits> remainder = divide(flat, extent);
    if (!remainder)
      return std::nullopt;
    index = *remainder;
  }
  return at;
}

/// Nothing unless `map` reads all of a tensor of that `shape`.
static std::optional<Position> apply(AffineMap map, const Position &loops,
                                     ArrayRef<int64_t> shape) {
  Position at;
  for (auto [expression, extent] : llvm::zip(map.getResults(), shape)) {
    AffineExpr loop = expression;
    int64_t divisor = 1;
    if (auto quotient = dyn_cast<AffineBinaryOpExpr>(loop);
        loop.getKind() == AffineExprKind::FloorDiv &&
        isa<AffineConstantExpr>(quotient.getRHS())) {
      loop = quotient.getLHS();
      divisor = cast<AffineConstantExpr>(quotient.getRHS()).getValue();
    }
    Digits &index = at.emplace_back();
    if (auto dimension = dyn_cast<AffineDimExpr>(loop))
      index = loops[dimension.getPosition()];
    if (!divide(index, divisor, /*mayBeShort=*/true) ||
        extent != llvm::product_of(llvm::map_range(
                      index, [](const Digit &digit) { return digit.extent; })))
      return std::nullopt;
  }
  return at;
}

SmallVector<Digit> Element::getDigits() const {
  Digits digits;
  for (const Digits &index : at)
    digits.append(index);
  return digits;
}

Element Element::get(Value root) {
  Position at;
  for (auto [axis, extent] : llvm::enumerate(getTensorType(root).getShape()))
    at.push_back(Digits(extent > 1, {static_cast<int64_t>(axis), 1, extent}));
  return follow(root, at);
}

Element Element::follow(Value tensor, const Position &at) {
  Element element;
  element.tensor = tensor;
  element.at = at;
  if (Value source = matchReshape(tensor))
    if (std::optional<Position> before =
            reshape(element.getDigits(), getTensorType(source).getShape()))
      return follow(source, *before);
  auto op = tensor.getDefiningOp<linalg::LinalgOp>();
  if (!isMapLike(op) || op->hasAttr(barrierAttrName) ||
      !exec::findChecks(op).empty())
    return element;
  element.scalar = op.getBlock()->back().getOperand(0);
  element.loops = at;
  if (std::optional<MappedOperand> source =
          getMappedOperand(op, element.scalar))
    if (std::optional<Position> before =
            apply(source->map, at, getTensorType(source->tensor).getShape()))
      return follow(source->tensor, *before);
  if (auto argument = dyn_cast<BlockArgument>(element.scalar);
      argument && isa<linalg::FillOp>(op))
    element.scalar = op->getOperand(0);
  return element;
}

Element Element::getOperand(unsigned number) const {
  Element operand;
  operand.scalar = getOp()->getOperand(number);
  operand.loops = loops;
  if (auto op = dyn_cast<linalg::LinalgOp>(getOp()->getParentOp()))
    if (std::optional<MappedOperand> source =
            getMappedOperand(op, operand.scalar))
      if (std::optional<Position> before = apply(
              source->map, loops, getTensorType(source->tensor).getShape()))
        return follow(source->tensor, *before);
  return operand;
}

static bool isMoreSignificant(const Digit &lhs, const Digit &rhs) {
  return std::pair(lhs.axis, rhs.stride) < std::pair(rhs.axis, lhs.stride);
}

std::optional<SmallVector<int64_t>>
Element::findStrides(ArrayRef<int64_t> shape) const {
  Digits digits = getDigits();
  llvm::sort(digits, isMoreSignificant);
  SmallVector<int64_t> strides(shape);
  for (auto [axis, stride, extent] : digits) {
    bool isTop = strides[axis] == shape[axis];
    if (isTop ? llvm::divideCeilSigned(shape[axis], stride) != extent
              : stride * extent != strides[axis])
      return std::nullopt;
    strides[axis] = stride;
  }
  return strides;
}

Value Element::arrange(TensorBuilder &b, int64_t rank) const {
  Digits digits = getDigits();
  auto order = llvm::to_vector(llvm::seq<int64_t>(std::ssize(digits)));
  llvm::sort(order, [&](int64_t lhs, int64_t rhs) {
    return isMoreSignificant(digits[lhs], digits[rhs]);
  });
  SmallVector<int64_t> split, shape(rank, 1);
  for (const Digit &digit : digits) {
    split.push_back(digit.extent);
    shape[digit.axis] *= digit.extent;
  }
  return b.reshape(isIdentityPermutation(order)
                       ? tensor
                       : b.transpose(b.reshape(tensor, split), order),
                   shape);
}
