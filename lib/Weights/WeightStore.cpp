//===- WeightStore.cpp - Named tensors on disk ----------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Weights/WeightStore.h"

#include "quant-peft/Formats/PackedCodes.h"

#include "mlir/IR/Diagnostics.h"

#include "quant-peft/Support/Json.h"

#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/JSON.h"
#include "llvm/Support/xxhash.h"

using namespace mlir;
using namespace mlir::quant_peft;

/// Of the metadata that describes a joined tensor, before its name.
static constexpr StringLiteral joinedPrefix = "quant_peft.joined:";

static std::string getDtype(Type type, bool isUnsigned) {
  if (type.isIndex())
    return "I64";
  if (type.isBF16())
    return "BF16";
  if (isa<Float16Type, Float32Type, Float64Type>(type))
    return "F" + std::to_string(type.getIntOrFloatBitWidth());
  if (type.isInteger(1))
    return "BOOL";
  if (getNarrowWidth(type))
    return isUnsigned ? "U8" : "I8";
  if (!type.isInteger() ||
      !llvm::is_contained({8u, 16u, 32u, 64u}, type.getIntOrFloatBitWidth()))
    return "";
  return (isUnsigned ? "U" : "I") +
         std::to_string(type.getIntOrFloatBitWidth());
}

qpf::TensorSpec quant_peft::getTensorSpec(RankedTensorType type,
                                          bool isUnsigned) {
  qpf::TensorSpec spec{getDtype(type.getElementType(), isUnsigned),
                       type.getShape().vec()};
  llvm::replace(spec.shape, ShapedType::kDynamic, qpf::TensorSpec::dynamic);
  return spec;
}

static std::string respell(StringRef name) {
  std::string spelling = name.str();
  llvm::replace(spelling, '.', '/');
  return spelling;
}

FailureOr<WeightStore> WeightStore::open(ArrayRef<std::string> paths,
                                         Location location) {
  WeightStore store;
  store.files.reserve(paths.size());
  for (const std::string &path : paths) {
    qpf::Result<qpf::SafetensorsFile> file = qpf::SafetensorsFile::open(path);
    if (!file)
      return emitError(location, file.getMessage());
    for (const auto &[name, tensor] :
         store.files.emplace_back(std::move(*file)).getTensors()) {
      if (!store.tensors.try_emplace(name, &tensor).second)
        return emitError(location) << "tensor '" << name << "' is in '" << path
                                   << "' and in an earlier weights file";
      store.respelled.try_emplace(respell(name), name);
    }
    auto found = qpf::CodesEntry::readAll(store.files.back());
    if (!found)
      return emitError(location, found.getMessage());
    for (qpf::CodesEntry &entry : *found) {
      location.getContext()->loadDialect<QuantPeftDialect>();
      auto &entries = *store.codes.try_emplace(entry.weight).first;
      store.respelled.try_emplace(respell(entry.weight), entries.getKey());
      StoredCodes stored{std::move(entry), location.getContext()};
      if (stored.isPacked)
        store.packed.try_emplace(stored.getCodesName(), stored);
      if (stored.hasPackedScales())
        store.packed.try_emplace(stored.getScaleName(), stored);
      entries.getValue().push_back(std::move(stored));
    }
  }
  for (const qpf::SafetensorsFile &file : store.files)
    for (const auto &[key, description] : file.getMetadata())
      if (StringRef name = key;
          name.consume_front(joinedPrefix) &&
          failed(store.addJoined(name, description, location)))
        return failure();
  for (auto &[weight, entries] : store.codes)
    for (size_t index : llvm::seq(entries.size()))
      if (std::optional<StoredCodes> stack = store.stackSlices(entries[index]))
        entries.push_back(std::move(*stack));
  return store;
}

std::optional<StoredCodes> WeightStore::stackSlices(const StoredCodes &first) {
  StringRef rest = first.view;
  if (!rest.consume_front("slice(0,") || rest.contains("slice") ||
      rest.contains("transpose") || first.hasOrder || first.isPacked)
    return std::nullopt;
  Joined stackedCodes, stackedScale;
  ArrayRef<StoredCodes> entries = findCodes(first.weight);
  int64_t count = 0;
  for (;; ++count) {
    std::string view = llvm::formatv("slice({0},{1}", count, rest);
    const StoredCodes *next = llvm::find_if(entries, [&](const auto &entry) {
      return entry.view == view && !entry.hasOrder && !entry.isPacked &&
             std::tie(entry.scheme, entry.axes, entry.codesShape,
                      entry.scaleShape, entry.floats) ==
                 std::tie(first.scheme, first.axes, first.codesShape,
                          first.scaleShape, first.floats);
    });
    if (next == entries.end())
      break;
    stackedCodes.parts.push_back(find(next->getCodesName())->bytes);
    stackedScale.parts.push_back(find(next->getScaleName())->bytes);
  }

  StoredCodes stack = first;
  stack.name += ":stack";
  stack.view = StoredCodes::stackedView;
  stack.error.reset();
  if (rest.contains("reshape")) {
    for (int64_t &axis : stack.axes)
      ++axis;
    stack.codesShape.insert(stack.codesShape.begin(), 1);
    stack.scaleShape.insert(stack.scaleShape.begin(), 1);
  }
  if (stack.codesShape.empty() || stack.codesShape.front() != 1 ||
      stack.scaleShape.size() < stack.codesShape.size() ||
      llvm::is_contained(stack.axes, 0) || find(stack.getCodesName()) ||
      find(stack.getScaleName()))
    return std::nullopt;
  stack.codesShape.front() *= count;
  stack.scaleShape.front() *= count;
  stackedCodes.type = stack.getCodesType();
  stackedScale.type = stack.getScaleType();
  insertJoined(stack.getCodesName(), std::move(stackedCodes));
  insertJoined(stack.getScaleName(), std::move(stackedScale));
  return stack;
}

