//===- Layers.cpp - Lowering of layers ------------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Codegen/Builders/PlainQuantizer.h"
#include "quant-peft/Conversion/QuantPeftToLinalg/Lowerings.h"

#include "quant-peft/Codegen/Builders/Experts.h"

using namespace mlir;
using namespace mlir::quant_peft;

/// Each row reads its own matrix of the floats `kernel`.
static Value multiplyByExperts(TensorBuilder &b, LayerOpInterface op,
                               Value input, Value kernel, Type sumType) {
  requireExpertsForRows(b, op);
  Value experts = checkExperts(b, op);
  auto rank = static_cast<unsigned>(getTensorType(experts).getRank());
  Contraction::Labels rows = llvm::to_vector(llvm::seq(rank));
  Contraction contraction{rows, rows, rows};
  contraction.input.truncate(getTensorType(input).getRank() - 1);
  contraction.input.push_back(rank);
  contraction.kernel.append({rank, rank + 1});
  contraction.output.push_back(rank + 1);
  if (op.getContraction().getContractedAxes().front() == 2)
    std::swap(contraction.kernel[rank], contraction.kernel[rank + 1]);
  Value picked = b.lookUp(kernel, experts);
  picked.getDefiningOp()->setDiscardableAttr(unstoredAttrName, b.getUnitAttr());
  return b.contract(contraction, input, picked, sumType);
}

Value quant_peft::lower(TensorBuilder &b, LayerOpInterface op) {
  Contraction contraction = op.getContraction();
  Value input = op.getInput(), kernel = op.getKernel();
  if (auto quantized = dyn_cast<IntLayerOpInterface>(*op)) {
    SmallVector<int64_t> axes = contraction.getContractedAxes();
    PlainQuantizer quantizer(b, quantized.getScheme(), axes);
    quantizer.requireScaleFits(op, quantized.getScale(), kernel);
    kernel = quantizer.dequantize(kernel, quantized.getScale(), b.getF32Type());
    if (quantized.getInt8Activations()) {
      if (!op.getExperts())
        input = b.repeatForKernel(contraction, input, kernel);
      auto blocks = SchemeAttr::getBuiltIn(b.getContext(), "int8")
                        .withGroups(activationBlockSize);
      axes = Contraction::findAxes(contraction.getKernelLabels(axes),
                                   contraction.input);
      if (op.getExperts())
        axes = {getTensorType(input).getRank() - 1};
      input = PlainQuantizer(b, blocks, axes).roundActivations(input);
    }
  }
  Type resultType = getTensorType(op->getResult(0)).getElementType();
  SmallVector<Type> types(op->getOperandTypes());
  types.push_back(resultType);
  if (op.getExperts())
    return b.castTo(
        b.convert(multiplyByExperts(b, op, input, kernel, getSumType(types)),
                  resultType),
        op->getResult(0).getType());
  Value sum = b.contract(contraction, input, kernel, getSumType(types));
  return b.addBias(sum, contraction.output, op.getBias(),
                   contraction.getBiasLabels(), resultType);
}
