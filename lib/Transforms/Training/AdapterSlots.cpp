//===- AdapterSlots.cpp - An adapter for each row -------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "AdapterSlots.h"

#include "quant-peft/Analysis/WeightPath.h"

using namespace mlir;
using namespace mlir::quant_peft;

/// The labels of the rows, and then the one that the kernel has too.
static Contraction::Labels putRowsFirst(const Contraction &layer,
                                        ArrayRef<unsigned> labels) {
  auto isInKernel = [&](unsigned label) {
    return llvm::is_contained(layer.kernel, label);
  };
  Contraction::Labels order =
      llvm::filter_to_vector(layer.input, std::not_fn(isInKernel));
  order.append(llvm::filter_to_vector(labels, isInKernel));
  return order;
}

bool quant_peft::canHaveSlots(WeightUse use) {
  if (use.isLookup() || use.getExperts())
    return false;
  Contraction layer = use.getContraction();
  if (layer.kernel.size() != 2 || layer.getContractedAxes().size() != 1 ||
      layer.getFeatureAxes().size() != 1 ||
      layer.input.size() != layer.output.size() ||
      !std::ranges::is_permutation(putRowsFirst(layer, layer.output),
                                   layer.output))
    return false;
  // A static axis beside dynamic ones would give each token several rows.
  RankedTensorType input = getTensorType(use.op->getOperand(0));
  return input.hasStaticShape() ||
         llvm::all_of(llvm::zip(layer.input, input.getShape()), [&](auto axis) {
           auto [label, extent] = axis;
           return extent <= 1 || llvm::is_contained(layer.kernel, label);
         });
}

void AdapterSlots::check(TensorBuilder &b, Operation *layer, Value factor) {
  auto countSlots = [&](Value tensor) {
    return b.term(b.getShape(tensor).front());
  };
  if (firstFactor)
    return b.require(layer, countSlots(factor).equals(countSlots(firstFactor)),
                     "equally many slots in all factors");
  firstFactor = factor;
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPointToStart(slots.getParentBlock());
  Term count = countSlots(factor);
  slots = b.map(slots, [&](ArrayRef<Term> x) {
    b.require(layer, (x[0] >= 0) & (x[0].to(b.getIndexType()) < count),
              "slots that the factors have");
    return x[0];
  });
}

Value AdapterSlots::adapt(TensorBuilder &b, WeightUse use, Value down, Value up,
                          double scale) {
  check(b, use.op, down);
  check(b, use.op, up);
  Value base = use.op->getResult(0),
        input =
            skipReordering(cast<LayerOpInterface>(use.op).getInput(), "input");
  Contraction layer = use.getContraction();
  input =
      b.transpose(input, Contraction::findAxes(putRowsFirst(layer, layer.input),
                                               layer.input));
  Type type = getElementTypeOrSelf(base),
       sumType = getSumType({input.getType(), type});
  TensorBuilder::Shape rows = b.getShape(input);
  rows.pop_back();
  b.require(use.op,
            b.countElements(rows).equals(b.countElements(b.getShape(slots))),
            "an adapter's slot for each row");
  Value own = b.generate(rows, {}, [&](ArrayRef<Term>) {
    return b.extract(
        slots,
        b.linearize(b.loopIndices(rows.size()), rows).to(b.getIndexType()));
  });
  own.getDefiningOp()->setDiscardableAttr(unstoredAttrName, b.getUnitAttr());

  // The picked factors are read where they lie.
  auto multiply = [&](Value x, Value factor) {
    Value picked = b.lookUp(factor, own);
    picked.getDefiningOp()->setDiscardableAttr(unstoredAttrName,
                                               b.getUnitAttr());
    auto inner = static_cast<unsigned>(rows.size());
    Contraction product;
    product.input = llvm::to_vector(llvm::seq(inner + 1));
    product.kernel = llvm::to_vector(llvm::seq(inner + 2));
    product.output = product.input;
    product.output.back() = inner + 1;
    return b.contract(product, x, picked, sumType);
  };
  Value update = b.transpose(
      multiply(multiply(input, down), up),
      Contraction::findAxes(layer.output, putRowsFirst(layer, layer.output)));
  return b.map({base, update}, [&](ArrayRef<Term> each) {
    return (each[0].to(sumType) + each[1] * scale).to(type);
  });
}
