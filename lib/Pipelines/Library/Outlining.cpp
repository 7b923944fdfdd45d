//===- Outlining.cpp - A host's ops as functions to compile ---------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Outlining.h"

#include "quant-peft/Codegen/Builders/TensorBuilder.h"
#include "quant-peft/Dialect/QuantPeft/QuantPeft.h"
#include "quant-peft/Transforms/SliceCloner.h"
#include "quant-peft/Weights/Evaluator.h"

#include "mlir/Dialect/Bufferization/IR/Bufferization.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/Iterators.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;
using namespace mlir::quant_peft;

static bool holdsKeys(RankedTensorType type) {
  return isa<KeyType>(type.getElementType());
}

/// What compiled code takes and gives in place of a tensor of this type.
static RankedTensorType getPassedType(Type tensor) {
  auto type = cast<RankedTensorType>(tensor);
  if (holdsKeys(type))
    return KeyType::getDataType(type);
  // MLIR does not say how narrow integers lie in memory.
  Type element = type.getElementType();
  return getNarrowWidth(element)
             ? type.clone(IntegerType::get(type.getContext(), 8))
             : type;
}

static Type getBufferType(Type tensor) {
  RankedTensorType type = getPassedType(tensor);
  return MemRefType::get(type.getShape(), type.getElementType());
}

static Value toBuffer(TensorBuilder &b, Value tensor) {
  RankedTensorType passed = getPassedType(tensor.getType());
  tensor = holdsKeys(getTensorType(tensor))
               ? KeyDataOp::create(b, passed, tensor)
               : b.convert(tensor, passed.getElementType());
  return bufferization::ToBufferOp::create(b, getBufferType(passed), tensor,
                                           /*read_only=*/true);
}

static Value toTensor(TensorBuilder &b, Value buffer, RankedTensorType type) {
  Value tensor = bufferization::ToTensorOp::create(
      b, getPassedType(type), buffer, /*restrict=*/true, /*writable=*/true);
  return holdsKeys(type) ? WrapKeyOp::create(b, type, tensor)
                         : b.convert(tensor, type.getElementType());
}

/// Names and conversions compute nothing, and the stateful stream depends on
/// the order of its ops.
static bool isWorthKernel(Operation *op) {
  return !isa<WeightOp, KeyOp, WrapKeyOp, KeyDataOp, ToPallasKeyOp, SetSeedOp,
              StatefulBitsOp, StatefulUniformOp, StatefulBernoulliOp,
              StatefulNormalOp>(op);
}

namespace {
class Outliner {
public:
  Outliner(ModuleOp host, ModuleOp model, const WeightStore &store)
      : symbols(host), model(model), store(store) {}

  void outline(Operation *op);
  /// Whether the host may no longer need `op`.
  bool wasCloned(Operation *op) const { return cloned.contains(op); }

private:
  bool isConstant(Value value) const;
  void defineInModel(Operation *op, StringRef name, ValueRange inputs);

  SymbolTable symbols;
  ModuleOp model;
  const WeightStore &store;
  DenseSet<Operation *> cloned;
};
} // namespace

bool Outliner::isConstant(Value value) const {
  // A kernel decodes just the rows that it needs.
  if (auto decoded = value.getDefiningOp<DequantizeOp>())
    return llvm::all_of(decoded->getOperands(),
                        [&](Value operand) { return isConstant(operand); });
  return matchPattern(value, m_Constant()) ||
         (getConstantKey(value) && hasData(value, store));
}

void Outliner::defineInModel(Operation *op, StringRef name, ValueRange inputs) {
  auto builder = OpBuilder::atBlockBegin(model.getBody());
  auto function = func::FuncOp::create(
      builder, op->getLoc(), name,
      builder.getFunctionType(inputs.getTypes(), op->getResultTypes()));
  IRMapping arguments;
  arguments.map(inputs, function.addEntryBlock()->getArguments());
  SliceCloner cloner(&function.front(), op->getContext(), [&](Value value) {
    Value argument = arguments.lookupOrNull(value);
    if (!argument)
      cloned.insert(value.getDefiningOp());
    return argument;
  });
  ValueRange results = cloner.cloneOp(op)->getResults();
  func::ReturnOp::create(cloner.getBuilder(), op->getLoc(), results);
}

void Outliner::outline(Operation *op) {
  SmallVector<Value> inputs = llvm::filter_to_vector(
      getUsedValues(op), [&](Value value) { return !isConstant(value); });
  auto areTensors = [](ValueRange values) {
    return llvm::all_of(values.getTypes(), llvm::IsaPred<RankedTensorType>);
  };
  if (!areTensors(inputs) || !areTensors(op->getResults()))
    return;

  TensorBuilder b(op->getLoc(), op);
  auto buffers = llvm::map_to_vector(
      inputs, [&](Value input) { return toBuffer(b, input); });
  auto callee = func::FuncOp::create(
      op->getLoc(), op->getName().getStringRef(),
      b.getFunctionType(
          ValueRange(buffers).getTypes(),
          llvm::map_to_vector(op->getResultTypes(), getBufferType)));
  callee.setPrivate();
  defineInModel(op, symbols.insert(callee), inputs);
  auto call = func::CallOp::create(b, callee, buffers);
  for (auto [result, buffer] : llvm::zip(op->getResults(), call.getResults()))
    result.replaceAllUsesWith(toTensor(b, buffer, getTensorType(result)));
  op->erase();
}

void quant_peft::outlineOps(ModuleOp host, ModuleOp model,
                            const WeightStore &store) {
  Outliner outliner(host, model, store);
  // Backwards, so that what only packed weights need is dead when it is seen.
  host.walk<WalkOrder::PostOrder, ReverseIterator>([&](Operation *op) {
    if (outliner.wasCloned(op) && isOpTriviallyDead(op))
      op->erase();
    else if (isa_and_present<QuantPeftDialect>(op->getDialect()) &&
             SymbolTable::getNearestSymbolTable(op) == host &&
             isWorthKernel(op))
      outliner.outline(op);
  });
}
