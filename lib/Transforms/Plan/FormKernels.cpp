//===- FormKernels.cpp - Outlines fused kernels ---------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Fusion.h"

#include "quant-peft/Analysis/ControlFlow.h"
#include "quant-peft/Analysis/Extents.h"
#include "quant-peft/Analysis/KernelAccess.h"
#include "quant-peft/Analysis/Names.h"
#include "quant-peft/Dialect/Exec/Exec.h"
#include "quant-peft/Transforms/Passes.h"
#include "quant-peft/Transforms/SliceCloner.h"

#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace mlir::quant_peft {
#define GEN_PASS_DEF_FORMKERNELSPASS
#include "quant-peft/Transforms/Passes.h.inc"
} // namespace mlir::quant_peft

using namespace mlir;
using namespace mlir::quant_peft;

/// Fewer slices of a tensor are better served by kernels of their own.
static constexpr int64_t minStackHeight = 5;

/// Whether the plan has `value` at hand, given that earlier roots are calls.
static bool isKernelInput(Value value) {
  Operation *producer = exec::getViewedTensor(value).getDefiningOp();
  return !producer || isPlanControl(producer) ||
         isa<func::CallOp, exec::ConstantOp, tensor::DimOp>(producer);
}

/// Builds a detached function that computes `root`. `operands` starts with the
/// root's dynamic extents, and receives the rest of the call's operands.
static func::FuncOp outline(OpResult root, SmallVectorImpl<Value> &operands) {
  MLIRContext *context = root.getContext();
  auto kernel = func::FuncOp::create(
      root.getLoc(), "kernel",
      FunctionType::get(context, ValueRange(operands).getTypes(), {}));
  kernel.setPrivate();
  Block *body = kernel.addEntryBlock();
  auto addInput = [&](Value value) -> Value {
    operands.push_back(value);
    return body->addArgument(value.getType(), value.getLoc());
  };
  SliceCloner cloner(body, context, [&](Value value) {
    return isKernelInput(value) ? addInput(value) : Value();
  });
  Value result =
      cloner.cloneOp(root.getOwner())->getResult(root.getResultNumber());
  // The destination gets an argument to itself, so that the plan sees whether
  // the kernel also reads it.
  if (OpOperand *updated = getUpdatedOperand(result);
      updated && !updated->get().hasOneUse())
    updated->assign(addInput(getUpdatedOperand(root)->get()));
  func::ReturnOp::create(cloner.getBuilder(), root.getLoc(), result);
  kernel.setType(
      FunctionType::get(context, body->getArgumentTypes(), result.getType()));
  return kernel;
}

/// Makes an argument of each constant that picks one tensor of a stack, so that
/// the steps of an unrolled loop share their kernels.
static void passStackIndices(func::FuncOp kernel, ScalarBuilder &caller,
                             SmallVectorImpl<Value> &operands) {
  auto pass = [&](auto slice, RankedTensorType stack) {
    if (stack.getRank() == 0 || stack.getDimSize(0) < minStackHeight ||
        slice.isDynamicOffset(0) || slice.getStaticSizes().front() != 1)
      return;
    SmallVector<int64_t> offsets(slice.getStaticOffsets());
    operands.push_back(
        caller.index(std::exchange(offsets.front(), ShapedType::kDynamic)));
    SmallVector<Value> dynamic = {
        kernel.front().addArgument(caller.getIndexType(), slice.getLoc())};
    llvm::append_range(dynamic, slice.getOffsets());
    slice.setStaticOffsets(offsets);
    slice.getOffsetsMutable().assign(dynamic);
  };
  for (Operation &op : kernel.front()) {
    if (auto read = dyn_cast<tensor::ExtractSliceOp>(op);
        read && isa<BlockArgument>(exec::getViewedTensor(read.getSource())))
      pass(read, read.getSourceType());
    else if (auto write = dyn_cast<tensor::InsertSliceOp>(op))
      pass(write, write.getDestType());
  }
  kernel.setType(caller.getFunctionType(kernel.front().getArgumentTypes(),
                                        kernel.getResultTypes()));
}