void WeightStore::insertJoined(StringRef name, Joined tensor) {
  tensor.whole.spec = getTensorSpec(tensor.type);
  auto &entry = *joined.try_emplace(name, std::move(tensor)).first;
  tensors[name] = &entry.getValue().whole;
  respelled.try_emplace(respell(name), entry.getKey());
}

LogicalResult WeightStore::addJoined(StringRef name, StringRef description,
                                     Location location) {
  auto reject = [&] {
    return emitError(location) << "the joined tensor '" << name << "' ";
  };
  std::vector<std::string> parts;
  qpf::TensorSpec spec;
  llvm::json::Path::Root root;
  std::optional<llvm::json::Value> fields;
  if (qpf::checkJsonNesting(description))
    fields = llvm::expectedToOptional(llvm::json::parse(description));
  if (!fields)
    return reject() << "is not described in JSON";
  if (llvm::json::ObjectMapper mapper(*fields, root);
      !mapper || !mapper.map("parts", parts) ||
      !mapper.map("shape", spec.shape) || parts.empty() || find(name))
    return reject() << "needs a shape, parts, and a name of its own";

  Joined tensor;
  double missing = 1;
  for (int64_t extent : spec.shape)
    missing *= extent > 0 ? static_cast<double>(extent) : NAN;
  Builder types(location.getContext());
  const std::array<Type, 4> floats = {types.getF16Type(), types.getBF16Type(),
                                      types.getF32Type(), types.getF64Type()};
  Type element;
  for (const std::string &part : parts) {
    const qpf::TensorData *data = joined.contains(part) ? nullptr : find(part);
    if (!data)
      return reject() << "lacks its part '" << part << "'";
    const Type *own = llvm::find_if(floats, [&](Type type) {
      return getDtype(type, false) == data->spec.dtype;
    });
    if (own == floats.end() || (element && element != *own))
      return reject() << "needs floats of one type, but '" << part << "' is "
                      << data->spec.str();
    std::tie(element, spec.dtype) = std::pair(*own, data->spec.dtype);
    tensor.parts.push_back(data->bytes);
    missing -= static_cast<double>(data->bytes.size()) * 8 /
               element.getIntOrFloatBitWidth();
  }
  if (missing != 0)
    return reject() << "has parts that do not make up " << spec.str();
  tensor.type = RankedTensorType::get(spec.shape, element);
  insertJoined(name, std::move(tensor));
  return success();
}

std::string WeightStore::digest(StringRef name) const {
  auto found = joined.find(name);
  if (found == joined.end())
    return StoredCodes::digest(*find(name));
  std::string all;
  for (qpf::Bytes part : found->getValue().parts)
    all += StoredCodes::digest({{}, part});
  return llvm::formatv("{0} {1:x-}", find(name)->spec.str(),
                       llvm::xxh3_64bits(all));
}

std::optional<HostTensor> WeightStore::unpack(StringRef name) const {
  if (auto whole = joined.find(name); whole != joined.end()) {
    HostTensor tensor(whole->getValue().type);
    char *next = tensor.mutableAt(0);
    for (qpf::Bytes part : whole->getValue().parts) {
      next = llvm::copy(part, next);
      qpf::MappedFile::evict(part);
    }
    return tensor;
  }
  auto found = packed.find(name);
  if (found == packed.end())
    return std::nullopt;
  const StoredCodes &entry = found->getValue();
  bool areCodes = name == entry.getCodesName();
  HostTensor tensor(areCodes ? entry.getCodesType() : entry.getScaleType());
  qpf::Bytes bytes = find(name)->bytes;
  if (areCodes)
    qpf::CodePacker(entry).unpackCodes(bytes.data(), tensor.mutableAt(0));
  else
    qpf::CodePacker(entry).unpackScales(bytes.data(), tensor.mutableAt(0));
  qpf::MappedFile::evict(bytes);
  return tensor;
}

bool WeightStore::hasNamedWeights() const {
  return !llvm::all_of(tensors.keys(), [](StringRef name) {
    return name.starts_with(StoredCodes::constantPrefix);
  });
}

ArrayRef<StoredCodes> WeightStore::findCodes(StringRef weight) const {
  auto found = codes.find(weight);
  if (found == codes.end())
    return {};
  return found->getValue();
}

const StoredCodes *WeightStore::findSubstitute(StringRef weight) const {
  for (const StoredCodes &entry : findCodes(weight))
    if (entry.view.empty() && !find(weight))
      return &entry;
  return nullptr;
}

std::optional<StringRef> WeightStore::resolve(StringRef argumentName) const {
  // Flax NNX keeps each array in the field `value` of a variable.
  StringRef variable = argumentName;
  variable.consume_back("/value");
  for (StringRef name : {argumentName, argumentName.split('/').second, variable,
                         variable.split('/').second}) {
    if (name.empty())
      continue;
    if (auto exact = tensors.find(name); exact != tensors.end())
      return exact->getKey();
    if (auto similar = respelled.find(respell(name));
        similar != respelled.end())
      return similar->getValue();
  }
  return std::nullopt;
}
