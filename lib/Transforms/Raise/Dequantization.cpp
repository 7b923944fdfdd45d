//===- Dequantization.cpp - Finds the codes behind floats -----------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Dequantization.h"

#include "Elements.h"

#include "quant-peft/Analysis/WeightPath.h"
#include "quant-peft/Codegen/Builders/Codes.h"
#include "quant-peft/Weights/Evaluator.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;
using namespace mlir::quant_peft;
using Shape = SmallVector<int64_t>;

static bool isUnsignedCast(Operation *op) {
  return isa<arith::ExtUIOp, arith::UIToFPOp>(op);
}

/// Whether `op` is one of these casts, and not to a float that cannot hold a
/// code.
template <typename... Casts>
static bool isCast(Operation *op) {
  if (!isa_and_present<Casts...>(op))
    return false;
  Type type = op->getResult(0).getType();
  return !type.isFloat() || type.getIntOrFloatBitWidth() >= 16;
}

static bool isWidening(Operation *op) {
  return isCast<arith::ExtSIOp, arith::ExtUIOp, arith::SIToFPOp,
                arith::UIToFPOp, arith::ExtFOp>(op);
}

namespace {
/// The codes, the zero points or the scales: numbers that are known at compile
/// time, and then widened.
class Numbers {
public:
  static std::optional<Numbers> match(Element element, ArrayRef<int64_t> shape);
  static Numbers repeat(TypedAttr number, ArrayRef<int64_t> shape);

  /// That of the numbers before they are widened.
  Type getType() const {
    return constant ? constant.getType() : getElementTypeOrSelf(base.tensor);
  }
  /// Whether all are known to be integers within these bounds.
  bool lieWithin(int64_t lowest, int64_t highest, const WeightStore &store);
  /// One for each `sharing` elements of the root, less `bias`, in `type`.
  Value build(TensorBuilder &b, ArrayRef<int64_t> shape,
              ArrayRef<int64_t> sharing, Type type, int64_t bias = 0) const;

  /// For each axis of the root, how many elements share a number.
  Shape strides;

private:
  bool isUnsigned() const {
    return !casts.empty() && isUnsignedCast(casts.back());
  }

  /// One of the two.
  Element base;
  TypedAttr constant;
  /// The last applies first.
  SmallVector<Operation *> casts;
  std::optional<HostTensor> data;
};

/// `(codes - zero) * scale`, or `(codes - zero) / scale`.
struct Formula {
  Numbers codes, zero, scale;
  bool divides;
  /// Of the subtraction, if that is on integers.
  unsigned width;
};
} // namespace

Numbers Numbers::repeat(TypedAttr number, ArrayRef<int64_t> shape) {
  Numbers numbers;
  numbers.constant = number;
  numbers.strides.assign(shape);
  return numbers;
}

std::optional<Numbers> Numbers::match(Element element,
                                      ArrayRef<int64_t> shape) {
  // The deepest wins, since it has the narrowest type and the fewest elements.
  std::vector<Numbers> found;
  SmallVector<Operation *> casts;
  while (true) {
    SplatElementsAttr splat;
    TypedAttr number;
    if (element.tensor && matchPattern(element.tensor, m_Constant(&splat)))
      number = splat.getSplatValue<TypedAttr>();
    if (number ||
        (element.scalar && matchPattern(element.scalar, m_Constant(&number)))) {
      found.push_back(repeat(number, shape));
      found.back().casts = casts;
    } else if (std::optional<Shape> strides = element.findStrides(shape);
               strides && element.tensor) {
      Numbers &numbers = found.emplace_back();
      numbers.base = element;
      numbers.strides = *strides;
      numbers.casts = casts;
    }
    // A negative number would not survive being read as unsigned.
    Operation *op = element.getOp();
    if (!isWidening(op) ||
        (!casts.empty() && isUnsignedCast(casts.back()) && !isUnsignedCast(op)))
      break;
    casts.push_back(op);
    element = element.getOperand(0);
  }
  for (Numbers &numbers : llvm::reverse(found)) {
    if (numbers.constant || getConstantKey(numbers.base.tensor))
      return numbers;
    // To store a float for each code would undo the quantization.
    if ((numbers.getType().isInteger() ||
         computeProduct(numbers.strides) > 1) &&
        precompute(numbers.base.tensor))
      return numbers;
  }
  return std::nullopt;
}

