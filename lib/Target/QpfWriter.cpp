//===- QpfWriter.cpp - Writes a .qpf file ---------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Target/QpfWriter.h"

#include "quant-peft/Analysis/Launches.h"
#include "quant-peft/Analysis/Names.h"

#include "quant-peft/Runtime/Format.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

#include <xxhash.h>

using namespace mlir;
using namespace mlir::quant_peft;
namespace format = qpf::format;

static std::vector<qpf::Manifest::Parameter> describe(TypeRange types,
                                                      ArrayAttr allAttributes) {
  std::vector<qpf::Manifest::Parameter> parameters;
  for (auto [type, attributes] :
       llvm::zip(types, allAttributes.getAsRange<DictionaryAttr>())) {
    auto name = attributes.getAs<StringAttr>(nameAttrName);
    parameters.push_back(
        {name ? name.str() : "",
         getTensorSpec(cast<RankedTensorType>(type),
                       attributes.contains(unsignedAttrName))});
  }
  return parameters;
}

static qpf::Manifest::Function describe(exec::EntryOp entry) {
  qpf::Manifest::Function function{
      entry.getName().str(),
      describe(entry.getSignature().getInputs(), entry.getInputAttrs()),
      describe(entry.getSignature().getResults(), entry.getResultAttrs()),
      {}};
  for (auto [index, attributes] :
       llvm::enumerate(entry.getInputAttrs().getAsRange<DictionaryAttr>())) {
    if (auto result = attributes.getAs<IntegerAttr>(donatedAttrName))
      function.results[result.getValue().getZExtValue()].donor =
          static_cast<int64_t>(index);
    auto type = cast<RankedTensorType>(entry.getSignature().getInput(index));
    if (unsigned bits = attributes.contains(nibblesAttrName)
                            ? 4
                            : getNarrowWidth(type.getElementType()))
      function.narrowInputs.emplace_back(index, bits);
  }
  for (StringRef message : entry.getRequirements())
    function.requirements.push_back(message.str());
  return function;
}

static qpf::Manifest::Work addUpWork(const KernelGroup &group,
                                     const qpf::Manifest &manifest) {
  qpf::Manifest::Work sum;
  for (const KernelGroup::Member &member : group.members) {
    const qpf::Manifest::Work &work = manifest.kernels[member.number];
    sum = {work.kind, sum.bytes + work.bytes, sum.products + work.products,
           sum.cycles + work.cycles};
  }
  return sum;
}

QpfWriter::QpfWriter(ModuleOp planned, const Serializer &serializer)
    : globals(ModuleOp::create(planned.getLoc())) {
  serializer.describe(planned, manifest);
  if (auto metadata = planned->getAttrOfType<StringAttr>("quant_peft.metadata"))
    manifest.metadata = metadata.str();
  LaunchTable table(planned);
  for (const KernelGroup &group : table.getGroups())
    if (group.members.size() > 1 && !manifest.kernels.empty())
      manifest.kernels.push_back(addUpWork(group, manifest));
  for (auto entry : planned.getOps<exec::EntryOp>()) {
    auto &launches = manifest.functions.emplace_back(describe(entry)).launches;
    for (const Launch &launch : table.getLaunches(entry))
      launches.emplace_back(
          launch.group,
          nameLayers(llvm::map_to_vector(
              launch.ops, [](exec::LaunchOp op) { return op.getLoc(); })));
  }
  for (auto global : planned.getOps<exec::GlobalOp>()) {
    if (global.getExternal())
      manifest.externalWeightsSize =
          global.getOffset() + exec::getByteSize(global.getValue().getType());
    else
      globals->push_back(global.clone());
  }
}

namespace {
/// Appends one section to a file, and sums it on the way.
class SectionWriter {
public:
  SectionWriter(qpf::OutputFile &file, uint64_t alignment) : file(file) {
    file.append(std::string(-file.getSize() % alignment, 0));
    start = file.getSize();
    XXH3_INITSTATE(&state);
    XXH3_64bits_reset(&state);
  }

  uint64_t getSize() const { return file.getSize() - start; }

  SectionWriter &append(qpf::Bytes bytes) {
    file.append(bytes);
    XXH3_64bits_update(&state, bytes.data(), bytes.size());
    return *this;
  }

  format::Section finish() const {
    return {start, getSize(), XXH3_64bits_digest(&state)};
  }

private:
  XXH3_state_t state;
  qpf::OutputFile &file;
  uint64_t start;
};
} // namespace

LogicalResult QpfWriter::write(qpf::OutputFile &file, StringRef code,
                               const WeightStore &store,
                               QuantizationErrors &errors) {
  format::Header header = {format::magic, format::formatVersion, {}, {}, {}};
  qpf::Bytes headerBytes(reinterpret_cast<const char *>(&header),
                         sizeof(header));
  file.append(headerBytes);
  header.manifest =
      SectionWriter(file, 1).append(manifest.serialize()).finish();
  header.code =
      SectionWriter(file, 1).append({code.data(), code.size()}).finish();

  SectionWriter weights(file, format::sectionAlignment);
  for (auto global : globals->getOps<exec::GlobalOp>()) {
    if (global.getOffset() < weights.getSize())
      return global.emitOpError("overlaps the global before it");
    Evaluator evaluator(store, errors);
    FailureOr<HostTensor> tensor = evaluator.evaluate(global.getValue());
    if (failed(tensor))
      return failure();
    weights.append(std::string(global.getOffset() - weights.getSize(), 0))
        .append(tensor->signExtend().getBytes());
  }
  header.weights = weights.finish();
  weightsSize = std::max(header.weights.size, manifest.externalWeightsSize);
  file.overwrite(0, headerBytes);
  return success();
}
