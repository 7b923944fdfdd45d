//===- GenerateCudaCode.cpp - Kernels as NVVM functions -------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// Follows the calling convention in Runtime/Format.h.
//
//===----------------------------------------------------------------------===//

#include "LaunchGenerator.h"

#include "quant-peft/Conversion/Passes.h"

#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"

namespace mlir::quant_peft {
#define GEN_PASS_DEF_GENERATECUDACODEPASS
#include "quant-peft/Conversion/Passes.h.inc"
} // namespace mlir::quant_peft

using namespace mlir;
using namespace mlir::quant_peft;

#include "quant-peft/Conversion/ExecToNVVM/CudaKernel.cpp.inc"

template <typename Op, Grids (*plan)(GridContext, Op)>
static void attachPlanner(MLIRContext &context) {
  Op::template attachInterface<CudaKernelModel<Op, plan>>(context);
}

static void attachPlanners(MLIRContext *context, exec::ExecDialect *) {
  attachPlanner<exec::AttentionOp, planAttention>(*context);
  attachPlanner<exec::HistogramOp, planHistogram>(*context);
  attachPlanner<exec::KeyGradientOp, planKeyGradient>(*context);
  attachPlanner<exec::MapGroupsOp, planGroups>(*context);
  attachPlanner<exec::MatmulOp, planMatmul>(*context);
  attachPlanner<exec::QueryGradientOp, planQueryGradient>(*context);
  attachPlanner<exec::RecurrenceOp, planRecurrence>(*context);
  attachPlanner<exec::ScatterOp, planScatter>(*context);
  attachPlanner<exec::SlabRowsOp, planSlabRows>(*context);
}

/// On an argument of a kernel: every launch passes weights.
static constexpr StringLiteral constantAttrName = "exec.constant";

bool quant_peft::isConstantArgument(Value tensor) {
  auto argument = dyn_cast<BlockArgument>(tensor);
  return argument && cast<func::FuncOp>(argument.getOwner()->getParentOp())
                         .getArgAttr(argument.getArgNumber(), constantAttrName);
}

static void markConstantArguments(ModuleOp module) {
  SymbolTable kernels(module);
  DenseMap<BlockArgument, bool> isConstant;
  module.walk([&](exec::LaunchOp launch) {
    auto tensors = llvm::make_filter_range(
        kernels.lookup<func::FuncOp>(launch.getKernel()).getArguments(),
        [](Value argument) {
          return isa<RankedTensorType>(argument.getType());
        });
    for (auto [tensor, input] : llvm::zip(tensors, launch.getInputs()))
      isConstant.try_emplace(tensor, true).first->second &=
          isa_and_present<exec::ConstantOp>(input.getDefiningOp());
  });
  for (auto [tensor, holds] : isConstant)
    if (holds)
      cast<func::FuncOp>(tensor.getOwner()->getParentOp())
          .setArgAttr(tensor.getArgNumber(), constantAttrName,
                      UnitAttr::get(module.getContext()));
}

/// A graph of kernels alone holds only addresses, which may be freed and used
/// again, and all of its launches can overlap.
static void turnCopiesIntoLaunches(ModuleOp module) {
  func::FuncOp kernel;
  module.walk([&](exec::CopyOp copy) {
    OpBuilder builder(module.getContext());
    if (!kernel) {
      auto bytes =
          RankedTensorType::get(ShapedType::kDynamic, builder.getI8Type());
      kernel = func::FuncOp::create(copy.getLoc(), "copy",
                                    builder.getFunctionType(bytes, bytes));
      builder.setInsertionPointToStart(kernel.addEntryBlock());
      func::ReturnOp::create(builder, copy.getLoc(), kernel.getArgument(0));
      SymbolTable(module).insert(kernel);
    }
    builder.setInsertionPoint(copy);
    exec::LaunchOp::create(builder, copy.getLoc(),
                           FlatSymbolRefAttr::get(kernel), copy.getSource(),
                           copy.getTarget(), copy.getSize(), ArrayAttr());
    copy.erase();
  });
}

namespace {
struct GenerateCudaCode
    : quant_peft::impl::GenerateCudaCodePassBase<GenerateCudaCode> {
  using Base::Base;

  void getDependentDialects(DialectRegistry &registry) const override {
    Base::getDependentDialects(registry);
    registry.addExtension(attachPlanners);
  }

  void runOnOperation() override {
    FailureOr<CudaChip> chip =
        CudaChip::get(gpu, tiles, UnknownLoc::get(&getContext()));
    if (failed(chip) ||
        failed(verifyPlannedFor(getOperation(), "cuda",
                                llvm::IsaPred<CudaKernelOpInterface>)))
      return signalPassFailure();
    turnCopiesIntoLaunches(getOperation());
    markConstantArguments(getOperation());
    CudaBuilder builder(getOperation().getLoc(), *chip);
    if (failed(LaunchGenerator(getOperation(), builder).generate()))
      signalPassFailure();
  }
};
} // namespace
