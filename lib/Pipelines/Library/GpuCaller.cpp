//===- GpuCaller.cpp - Launches in the gpu dialect ------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "EntryCaller.h"

#include "quant-peft/Runtime/Format.h"

#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

using namespace mlir;
using namespace mlir::quant_peft;
using qpf::format::DeviceLaunch;
using qpf::format::DeviceStatus;
using qpf::format::Frame;

namespace {
/// What the launches of one call share, as Frame::workList.
struct CallState {
  void *status, *workspace;
  int64_t workspaceBytes, numLaunches;
};

class GpuCaller : public EntryCaller {
public:
  GpuCaller(ModuleOp generated, ElementsAttr weights, const CudaChip &chip,
            bool copiesOperands);

private:
  Term run(const Call &call) override;
  void defineKernels(const CudaChip &chip);
  LLVM::LLVMFuncOp defineMeasure();
  LLVM::LLVMFuncOp defineLaunch();
  Value uploadWeights();
  Value allocateOnDevice(Type type, ValueRange extents = {});
  void copy(Value from, Value to) {
    gpu::MemcpyOp::create(b, Type(), ValueRange(), to, from);
  }

  bool copiesOperands;
  gpu::GPUModuleOp kernels;
  LLVM::LLVMFuncOp measure, launch, placeChecks;
  LLVM::GlobalOp uploaded;
};
} // namespace

GpuCaller::GpuCaller(ModuleOp generated, ElementsAttr weights,
                     const CudaChip &chip, bool copiesOperands)
    : EntryCaller(generated, weights), copiesOperands(copiesOperands) {
  defineKernels(chip);
  measure = defineMeasure();
  launch = defineLaunch();
  // One message serves all checks of an op.
  placeChecks = startFunction("qpf.place_checks", {pointer, word});
  b.setInsertionPointToEnd(module.getBody());
  if (weights)
    uploaded = LLVM::GlobalOp::create(b, word, /*isConstant=*/false,
                                      LLVM::Linkage::Internal, "qpf.uploaded",
                                      b.getI64IntegerAttr(0));
}

void GpuCaller::defineKernels(const CudaChip &chip) {
  auto device = module.lookupSymbol<ModuleOp>(deviceModuleName);
  b.setInsertionPoint(device);
  Attribute target = NVVM::NVVMTargetAttr::get(b.getContext(), /*optLevel=*/2,
                                               "nvptx64-nvidia-cuda",
                                               chip.getName(), chip.ptxVersion);
  kernels = gpu::GPUModuleOp::create(b, "qpf_kernels", b.getArrayAttr(target));
  kernels.getBodyRegion().takeBody(device.getBodyRegion());
  device.erase();
  for (auto function : kernels.getOps<LLVM::LLVMFuncOp>()) {
    if (!function.isExternal()) {
      function->setDiscardableAttr(gpu::GPUDialect::getKernelFuncAttrName(),
                                   b.getUnitAttr());
      continue;
    }
    // libdevice has the functions of libm, under these names.
    StringAttr name = b.getStringAttr("__nv_" + function.getName());
    std::ignore = SymbolTable::replaceAllSymbolUses(function, name, kernels);
    function.setName(name);
  }
}

/// A Frame::launchOnDevice that only finds how large the workspace must be.
LLVM::LLVMFuncOp GpuCaller::defineMeasure() {
  LLVM::LLVMFuncOp function = startFunction("qpf.measure", {pointer, pointer});
  Address frame(b, function.getArgument(0)), grid(b, function.getArgument(1));
  Address size = b.loadAddress(frame + offsetof(Frame, workList)) +
                 offsetof(CallState, workspaceBytes);
  Term needed = b.load(word, 1, grid + offsetof(DeviceLaunch, workspaceBytes));
  store(needed.max(b.load(word, 1, size)), size);
  return function;
}

