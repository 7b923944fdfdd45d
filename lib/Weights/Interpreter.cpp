//===- Interpreter.cpp - Elementwise ops on the host ----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// MLIR's folders would intern an attribute for each number, which is too slow
// for the codes of a model.
//
//===----------------------------------------------------------------------===//

#include "Interpreter.h"

#include "quant-peft/Analysis/LinalgMatchers.h"
#include "quant-peft/Dialect/QuantPeft/QuantPeft.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/Matchers.h"
#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/Parallel.h"

using namespace mlir;
using namespace mlir::quant_peft;

namespace {
/// Types of up to 32 bits are exact in this. Integers have their sign.
using Number = double;
using Function = std::function<Number(Number, Number, Number)>;

/// An op, and the registers that it reads. It writes the next one.
struct Step {
  Function function;
  std::array<size_t, 3> operands = {};
};

/// `loop / divisor * stride`
struct Offset {
  unsigned loop;
  int64_t divisor, stride;
};
} // namespace

static bool isSupported(Type type) {
  return type.isIndex() ||
         (type.isIntOrFloat() &&
          (type.isInteger()
               ? type.getIntOrFloatBitWidth() <= 32
               : isa<Float16Type, BFloat16Type, Float32Type>(type)));
}

static unsigned getWidth(Type type) {
  return type.isIndex() ? 53 : type.getIntOrFloatBitWidth();
}

static Function findIntegerFunction(Operation *op) {
  unsigned from = getWidth(op->getOperand(0).getType()),
           to = getWidth(op->getResult(0).getType());
  auto lift = [=](auto function) {
    return [=](Operation *) -> Function {
      return [=](Number x, Number y, Number) {
        return llvm::SignExtend64(function(int64_t(x), int64_t(y)), to);
      };
    };
  };
  uint64_t mask = llvm::maskTrailingOnes<uint64_t>(from);
  return TypeSwitch<Operation *, Function>(op)
      .Case<arith::ExtSIOp, arith::TruncIOp, arith::IndexCastOp>(
          lift([](int64_t x, int64_t) { return x; }))
      .Case<arith::ExtUIOp>(lift([=](int64_t x, int64_t) { return x & mask; }))
      .Case<arith::AddIOp>(lift(std::plus<>()))
      .Case<arith::SubIOp>(lift(std::minus<>()))
      .Case<arith::MulIOp>(lift(std::multiplies<uint64_t>()))
      .Case<arith::AndIOp>(lift(std::bit_and<>()))
      .Case<arith::OrIOp>(lift(std::bit_or<>()))
      .Case<arith::XOrIOp>(lift(std::bit_xor<>()))
      .Case<arith::MinSIOp>(lift(std::ranges::min))
      .Case<arith::MaxSIOp>(lift(std::ranges::max))
      .Case<arith::MinUIOp>(lift(
          [=](int64_t x, int64_t y) { return std::min(x & mask, y & mask); }))
      .Case<arith::ShLIOp>(
          lift([](uint64_t x, int64_t y) { return x << (y & 63); }))
      .Case<arith::ShRSIOp>(
          lift([](int64_t x, int64_t y) { return x >> (y & 63); }))
      .Case<arith::ShRUIOp>(
          lift([=](int64_t x, int64_t y) { return (x & mask) >> (y & 63); }))
      .Case([&](arith::CmpIOp compare) {
        return lift([predicate = compare.getPredicate()](int64_t x, int64_t y) {
          return arith::applyCmpPredicate(predicate, APInt(64, x),
                                          APInt(64, y));
        })(op);
      })
      .Default(nullptr);
}

