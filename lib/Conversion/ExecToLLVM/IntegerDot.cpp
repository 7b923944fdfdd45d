//===- IntegerDot.cpp - Dot products of bytes -----------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "IntegerDot.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

using namespace mlir;
using namespace mlir::quant_peft;

static constexpr int64_t neonBits = 128, avxBits = 256, avx512Bits = 512;

static bool hasAvx2(CpuBuilder &b) { return b.target.hasFeature("avx2"); }

/// Applies `apply` to each register's worth of the operands, which are of one
/// size.
static Term mapRegisters(CpuBuilder &b, int64_t bits, ArrayRef<Term> operands,
                         function_ref<Value(ValueRange)> apply) {
  auto type = cast<VectorType>(operands.front().getType());
  SmallVector<Term> results;
  for (int64_t number :
       llvm::seq(type.getNumElements() * type.getElementTypeBitWidth() / bits))
    results.push_back(b.term(
        apply(llvm::map_to_vector(operands, [&](const Term &operand) -> Value {
          int64_t lanes =
              bits / operand.getElementType().getIntOrFloatBitWidth();
          return b.getLanes(operand, number * lanes, lanes);
        }))));
  return b.concatenate(results);
}

static Term call(CpuBuilder &b, int64_t bits, const Twine &name, Type element,
                 ArrayRef<Term> operands) {
  Type type = VectorType::get(bits / element.getIntOrFloatBitWidth(), element);
  return mapRegisters(b, bits, operands, [&](ValueRange registers) {
    return LLVM::CallIntrinsicOp::create(
               b, type, b.getStringAttr("llvm." + name), registers)
        .getResult(0);
  });
}

static Term callAvx2(CpuBuilder &b, StringRef name, Type element,
                     ArrayRef<Term> operands) {
  return call(b, avxBits, "x86.avx2." + name, element, operands);
}

DotKind quant_peft::chooseDotKind(const CpuTarget &target) {
  if (target.hasFeature("avx512vnni") || target.hasFeature("avxvnni"))
    return DotKind::UnsignedQuads;
  return target.hasFeature("dotprod") ? DotKind::SignedQuads : DotKind::Pairs;
}

Term quant_peft::addQuadProducts(CpuBuilder &b, Term sums, Term weights,
                                 Term activations) {
  if (chooseDotKind(b.target) == DotKind::SignedQuads)
    return call(b, neonBits, "aarch64.neon.sdot", b.getI32Type(),
                {sums, weights, activations});
  int64_t bits = b.target.hasFeature("avx512vnni") ? avx512Bits : avxBits;
  return call(b, bits, "x86.avx512.vpdpbusd." + Twine(bits), b.getI32Type(),
              {sums, weights, activations});
}

Term quant_peft::addMatrixProducts(CpuBuilder &b, Term sums, Term rows,
                                   Term columns) {
  return call(b, neonBits, "aarch64.neon.smmla", b.getI32Type(),
              {sums, rows, columns});
}

static Term addNeighbours(CpuBuilder &b, Term vector) {
  int64_t half = cast<VectorType>(vector.getType()).getNumElements() / 2;
  return b.getLanes(vector, 0, half, 2) + b.getLanes(vector, 1, half, 2);
}

Term quant_peft::multiplyBytePairs(CpuBuilder &b, Term unsignedBytes,
                                   Term signedBytes) {
  Type half = b.getI16Type();
  if (hasAvx2(b))
    return callAvx2(b, "pmadd.ub.sw", half, {unsignedBytes, signedBytes});
  Term left = b.reinterpret(unsignedBytes, half),
       right = b.reinterpret(signedBytes, half);
  return (left & 0xff) * (right << 8 >> 8) +
         left.shiftRightLogical(8) * (right >> 8);
}

Term quant_peft::addPairs(CpuBuilder &b, Term halves) {
  if (hasAvx2(b))
    return callAvx2(b, "pmadd.wd", b.getI32Type(), {halves, halves.like(1)});
  return addNeighbours(b, halves.to(b.getI32Type()));
}

Term quant_peft::applySigns(CpuBuilder &b, Term values, Term signs) {
  if (hasAvx2(b))
    return callAvx2(b, "psign.b", b.getI8Type(), {values, signs});
  return (signs < 0).select(-values, values);
}

Term quant_peft::pin(CpuBuilder &b, Term sum) {
  if (!hasAvx2(b))
    return sum;
  return mapRegisters(b, avxBits, sum, [&](ValueRange one) {
    return Value(b.hide(b.term(one.front())));
  });
}