bool Numbers::lieWithin(int64_t lowest, int64_t highest,
                        const WeightStore &store) {
  Type type = getType();
  double range = std::ldexp(1, type.getIntOrFloatBitWidth());
  auto fits = [&](double number) {
    number += isUnsigned() && number < 0 ? range : 0;
    return number >= lowest && number <= highest &&
           number == std::trunc(number);
  };
  if (auto real = dyn_cast_if_present<FloatAttr>(constant))
    return fits(real.getValueAsDouble());
  if (constant)
    return fits(cast<IntegerAttr>(constant).getValue().getSExtValue());
  if (type.isInteger() &&
      llvm::all_of(std::array{-range / 2, -1.0, 0.0, range / 2 - 1}, fits))
    return true;
  if (!data && hasData(base.tensor, store)) {
    QuantizationErrors errors;
    // A fault in the weights is reported when they are packed.
    ScopedDiagnosticHandler quiet(type.getContext(), [](Diagnostic &) {});
    data = Evaluator(store, errors).evaluate(base.tensor);
  }
  return data &&
         llvm::all_of(llvm::seq(data->getNumElements()), [&](int64_t index) {
           return fits(data->loadNumber(index));
         });
}

Value Numbers::build(TensorBuilder &b, ArrayRef<int64_t> shape,
                     ArrayRef<int64_t> sharing, Type type, int64_t bias) const {
  Value source =
      constant
          ? arith::ConstantOp::create(
                b, SplatElementsAttr::get(
                       RankedTensorType::get(Shape(shape.size(), 1), getType()),
                       Attribute(constant)))
          : base.arrange(b, std::ssize(shape));
  if (ArrayRef(strides) == sharing && type == getType() && !bias &&
      !isUnsigned())
    return source;
  Shape extents;
  TensorBuilder::Access access = b.broadcasting(source);
  for (auto [index, extent, own, wanted] :
       llvm::zip(access.indices, shape, strides, sharing)) {
    extents.push_back(llvm::divideCeilSigned(extent, wanted));
    index = index.floorDiv(llvm::divideCeilSigned(own, wanted));
  }
  return b.generate(b.getShape(extents), access, [&](ArrayRef<Term> x) {
    Term number = x[0];
    if (!number.isFloat() && (bias || isUnsigned()))
      number = isUnsigned() && number.getType().getIntOrFloatBitWidth() < 32
                   ? number.zeroExtend(b.getI32Type())
                   : number.to(b.getI32Type());
    return (bias ? number - bias : number).to(type);
  });
}

/// `element` is the codes, perhaps less a zero point, as a float.
static std::optional<Formula> matchLevels(const Element &element,
                                          ArrayRef<int64_t> shape,
                                          const Numbers &scale, bool divides) {
  Element difference = element;
  while (
      isCast<arith::ExtSIOp, arith::SIToFPOp, arith::ExtFOp, arith::TruncFOp>(
          difference.getOp()))
    difference = difference.getOperand(0);
  std::optional<Numbers> codes, zero;
  unsigned width = 64;
  if (isa_and_present<arith::SubFOp, arith::SubIOp>(difference.getOp())) {
    codes = Numbers::match(difference.getOperand(0), shape);
    zero = Numbers::match(difference.getOperand(1), shape);
    if (difference.scalar.getType().isInteger())
      width = difference.scalar.getType().getIntOrFloatBitWidth();
  } else {
    codes = Numbers::match(element, shape);
    zero = Numbers::repeat(
        Builder(scale.getType().getContext()).getI32IntegerAttr(0), shape);
  }
  if (!codes || !zero || !codes->getType().isInteger() ||
      codes->getType().isInteger(1) || zero->getType().isIndex() ||
      llvm::any_of(codes->strides, [](int64_t stride) { return stride != 1; }))
    return std::nullopt;
  return Formula{*codes, *zero, scale, divides, width};
}

