//===- Signature.h - Named arguments and results ----------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_TRANSFORMS_TRAINING_SIGNATURE_H
#define QUANT_PEFT_TRANSFORMS_TRAINING_SIGNATURE_H

#include "quant-peft/Analysis/NamePattern.h"
#include "quant-peft/Codegen/Builders/TensorBuilder.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace mlir::quant_peft {

inline constexpr StringLiteral adapterPrefix = "adapters/",
                               weightPrefix = "weights/",
                               dropoutKeyName = "dropout_key",
                               initFunctionName = "init_adapters",
                               gradientPrefix = "gradients/",
                               lossSumName = "totals/loss",
                               countName = "totals/count";

/// Fails if `selection` asks to train a weight that is stored as codes.
LogicalResult checkNoCodesSelected(Operation *root, NameSelection &selection);

struct NamedValue {
  std::string name;
  Value value;
};

/// Edits the signature of a function by the names that its callers use.
class Signature {
public:
  explicit Signature(func::FuncOp function);

  /// An empty function at the end of `module`.
  static Signature create(ModuleOp module, StringRef name);
  /// A copy of this function, at the end of its module.
  Signature clone(StringRef name);

  SmallVector<NamedValue> getArguments();
  SmallVector<NamedValue> getResults();
  /// The named weights. One that several ops read is first given a single op.
  SmallVector<NamedValue> uniteWeights();
  /// Turns the float weights that `selection` matches into arguments.
  LogicalResult exposeWeights(NameSelection &selection);

  Value addArgument(const Twine &name, Type type, bool isUnsigned = false);
  /// The words of a threefry key, as a key.
  Value addKeyArgument(TensorBuilder &b, StringRef name);
  /// `donor` is an argument that the result overwrites, or null.
  void addResult(const Twine &name, Value value, Value donor = {});
  void dropResults();
  void dropIfUnused(StringRef argument);
  /// Adds an argument, and the result of the same name that overwrites it.
  void addState(const Twine &name, Type type,
                function_ref<Value(Value)> update) {
    Value old = addArgument(name, type);
    addResult(name, update(old), old);
  }
  /// Writes the edits to the function. Fails if a name is now used twice.
  LogicalResult finish();

  Operation *getReturn() { return function.front().getTerminator(); }

  func::FuncOp function;

private:
  SmallVector<NamedAttrList> argumentAttrs, resultAttrs;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_TRANSFORMS_TRAINING_SIGNATURE_H
