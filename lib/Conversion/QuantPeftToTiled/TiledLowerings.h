//===- TiledLowerings.h - Ops as a tiled kernel takes them ------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_CONVERSION_QUANTPEFTTOTILED_TILEDLOWERINGS_H
#define QUANT_PEFT_LIB_CONVERSION_QUANTPEFTTOTILED_TILEDLOWERINGS_H

#include "quant-peft/Conversion/QuantPeftToLinalg/LoweringBuilder.h"

#include "quant-peft/Dialect/Exec/Exec.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

namespace mlir::quant_peft {

/// Keeps every sample in its own shape, since a reshape would end a kernel.
/// Pallas keys, stateful samplers and blocked samplers draw from the seeded
/// generator. The others encrypt a counter for each element.
class TiledBuilder : public LoweringBuilder {
public:
  using LoweringBuilder::LoweringBuilder;

  Words encrypt(ArrayRef<Term> key, ArrayRef<Term> counter) override;
  Value enumerate(Value integers, ArrayRef<OpFoldResult> sample, Term first,
                  function_ref<Term(Term, Term)> body) override;
  Value drawWords(Value keys, ArrayRef<OpFoldResult> sample, Type word,
                  Term first) override;
  Value drawTiles(SampleBlockOp op, Type word) override;
  Value foldKeys(Value keys, Value data) override;

private:
  exec::DrawOp draw(KeyType type, ArrayRef<OpFoldResult> shape, Type word,
                    ArrayRef<int64_t> unit,
                    function_ref<Term(ArrayRef<Term>)> getKey);
  /// `unit` is for the axes that follow those of `keys`.
  exec::DrawOp drawForEach(Value keys, ArrayRef<OpFoldResult> sample, Type word,
                           ArrayRef<int64_t> unit);
};

Value lowerForTiles(TensorBuilder &b, AffineQuantizeOp op);
SmallVector<Value> lowerForTiles(TensorBuilder &b, QuantizeOp op);
Value lowerForTiles(TensorBuilder &b, DequantizeOp op);
Value lowerForTiles(TensorBuilder &b, SimulateQuantOp op);
Value lowerForTiles(TensorBuilder &b, ScatterOp op);
SmallVector<Value> lowerForTiles(LoweringBuilder &b, PruneOp op);
SmallVector<Value> lowerForTiles(LoweringBuilder &b, ResetOptimizerOp op);

/// `codes` as `f32`, by ops that join the kernels that read them.
Value decodeForTiles(TensorBuilder &b, SchemeAttr scheme, Value codes,
                     Value scale, ArrayRef<int64_t> axes);

/// What `int8_activations` does to `input` along `axis`.
Value roundActivationsForTiles(TensorBuilder &b, Value input, int64_t axis);

/// The sum of a contraction of floats as a dot, or null if it has no axis that
/// could be a dot's columns.
Value buildDot(TensorBuilder &b, const Contraction &contraction, Value input,
               Value kernel, Type sumType);

/// Turns each read of `op` that no block could serve into an `exec.take`.
void extractLookups(linalg::LinalgOp op);

/// An `exec.scatter` for a loop that updates one element of a line in each
/// step. Null for any other.
Value raiseUpdates(TensorBuilder &b, scf::ForOp loop);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_CONVERSION_QUANTPEFTTOTILED_TILEDLOWERINGS_H
