//===- GenerateCudaCode.cpp - Kernels as NVVM functions -------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// Follows the calling convention in Runtime/Format.h.
//
//===----------------------------------------------------------------------===//

#include "../KernelEmission/PlanGenerator.h"
#include "GridGenerator.h"

#include "quant-peft/Conversion/Passes.h"
#include "quant-peft/Runtime/Format.h"
#include "quant-peft/Target/DeviceCode.h"
#include "quant-peft/Transforms/Passes.h"

#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Pass/PassManager.h"
#include "llvm/ADT/TypeSwitch.h"

namespace mlir::quant_peft {
#define GEN_PASS_DEF_GENERATECUDACODEPASS
#include "quant-peft/Conversion/Passes.h.inc"
} // namespace mlir::quant_peft

using namespace mlir;
using namespace mlir::quant_peft;
using qpf::format::Frame;

/// The words that precede a kernel's own arguments, and the limit on all of
/// them.
static constexpr size_t numHiddenArguments = 3, maxArguments = 4095;
static constexpr int64_t largeSharedBytes = 16 << 10;
/// With all 255, ptxas schedules so eagerly that it then has to spill.
static constexpr int64_t maxRegisters = 248, registersPerBlock = 1 << 16;

static Grids planGrids(CudaBuilder &b, CudaEmitter &elements,
                       func::FuncOp kernel, Address output) {
  Value result = kernel.front().getTerminator()->getOperand(0);
  GridContext context{b, elements, result, output};
  Grids grids;
  for (Operation &op : kernel.front()) {
    if (!grids.empty())
      break;
    grids =
        TypeSwitch<Operation *, Grids>(&op)
            .Case([&](exec::MatmulOp matmul) {
              return planMatmul(context, matmul);
            })
            .Case([&](exec::AttentionOp attention) {
              return planAttention(context, attention);
            })
            .Case([&](exec::MapGroupsOp groups) {
              return planGroups(context, groups);
            })
            .Case([&](exec::ScatterOp scatter) {
              return planScatter(context, scatter);
            })
            .Case([&](exec::HistogramOp histogram) {
              return planHistogram(context, histogram);
            })
            .Case([&](linalg::LinalgOp structured) {
              Grids tiled = planContraction(context, structured);
              return tiled.empty() ? planReduction(context, structured) : tiled;
            })
            .Default(Grids());
  }
  return grids.empty() ? planElements(context) : grids;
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
class ModuleGenerator : public PlanGenerator {
public:
  ModuleGenerator(ModuleOp module, CudaBuilder &builder)
      : PlanGenerator(module, builder), b(builder),
        device(ModuleOp::create(module.getLoc(), deviceModuleName)),
        hasChecks(llvm::any_of(module.getOps<func::FuncOp>(),
                               [](func::FuncOp kernel) {
                                 return !exec::findChecks(kernel).empty();
                               })) {}

  LogicalResult generate() {
    run();
    module.push_back(device);
    return success(fits);
  }

private:
  LLVM::LLVMFuncOp generateLauncher(func::FuncOp kernel,
                                    size_t number) override;
  void handleChecks(Address frame, int64_t numEarlier) override {
    callRuntime(frame, offsetof(Frame, placeChecks),
                b.constant(word, numEarlier));
  }

  void generateKernel(func::FuncOp kernel, StringRef name, const Grid &onHost,
                      size_t gridNumber);
  void skipAfterFailure(const ThreadState &state);
  Value addressString(const std::string &text);

  CudaBuilder &b;
  ModuleOp device;
  bool hasChecks, fits = true;
};
} // namespace

/// A graph cannot stop, so what follows a failed check must not touch its
/// unfinished results. A failure in this very launch does not count, which
/// keeps all threads in agreement.
void ModuleGenerator::skipAfterFailure(const ThreadState &state) {
  Term failure = b.load(
      word, 1, state.status + offsetof(qpf::format::DeviceStatus, failure));
  cf::AssertOp::create(
      b, (failure ^ -1).shiftRightLogical(32) >= state.launchNumber, "");
}

