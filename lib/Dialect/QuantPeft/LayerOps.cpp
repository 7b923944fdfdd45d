//===- LayerOps.cpp - Weights and layers ----------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Dialect/QuantPeft/QuantPeft.h"

#include "mlir/IR/Matchers.h"
#include "mlir/IR/PatternMatch.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace mlir::quant_peft;

/// `Layer` is an op or its adaptor.
template <typename Layer>
static bool allowsInt8Activations(Layer layer, const Contraction &contraction,
                                  bool hasExperts) {
  SchemeAttr scheme = layer.getScheme();
  RankedTensorType input = getTensorType(layer.getInput());
  SmallVector<int64_t> axes = Contraction::findAxes(
      contraction.getKernelLabels(contraction.getContractedAxes()),
      contraction.input);
  return hasIntegerProducts(scheme) &&
         (!scheme.isGrouped() ||
          scheme.getGroupSize() % activationBlockSize == 0 ||
          (scheme.hasBlockScales() &&
           2 * scheme.getGroupSize() == activationBlockSize)) &&
         !axes.empty() && llvm::none_of(axes, [&](int64_t axis) {
           return !hasExperts && axis < input.getRank() &&
                  input.isDynamicDim(axis);
         });
}

bool quant_peft::allowsInt8Activations(IntLayerOpInterface layer) {
  return ::allowsInt8Activations(layer, layer.getContraction(),
                                 layer.getExperts() != nullptr);
}

StringAttr quant_peft::getLayerPath(Operation *op) {
  return op->getAttrOfType<StringAttr>("path");
}

Value quant_peft::createLayer(OpBuilder &builder, Location location,
                              Type resultType, const Contraction &contraction,
                              Value input, Value kernel, Value bias,
                              StringAttr path) {
  if (contraction.isDense())
    return DenseOp::create(builder, location, resultType, input, kernel, bias,
                           path);
  return EinsumOp::create(builder, location, resultType, input, kernel, bias,
                          path, contraction.getEquation());
}

Value quant_peft::createLayer(OpBuilder &builder, Location location,
                              Type resultType, const Contraction &contraction,
                              Value input, const QuantizedKernel &kernel,
                              Value bias, StringAttr path) {
  if (contraction.isDense())
    return IntDenseOp::create(builder, location, resultType, input,
                              kernel.codes, kernel.scale, bias, path,
                              kernel.scheme, kernel.int8Activations);
  return IntEinsumOp::create(builder, location, resultType, input, kernel.codes,
                             kernel.scale, bias, path, kernel.scheme,
                             kernel.int8Activations, contraction.getEquation());
}

Value quant_peft::createLayerLike(OpBuilder &builder, LayerOpInterface model,
                                  Value input, const QuantizedKernel &kernel) {
  Type type = model->getResult(0).getType();
  if (auto stack = dyn_cast<ExpertsOp>(*model))
    return IntExpertsOp::create(builder, model.getLoc(), type, input,
                                kernel.codes, kernel.scale, stack.getExperts(),
                                stack.getTransposed(), stack.getPathAttr(),
                                kernel.scheme, kernel.int8Activations);
  return createLayer(builder, model.getLoc(), type, model.getContraction(),
                     input, kernel, model.getBias(), getLayerPath(model));
}

//===----------------------------------------------------------------------===//
// What the four contracting layers share
//===----------------------------------------------------------------------===//

/// `Layer` is an op or its adaptor.
template <typename Layer>
static FailureOr<Contraction> parseEquation(std::optional<Location> location,
                                            Layer layer) {
  StringRef equation = Contraction::denseEquation;
  if constexpr (requires { layer.getEquation(); })
    equation = layer.getEquation();
  return Contraction::parse(location, equation,
                            getTensorType(layer.getInput()).getRank(),
                            getTensorType(layer.getKernel()).getRank());
}

