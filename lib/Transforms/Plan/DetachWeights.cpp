//===- DetachWeights.cpp - Weights that are packed after loading ----------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Packing.h"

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

/// The check that the compiler would make while it writes the file.
static void requireFiniteWeights(Operation *op) {
  TensorBuilder b(op->getLoc(), op);
  if (!isa<QuantizeOp, SimulateQuantOp, exec::PackOp>(op))
    return;
  for (OpOperand &operand : op->getOpOperands())
    if (getElementTypeOrSelf(operand.get()).isFloat() &&
        !operand.get().getDefiningOp<QuantizeOp>())
      operand.set(b.map(operand.get(), [&](ArrayRef<Term> x) {
        b.require(op, x[0].abs() < INFINITY, "weights that are finite");
        return x[0];
      }));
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

  Value takeAsInput(WeightOp op) {
    Value &argument = arguments[{op.getNameAttr(), op.getType()}];
    unsigned number = packer.getNumArguments();
    if (!argument) {
      NamedAttribute name(nameAttrName, op.getNameAttr());
      std::ignore = packer.insertArgument(
          number, op.getType(), DictionaryAttr::get(&getContext(), name),
          op.getLoc());
      argument = packer.getArgument(number);
    }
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
        mapping.map(weight.getResult(), takeAsInput(weight));
        continue;
      }
      Operation *clone = b.clone(op, mapping);
      requireFiniteWeights(clone);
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
