//===- SafetensorsFuzzer.cpp - Fuzzes the reader of safetensors -----------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Fuzzer.h"

#include "quant-peft/Support/Safetensors.h"

static void read(std::string_view bytes) {
  qpf::Result<qpf::SafetensorsFile> file =
      qpf::SafetensorsFile::open(store(bytes));
  if (!file)
    return expect(!file.getMessage().empty());
  size_t total = 0;
  for (const auto &[name, tensor] : file->getTensors()) {
    expect(tensor.spec.getByteSize() == tensor.bytes.size());
    total += std::string(tensor.bytes.begin(), tensor.bytes.end()).size();
  }
  expect(total < bytes.size());
}

/// Most changes would only make the header's length wrong, so the input is also
/// read with one that ends at the last brace.
void fuzz(std::string_view input) {
  read(input);
  input.remove_prefix(std::min(input.size(), sizeof(uint64_t)));
  uint64_t length = input.rfind('}') + 1;
  read(std::string(reinterpret_cast<const char *>(&length), sizeof(length))
           .append(input));
}
