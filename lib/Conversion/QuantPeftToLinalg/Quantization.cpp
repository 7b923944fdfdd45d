//===- Quantization.cpp - Lowering of the quantization ops ----------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Conversion/QuantPeftToLinalg/Lowerings.h"

#include "quant-peft/Codegen/Builders/PlainQuantizer.h"

using namespace mlir;
using namespace mlir::quant_peft;

SmallVector<Value> quant_peft::lower(TensorBuilder &b, QuantizeOp op) {
  PlainQuantizer quantizer(b, op.getScheme(), op.getAxes());
  if (op.getGivenScale())
    quantizer.requireScaleFits(op, op.getGivenScale(), op.getInput());
  auto [codes, scale] = quantizer.quantize(op.getInput(), op.getGivenScale());
  return {codes, scale};
}

Value quant_peft::lower(TensorBuilder &b, DequantizeOp op) {
  PlainQuantizer quantizer(b, op.getScheme(), op.getAxes());
  quantizer.requireScaleFits(op, op.getScale(), op.getCodes());
  return quantizer.dequantize(op.getCodes(), op.getScale(),
                              op.getType().getElementType());
}

Value quant_peft::lower(TensorBuilder &b, SimulateQuantOp op) {
  SchemeAttr scheme = op.resolveScheme();
  if (!scheme)
    return op.getInput();
  SmallVector<int64_t> axes = op.resolveAxes();
  if (op.needsWholeBlocks())
    requireWholeBlocks(b, op, op.getInput(), axes.front());
  return PlainQuantizer(b, scheme, axes).simulate(op.getInput());
}
