//===- AdapterSlots.cpp - An adapter for each row -------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "AdapterSlots.h"

#include "quant-peft/Analysis/WeightPath.h"

using namespace mlir;
using namespace mlir::quant_peft;

bool quant_peft::canHaveSlots(WeightUse use) {
  if (use.isLookup() || use.getExperts())
    return false;
  auto [input, kernel, output] = use.getContraction();
  return kernel.size() == 2 && !input.empty() && !output.empty() &&
         input.back() != output.back() &&
         std::ranges::is_permutation(kernel,
                                     std::array{input.back(), output.back()}) &&
         ArrayRef(input).drop_back() == ArrayRef(output).drop_back();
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
  Value update = multiply(multiply(input, down), up);
  return b.map({base, update}, [&](ArrayRef<Term> each) {
    return (each[0].to(sumType) + each[1] * scale).to(type);
  });
}
