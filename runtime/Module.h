//===- Module.h - A loaded .qpf file ----------------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_RUNTIME_MODULE_H
#define QUANT_PEFT_RUNTIME_MODULE_H

#include "SharedObject.h"

#include "quant-peft/Runtime/Format.h"
#include "quant-peft/Runtime/qpf.h"
#include "quant-peft/Support/Manifest.h"

#include <memory>
#include <mutex>

namespace qpf::runtime {

class Module;
namespace cuda {
class Device;
} // namespace cuda

/// What a call needs, given the types of its inputs.
struct CallSizes {
  std::vector<int64_t> inputExtents;
  std::vector<TensorSpec> results;
  uint64_t arenaSize = 0;
};

/// The C view of a function, and what stands behind it.
struct Function : qpf_function {
  const Module *module = nullptr;
  const Manifest::Function *signature = nullptr;
  format::SizesFunction sizes = nullptr;
  format::RunFunction run = nullptr;
  /// Whether it makes the external weights that the others need.
  bool packsWeights = false;
  /// The inputs, then the results.
  std::vector<qpf_parameter> parameters;

  Result<CallSizes> computeSizes(const qpf_tensor *tensors) const;
};

TensorSpec getSpec(const qpf_tensor &tensor);

class Module {
public:
  static Result<std::unique_ptr<Module>> open(const std::string &path);

  const std::vector<Function> &getFunctions() const { return functions; }
  /// A null name selects the only function, or else "main".
  Result<const Function *> findFunction(const char *name) const;
  const Manifest &getManifest() const { return manifest; }
  const void *findSymbol(const char *name) const { return code.find(name); }

  /// What the file has of the packed weights, and the size of all of them.
  Bytes getWeights() const { return weights; }
  uint64_t getWeightsSize() const {
    return std::max<uint64_t>(weights.size(), manifest.externalWeightsSize);
  }

  Status save(const std::string &path, const std::string &metadata) const;

  /// The GPU with this module loaded, for as long as any context holds it.
  Result<std::shared_ptr<cuda::Device>> getDevice() const;

private:
  explicit Module(MappedFile file) : file(std::move(file)) {}
  Status load();
  Status bindFunction(const Manifest::Function &signature);

  MappedFile file;
  Manifest manifest;
  SharedObject code;
  Bytes weights;
  std::vector<Function> functions;
  mutable std::mutex deviceLock;
  mutable std::weak_ptr<cuda::Device> device;
};

} // namespace qpf::runtime

#endif // QUANT_PEFT_RUNTIME_MODULE_H
