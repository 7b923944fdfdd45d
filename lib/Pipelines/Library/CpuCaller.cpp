//===- CpuCaller.cpp - Work items as a parallel loop ----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "EntryCaller.h"

#include "quant-peft/Runtime/Format.h"

#include "mlir/Dialect/SCF/IR/SCF.h"
#include "llvm/Target/TargetMachine.h"

using namespace mlir;
using namespace mlir::quant_peft;
using qpf::format::Frame;

namespace {
class CpuCaller : public EntryCaller {
public:
  CpuCaller(ModuleOp generated, ElementsAttr weights, const CpuChip &chip,
            int64_t threads);

private:
  Term run(const Call &call) override;
  LLVM::LLVMFuncOp defineLaunch();

  int64_t threads;
  LLVM::LLVMFuncOp launch;
};
} // namespace

CpuCaller::CpuCaller(ModuleOp generated, ElementsAttr weights,
                     const CpuChip &chip, int64_t threads)
    : EntryCaller(generated, weights), threads(threads) {
  // The host may compile its own code for a plainer CPU.
  std::unique_ptr<llvm::TargetMachine> machine = chip.createMachine();
  for (auto function : module.getOps<LLVM::LLVMFuncOp>()) {
    if (function.isExternal())
      continue;
    function.setTargetCpu(machine->getTargetCPU());
    if (StringRef features = machine->getTargetFeatureString();
        !features.empty())
      function.setTargetFeaturesAttr(
          LLVM::TargetFeaturesAttr::get(b.getContext(), features));
  }
  launch = defineLaunch();
}

/// Frame::launch.
LLVM::LLVMFuncOp CpuCaller::defineLaunch() {
  LLVM::LLVMFuncOp function =
      startFunction("qpf.launch", {pointer, pointer, pointer, word, word});
  Value kernel = function.getArgument(1), arguments = function.getArgument(2);
  Term items = b.term(Value(function.getArgument(3))).to(b.getIndexType()),
       grain =
           b.term(Value(function.getArgument(4))).to(b.getIndexType()).max(1);
  Value zero = b.index(0);
  auto loop = scf::ParallelOp::create(b, ValueRange(zero), ValueRange(items),
                                      ValueRange(grain));
  b.setInsertionPointToStart(loop.getBody());
  Term begin = b.term(loop.getInductionVars().front());
  LLVM::CallOp::create(
      b,
      LLVM::LLVMFunctionType::get(b.getType<LLVM::LLVMVoidType>(),
                                  {pointer, word, word}),
      ValueRange{kernel, arguments, begin.to(word),
                 (begin + grain).min(items).to(word)});
  return function;
}

Term CpuCaller::run(const Call &call) {
  Address frame = call.frame, failure = storeWords(b.constant(word, 0));
  Value arena = allocate(bytes, call.arenaBytes);
  markManual(arena.getDefiningOp());
  if (weights)
    store(getAddress(getWeights()), frame + offsetof(Frame, weights));
  store(LLVM::AddressOfOp::create(b, launch), frame + offsetof(Frame, launch));
  store(getAddress(arena), frame + offsetof(Frame, arena));
  store(storeAddresses(call.inputs, call.results),
        frame + offsetof(Frame, bindings));
  store(b.constant(word, threads), frame + offsetof(Frame, threads));
  store(failure, frame + offsetof(Frame, failure));
  store(allocateWords(1), frame + offsetof(Frame, launchNumber));
  LLVM::CallOp::create(b, call.run, ValueRange(frame));
  markManual(memref::DeallocOp::create(b, arena));
  return b.load(word, 1, failure).equals(0);
}

std::unique_ptr<EntryCaller> quant_peft::createCpuCaller(ModuleOp generated,
                                                         ElementsAttr weights,
                                                         const CpuChip &chip,
                                                         int64_t threads) {
  return std::make_unique<CpuCaller>(generated, weights, chip, threads);
}
