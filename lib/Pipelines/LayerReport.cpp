//===- LayerReport.cpp - What became of each weight -----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Pipelines/LayerReport.h"

#include "quant-peft/Analysis/WeightPath.h"

#include "llvm/ADT/StringSet.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/JSON.h"

using namespace mlir;
using namespace mlir::quant_peft;

static std::string spellType(Type type) {
  std::string text;
  llvm::raw_string_ostream(text) << type;
  return text;
}

static double countBits(Value tensor) {
  RankedTensorType type = getTensorType(tensor);
  return type.hasStaticShape() ? static_cast<double>(type.getNumElements()) *
                                     type.getElementTypeBitWidth()
                               : 0;
}

/// Once they are packed, where a block's floats are not repeated.
static double countScaleBits(Value scale, SchemeAttr scheme,
                             ArrayRef<int64_t> axes) {
  int64_t groups = scheme.getValue().hasBlockScales() && !axes.empty()
                       ? getTensorType(scale).getDimSize(axes.back())
                       : 1;
  int64_t perGroup =
      scheme.getNumScaleParts() * scheme.getScaleType().getWidth();
  return countBits(scale) / static_cast<double>(perGroup) *
         scheme.getValue().getBitsPerGroup(groups);
}

LayerReport::Row LayerReport::describeLayer(Operation *op,
                                            DenseSet<Value> &sources) {
  StringAttr path = getLayerPath(op);
  Row row{path ? path.str() : "", "", op->getName().stripDialect()};
  row.kind.consume_front("int_");
  Value kernel =
            skipReordering(op->getOperand(isa<EmbedOp>(op) ? 0 : 1), "kernel"),
        scale;
  RankedTensorType type = getTensorType(kernel);
  row.shape.assign(type.getShape().begin(), type.getShape().end());

  // Walk back from the layer to the stored weight.
  SchemeAttr scheme;
  std::optional<SmallVector<int64_t>> axes;
  SmallVector<int64_t> groupedAxes;
  if (auto layer = dyn_cast<IntLayerOpInterface>(op)) {
    groupedAxes = layer.getContraction().getContractedAxes();
    std::tie(scheme, scale) = std::pair(layer.getScheme(), layer.getScale());
    row.hasInt8Activations = layer.getInt8Activations();
    if (!allowsInt8Activations(layer))
      row.note = !hasIntegerProducts(scheme)
                     ? "float activations only"
                     : "float activations only: a group is no multiple of 32";
    else if (auto why = op->getAttrOfType<StringAttr>(floatReasonAttrName))
      row.note = ("float activations: " + why.getValue()).str();
  } else if (auto restored = kernel.getDefiningOp<DequantizeOp>()) {
    groupedAxes = llvm::to_vector(restored.getAxes());
    std::tie(scheme, scale, kernel) = std::tuple(
        restored.getScheme(), restored.getScale(), restored.getCodes());
    if (!isa<EmbedOp>(op))
      row.note =
          "slow path: its codes were made for other axes or another type";
  }
  if (auto quantized = kernel.getDefiningOp<QuantizeOp>()) {
    std::tie(axes, kernel) =
        std::pair(llvm::to_vector(quantized.getAxes()), quantized.getInput());
  } else if (auto simulated = kernel.getDefiningOp<SimulateQuantOp>()) {
    std::tie(scheme, axes, kernel) =
        std::tuple(simulated.resolveScheme(), simulated.resolveAxes(),
                   simulated.getInput());
    row.isSimulated = true;
    row.reason = "simulated";
  }

  std::optional<WeightPath> weight = WeightPath::trace(skipPrecomputed(kernel));
  if (weight) {
    sources.insert(weight->source);
    StringRef name = weight->getOriginalName();
    row.weight = name.empty() ? "(constant)" : name;
    row.identity = {row.layer, StoredCodes::identify(*weight)};
    row.quantization =
        axes ? getQuantizationKey(*weight, scheme, *axes) : Attribute();
    if (DictionaryAttr origin = weight->getOrigin()) {
      row.quantization = weight->getKey();
      if (auto identity = origin.getAs<StringAttr>("identity"))
        row.identity.second = identity.str();
      if (auto error = origin.getAs<FloatAttr>("error"))
        row.error = error.getValueAsDouble();
    }
    if (!row.isSimulated)
      weight->dropExactConversions();
    type = type.clone(weight->conversions.empty()
                          ? getTensorType(weight->source).getElementType()
                          : weight->conversions.back());
  }
  row.scheme = scheme ? scheme.str() : spellType(type.getElementType());
  row.bitsPerWeight = scale ? scheme.getBits() : type.getElementTypeBitWidth();
  if (scale && countBits(kernel) > 0)
    row.bitsPerWeight += countScaleBits(scale, scheme, groupedAxes) /
                         static_cast<double>(type.getNumElements());
  auto reason = op->getAttrOfType<StringAttr>(floatReasonAttrName);
  if (!scheme)
    row.reason = reason ? reason.getValue() : "no scheme was chosen";
  if (row.layer.empty())
    row.layer = row.weight;
  return row;
}

