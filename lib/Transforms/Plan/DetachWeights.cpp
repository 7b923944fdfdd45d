//===- DetachWeights.cpp - Weights that are packed after loading ----------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Packing.h"

#include "quant-peft/Codegen/Builders/Codes.h"
#include "quant-peft/Runtime/Format.h"
#include "quant-peft/Transforms/Passes.h"

#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/IRMapping.h"

namespace mlir::quant_peft {
#define GEN_PASS_DEF_DETACHWEIGHTSPASS
#include "quant-peft/Transforms/Passes.h.inc"
} // namespace mlir::quant_peft

using namespace mlir;
using namespace mlir::quant_peft;

static bool hasWeight(exec::GlobalOp global) {
  return !global.getOps<WeightOp>().empty();
}

/// A tensor as it lies in a buffer.
static Value getBytes(TensorBuilder &b, Value tensor) {
  int64_t size = exec::getElementBytes(getTensorType(tensor).getElementType());
  tensor = b.flatten(tensor);
  return b.flatten(b.generate(
      b.getShape({getTensorType(tensor).getDimSize(0), size}), b.whole(tensor),
      [&](ArrayRef<Term> x) {
        Type whole = b.getIntegerType(size * 8);
        Term bits = x[0].isFloat() ? x[0].bitcast(whole) : x[0].to(whole);
        return (bits >> (b.loopIndex(1) * 8).to(whole)).to(b.getI8Type());
      }));
}

/// Whether `operand` holds scales that codes are divided by.
static bool isDivisor(OpOperand &operand) {
  auto pack = dyn_cast<exec::PackOp>(operand.getOwner());
  if (!pack || operand.getOperandNumber() == 0)
    return false;
  exec::PackedLayout layout = pack.getPanels();
  return layout.getScheme().dividesByScale();
}

/// The check that the compiler would make while it writes the file.
static void requireUsableWeights(Operation *op) {
  TensorBuilder b(op->getLoc(), op);
  if (!isa<QuantizeOp, SimulateQuantOp, exec::PackOp>(op))
    return;
  for (OpOperand &operand : op->getOpOperands())
    if (getElementTypeOrSelf(operand.get()).isFloat() &&
        !operand.get().getDefiningOp<QuantizeOp>())
      operand.set(b.map(operand.get(), [&](ArrayRef<Term> x) {
        b.require(op, x[0].abs() < INFINITY, "weights that are finite");
        if (isDivisor(operand))
          b.require(op, x[0].abs() > 0, "scales that are not zero");
        return x[0];
      }));
}

/// What CodesEntry::readAll() asks of the scales in a file.
static Value requireStoredScales(TensorBuilder &b, WeightOp op, Value scales,
                                 SchemeAttr scheme) {
  std::string place = " in '" + op.getName().str() + "'";
  int lowest = scheme.getMinCode(), highest = scheme.getMaxCode() + 1;
  return b.map(scales, [&](ArrayRef<Term> x) {
    Term value = x[0].to(b.getF32Type());
    b.require(op, value.abs() < INFINITY, "weights that are finite" + place);
    if (scheme.dividesByScale())
      b.require(op, value.abs() > 0, "scales that are not zero" + place);
    if (scheme.hasZeroPoint()) {
      Term isScale = b.loopIndex(getTensorType(scales).getRank() - 1).equals(0);
      Term nearest = value.apply<math::RoundEvenOp>().clamp(lowest, highest);
      b.require(op, isScale | nearest.equals(value),
                "zero points that are integers from " + std::to_string(lowest) +
                    " to " + std::to_string(highest) + place);
    }
    return x[0];
  });
}

/// What CodesEntry::readAll() asks of the order in a file.
static Value requirePermutation(TensorBuilder &b, WeightOp op, Value order) {
  std::string need = "each index once in '" + op.getName().str() + "'";
  int64_t count = getTensorType(order).getDimSize(0);
  Value inRange = b.map(order, [&](ArrayRef<Term> x) {
    b.require(op, (x[0] >= 0) & (x[0] < count), need);
    return x[0];
  });
  // Of two equal indices, only one finds its own place again.
  Value places = invertOrder(b, inRange);
  return b.map(inRange, [&](ArrayRef<Term> x) {
    SmallVector<Value> position = {
        x[0].to(b.getIndexType()).clamp(0, count - 1)};
    Term own = b.loopIndex(0).to(b.getI32Type());
    b.require(op, b.extract(places, position).equals(own), need);
    return x[0];
  });
}