static std::optional<Formula> matchFormula(Value values) {
  ArrayRef<int64_t> shape = getTensorType(values).getShape();
  Element element = Element::get(values);
  while (isCast<arith::ExtFOp, arith::TruncFOp>(element.getOp()))
    element = element.getOperand(0);
  Operation *op = element.getOp();
  bool divides = isa_and_present<arith::DivFOp>(op);
  if (!divides && !isa_and_present<arith::MulFOp>(op)) {
    // The scale then follows the contraction. Wider integers are no codes.
    std::optional<Formula> formula = matchLevels(
        element, shape,
        Numbers::repeat(Builder(values.getContext()).getF32FloatAttr(1), shape),
        /*divides=*/false);
    return formula && formula->codes.getType().getIntOrFloatBitWidth() <= 8
               ? formula
               : std::nullopt;
  }
  for (unsigned side : llvm::seq(divides ? 1U : 2U))
    if (std::optional<Numbers> scale =
            Numbers::match(element.getOperand(1 - side), shape);
        scale && isa<Float16Type, BFloat16Type, Float32Type>(scale->getType()))
      if (std::optional<Formula> formula =
              matchLevels(element.getOperand(side), shape, *scale, divides))
        return formula;
  return std::nullopt;
}

/// Lowers `sharing` until it makes equal groups along `axes`, in row-major
/// order. Returns their size, or 0 if there is only one.
static int64_t formGroups(MutableArrayRef<int64_t> sharing,
                          ArrayRef<int64_t> shape, ArrayRef<int64_t> axes) {
  int64_t size = 1;
  while (!axes.empty() && sharing[axes.back()] == shape[axes.back()])
    size *= shape[axes.consume_back()];
  if (axes.empty())
    return 0;
  int64_t split = axes.consume_back();
  for (int64_t axis : axes) {
    sharing[axis] = 1;
    // A group cannot go on in the next row.
    if (shape[axis] > 1)
      sharing[split] = std::gcd(sharing[split], shape[split]);
  }
  return size * sharing[split];
}

/// `bias` makes the codes signed integers of `bits`.
static std::optional<QuantizedKernel>
buildKernel(TensorBuilder &b, Formula &formula, ArrayRef<int64_t> shape,
            ArrayRef<int64_t> axes, int bits, int64_t bias,
            const WeightStore &store) {
  int64_t half = 1 << (bits - 1);
  bool isSymmetric = formula.zero.lieWithin(bias, bias, store);
  if (std::cmp_less(formula.width, bits + 1 + !isSymmetric) ||
      !formula.codes.lieWithin(bias - half, bias + half - 1, store) ||
      (!isSymmetric &&
       (formula.divides ||
        !formula.zero.lieWithin(bias - half, bias + half, store))))
    return std::nullopt;

  Shape sharing = formula.scale.strides;
  for (auto [axis, own, extent] :
       llvm::enumerate(formula.zero.strides, shape)) {
    int64_t &both = sharing[axis];
    if (!isSymmetric && own < extent)
      both = both < extent ? std::gcd(both, own) : own;
    if (both < extent && !llvm::is_contained(axes, axis))
      both = 1;
  }
  // gemma.peft has scales along the contraction too, which merely broadcast.
  bool broadcasts = llvm::all_of(axes, [&](int64_t axis) {
    return sharing[axis] == 1 || sharing[axis] == shape[axis];
  });
  Shape grouped = sharing;
  int64_t groupSize = formGroups(grouped, shape, axes);
  if (groupSize == 1 && broadcasts)
    groupSize = 0;
  else
    sharing = grouped;
  if (computeProduct(sharing) == 1 && computeProduct(formula.scale.strides) > 1)
    return std::nullopt;

  qpf::Scheme scheme(*qpf::findFormat(bits == 4 ? "int4" : "int8"));
  Type scaleType = formula.scale.getType();
  scheme.scaleType = toScaleType(scaleType);
  if (!formula.divides)
    scheme.scaling =
        isSymmetric ? qpf::Scaling::Step : qpf::Scaling::StepAndZeroPoint;
  auto attribute = SchemeAttr::get(b.getContext(), scheme);
  SmallVector<Value, 2> parts = {
      formula.scale.build(b, shape, sharing, scaleType)};
  if (!isSymmetric)
    parts.push_back(formula.zero.build(b, shape, sharing, scaleType, bias));
  if (groupSize) {
    attribute = attribute.withGroups(groupSize);
    // The groups are counted on the last of the axes.
    auto order = llvm::to_vector(llvm::seq<int64_t>(std::ssize(shape)));
    llvm::sort(order.begin(), order.begin() + axes.back() + 1,
               [&](int64_t lhs, int64_t rhs) {
                 return std::pair(llvm::is_contained(axes, lhs), lhs) <
                        std::pair(llvm::is_contained(axes, rhs), rhs);
               });
    Shape counted(getTensorType(parts.front()).getShape());
    for (int64_t axis : axes.drop_back())
      counted[axes.back()] *= std::exchange(counted[axis], 1);
    for (Value &part : parts)
      part = b.reshape(b.transpose(part, order), counted);
  }
  QuantizedKernel kernel{formula.codes.build(b, shape, formula.codes.strides,
                                             b.getIntegerType(bits), bias),
                         joinScale(b, parts), attribute};
  if (!precompute(kernel.codes) || !precompute(kernel.scale))
    return std::nullopt;
  return kernel;
}