static Function findFloatFunction(Operation *op) {
  FloatCodec codec(op->getResult(0).getType());
  auto lift = [=](auto function) {
    return [=](Operation *) -> Function {
      return [=](Number x, Number y, Number) {
        return codec.round(function(float(x), float(y)));
      };
    };
  };
  return TypeSwitch<Operation *, Function>(op)
      .Case<arith::ExtFOp, arith::TruncFOp, arith::SIToFPOp>(
          lift([](float x, float) { return x; }))
      .Case([&](arith::UIToFPOp cast) -> Function {
        Number range = std::ldexp(1, getWidth(cast.getIn().getType()));
        return [=](Number x, Number, Number) {
          return codec.round(x < 0 ? x + range : x);
        };
      })
      .Case<arith::AddFOp>(lift(std::plus<>()))
      .Case<arith::SubFOp>(lift(std::minus<>()))
      .Case<arith::MulFOp>(lift(std::multiplies<>()))
      .Case<arith::DivFOp>(lift(std::divides<>()))
      .Case<arith::NegFOp>(lift([](float x, float) { return -x; }))
      .Case<arith::MinimumFOp>(lift([](float x, float y) {
        return std::isnan(x) || x < y || (x == y && std::signbit(x)) ? x : y;
      }))
      .Case<arith::MaximumFOp>(lift([](float x, float y) {
        return std::isnan(x) || x > y || (x == y && std::signbit(y)) ? x : y;
      }))
      .Case<math::RoundEvenOp>(
          lift([](float x, float) { return std::rint(x); }))
      .Default(nullptr);
}

/// Null for an op that is not interpreted.
static Function findFunction(Operation *op) {
  if (op->getNumResults() != 1 || !op->getNumOperands() ||
      !llvm::all_of(op->getOperandTypes(), isSupported) ||
      !isSupported(op->getResult(0).getType()))
    return nullptr;
  if (isa<arith::SelectOp>(op))
    return [](Number flag, Number x, Number y) { return flag != 0 ? x : y; };
  if (isa<arith::FPToSIOp>(op))
    return
        [to = getWidth(op->getResult(0).getType())](Number x, Number, Number) {
          return std::abs(x) < 0x1p53 ? llvm::SignExtend64(int64_t(x), to) : 0;
        };
  if (auto compare = dyn_cast<arith::CmpFOp>(op))
    return [predicate = compare.getPredicate()](Number x, Number y, Number) {
      return -int(arith::applyCmpPredicate(predicate, APFloat(x), APFloat(y)));
    };
  return op->getResult(0).getType().isFloat() ? findFloatFunction(op)
                                              : findIntegerFunction(op);
}

/// Nothing unless each index is a loop, its quotient or a constant. The sum of
/// the constants goes to `first`.
static std::optional<SmallVector<Offset>>
findOffsets(AffineMap map, ArrayRef<int64_t> shape, int64_t &first) {
  SmallVector<Offset> offsets;
  SmallVector<int64_t> strides = computeStrides(shape);
  for (auto [index, stride] : llvm::zip(map.getResults(), strides)) {
    AffineExpr loop = index,
               divisor = getAffineConstantExpr(1, map.getContext());
    if (auto quotient = dyn_cast<AffineBinaryOpExpr>(index);
        index.getKind() == AffineExprKind::FloorDiv)
      std::tie(loop, divisor) = std::pair(quotient.getLHS(), quotient.getRHS());
    if (auto constant = dyn_cast<AffineConstantExpr>(index))
      first += constant.getValue() * stride;
    else if (isa<AffineDimExpr>(loop) && isa<AffineConstantExpr>(divisor))
      offsets.push_back({cast<AffineDimExpr>(loop).getPosition(),
                         cast<AffineConstantExpr>(divisor).getValue(), stride});
    else
      return std::nullopt;
  }
  return offsets;
}

static AffineMap getInputMap(linalg::LinalgOp op, OpOperand *input) {
  return getMappedOperand(op, op.getMatchingBlockArgument(input))->map;
}