static FailureOr<RankedTensorType> inferOutput(std::optional<Location> location,
                                               const Contraction &contraction,
                                               Value input, Value kernel,
                                               Value bias) {
  SmallVector<int64_t> extents(contraction.getNumLabels(),
                               ShapedType::kDynamic);
  for (auto [label, extent] :
       llvm::zip(contraction.input, getTensorType(input).getShape()))
    extents[label] = extent;
  for (auto [axis, label, extent] :
       llvm::enumerate(contraction.kernel, getTensorType(kernel).getShape())) {
    if (ShapedType::isDynamic(extent))
      continue;
    if (ShapedType::isStatic(extents[label]) && extents[label] != extent)
      return emitOptionalError(
          location, "axis ", axis, " of the kernel has extent ", extent,
          ", but its partner in the input has ", extents[label]);
    extents[label] = extent;
  }
  auto getShape = [&](ArrayRef<unsigned> labels) {
    return llvm::map_to_vector(labels,
                               [&](unsigned label) { return extents[label]; });
  };
  if (bias) {
    RankedTensorType expected =
        getTensorType(bias).clone(getShape(contraction.getBiasLabels()));
    if (failed(verifyCompatibleShape(bias.getType(), expected)))
      return emitOptionalError(location, "bias has type ", bias.getType(),
                               ", expected ", expected);
  }
  return getTensorType(input).clone(getShape(contraction.output));
}

template <typename Adaptor>
static LogicalResult verifyQuantizedKernel(std::optional<Location> location,
                                           const Contraction &contraction,
                                           Adaptor layer) {
  SmallVector<int64_t> axes = contraction.getContractedAxes();
  RankedTensorType kernel = getTensorType(layer.getKernel());
  if (failed(verifyCodesAndScale(location, layer.getScheme(), kernel,
                                 getTensorType(layer.getScale()), axes)))
    return failure();
  if (layer.getInt8Activations() && !hasIntegerProducts(layer.getScheme()))
    return emitOptionalError(location,
                             "int8 activations need codes that kernels can "
                             "multiply as integers, which those of ",
                             layer.getScheme().getFormatName(), " are not");
  if (layer.getInt8Activations() &&
      !::allowsInt8Activations(layer, contraction,
                               std::is_same_v<Adaptor, IntExpertsOp>))
    return emitOptionalError(location,
                             "int8 activations need a static contraction, in "
                             "groups that are multiples of ",
                             activationBlockSize);
  return success();
}

RankedTensorType quant_peft::inferLayerType(LayerOpInterface layer) {
  return *inferOutput(layer.getLoc(), layer.getContraction(), layer.getInput(),
                      layer.getKernel(), layer.getBias());
}

template <typename Adaptor>
static LogicalResult inferLayer(std::optional<Location> location, Adaptor layer,
                                SmallVectorImpl<Type> &types) {
  FailureOr<Contraction> contraction = parseEquation(location, layer);
  if (failed(contraction))
    return failure();
  FailureOr<RankedTensorType> output =
      inferOutput(location, *contraction, layer.getInput(), layer.getKernel(),
                  layer.getBias());
  if (failed(output))
    return failure();
  types.push_back(*output);
  if constexpr (requires { layer.getScheme(); })
    return verifyQuantizedKernel(location, *contraction, layer);
  return success();
}

/// Sums start at +0, so adding a zero of either sign changes nothing.
template <typename Op>
static OpFoldResult dropZeroBias(Op op, Attribute bias) {
  if (!bias || !matchPattern(bias, m_AnyZeroFloat()))
    return {};
  op.getBiasMutable().clear();
  return op.getResult();
}

#define DEFINE_LAYER(Op)                                                       \
  Contraction Op::getContraction() { return *parseEquation(getLoc(), *this); } \
  LogicalResult Op::inferReturnTypes(                                          \
      MLIRContext *, std::optional<Location> location, Adaptor adaptor,        \
      SmallVectorImpl<Type> &types) {                                          \
    return inferLayer(location, adaptor, types);                               \
  }                                                                            \
  bool Op::isCompatibleReturnTypes(TypeRange inferred, TypeRange actual) {     \
    return DequantizeOp::isCompatibleReturnTypes(inferred, actual);            \
  }                                                                            \
  OpFoldResult Op::fold(FoldAdaptor adaptor) {                                 \
    return dropZeroBias(*this, adaptor.getBias());                             \
  }

