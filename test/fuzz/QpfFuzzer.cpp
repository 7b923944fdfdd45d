//===- QpfFuzzer.cpp - Fuzzes the loader of .qpf files --------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Fuzzer.h"

#include "quant-peft/Runtime/Format.h"
#include "quant-peft/Runtime/qpf.h"
#include "quant-peft/Support/File.h"

#include <cstring>
#include <xxhash.h>

using qpf::format::Header;

static void load(std::string_view bytes) {
  qpf_module *module = qpf_module_open(store(bytes).c_str());
  if (!module)
    return expect(*qpf_last_error() != 0);
  for (int64_t number = 0; number < qpf_module_function_count(module);
       ++number) {
    const qpf_function *function = qpf_module_function(module, number);
    expect(qpf_module_find_function(module, function->name) != nullptr);
    for (int64_t result = 0; result < function->result_count; ++result)
      expect(function->results[result].donor < function->input_count);
  }
  qpf_module_close(module);
}

/// A sound file, but for `manifest`.
static std::string wrap(std::string_view manifest) {
  static qpf::Result<qpf::MappedFile> sample =
      qpf::MappedFile::open(SAMPLE_PATH);
  expect(bool(sample));
  Header header = {};
  std::memcpy(&header, sample->getBytes().data(), sizeof(header));
  std::string file(sample->getBytes().data(),
                   header.code.offset + header.code.size);
  header.manifest = {file.size(), manifest.size(),
                     XXH3_64bits(manifest.data(), manifest.size())};
  header.weights = {file.size() + manifest.size(), 0, XXH3_64bits("", 0)};
  std::memcpy(file.data(), &header, sizeof(header));
  return file.append(manifest);
}

/// Checksums stop nearly every change to a file, so the input is also tried as
/// a manifest. The code is a program, and is left alone.
void fuzz(std::string_view input) {
  load(input);
  load(wrap(input));
}
