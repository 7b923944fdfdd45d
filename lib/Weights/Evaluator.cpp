//===- Evaluator.cpp - Computes globals while compiling -------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Weights/Evaluator.h"

#include "Interpreter.h"

#include "quant-peft/Analysis/LinalgMatchers.h"

#include "quant-peft/Analysis/WeightPath.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/DialectResourceBlobManager.h"

using namespace mlir;
using namespace mlir::quant_peft;

/// The operands whose data `op` reads.
static ValueRange getInputs(Operation *op) {
  if (auto map = dyn_cast<linalg::LinalgOp>(op))
    return op->getOperands().take_front(map.getNumDpsInputs());
  return op->getOperands();
}

/// Adds the maps that are not yet marked to `maps`.
static bool canPrecompute(Value value, SetVector<Operation *> &maps) {
  auto op = value.getDefiningOp<linalg::LinalgOp>();
  if (maps.contains(op) || getConstantKey(value))
    return true;
  if (Value source = matchReshape(value))
    return canPrecompute(source, maps);
  // A map without inputs is cheaper to compute than to store.
  if (!op || op->hasAttr(barrierAttrName) || !op.getNumDpsInputs() ||
      !describeMap(op) || !llvm::all_of(getInputs(op), [&](Value input) {
        return canPrecompute(input, maps);
      }))
    return false;
  maps.insert(op);
  return true;
}

bool quant_peft::precompute(Value value) {
  SetVector<Operation *> maps;
  if (!canPrecompute(value, maps))
    return false;
  for (Operation *op : maps)
    op->setDiscardableAttr(precomputedAttrName,
                           UnitAttr::get(op->getContext()));
  return true;
}

bool quant_peft::hasData(Value value, const WeightStore &store) {
  if (auto weight = value.getDefiningOp<WeightOp>())
    return store.find(weight.getName()) != nullptr;
  return llvm::all_of(getInputs(value.getDefiningOp()),
                      [&](Value input) { return hasData(input, store); });
}

Attribute quant_peft::getConstantKey(Value value) {
  if (std::optional<WeightPath> path = WeightPath::trace(value))
    return path->getKey();
  if (Value source = matchReshape(value)) {
    Attribute key = getConstantKey(source);
    return key ? ArrayAttr::get(value.getContext(),
                                {key, TypeAttr::get(value.getType())})
               : Attribute();
  }
  Operation *op = value.getDefiningOp();
  if (auto simulation = dyn_cast_if_present<SimulateQuantOp>(op);
      simulation && !simulation.resolveScheme())
    return {};
  Attribute work;
  if (auto map = dyn_cast_if_present<linalg::LinalgOp>(op)) {
    work = op->hasAttr(precomputedAttrName) ? describeMap(map) : Attribute();
    if (!work)
      return {};
  } else if (isa_and_present<QuantizeOp, SimulateQuantOp>(op)) {
    // The host quantizer finds its own scales, in f32.
    Value input = op->getOperand(0);
    if (op->getNumOperands() != 1 || !WeightPath::trace(input) ||
        getTensorType(input).getElementType().isF64())
      return {};
  } else if (!isa_and_present<exec::PackOp>(op)) {
    return {};
  }
  SmallVector<Attribute> parts = {work ? work : op->getPropertiesAsAttribute(),
                                  TypeAttr::get(value.getType())};
  for (Value operand : getInputs(op))
    if (!parts.emplace_back(getConstantKey(operand)))
      return {};
  return ArrayAttr::get(value.getContext(), parts);
}

Evaluator::~Evaluator() { llvm::for_each(touched, qpf::MappedFile::evict); }

static InFlightDiagnostic emitAbout(const WeightPath &path) {
  if (path.getName().empty())
    return emitError(path.source.getLoc())
           << "constant of type " << path.source.getType();
  return emitError(path.source.getLoc()) << "weight '" << path.getName() << "'";
}