void ModuleGenerator::generateKernel(func::FuncOp kernel, StringRef name,
                                     const Grid &onHost, size_t gridNumber) {
  OpBuilder::InsertionGuard guard(b);
  Type buffer = b.getGlobalPointerType();
  SmallVector<Type> types = {buffer, buffer, word};
  types.append(getArgumentTypes(kernel, buffer));
  b.setInsertionPointToEnd(device.getBody());
  auto function = LLVM::LLVMFuncOp::create(
      b, name, LLVM::LLVMFunctionType::get(nothing, types));
  function.setConvergent(true);
  function->setDiscardableAttr(NVVM::NVVMDialect::getKernelFuncAttrName(),
                               b.getUnitAttr());
  function->setDiscardableAttr(
      NVVM::NVVMDialect::getMaxntidAttrName(),
      b.getDenseI32ArrayAttr(static_cast<int32_t>(onHost.threads)));
  // Otherwise ptxas spills to fit more blocks than shared memory might allow.
  if (onHost.sharedBytes > largeSharedBytes)
    function->setDiscardableAttr(
        NVVM::NVVMDialect::getMaxnregAttrName(),
        b.getI32IntegerAttr(static_cast<int32_t>(
            std::min(maxRegisters, registersPerBlock / onHost.threads))));
  b.setInsertionPointToStart(function.addEntryBlock(b));

  ValueRange values = function.getArguments();
  KernelArguments arguments(b, values.drop_front(numHiddenArguments));
  ThreadState state{{b, values[0]},
                    {b, values[1]},
                    b.term(values[2]),
                    b.getBlockIndex(onHost.blocks.getConstant()),
                    b.getThreadIndex(onHost.threads)};
  // An emitter starts by loading scalars, so each part needs its own.
  auto emitPart = [&](std::function<void()> Grid::*part) {
    CudaEmitter elements(b, kernel, arguments);
    elements.state = state;
    (planGrids(b, elements, kernel, arguments.output)[gridNumber].*part)();
  };
  if (b.target.isHopper()) {
    if (onHost.prefetch)
      emitPart(&Grid::prefetch);
    NVVM::GriddepcontrolOp::create(b, NVVM::GridDepActionKind::wait);
    NVVM::GriddepcontrolOp::create(b,
                                   NVVM::GridDepActionKind::launch_dependents);
  }
  if (hasChecks)
    skipAfterFailure(state);
  emitPart(&Grid::emit);
  LLVM::ReturnOp::create(b, ValueRange());
}

Value ModuleGenerator::addressString(const std::string &text) {
  LLVM::GlobalOp global;
  {
    OpBuilder::InsertionGuard guard(b);
    b.setInsertionPointToEnd(module.getBody());
    global = LLVM::GlobalOp::create(
        b, LLVM::LLVMArrayType::get(b.getI8Type(), text.size() + 1),
        /*isConstant=*/true, LLVM::Linkage::Private, text + ".name",
        b.getStringAttr(text + '\0'));
  }
  return LLVM::AddressOfOp::create(b, global);
}

LLVM::LLVMFuncOp ModuleGenerator::generateLauncher(func::FuncOp kernel,
                                                   size_t number) {
  b.setLoc(kernel.getLoc());
  SmallVector<Type> types = getArgumentTypes(kernel, pointer);
  types.insert(types.begin(), pointer);
  LLVM::LLVMFuncOp launcher =
      startFunction("qpf.launch." + Twine(number), nothing, types);
  launcher.setNoInline(true);
  Address frame(b, launcher.getArgument(0));
  ValueRange values = launcher.getArguments().drop_front();
  Address stored = storeWords(values);

  KernelArguments arguments(b, values);
  CudaEmitter elements(b, kernel, arguments);
  for (auto [index, grid] :
       llvm::enumerate(planGrids(b, elements, kernel, arguments.output))) {
    if (grid.blocks.getConstant() == 0)
      continue;
    if (grid.sharedBytes > b.target.getSharedBytes() ||
        numHiddenArguments + values.size() > maxArguments) {
      emitError(kernel.getLoc())
          << "a kernel with " << values.size() << " arguments and "
          << grid.sharedBytes << " bytes of shared memory is too large for "
          << b.target.getChip();
      fits = false;
    }
    std::string name =
        (grid.name + "_" + Twine(number) + "_" + Twine(index)).str();
    generateKernel(kernel, name, grid, index);
    // In the order of DeviceLaunch.
    Value launch = storeWords(
        {addressString(name), grid.blocks.to(word),
         b.constant(word, grid.threads), b.constant(word, grid.sharedBytes),
         grid.workspaceBytes ? grid.workspaceBytes.to(word)
                             : b.constant(word, 0),
         stored, b.constant(word, values.size())});
    callRuntime(frame, offsetof(Frame, launchOnDevice), launch);
  }
  LLVM::ReturnOp::create(b, ValueRange());
  return launcher;
}

namespace {
struct GenerateCudaCode
    : quant_peft::impl::GenerateCudaCodePassBase<GenerateCudaCode> {
  using Base::Base;

  void runOnOperation() override {
    FailureOr<CudaTarget> target =
        CudaTarget::get(gpu, tiles, UnknownLoc::get(&getContext()));
    OpPassManager checks(ModuleOp::getOperationName());
    checks.addPass(createVerifyStagePass({"plan"}));
    if (failed(target) || failed(runPipeline(checks, getOperation())) ||
        failed(verifyPlannedFor(getOperation(), TargetKind::Cuda)))
      return signalPassFailure();
    turnCopiesIntoLaunches(getOperation());
    CudaBuilder builder(getOperation().getLoc(), *target);
    if (failed(ModuleGenerator(getOperation(), builder).generate()))
      signalPassFailure();
  }
};
} // namespace
