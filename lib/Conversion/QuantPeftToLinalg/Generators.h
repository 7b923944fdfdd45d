//===- Generators.h - Counter-based generators ------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_CONVERSION_QUANTPEFTTOLINALG_GENERATORS_H
#define QUANT_PEFT_LIB_CONVERSION_QUANTPEFTTOLINALG_GENERATORS_H

#include "quant-peft/Builders/TensorBuilder.h"
#include "quant-peft/Dialect/QuantPeft/QuantPeft.h"

namespace mlir::quant_peft {

using Words = SmallVector<Term, 4>;

/// The block functions, on 32-bit words.
Words threefry(ArrayRef<Term> key, ArrayRef<Term> counter);
Words philox(ScalarBuilder &b, ArrayRef<Term> key, ArrayRef<Term> counter);

/// The arithmetic of one generator. A key is an `i64` with its first word in
/// the low half, so that a tensor of keys has the bytes of its words.
class RandomGenerator {
public:
  RandomGenerator(TensorBuilder &builder, KeyType type)
      : b(builder), type(type) {}

  Words getWords(Term key);
  /// From one word or two.
  Term makeKey(ArrayRef<Term> words);

  Term seed(Term integer);
  /// Key `number`, an `i64`, of `split`.
  Term derive(Term key, Term number);
  Term foldIn(Term key, Term word);
  /// Element `number`, an `i64`, of the key's stream of `i32` or `i64`.
  Term drawBits(Term key, Term number, Type bitsType);

  /// Between a tensor of keys of this generator and one of `i64`.
  Value unwrap(Value keys);
  Value wrap(Value integers);

  /// Calls `body` with a key and a number for each element of a tensor whose
  /// shape is that of `keys`, then `sample`. Numbers count from `first`, an
  /// index.
  Value enumerate(Value keys, ArrayRef<OpFoldResult> sample, Term first,
                  function_ref<Term(Term, Term)> body);

private:
  Words encrypt(Term key, Term number, bool forKey);

  TensorBuilder &b;
  KeyType type;
};

/// The `f32` samples of `uniform` for one key.
Value drawUniform(TensorBuilder &b, Value key, ArrayRef<OpFoldResult> shape);

/// `fold_in` of a constant.
Value foldInNumber(TensorBuilder &b, Value key, int64_t number);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_CONVERSION_QUANTPEFTTOLINALG_GENERATORS_H