FailureOr<HostTensor> Evaluator::readWeight(WeightOp op) {
  const qpf::TensorData *stored = store.find(op.getName());
  auto type = cast<RankedTensorType>(op.getType());
  std::optional<HostTensor> unpacked = store.unpack(op.getName());
  // Joined codes have a byte each, which may be out of range.
  if (unpacked && unpacked->getType() == type && !stored->bytes.empty())
    return *unpacked;
  if (!stored)
    return emitError(op.getLoc())
           << "weight '" << op.getName() << "' is in no weights file";
  if (stored->spec != getTensorSpec(type) &&
      stored->spec != getTensorSpec(type, /*isUnsigned=*/true))
    return emitError(op.getLoc())
           << "weight '" << op.getName() << "' is stored as "
           << stored->spec.str() << ", but the model takes "
           << getTensorSpec(type).str();
  touched.push_back(stored->bytes);
  HostTensor tensor = unpacked && stored->bytes.empty()
                          ? *unpacked
                          : HostTensor(type, stored->bytes);
  if (unsigned bits = op->hasAttr(nibblesAttrName)
                          ? 4
                          : getNarrowWidth(type.getElementType())) {
    int count = 1 << bits, low = stored->spec.dtype == "I8" ? -count / 2 : 0;
    for (auto [index, byte] : llvm::enumerate(tensor.getBytes()))
      if (int code = low ? llvm::SignExtend32<8>(byte) : byte & 0xff;
          code < low || code >= low + count)
        return emitError(op.getLoc())
               << "weight '" << op.getName() << "' holds " << code << " at ["
               << delinearize(static_cast<int64_t>(index),
                              computeStrides(type.getShape()))
               << "], which does not fit in " << bits << " bits";
  }
  return tensor;
}

static FailureOr<HostTensor> readConstant(arith::ConstantOp op) {
  auto type = cast<RankedTensorType>(op.getType());
  if (auto resource = dyn_cast<DenseResourceElementsAttr>(op.getValue())) {
    ArrayRef<char> data = resource.getData();
    if (std::ssize(data) != exec::getByteSize(type))
      return emitError(op.getLoc())
             << "resource '" << resource.getRawHandle().getKey() << "' has "
             << data.size() << " bytes, which is not " << type;
    return HostTensor(type, {data.data(), data.size()});
  }
  auto dense = dyn_cast<DenseElementsAttr>(op.getValue());
  if (!dense)
    return emitError(op.getLoc(), "only dense constants are supported");
  // MLIR stores booleans as bits, and a splat once.
  if (type.getElementType().isInteger(1)) {
    HostTensor bytes(type);
    llvm::copy(dense.getValues<bool>(), bytes.mutableAt(0));
    return bytes;
  }
  qpf::Bytes raw(dense.getRawData().data(), dense.getRawData().size());
  if (dense.isSplat())
    return HostTensor(type.clone(SmallVector<int64_t>(type.getRank(), 1)), raw)
        .broadcast(type.getShape());
  return HostTensor(type, raw);
}

/// -inf is allowed outside layers, where checkpoints store it in masks.
static std::optional<int64_t> findNonFinite(const HostTensor &tensor,
                                            bool allowMasks) {
  Type type = tensor.getType().getElementType();
  FloatCodec codec(type);
  for (int64_t index : llvm::seq(tensor.getNumElements())) {
    double value = codec.load(tensor.at(index));
    if (LLVM_LIKELY(std::isfinite(value)))
      continue;
    if (type.isF64())
      std::memcpy(&value, tensor.at(index), sizeof(value));
    if (!std::isfinite(value) && !(allowMasks && value < 0))
      return index;
  }
  return std::nullopt;
}

/// Reads only the part that is `used`, since a stack has many parts. The place
/// is given in the tensor as it is `stored`.
static LogicalResult checkFinite(const HostTensor &used,
                                 const HostTensor &stored,
                                 const WeightPath &path, bool allowMasks) {
  if (!findNonFinite(used, allowMasks))
    return success();
  int64_t index = findNonFinite(stored, allowMasks).value_or(0);
  bool isNaN = std::isnan(
      FloatCodec(stored.getType().getElementType()).load(stored.at(index)));
  return emitAbout(path) << " holds " << (isNaN ? "NaN" : "an infinity")
                         << " at ["
                         << delinearize(index,
                                        computeStrides(stored.getShape()))
                         << "]";
}

