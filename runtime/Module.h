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

namespace qpf::runtime {

class Module;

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
  Bytes getWeights() const { return weights; }

private:
  explicit Module(MappedFile file) : file(std::move(file)) {}
  Status load();
  Status bindFunction(const Manifest::Function &signature);

  MappedFile file;
  Manifest manifest;
  SharedObject code;
  Bytes weights;
  std::vector<Function> functions;
};

} // namespace qpf::runtime

#endif // QUANT_PEFT_RUNTIME_MODULE_H