/// The messages go with the call, so that they do not make kernels differ.
static SmallVector<Attribute> takeMessages(func::FuncOp kernel) {
  return llvm::map_to_vector(exec::findChecks(kernel),
                             [](Operation *op) -> Attribute {
                               auto check = cast<cf::AssertOp>(op);
                               StringAttr message = check.getMsgAttr();
                               check.setMsg("");
                               return message;
                             });
}

/// Unlike eraseDeadOps(), also erases ops whose checks are now in kernels.
static void eraseOutlinedOps(Block &block) {
  SmallVector<Operation *> ops = getPlanOps(block);
  for (Operation *op : llvm::reverse(ops))
    if (!isPlanControl(op) && op->getNumResults() && op->use_empty() &&
        !isa<func::CallOp>(op))
      op->erase();
}

static size_t hashKernel(func::FuncOp kernel) {
  llvm::hash_code hash = hash_value(kernel.getFunctionType());
  kernel.walk(
      [&](Operation *op) { hash = llvm::hash_combine(hash, op->getName()); });
  return hash;
}

static LogicalResult checkCanPlan(func::FuncOp function,
                                  const TargetInfo &target) {
  for (Operation *op : getPlanOps(function.front())) {
    if (isPlanControl(op) && !target.traits.hasControlFlow)
      return emitError(op->getLoc())
             << "the " << target.name << " target cannot run '" << op->getName()
             << "' on tensors";
    if (failed(checkExtentsAreKnown(op)))
      return failure();
  }
  return success();
}

namespace {
struct FormKernels : quant_peft::impl::FormKernelsPassBase<FormKernels> {
  using Base::Base;

  void runOnOperation() override {
    const TargetInfo *info = findTarget(target, &getContext());
    if (!info)
      return signalPassFailure();
    SymbolTable symbols(getOperation());
    std::unordered_map<size_t, SmallVector<func::FuncOp>> known;
    int count = 0;
    auto share = [&](func::FuncOp kernel) {
      SmallVector<func::FuncOp> &similar = known[hashKernel(kernel)];
      for (func::FuncOp other : similar) {
        if (OperationEquivalence::isRegionEquivalentTo(
                &other.getBody(), &kernel.getBody(),
                OperationEquivalence::IgnoreLocations)) {
          kernel.erase();
          return other;
        }
      }
      kernel.setName("kernel_" + std::to_string(count++));
      symbols.insert(kernel);
      return similar.emplace_back(kernel);
    };

    for (func::FuncOp function :
         llvm::to_vector(getOperation().getOps<func::FuncOp>())) {
      if (!function.isPublic())
        continue;
      if (failed(checkCanPlan(function, *info)))
        return signalPassFailure();
      for (Value root : findKernelRoots(function.front(), *info)) {
        ScalarBuilder b(root.getLoc(), getOutermostOp(root.getDefiningOp()));
        SmallVector<Value> operands = ExtentResolver(b).getDynamicExtents(root);
        b.setInsertionPoint(root.getDefiningOp());
        func::FuncOp kernel = outline(cast<OpResult>(root), operands);
        if (info->traits.hasDynamicOffsets)
          passStackIndices(kernel, b, operands);
        SmallVector<Attribute> messages = takeMessages(kernel);
        // A kernel is known by its layer, and not by what is added to that.
        SmallVector<Location> layers;
        for (auto op : kernel.getOps<exec::KernelOpInterface>())
          if (op.namesLayer())
            layers.push_back(op.getLoc());
        if (!layers.empty())
          b.setLoc(joinLayers(layers));
        auto call = func::CallOp::create(b, share(kernel), operands);
        if (!messages.empty())
          call->setDiscardableAttr(exec::checksAttrName,
                                   b.getArrayAttr(messages));
        root.replaceAllUsesWith(call.getResult(0));
      }
      eraseOutlinedOps(function.front());
    }
  }
};
} // namespace