Attribute quant_peft::describeMap(linalg::LinalgOp op) {
  if (!isMapLike(op) || op.hasDynamicShape() ||
      !op.getIndexingMapsArray().back().isIdentity() ||
      op.payloadUsesValueFromOperand(op.getDpsInitOperand(0)) ||
      !isSupported(getElementTypeOrSelf(op->getResult(0))))
    return {};
  Builder b(op.getContext());
  SmallVector<Attribute> parts = {TypeAttr::get(op->getResult(0).getType())};
  DenseMap<Value, Attribute> names;
  for (OpOperand *input : op.getDpsInputOperands()) {
    int64_t first = 0;
    auto type = dyn_cast<RankedTensorType>(input->get().getType());
    if (!type || !isSupported(type.getElementType()) ||
        !findOffsets(getInputMap(op, input), type.getShape(), first))
      return {};
    names[op.getMatchingBlockArgument(input)] = b.getIndexAttr(parts.size());
    parts.push_back(AffineMapAttr::get(getInputMap(op, input)));
  }
  for (Operation &inner : *op.getBlock()) {
    if (!isa<arith::ConstantOp, linalg::IndexOp, linalg::YieldOp>(inner) &&
        !findFunction(&inner))
      return {};
    parts.append({inner.getName().getIdentifier(), inner.getAttrDictionary(),
                  b.getTypeArrayAttr(inner.getResultTypes())});
    for (Value operand : inner.getOperands()) {
      TypedAttr constant;
      if (!parts.emplace_back(matchPattern(operand, m_Constant(&constant))
                                  ? b.getArrayAttr(constant)
                                  : names.lookup(operand)))
        return {};
    }
    for (Value result : inner.getResults())
      names[result] = b.getIndexAttr(parts.size());
  }
  return b.getArrayAttr(parts);
}

HostTensor quant_peft::interpretMap(linalg::LinalgOp op,
                                    ArrayRef<HostTensor> inputs) {
  HostTensor result(getTensorType(op->getResult(0)));
  ArrayRef<int64_t> shape = result.getShape();
  SmallVector<int64_t> firsts(inputs.size());
  SmallVector<SmallVector<Offset>> offsets;
  // The registers hold the inputs, the position, and then the steps.
  DenseMap<Value, size_t> registers;
  for (auto [number, input] : llvm::enumerate(op.getDpsInputOperands())) {
    registers[op.getMatchingBlockArgument(input)] = number;
    offsets.push_back(*findOffsets(getInputMap(op, input),
                                   inputs[number].getShape(), firsts[number]));
  }
  size_t firstStep = inputs.size() + shape.size();
  std::vector<Step> steps;
  auto addStep = [&](Value value, Step step) {
    steps.push_back(std::move(step));
    return registers[value] = firstStep + steps.size() - 1;
  };
  auto find = [&](Value value) {
    if (registers.contains(value))
      return registers[value];
    Attribute constant;
    matchPattern(value, m_Constant(&constant));
    Number number = isa<FloatAttr>(constant)
                        ? cast<FloatAttr>(constant).getValueAsDouble()
                        : cast<IntegerAttr>(constant).getValue().getSExtValue();
    return addStep(value, {[=](Number, Number, Number) { return number; }});
  };
  for (Operation &inner : op.getBlock()->without_terminator()) {
    if (auto index = dyn_cast<linalg::IndexOp>(inner)) {
      registers[index] = inputs.size() + index.getDim();
    } else if (Step step{findFunction(&inner)}; step.function) {
      step.operands.fill(find(inner.getOperand(0)));
      llvm::transform(inner.getOperands(), step.operands.begin(), find);
      addStep(inner.getResult(0), step);
    }
  }
  size_t yielded = find(op.getBlock()->back().getOperand(0));

  constexpr int64_t elementsPerTask = 1 << 14;
  int64_t count = result.getNumElements();
  llvm::parallelFor(
      0, llvm::divideCeil(count, elementsPerTask), [&](int64_t task) {
        int64_t begin = task * elementsPerTask;
        SmallVector<int64_t> position =
            delinearize(begin, computeStrides(shape));
        std::vector<Number> values(firstStep + steps.size());
        for (int64_t index :
             llvm::seq(begin, std::min(begin + elementsPerTask, count))) {
          for (auto [input, first, parts, value] :
               llvm::zip(inputs, firsts, offsets, values)) {
            int64_t at = first;
            for (auto [loop, divisor, stride] : parts)
              at += (divisor == 1 ? position[loop] : position[loop] / divisor) *
                    stride;
            value = input.loadNumber(at);
          }
          llvm::copy(position, values.begin() + inputs.size());
          for (auto [number, step] : llvm::enumerate(steps))
            values[firstStep + number] = step.function(
                values[step.operands[0]], values[step.operands[1]],
                values[step.operands[2]]);
          result.storeNumber(index, values[yielded]);
          for (size_t axis : llvm::reverse(llvm::seq(shape.size()))) {
            if (++position[axis] < shape[axis])
              break;
            position[axis] = 0;
          }
        }
      });
  return result;
}
