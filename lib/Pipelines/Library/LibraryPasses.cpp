//===- LibraryPasses.cpp - Tuned kernels in a host's module ---------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "EntryCaller.h"
#include "Outlining.h"

#include "quant-peft/Conversion/Passes.h"
#include "quant-peft/Dialect/Exec/Exec.h"
#include "quant-peft/Pipelines/Passes.h"
#include "quant-peft/Pipelines/Pipelines.h"
#include "quant-peft/Runtime/Format.h"
#include "quant-peft/Transforms/Passes.h"
#include "quant-peft/Weights/Evaluator.h"

#include "mlir/Dialect/Bufferization/IR/Bufferization.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/IR/DialectResourceBlobManager.h"
#include "mlir/Pass/PassManager.h"

namespace mlir::quant_peft {
#define GEN_PASS_DEF_CONVERTQUANTPEFTTOLLVMPASS
#define GEN_PASS_DEF_CONVERTQUANTPEFTTONVVMPASS
#include "quant-peft/Pipelines/Passes.h.inc"
} // namespace mlir::quant_peft

using namespace mlir;
using namespace mlir::quant_peft;

/// The weights section of a `.qpf`, or null if that is empty.
static FailureOr<ElementsAttr> packWeights(ModuleOp planned,
                                           const WeightStore &store) {
  int64_t size = 0;
  for (auto global : planned.getOps<exec::GlobalOp>())
    size = static_cast<int64_t>(global.getOffset()) +
           exec::getByteSize(global.getValue().getType());
  if (!size)
    return ElementsAttr();
  AsmResourceBlob blob =
      HeapAsmResourceBlob::allocate(size, qpf::format::bufferAlignment);
  MutableArrayRef<char> data = blob.getMutableData();
  llvm::fill(data, 0);
  QuantizationErrors errors;
  for (auto global : planned.getOps<exec::GlobalOp>()) {
    Evaluator evaluator(store, errors);
    FailureOr<HostTensor> tensor = evaluator.evaluate(global.getValue());
    if (failed(tensor))
      return failure();
    llvm::copy(tensor->signExtend().getBytes(),
               data.begin() + global.getOffset());
  }
  return ElementsAttr(DenseResourceElementsAttr::get(
      RankedTensorType::get(size, IntegerType::get(planned.getContext(), 8)),
      "qpf_weights", std::move(blob)));
}

static EntrySummary summarize(exec::EntryOp entry) {
  SmallVector<StringRef> all = entry.getRequirements();
  auto *data =
      all.begin() + llvm::range_size(entry.getSizes().getOps<cf::AssertOp>());
  return {entry.getName().str(), SmallVector<std::string>(all.begin(), data),
          SmallVector<std::string>(data, all.end())};
}

/// Moves all of `generated` into `host`, under names that are free there.
static LogicalResult merge(ModuleOp generated, ModuleOp host) {
  SymbolTable from(generated), to(host);
  for (Operation &op : *generated.getBody())
    if (to.lookup(SymbolTable::getSymbolName(&op)) &&
        failed(from.renameToUnique(&op, &to)))
      return failure();
  host.getBody()->getOperations().splice(generated->getIterator(),
                                         generated.getBody()->getOperations());
  return success();
}

namespace {
/// Compiles the host's ops as a model of their own, for which a subclass gives
/// the options and the caller.
template <typename Base>
class LibraryPass : public Base {
public:
  using Base::Base;

  void getDependentDialects(DialectRegistry &registry) const override {
    Base::getDependentDialects(registry);
    for (const OpPassManager &passes : buildStages())
      passes.getDependentDialects(registry);
  }

protected:
  virtual CompileOptions getOptions() const = 0;
  using CreateCaller =
      function_ref<std::unique_ptr<EntryCaller>(ModuleOp, ElementsAttr)>;
  LogicalResult convert(CreateCaller createCaller);

private:
  std::array<OpPassManager, 3> buildStages() const {
    std::array<OpPassManager, 3> stages;
    auto &[plan, generate, lowerRest] = stages;
    for (OpPassManager &passes : stages)
      passes = OpPassManager(ModuleOp::getOperationName());
    plan.addPass(createExposeKeysPass());
    buildPlanPipeline(plan, getOptions());
    buildGeneratePipeline(generate, getOptions());
    lowerRest.addPass(createConvertQuantPeftToLinalgPass());
    return stages;
  }
};
} // namespace

template <typename Base>
LogicalResult LibraryPass<Base>::convert(CreateCaller createCaller) {
  ModuleOp host = this->getOperation();
  FailureOr<WeightStore> store = WeightStore::open(*this->files, host.getLoc());
  if (failed(store))
    return failure();
  auto [plan, generate, lowerRest] = buildStages();
  OwningOpRef<ModuleOp> model = ModuleOp::create(host.getLoc());
  outlineOps(host, *model, *store);
  if (!model->getBody()->empty()) {
    // A pass may run others only on what its own op holds.
    host.push_back(*model);
    if (failed(this->runPipeline(plan, *model)))
      return failure();
    FailureOr<ElementsAttr> weights = packWeights(*model, *store);
    auto entries =
        llvm::map_to_vector(model->getOps<exec::EntryOp>(), summarize);
    if (failed(weights) || failed(this->runPipeline(generate, *model)))
      return failure();
    std::unique_ptr<EntryCaller> caller = createCaller(*model, *weights);
    SymbolTable symbols(host);
    for (auto [number, entry] : llvm::enumerate(entries)) {
      auto function = symbols.lookup<func::FuncOp>(entry.name);
      function->moveBefore(model->getBody(), model->end());
      caller->define(function, entry, number);
    }
    if (failed(merge(*model, host)))
      return failure();
  }
  model = nullptr;
  return this->runPipeline(lowerRest, host);
}

namespace {
struct ConvertQuantPeftToLLVM
    : LibraryPass<quant_peft::impl::ConvertQuantPeftToLLVMPassBase<
          ConvertQuantPeftToLLVM>> {
  using LibraryPass::LibraryPass;

  CompileOptions getOptions() const override {
    CompileOptions options;
    options.cpu = cpu;
    return options;
  }

  void runOnOperation() override {
    FailureOr<CpuChip> chip = CpuChip::get(cpu, getOperation().getLoc());
    if (threads < 1)
      emitError(getOperation().getLoc(), "threads must be at least 1");
    if (failed(chip) || threads < 1 ||
        failed(convert([&](ModuleOp generated, ElementsAttr weights) {
          return createCpuCaller(generated, weights, *chip, threads);
        })))
      signalPassFailure();
  }
};

struct ConvertQuantPeftToNVVM
    : LibraryPass<quant_peft::impl::ConvertQuantPeftToNVVMPassBase<
          ConvertQuantPeftToNVVM>> {
  using LibraryPass::LibraryPass;

  /// The default chip's kernels are the ones that need no tensor maps, which
  /// the gpu dialect cannot pass.
  CompileOptions getOptions() const override {
    CompileOptions options;
    options.target = "cuda";
    options.tiles = tiles;
    return options;
  }

  void runOnOperation() override {
    FailureOr<CudaChip> chip =
        CudaChip::get(getOptions().gpu, tiles, getOperation().getLoc());
    auto createCaller = [&](ModuleOp generated, ElementsAttr weights) {
      getOperation()->setDiscardableAttr(
          gpu::GPUDialect::getContainerModuleAttrName(),
          UnitAttr::get(&getContext()));
      return createGpuCaller(generated, weights, *chip, copyOperands);
    };
    if (failed(chip) || failed(convert(createCaller)))
      signalPassFailure();
  }
};
} // namespace