namespace {
struct DetachWeights : quant_peft::impl::DetachWeightsPassBase<DetachWeights> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    if (Operation *taken = module.lookupSymbol(qpf::format::packFunctionName)) {
      emitError(taken->getLoc())
          << "external weights need the name '" << qpf::format::packFunctionName
          << "' for a function of their own";
      return signalPassFailure();
    }
    // Those that stay in the file come first.
    auto planned = llvm::to_vector(module.getOps<exec::GlobalOp>());
    auto globals = llvm::filter_to_vector(planned, std::not_fn(hasWeight));
    globals.append(llvm::filter_to_vector(planned, hasWeight));
    if (globals.empty() || !hasWeight(globals.back())) {
      emitError(module.getLoc(), "the model has no named weight to leave out");
      return signalPassFailure();
    }
    for (exec::GlobalOp global : llvm::reverse(globals))
      global->moveBefore(module.getBody(), module.begin());
    int64_t size = exec::assignOffsets(module);

    TensorBuilder b(module.getLoc(), &getContext());
    b.setInsertionPointToEnd(module.getBody());
    packer = func::FuncOp::create(
        b, qpf::format::packFunctionName,
        b.getFunctionType({}, RankedTensorType::get(size, b.getI8Type())));
    packer.setResultAttr(0, nameAttrName, b.getStringAttr("output"));
    b.setInsertionPointToStart(packer.addEntryBlock());
    arguments.clear();
    Value all = b.fill(b.getShape(size), b.constant(b.getI8Type(), 0));
    for (exec::GlobalOp global : globals) {
      b.setLoc(global.getLoc());
      global.setExternal(hasWeight(global));
      Value value = global.getExternal()
                        ? compute(b, global)
                        : exec::ConstantOp::create(
                              b, global.getValue().getType(), global.getName());
      if (!value)
        return signalPassFailure();
      value = getBytes(b, value);
      all = tensor::InsertSliceOp::create(
          b, value, all, b.getShape(static_cast<int64_t>(global.getOffset())),
          b.getShape(value), b.getShape(1));
    }
    func::ReturnOp::create(b, all);
  }

  /// The runtime checks that 4-bit inputs fit.
  Value takeAsInput(TensorBuilder &b, WeightOp op) {
    Value &argument = arguments[{op.getNameAttr(), op.getType()}];
    if (argument)
      return argument;
    NamedAttrList attributes;
    attributes.set(nameAttrName, op.getNameAttr());
    if (op->hasAttr(nibblesAttrName))
      attributes.set(nibblesAttrName, b.getUnitAttr());
    if (op->hasAttr(nibblesAttrName) || op->hasAttr(unsignedAttrName))
      attributes.set(unsignedAttrName, b.getUnitAttr());
    unsigned number = packer.getNumArguments();
    std::ignore = packer.insertArgument(number, op.getType(),
                                        attributes.getDictionary(&getContext()),
                                        op.getLoc());
    argument = packer.getArgument(number);

    auto scheme = op->getAttrOfType<SchemeAttr>(storedSchemeAttrName);
    Type element = getElementTypeOrSelf(argument);
    if (scheme && element.isFloat())
      argument = requireStoredScales(b, op, argument, scheme);
    else if (scheme && element.isInteger(32))
      argument = requirePermutation(b, op, argument);
    return argument;
  }

  /// Returns null after an error.
  Value compute(TensorBuilder &b, exec::GlobalOp global) {
    IRMapping mapping;
    for (Operation &op : global.getBody().front().without_terminator()) {
      auto constant = dyn_cast<arith::ConstantOp>(op);
      if (constant && isa<ShapedType>(constant.getType()) &&
          !isa<SplatElementsAttr>(constant.getValue())) {
        emitError(
            op.getLoc(),
            "a constant cannot be packed together with an external weight");
        return {};
      }
      if (auto weight = dyn_cast<WeightOp>(op)) {
        mapping.map(weight.getResult(), takeAsInput(b, weight));
        continue;
      }
      Operation *clone = b.clone(op, mapping);
      requireUsableWeights(clone);
      if (auto pack = dyn_cast<exec::PackOp>(clone)) {
        mapping.map(op.getResult(0),
                    buildPacking(b, pack.getValues(), pack.getScale(),
                                 pack.getPanels(), pack.getOrder()));
        pack.erase();
      }
    }
    return mapping.lookup(global.getValue());
  }

  func::FuncOp packer;
  DenseMap<std::pair<Attribute, Type>, Value> arguments;
};
} // namespace