std::optional<QuantizedKernel>
quant_peft::matchDequantization(TensorBuilder &b, Value values,
                                ArrayRef<int64_t> axes,
                                const WeightStore &store) {
  RankedTensorType type = getTensorType(values);
  if (!type.hasStaticShape() || type.getNumElements() == 0 ||
      type.getElementType().isF64())
    return std::nullopt;
  std::optional<Formula> formula = matchFormula(values);
  if (!formula)
    return std::nullopt;
  for (int bits : {4, 8}) {
    // Without a zero point is better, so a bias that cancels it comes first.
    std::array<int64_t, 2> biases = {0, 1 << (bits - 1)};
    if (formula->zero.lieWithin(biases[1], biases[1], store))
      std::swap(biases[0], biases[1]);
    for (int64_t bias : biases)
      if (std::optional<QuantizedKernel> kernel = buildKernel(
              b, *formula, type.getShape(), axes, bits, bias, store))
        return kernel;
  }
  return std::nullopt;
}

/// Codes meet their scales after a few lookups, views and casts.
static constexpr int mostSteps = 8;

static bool comesFromCodes(Value value, int steps) {
  Operation *op = value.getDefiningOp();
  auto type = dyn_cast<RankedTensorType>(value.getType());
  if (!op || !type || !steps)
    return false;
  if (Type element = type.getElementType(); WeightPath::trace(value))
    return element.isInteger() && !element.isInteger(1) &&
           element.getIntOrFloatBitWidth() <= 32 && type.getRank() >= 2 &&
           !matchPattern(value, m_Zero()) && !matchPattern(value, m_One());
  if (auto structured = dyn_cast<linalg::LinalgOp>(op);
      isa<LayerOpInterface>(op) ||
      (structured && structured.getNumReductionLoops()))
    return false;
  // The ids of a lookup are no codes.
  SmallVector<Value> sources;
  op->walk(
      [&](tensor::ExtractOp read) { sources.push_back(read.getTensor()); });
  if (sources.empty())
    sources = op->getOperands().drop_back(isa<EmbedOp>(op));
  return llvm::any_of(
      sources, [&](Value source) { return comesFromCodes(source, steps - 1); });
}

static bool meetsCodes(Value value, int steps) {
  return steps && llvm::any_of(value.getUsers(), [&](Operation *user) {
           if (user->getNumResults() != 1)
             return false;
           auto map = dyn_cast<linalg::GenericOp>(user);
           if (map && llvm::any_of(map.getOps(), [](Operation &inner) {
                 return isa<arith::MulFOp, arith::DivFOp, arith::AddFOp,
                            arith::SubFOp>(inner);
               }))
             return !map.getNumReductionLoops() &&
                    llvm::any_of(map.getInputs(), [&](Value other) {
                      return other != value && comesFromCodes(other, mostSteps);
                    });
           return meetsCodes(user->getResult(0), steps - 1);
         });
}

bool quant_peft::decodesWeights(Value rows) {
  return meetsCodes(rows, mostSteps);
}