FailureOr<HostTensor> Evaluator::follow(const WeightPath &path) {
  auto weight = path.source.getDefiningOp<WeightOp>();
  FailureOr<HostTensor> stored =
      weight ? readWeight(weight)
             : readConstant(path.source.getDefiningOp<arith::ConstantOp>());
  if (failed(stored))
    return failure();
  HostTensor tensor = *stored;

  for (const WeightPath::View &view : path.views) {
    ArrayRef<int64_t> parameters = view.parameters;
    if (view.kind == WeightPath::View::Reshape)
      tensor = tensor.reshape(view.shape);
    else if (view.kind == WeightPath::View::Transpose)
      tensor = tensor.transpose(parameters);
    else
      tensor =
          tensor.slice(parameters.take_front(view.shape.size()), view.shape,
                       parameters.take_back(view.shape.size()));
  }
  if ((weight || isLayerWeight) &&
      isa<FloatType>(tensor.getType().getElementType()) &&
      failed(checkFinite(tensor, *stored, path, /*allowMasks=*/!isLayerWeight)))
    return failure();
  for (Type type : path.conversions)
    tensor = tensor.convert(type);
  return tensor;
}

FailureOr<std::pair<HostTensor, QuantizedTensor>>
Evaluator::quantizeWeight(const WeightPath &path, SchemeAttr scheme,
                          ArrayRef<int64_t> axes) {
  isLayerWeight = true;
  FailureOr<HostTensor> input = follow(path);
  if (failed(input))
    return failure();
  FailureOr<QuantizedTensor> result =
      quantize(*input, scheme, axes, [&](ArrayRef<int64_t> position) {
        emitAbout(path) << " holds a value at [" << position
                        << "] that overflows the " << scheme.getScaleType()
                        << " scale of " << scheme.str();
      });
  if (failed(result))
    return failure();
  return std::pair(*input, *result);
}

FailureOr<QuantizedTensor> Evaluator::quantizeOperand(Operation *op,
                                                      SchemeAttr scheme,
                                                      ArrayRef<int64_t> axes) {
  if (auto known = quantized.find(op); known != quantized.end())
    return known->second;
  std::optional<WeightPath> path = WeightPath::trace(op->getOperand(0));
  if (!path)
    return op->emitOpError("cannot be computed at compile time");
  auto result = quantizeWeight(*path, scheme, axes);
  if (failed(result))
    return failure();
  errors[getQuantizationKey(*path, scheme, axes)] =
      result->second.relativeError;
  return quantized.try_emplace(op, result->second).first->second;
}

FailureOr<HostTensor> Evaluator::evaluate(Value value) {
  if (std::optional<WeightPath> path = WeightPath::trace(value))
    return follow(*path);
  if (Value source = matchReshape(value)) {
    FailureOr<HostTensor> tensor = evaluate(source);
    if (failed(tensor))
      return failure();
    return tensor->reshape(getTensorType(value).getShape());
  }

  if (auto op = value.getDefiningOp<QuantizeOp>()) {
    FailureOr<QuantizedTensor> result =
        quantizeOperand(op, op.getScheme(), op.getAxes());
    if (failed(result))
      return failure();
    return value == op.getCodes() ? result->codes : result->scale;
  }
  if (auto op = value.getDefiningOp<SimulateQuantOp>()) {
    SchemeAttr scheme = op.resolveScheme();
    SmallVector<int64_t> axes = op.resolveAxes();
    if (!scheme)
      return evaluate(op.getInput());
    FailureOr<QuantizedTensor> result = quantizeOperand(op, scheme, axes);
    if (failed(result))
      return failure();
    return simulate(*result, scheme, axes, op.getType().getElementType());
  }
  auto op = value.getDefiningOp<exec::PackOp>();
  auto map = value.getDefiningOp<linalg::LinalgOp>();
  if (!op && !(map && describeMap(map)))
    return emitError(value.getLoc(),
                     "this value cannot be computed at compile time");
  isLayerWeight = true;
  SmallVector<HostTensor, 2> operands;
  for (Value operand : getInputs(value.getDefiningOp())) {
    FailureOr<HostTensor> tensor = evaluate(operand);
    if (failed(tensor))
      return failure();
    operands.push_back(*tensor);
  }
  if (auto transposed = matchTranspose(value);
      transposed && operands.size() == 1)
    return operands[0].transpose(transposed->second);
  if (map)
    return interpretMap(map, operands);
  return pack(operands[0], op.getScale() ? &operands[1] : nullptr,
              op.getPanels(), op.getOrder());
}
