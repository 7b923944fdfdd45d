//===- TensorCores.h - Fragments, and their products ------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_CONVERSION_EXECTONVVM_TENSORCORES_H
#define QUANT_PEFT_LIB_CONVERSION_EXECTONVVM_TENSORCORES_H

#include "quant-peft/Conversion/ExecToNVVM/CudaBuilder.h"

#include "quant-peft/Dialect/Exec/Exec.h"

#include <map>

namespace mlir::quant_peft {

/// A thread's registers of a matrix, as the PTX manual lays them out. An
/// operand holds pairs of 16-bit floats in `i32`.
using Fragment = KernelBuilder::Terms;

/// Builds the instructions for operands of one 16-bit type.
class TensorCores {
public:
  TensorCores(CudaBuilder &builder, Type type)
      : b(builder), type(type), word(b.getI32Type()) {}

  /// The type in which `tensor` has come, before any exact widening.
  static Type findNarrowType(Value tensor);
  /// f16 if all `tensors` have come in that, and else bf16, which has the range
  /// of an f32.
  static Type chooseType(ValueRange tensors);
  /// How many 16-bit floats add up to any value of `tensor`.
  int64_t countTerms(Value tensor) const;
  /// Those of two `f32` values, as pairs, the largest first.
  Fragment splitPair(Term first, Term second, int64_t terms);
  /// Stores each term of the lanes of `values` so many bytes after the last.
  void storeTerms(Term values, int64_t terms, Address to, int64_t distance);

  /// Weights that are not exact in 16 bits are a sum of *terms* that are: the
  /// pieces of a table's level, or a code and the 1 that multiplies a minimum.
  int64_t countTerms(SchemeAttr scheme) const;

  /// A plane of two codes, which start at `bit` of either half of `word`.
  struct Field {
    exec::BitPlane plane;
    Term word;
    int64_t bit;
  };

  /// The A operand of each tile of the record at `record`, on demand.
  class Record {
  public:
    Record(TensorCores &cores, exec::FragmentsAttr layout, Address record,
           Term lane)
        : cores(cores), layout(layout), lane(lane), record(record) {}
    /// `zeroPoints` are those of the near and the far column, or null.
    Fragment decode(int64_t tile, int64_t term, std::array<Term, 2> zeroPoints);
    /// The same as two registers of signed bytes.
    Fragment decodeBytes(int64_t tile, int64_t term,
                         std::array<Term, 2> zeroPoints);

  private:
    /// `word` is one of the first thread's, and stands for this thread's.
    Term getWord(const exec::BitPlane &plane, int64_t word);
    /// Of `column` at `slot`, and of the slot after it.
    SmallVector<Field, 3> getFields(int64_t column, int64_t slot);

    TensorCores &cores;
    exec::FragmentsAttr layout;
    Term lane;
    Address record;
    /// What has been loaded, by its first word.
    std::map<int64_t, Term> runs;
  };

  /// Four 8 by 8 matrices. Each thread gives the address of one row.
  Fragment loadMatrices(Address row, bool transposes = false);
  /// `a * rhs + sums` for 16 by 16 by 8, within a warp.
  Fragment multiply(ArrayRef<Term> a, ArrayRef<Term> rhs, ArrayRef<Term> sums);

  /// The same for operands that are sums of terms, as exact as in f32.
  Fragment multiplyTerms(ArrayRef<Fragment> a, ArrayRef<Fragment> rhs,
                         ArrayRef<Term> sums);
  /// `a * rhs` for 16 by 32 by 8 signed bytes, as `f32`.
  Fragment multiplyBytes(ArrayRef<Term> a, ArrayRef<Term> rhs);
  /// Describes swizzled rows in shared memory to `wgmma`. Adding to it moves it
  /// by 16 bytes.
  Term describe(Address rows);
  /// The barriers by which two warp groups pass the tensor cores to each other.
  struct Turns {
    Term own, other;
  };
  /// The sum of the products of 64 by 16 by `columns`, within four warps.
  Fragment multiplyInWarpGroup(ArrayRef<std::pair<Fragment, Term>> products,
                               int64_t columns, std::optional<Turns> turns);

private:
  Term repeatBits(int64_t half) { return b.constant(word, half * 0x10001); }
  Term combineBits(Term bits, int64_t mask, Term flipped);
  Term repeatHalf(double value);
  Term roundPair(Term first, Term second);
  Term multiplyAddPairs(Term lhs, double factor, Term addend);
  Term subtractPairs(Term pair, Term amount);
  Term decodePair(ArrayRef<Field> fields, int64_t bits, Term zeroPoint);
  float getPiece(float level, int64_t term) const;
  Term getTableEntry(SchemeAttr scheme, Term lane, int64_t term);
  Term lookUpPair(Term codes, int64_t bit, Term entry);

  CudaBuilder &b;
  Type type, word;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_CONVERSION_EXECTONVVM_TENSORCORES_H
