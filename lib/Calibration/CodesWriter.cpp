//===- CodesWriter.cpp - Writes a file of stored codes --------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "CodesWriter.h"

using namespace mlir;
using namespace mlir::quant_peft;

void CodesWriter::add(const SelectedLayer &layer,
                      const QuantizedTensor &quantized) {
  scratch.append(quantized.codes.getBytes());
  scratch.append(quantized.scale.getBytes());
  added.push_back(
      {&layer,
       {HostTensor(quantized.codes.getType(), {}),
        HostTensor(quantized.scale.getType(), {}), quantized.relativeError}});
}

qpf::Result<std::vector<LayerCodes>> CodesWriter::readBack() {
  QPF_TRY(scratch.commit());
  qpf::Result<qpf::MappedFile> file = qpf::MappedFile::open(scratchPath);
  if (!file)
    return file.getFailure();
  qpf::Bytes rest = data.emplace(std::move(*file)).getBytes();
  std::vector<LayerCodes> found = added;
  for (auto &[layer, quantized] : found) {
    for (HostTensor *tensor : {&quantized.codes, &quantized.scale}) {
      size_t size = tensor->getBytes().size();
      *tensor = {tensor->getType(),
                 std::exchange(rest, rest.subspan(size)).first(size)};
    }
  }
  return found;
}

qpf::Status CodesWriter::write(ArrayRef<LayerCodes> found,
                               const std::string &path) const {
  qpf::NamedTensors tensors;
  qpf::Metadata metadata;
  for (const auto &[layer, quantized] : found) {
    qpf::CodesEntry entry{"",
                          StoredCodes::nameWeight(layer->weight),
                          StoredCodes::describeView(layer->weight),
                          layer->scheme.getValue(),
                          ArrayRef(layer->axes).vec(),
                          quantized.relativeError};
    entry.name = entry.weight;
    if (store.find(entry.weight))
      entry.floats = store.digest(entry.weight);
    for (int number = 2;
         store.find(entry.getCodesName()) || store.find(entry.getScaleName()) ||
         !metadata.try_emplace(entry.getKey(), entry.describe()).second;
         ++number)
      entry.name = entry.weight + "#" + std::to_string(number);
    for (const auto &[name, tensor] :
         {std::pair(entry.getCodesName(), &quantized.codes),
          std::pair(entry.getScaleName(), &quantized.scale)})
      tensors[name] = {getTensorSpec(tensor->getType()), tensor->getBytes()};
  }
  return qpf::writeSafetensors(path, tensors, metadata);
}