DEFINE_LAYER(DenseOp)
DEFINE_LAYER(EinsumOp)
DEFINE_LAYER(IntDenseOp)
DEFINE_LAYER(IntEinsumOp)
#undef DEFINE_LAYER

LogicalResult EinsumOp::canonicalize(EinsumOp op, PatternRewriter &rewriter) {
  if (!op.getContraction().isDense())
    return failure();
  rewriter.replaceOpWithNewOp<DenseOp>(op, op.getType(), op.getInput(),
                                       op.getKernel(), op.getBias(),
                                       op.getPathAttr());
  return success();
}

LogicalResult IntEinsumOp::canonicalize(IntEinsumOp op,
                                        PatternRewriter &rewriter) {
  if (!op.getContraction().isDense())
    return failure();
  rewriter.replaceOpWithNewOp<IntDenseOp>(
      op, op.getType(), op.getInput(), op.getKernel(), op.getScale(),
      op.getBias(), op.getPathAttr(), op.getScheme(), op.getInt8Activations());
  return success();
}

//===----------------------------------------------------------------------===//
// Experts
//===----------------------------------------------------------------------===//

static Contraction contractSortedRows(bool transposed) {
  return {
      {0, 1, 2}, {0, transposed ? 3u : 2u, transposed ? 2u : 3u}, {0, 1, 3}};
}

Contraction ExpertsOp::getContraction() {
  return contractSortedRows(getTransposed());
}

Contraction IntExpertsOp::getContraction() {
  return contractSortedRows(getTransposed());
}

static LogicalResult verifyExperts(LayerOpInterface op, bool transposed) {
  RankedTensorType kernel = op.getKernel().getType(),
                   input = op.getInput().getType();
  if (kernel.getRank() != 3 || !kernel.hasStaticShape() ||
      kernel.getNumElements() == 0)
    return op.emitOpError(
        "needs a kernel of three static axes that are not empty");
  ArrayRef<int64_t> rows = op.getExperts().getType().getShape();
  auto expect = [&](StringRef role, RankedTensorType type,
                    ArrayRef<int64_t> leading, int64_t last) -> LogicalResult {
    SmallVector<int64_t> shape(leading);
    shape.push_back(last);
    if (succeeded(verifyCompatibleShape(type.getShape(), shape)) &&
        type.getShape().back() == last)
      return success();
    return op.emitOpError("has the ")
           << role << " " << type << ", expected " << type.clone(shape);
  };
  return success(
      succeeded(
          expect("input", input,
                 rows.take_front(std::max<int64_t>(input.getRank() - 1, 0)),
                 kernel.getDimSize(transposed ? 2 : 1))) &&
      succeeded(expect("result", getTensorType(op->getResult(0)), rows,
                       kernel.getDimSize(transposed ? 1 : 2))));
}

LogicalResult ExpertsOp::verify() {
  return verifyExperts(*this, getTransposed());
}

LogicalResult IntExpertsOp::verify() {
  if (failed(verifyExperts(*this, getTransposed())))
    return failure();
  return verifyQuantizedKernel(getLoc(), getContraction(), *this);
}

//===----------------------------------------------------------------------===//
// EmbedOp
//===----------------------------------------------------------------------===//

LogicalResult EmbedOp::inferReturnTypes(MLIRContext *,
                                        std::optional<Location> location,
                                        Adaptor adaptor,
                                        SmallVectorImpl<Type> &types) {
  RankedTensorType table = getTensorType(adaptor.getTable());
  if (table.getRank() < 2 || table.getDimSize(0) == 0)
    return emitOptionalError(location, "table of type ", table,
                             " needs at least two axes and one row");
  SmallVector<int64_t> shape(getTensorType(adaptor.getIds()).getShape());
  llvm::append_range(shape, table.getShape().drop_front());
  types.push_back(table.clone(shape));
  return success();
}