/// Frame::launchOnDevice.
LLVM::LLVMFuncOp GpuCaller::defineLaunch() {
  LLVM::LLVMFuncOp function = startFunction("qpf.launch", {pointer, pointer});
  Address frame(b, function.getArgument(0)), grid(b, function.getArgument(1));
  Address state = b.loadAddress(frame + offsetof(Frame, workList));
  Address name = b.loadAddress(grid + offsetof(DeviceLaunch, kernel));
  Address words = b.loadAddress(grid + offsetof(DeviceLaunch, arguments));
  Term one = b.constant(word, 1),
       blocks = b.load(word, 1, grid + offsetof(DeviceLaunch, blocks)),
       threads = b.load(word, 1, grid + offsetof(DeviceLaunch, threads)),
       shared = b.load(word, 1, grid + offsetof(DeviceLaunch, sharedBytes))
                    .to(b.getI32Type()),
       hasWork = blocks > 0;
  Address count = state + offsetof(CallState, numLaunches);
  std::array hidden = {state + offsetof(CallState, status),
                       state + offsetof(CallState, workspace), count};

  SymbolTable symbols(module);
  for (auto kernel : kernels.getOps<LLVM::LLVMFuncOp>()) {
    if (kernel.isExternal())
      continue;
    Value own = LLVM::AddressOfOp::create(
        b, symbols.lookup<LLVM::GlobalOp>((kernel.getName() + ".name").str()));
    Value isMeant = LLVM::ICmpOp::create(b, LLVM::ICmpPredicate::eq, name, own);
    b.ifElse(hasWork & isMeant, [&] {
      SmallVector<Value> operands;
      for (auto [index, type] : llvm::enumerate(kernel.getArgumentTypes()))
        operands.push_back(LLVM::LoadOp::create(
            b, type,
            index < hidden.size()
                ? hidden[index]
                : words + (index - hidden.size()) * wordBytes));
      gpu::LaunchFuncOp::create(
          b,
          SymbolRefAttr::get(kernels.getSymNameAttr(),
                             FlatSymbolRefAttr::get(kernel)),
          {blocks, one, one}, {threads, one, one}, shared, operands);
    });
  }
  store(b.load(word, 1, count) + 1, count);
  return function;
}

Value GpuCaller::allocateOnDevice(Type type, ValueRange extents) {
  return markManual(gpu::AllocOp::create(b, type, Type(), ValueRange(), extents,
                                         ValueRange(), /*hostShared=*/false))
      ->getResult(0);
}

/// The first call copies the weights, which then stay.
Value GpuCaller::uploadWeights() {
  Address slot(b, LLVM::AddressOfOp::create(b, uploaded));
  b.ifElse(b.load(word, 1, slot).equals(0), [&] {
    Value onDevice = allocateOnDevice(weights.getType());
    copy(getWeights(), onDevice);
    store(getAddress(onDevice), slot);
  });
  return b.loadAddress(slot);
}

Term GpuCaller::run(const Call &call) {
  Address frame = call.frame;
  SmallVector<Value> owned, inputs = call.inputs, results = call.results;
  auto own = [&](Type type, ValueRange extents = {}) {
    return owned.emplace_back(allocateOnDevice(type, extents));
  };
  if (copiesOperands) {
    for (Value &buffer : llvm::concat<Value>(inputs, results))
      buffer = own(buffer.getType(), getDynamicExtents(buffer));
    for (auto [from, to] : llvm::zip(call.inputs, inputs))
      copy(from, to);
  }
  auto statusType =
      MemRefType::get(sizeof(DeviceStatus) / sizeof(int32_t), b.getI32Type());
  Value status = own(statusType), zero = b.constant(word, 0);
  gpu::MemsetOp::create(b, Type(), ValueRange(), status,
                        b.constant(b.getI32Type(), 0));
  Address state = storeWords({getAddress(status), zero, zero, zero});
  if (weights)
    store(uploadWeights(), frame + offsetof(Frame, weights));
  store(state, frame + offsetof(Frame, workList));
  store(getAddress(own(bytes, call.arenaBytes)),
        frame + offsetof(Frame, arena));
  store(storeAddresses(inputs, results), frame + offsetof(Frame, bindings));
  store(LLVM::AddressOfOp::create(b, placeChecks),
        frame + offsetof(Frame, placeChecks));

  auto runWith = [&](LLVM::LLVMFuncOp launcher) {
    store(LLVM::AddressOfOp::create(b, launcher),
          frame + offsetof(Frame, launchOnDevice));
    LLVM::CallOp::create(b, call.run, ValueRange(frame));
  };
  runWith(measure);
  Term size =
      b.load(b.getIndexType(), 1, state + offsetof(CallState, workspaceBytes));
  store(getAddress(own(bytes, size)), state + offsetof(CallState, workspace));
  runWith(launch);

  if (copiesOperands)
    for (auto [from, to] : llvm::zip(results, call.results))
      copy(from, to);
  Term passed;
  if (call.checksData) {
    Value onHost = memref::AllocaOp::create(b, statusType);
    copy(status, onHost);
    passed = b.load(word, 1, getAddress(onHost)).equals(0);
  }
  for (Value buffer : owned)
    markManual(gpu::DeallocOp::create(b, Type(), ValueRange(), buffer));
  return passed;
}

std::unique_ptr<EntryCaller> quant_peft::createGpuCaller(ModuleOp generated,
                                                         ElementsAttr weights,
                                                         const CudaChip &chip,
                                                         bool copiesOperands) {
  return std::make_unique<GpuCaller>(generated, weights, chip, copiesOperands);
}