/// What is derived from a layer, such as its gradient, has the layer's
/// location.
static bool belongsToLayer(OpOperand &use) {
  Operation *user = use.getOwner();
  return !isa<UnknownLoc>(user->getLoc()) &&
         llvm::any_of(use.get().getUsers(), [&](Operation *other) {
           return other != user && isa<LayerOpInterface>(other) &&
                  other->getLoc() == user->getLoc();
         });
}

/// Whether something other than a layer or a quantizer reads the weight's data.
static bool hasOtherUse(Value value) {
  return llvm::any_of(value.getUses(), [](OpOperand &use) {
    Operation *user = use.getOwner();
    if (user->getNumResults() == 1 &&
        (user->hasAttr(precomputedAttrName) ||
         WeightPath::trace(skipPrecomputed(user->getResult(0)))))
      return hasOtherUse(user->getResult(0));
    bool isKernel = isa<LayerOpInterface>(user) && use.getOperandNumber() == 1,
         isScale =
             isa<IntLayerOpInterface>(user) && use.getOperandNumber() == 2;
    return !isKernel && !isScale && !belongsToLayer(use) &&
           !isa<EmbedOp, QuantizeOp, DequantizeOp, SimulateQuantOp>(user);
  });
}

/// Stored codes count as the floats that they stand for.
static int64_t countSourceBytes(const WeightPath &path) {
  if (DictionaryAttr origin = path.getOrigin())
    if (auto bytes = origin.getAs<IntegerAttr>("bytes"))
      return bytes.getInt();
  bool isPartOfCodes = path.getName().ends_with(StoredCodes::scaleSuffix) ||
                       path.getName().ends_with(StoredCodes::orderSuffix);
  return isPartOfCodes ? 0 : exec::getByteSize(path.source.getType());
}

LayerReport::LayerReport(ModuleOp module)
    : adapters(module->getAttrOfType<ArrayAttr>(adaptersAttrName)) {
  // Prefill and decode have the same layers, which are listed once.
  llvm::StringSet<> listed;
  auto add = [&](Row row) {
    if (listed
            .insert(llvm::formatv(
                        "{0}\n{1}\n{2}\n{3}\n{4}\n{5}", row.layer, row.weight,
                        row.kind, row.scheme,
                        llvm::make_range(row.shape.begin(), row.shape.end()),
                        row.quantization.getAsOpaquePointer())
                        .str())
            .second)
      rows.push_back(std::move(row));
  };
  DenseSet<Value> sources, convolved;
  module.walk([&](Operation *op) {
    // Adapters and gradients make experts of their own.
    if (isa<ExpertsOp>(op) && !op->hasAttr(floatReasonAttrName) &&
        !op->getOperand(1).getDefiningOp<SimulateQuantOp>() &&
        !getLayerPath(op))
      return;
    if (isa<LayerOpInterface, EmbedOp>(op))
      add(describeLayer(op, sources));
    else if (auto kernel = op->hasAttr(depthwiseAttrName)
                               ? WeightPath::trace(op->getOperand(1))
                               : std::nullopt)
      convolved.insert(kernel->source);
  });

  llvm::StringSet<> counted;
  module.walk([&](Operation *op) {
    auto weight = dyn_cast<WeightOp>(op);
    Value value = op->getNumResults() == 1 ? op->getResult(0) : Value();
    if (!weight && !sources.contains(value) && !convolved.contains(value))
      return;
    RankedTensorType type = getTensorType(op->getResult(0));
    if (WeightPath path{op->getResult(0), {}, {}};
        !weight ||
        counted
            .insert(path.getOriginalName().empty() ? path.getName()
                                                   : path.getOriginalName())
            .second)
      sourceSize += countSourceBytes(path);
    if (!(convolved.contains(value) || (weight && hasOtherUse(weight))) ||
        !isa<FloatType>(type.getElementType()))
      return;
    std::string name = weight ? weight.getName().str() : "(constant)";
    Row row{name, name, "other", llvm::to_vector(type.getShape()),
            spellType(type.getElementType())};
    row.bitsPerWeight = type.getElementTypeBitWidth();
    row.reason = type.getRank() < 2
                     ? "a vector, such as a bias or a scale"
                     : "not the kernel of a layer or a lookup table";
    if (convolved.contains(value))
      row.reason = "a depthwise convolution, whose few weights are no matrix";
    else if (sources.contains(value))
      row.reason = "a second copy, for a use that is no layer";
    add(std::move(row));
  });
}

bool LayerReport::hasRoundedLayer() const {
  return llvm::any_of(rows, [](const Row &row) {
    return row.isSimulated || row.reason.empty();
  });
}

void LayerReport::complete(const QuantizationErrors &errors,
                           uint64_t weightsSize) {
  packedSize = weightsSize;
  isComplete = true;
  for (Row &row : rows)
    if (auto error = errors.find(row.quantization); error != errors.end())
      row.error = error->second;
}

