//===- ScalarPrinter.h - Scalar ops as Python -------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// What depends on extents alone is Python's arithmetic while JAX traces. The
// rest is JAX's, on scalars or whole tiles, in the types that a TPU computes
// in: f32, int32 and bool. A 64-bit integer stays a pair of words through the
// common ops.
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_TARGET_TILED_PALLAS_SCALARPRINTER_H
#define QUANT_PEFT_LIB_TARGET_TILED_PALLAS_SCALARPRINTER_H

#include "IndexRanges.h"
#include "PythonWriter.h"

#include "mlir/IR/Operation.h"

namespace mlir::quant_peft::pallas {

struct Scalar {
  /// Empty for a pair.
  std::string text;
  /// A Python number.
  bool isHost = false;
  std::string low = {}, high = {};
};

/// What the functions of a module share.
struct ModuleState {
  PythonWriter writer;
  /// The function with our polynomial for a math op, or "" if there is none.
  DenseMap<OperationName, std::string> polynomials;
};

class ScalarPrinter {
public:
  ScalarPrinter(ModuleState &module, PythonWriter &out)
      : module(module), out(out) {}

  /// Whether print() gives a Python number.
  bool isHost(Operation *op) const;
  LogicalResult print(Operation *op);

  /// As an array, and as its words.
  std::string get(Value value);
  std::pair<std::string, std::string> getWords(Value value);
  /// Nothing if it depends on data.
  std::optional<std::string> getHost(OpFoldResult index) const;

  DenseMap<Value, Scalar> values;
  IndexRanges ranges;
  /// Whether anything so far needs 64-bit arithmetic.
  bool isWide = false;

private:
  std::optional<Scalar> printOnWords(Operation *op);
  std::optional<Scalar> printWordArithmetic(Operation *op);
  std::string spellCast(Operation *op);
  std::string spellInteger(Operation *op);
  std::string spellFloatOp(Operation *op);
  std::string getSigned(Value value);
  std::string getUnsigned(Value value);
  std::string findPolynomial(Operation *op);

  ModuleState &module;
  PythonWriter &out;
};

/// An element that was read from an array, in the type of computing; and back.
std::string widen(StringRef loaded, Type element);
std::string toStored(StringRef value, Type element);

} // namespace mlir::quant_peft::pallas

#endif // QUANT_PEFT_LIB_TARGET_TILED_PALLAS_SCALARPRINTER_H
