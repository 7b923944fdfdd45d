//===- Layers.cpp - Lowering of layers ------------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Codegen/Builders/PlainQuantizer.h"
#include "quant-peft/Conversion/QuantPeftToLinalg/Lowerings.h"

using namespace mlir;
using namespace mlir::quant_peft;

Value quant_peft::lower(TensorBuilder &b, LayerOpInterface op) {
  Contraction contraction = op.getContraction();
  Value input = op.getInput(), kernel = op.getKernel();
  if (auto quantized = dyn_cast<IntLayerOpInterface>(*op)) {
    SmallVector<int64_t> axes = contraction.getContractedAxes();
    PlainQuantizer quantizer(b, quantized.getScheme(), axes);
    quantizer.requireScaleFits(op, quantized.getScale(), kernel);
    kernel = quantizer.dequantize(kernel, quantized.getScale(), b.getF32Type());
    if (quantized.getInt8Activations()) {
      input = b.repeatForKernel(contraction, input, kernel);
      auto blocks = SchemeAttr::getBuiltIn(b.getContext(), "int8")
                        .withGroups(activationBlockSize);
      axes = Contraction::findAxes(contraction.getKernelLabels(axes),
                                   contraction.input);
      input = PlainQuantizer(b, blocks, axes).roundActivations(input);
    }
  }
  Type resultType = getTensorType(op->getResult(0)).getElementType();
  SmallVector<Type> types(op->getOperandTypes());
  types.push_back(resultType);
  Value sum = b.contract(contraction, input, kernel, getSumType(types));
  return b.addBias(sum, contraction.output, op.getBias(),
                   contraction.getBiasLabels(), resultType);
}

Value quant_peft::lookUpRows(TensorBuilder &b, Value rows, Value ids) {
  TensorBuilder::Shape shape = b.getShape(ids), table = b.getShape(rows);
  int64_t firstFeature = std::ssize(shape);
  shape.append(table.begin() + 1, table.end());
  return b.generate(shape, b.whole(ids), [&](ArrayRef<Term> id) {
    SmallVector<Value> position = {
        id[0].to(b.getIndexType()).clamp(0, b.term(table.front()) - 1)};
    for (int64_t loop : llvm::seq<int64_t>(firstFeature, std::ssize(shape)))
      position.push_back(b.loopIndex(loop));
    return b.extract(rows, position);
  });
}

Value quant_peft::lower(TensorBuilder &b, EmbedOp op) {
  return lookUpRows(b, op.getTable(), op.getIds());
}