void LayerReport::addDamages(const LayerDamages &damages) {
  for (Row &row : rows) {
    auto found = damages.find(row.identity);
    if (found != damages.end() && (row.isSimulated || row.reason.empty()))
      row.damage = found->second;
  }
}

/// Names come from the user, and must not reach a terminal as control codes.
static std::string escape(StringRef text) {
  std::string escaped;
  for (char character : text) {
    auto byte = static_cast<unsigned char>(character);
    escaped += byte < 0x20 || byte == 0x7f
                   ? llvm::formatv("\\x{0:x-2}", unsigned{byte}).str()
                   : std::string(1, character);
  }
  return escaped;
}

static std::string formatSize(uint64_t bytes) {
  auto size = static_cast<double>(bytes);
  return size < 1e6 ? llvm::formatv("{0:f1} kB", size / 1e3).str()
                    : llvm::formatv("{0:f1} MB", size / 1e6).str();
}

void LayerReport::printTable(raw_ostream &stream) const {
  memory.printTable(stream);
  if (!memory.empty() && rows.empty())
    return;
  using Cells = SmallVector<std::string, 7>;
  std::vector<Cells> table = {{"Layer", "Shape", "Scheme", "Bits", "Error"}};
  bool hasDamage =
      llvm::any_of(rows, [](const Row &row) { return row.damage.has_value(); });
  if (hasDamage)
    table.back().push_back("Damage");
  table.back().push_back("Note");
  int vectors = 0;
  for (const Row &row : rows) {
    if (row.kind == "other" && row.shape.size() < 2) {
      ++vectors;
      continue;
    }
    auto extents = llvm::map_to_vector(row.shape, [](int64_t extent) {
      return ShapedType::isDynamic(extent) ? "?" : std::to_string(extent);
    });
    table.push_back(
        {escape(row.layer), llvm::join(extents, "x"), row.scheme,
         llvm::formatv("{0:f2}", row.bitsPerWeight),
         row.error ? llvm::formatv("{0:p2}", *row.error).str() : "-"});
    if (hasDamage)
      table.back().push_back(
          row.damage ? llvm::formatv("{0:e2}", *row.damage).str() : "-");
    table.back().push_back(
        escape(row.reason.empty() ? row.note : "float: " + row.reason));
  }
  SmallVector<size_t> widths(table.front().size());
  for (const Cells &cells : table)
    for (auto [width, cell] : llvm::zip(widths, cells))
      width = std::max(width, cell.size());
  for (const Cells &cells : table) {
    std::string line;
    for (auto [width, cell] : llvm::zip(widths, cells))
      line += cell + std::string(width + 2 - cell.size(), ' ');
    stream << StringRef(line).rtrim() << "\n";
  }
  if (vectors)
    stream << "Vectors left in float (biases, scales): " << vectors << "\n";
  if (adapters)
    stream << "Adapters: " << adapters.size() << "\n";
  stream << "Weights: " << formatSize(sourceSize) << " given";
  if (isComplete)
    stream << ", " << formatSize(packedSize) << " packed";
  stream << "\n";
}

static llvm::json::Value text(StringRef string) {
  if (string.empty())
    return nullptr;
  return llvm::json::isUTF8(string) ? string.str()
                                    : llvm::json::fixUTF8(string);
}

static llvm::json::Value toJson(Attribute attribute) {
  if (auto string = dyn_cast<StringAttr>(attribute))
    return text(string);
  if (auto truth = dyn_cast<BoolAttr>(attribute))
    return truth.getValue();
  if (auto integer = dyn_cast<IntegerAttr>(attribute))
    return integer.getValue().trySExtValue();
  if (auto real = dyn_cast<FloatAttr>(attribute))
    return real.getValueAsDouble();
  if (auto array = dyn_cast<ArrayAttr>(attribute))
    return llvm::json::Array(llvm::map_range(array, toJson));
  llvm::json::Object object;
  if (auto dictionary = dyn_cast<DictionaryAttr>(attribute))
    for (NamedAttribute field : dictionary)
      object[field.getName().str()] = toJson(field.getValue());
  return object;
}

void LayerReport::printJson(raw_ostream &stream) const {
  using llvm::json::Value;
  llvm::json::Array layers;
  for (const Row &row : rows)
    layers.push_back(llvm::json::Object{
        {"layer", text(row.layer)},
        {"weight", text(row.weight)},
        {"kind", row.kind},
        {"shape", llvm::json::Array(row.shape)},
        {"scheme", row.scheme},
        {"simulated", row.isSimulated},
        {"activations", row.hasInt8Activations ? "int8" : "float"},
        {"bits_per_weight", row.bitsPerWeight},
        {"error", row.error},
        {"damage", row.damage},
        {"float_reason", text(row.reason)},
        {"note", text(row.note)}});
  stream << llvm::formatv(
      "{0:2}\n",
      Value(llvm::json::Object{
          {"layers", std::move(layers)},
          {"adapters", adapters ? toJson(adapters) : llvm::json::Array()},
          {"kernels", memory.toJson()},
          {"source_bytes", sourceSize},
          {"packed_bytes", packedSize}}));
}
