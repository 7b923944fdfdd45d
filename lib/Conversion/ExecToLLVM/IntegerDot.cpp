//===- IntegerDot.cpp - Dot products of bytes -----------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "IntegerDot.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

using namespace mlir;
using namespace mlir::quant_peft;

static constexpr int64_t registerBits = 256;

static bool hasAvx2(CpuBuilder &b) { return b.target.hasFeature("avx2"); }

/// Applies `apply` to each register's worth of the operands.
static Term mapRegisters(CpuBuilder &b, ArrayRef<Term> operands,
                         function_ref<Value(ValueRange)> apply) {
  auto type = cast<VectorType>(operands.front().getType());
  int64_t lanes = registerBits / type.getElementTypeBitWidth();
  SmallVector<Term> results;
  for (int64_t first = 0; first < type.getNumElements(); first += lanes)
    results.push_back(b.term(
        apply(llvm::map_to_vector(operands, [&](const Term &operand) -> Value {
          return b.getLanes(operand, first, lanes);
        }))));
  return b.concatenate(results);
}

static Term callAvx2(CpuBuilder &b, StringRef name, Type element,
                     ArrayRef<Term> operands) {
  Type type =
      VectorType::get(registerBits / element.getIntOrFloatBitWidth(), element);
  return mapRegisters(b, operands, [&](ValueRange registers) {
    return LLVM::CallIntrinsicOp::create(
               b, type, b.getStringAttr("llvm.x86.avx2." + name), registers)
        .getResult(0);
  });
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
  return mapRegisters(b, sum, [&](ValueRange one) {
    return Value(b.hide(b.term(one.front())));
  });
}
