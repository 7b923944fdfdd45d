//===- GenerateCode.cpp - Kernels as CPU functions ------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// Follows the calling convention in Runtime/Format.h.
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Codegen/Emitters/PlanGenerator.h"
#include "quant-peft/Conversion/ExecToLLVM/KernelGenerator.h"

#include "quant-peft/Conversion/Passes.h"
#include "quant-peft/Runtime/Format.h"

#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

namespace mlir::quant_peft {
#define GEN_PASS_DEF_GENERATECPUCODEPASS
#include "quant-peft/Conversion/Passes.h.inc"
} // namespace mlir::quant_peft

using namespace mlir;
using namespace mlir::quant_peft;
using qpf::format::Frame;

#include "quant-peft/Conversion/ExecToLLVM/CpuKernel.cpp.inc"

template <typename Op, Generated (*create)(const GeneratorContext &, Op)>
static void attachGenerator(MLIRContext &context) {
  Op::template attachInterface<CpuKernelModel<Op, create>>(context);
}

static void attachGenerators(MLIRContext *context, exec::ExecDialect *) {
  attachGenerator<exec::AttentionOp, generateAttention>(*context);
  attachGenerator<exec::HistogramOp, generateHistogram>(*context);
  attachGenerator<exec::KeyGradientOp, generateKeyGradient>(*context);
  attachGenerator<exec::MapGroupsOp, generateGroups>(*context);
  attachGenerator<exec::MatmulOp, generateMatmul>(*context);
  attachGenerator<exec::QueryGradientOp, generateQueryGradient>(*context);
  attachGenerator<exec::RecurrenceOp, generateRecurrence>(*context);
  attachGenerator<exec::ScatterOp, generateScatter>(*context);
  attachGenerator<exec::SortOp, generateSort>(*context);
  attachGenerator<exec::TileRowsOp, generateTileRows>(*context);
}

namespace {
class Alternatives : public KernelGenerator {
public:
  Alternatives(CpuBuilder &b, Term condition, Generated special,
               Generated general)
      : b(b), condition(condition), special(std::move(special)),
        general(std::move(general)) {}

  Term countItems() override {
    return condition.select(special->countItems(), general->countItems());
  }
  int64_t getGrain() override { return general->getGrain(); }
  Term chooseGrain(CpuBuilder &) override {
    return condition.select(special->chooseGrain(b), general->chooseGrain(b));
  }
  void emitItem(Term item) override {
    b.ifElse(
        condition, [&] { special->emitItem(item); },
        [&] { general->emitItem(item); });
  }
  void explainChoices() override { general->explainChoices(); }

private:
  CpuBuilder &b;
  Term condition;
  Generated special, general;
};
} // namespace

Generated quant_peft::chooseGenerator(CpuBuilder &b, Term condition,
                                      Generated special, Generated general) {
  return std::make_unique<Alternatives>(b, condition, std::move(special),
                                        std::move(general));
}

namespace {
class ModuleGenerator : public PlanGenerator {
public:
  ModuleGenerator(ModuleOp module, CpuBuilder &builder)
      : PlanGenerator(module, builder), b(builder) {}

private:
  LLVM::LLVMFuncOp generateLauncher(const KernelGroup &group,
                                    size_t number) override;
  void handleChecks(Address frame, int64_t numEarlier) override;
  void announceLaunch(Address frame, int64_t number) override {
    b.store(b.constant(word, number), word,
            b.loadAddress(frame + offsetof(Frame, launchNumber)));
  }
  Term readFlag(Address, Address flag) override {
    return b.load(b.getI1Type(), 1, flag);
  }

  std::unique_ptr<KernelGenerator>
  createGenerator(func::FuncOp kernel, CpuEmitter &elements, Address output);
  LLVM::LLVMFuncOp getBody(const KernelGroup::Member &member);
  LLVM::LLVMFuncOp generateTask(const KernelGroup &group, StringRef name);

  CpuBuilder &b;
  /// By the number of a kernel, and of the checks that come before its own.
  DenseMap<std::pair<size_t, int64_t>, LLVM::LLVMFuncOp> bodies;
};
} // namespace

std::unique_ptr<KernelGenerator>
ModuleGenerator::createGenerator(func::FuncOp kernel, CpuEmitter &elements,
                                 Address output) {
  Value result = kernel.front().getTerminator()->getOperand(0);
  GeneratorContext context{b, elements, result, output};
  if (auto loop = result.getDefiningOp<scf::ForOp>())
    return generateUpdates(context, loop);
  // Where there are several, the first shapes the kernel.
  auto shaping = kernel.getOps<CpuKernelOpInterface>();
  if (!shaping.empty())
    return (*shaping.begin()).createGenerator(context);
  if (!elements.getRowValues().empty())
    return generateRows(context);
  Generated product = generateProduct(context);
  return product ? std::move(product) : generateLoops(context);
}

static void markDisjointBuffers(LLVM::LLVMFuncOp body, func::FuncOp kernel,
                                const CpuEmitter &elements, Address output) {
  auto mark = [&](Value address) {
    body.setArgAttr(cast<BlockArgument>(address).getArgNumber(),
                    LLVM::LLVMDialect::getNoAliasAttrName(),
                    UnitAttr::get(body.getContext()));
  };
  for (BlockArgument argument : kernel.getArguments())
    if (Address input = elements.getAddress(argument);
        input &&
        !kernel.getArgAttr(argument.getArgNumber(), exec::inPlaceAttrName))
      mark(input);
  if (!elements.writesInPlace())
    mark(output);
}

/// Takes the frame, the kernel's arguments and a range of work items.
LLVM::LLVMFuncOp ModuleGenerator::getBody(const KernelGroup::Member &member) {
  func::FuncOp kernel = member.kernel;
  int64_t numEarlier =
      exec::findChecks(kernel).empty() ? 0 : member.numEarlierChecks;
  LLVM::LLVMFuncOp &body = bodies[{member.number, numEarlier}];
  if (body)
    return body;
  OpBuilder::InsertionGuard guard(b);
  b.setLoc(kernel.getLoc());
  int64_t numExtents = exec::countExtents(kernel.getArgumentTypes());
  SmallVector<Type> types(1 + member.arguments.size() - numExtents, pointer);
  types.append(numExtents + 2, word);
  std::string name = "qpf.kernel." + std::to_string(member.number) + ".body";
  body = startFunction(numEarlier ? name + std::to_string(numEarlier) : name,
                       nothing, types);
  KernelArguments arguments(b, body.getArguments().drop_front());

  Term end = arguments.extents.pop_back_val(),
       begin = arguments.extents.pop_back_val();
  CpuEmitter elements(b, kernel, Address(b, body.getArgument(0)), arguments);
  elements.numEarlierChecks = numEarlier;
  markDisjointBuffers(body, kernel, elements, arguments.output);
  std::unique_ptr<KernelGenerator> generator =
      createGenerator(kernel, elements, arguments.output);
  // Knowing that items are not negative makes LLVM's divisions cheaper.
  if (std::optional<int64_t> count = generator->countItems().getConstant();
      count != 0)
    b.forEach(begin.max(0), end, [&](Term item) { generator->emitItem(item); });
  elements.finish();
  LLVM::ReturnOp::create(b, ValueRange());
  return body;
}

/// The form that the thread pool calls. In memory are the frame, the group's
/// arguments, and the item at which each member after the first starts.
LLVM::LLVMFuncOp ModuleGenerator::generateTask(const KernelGroup &group,
                                               StringRef name) {
  LLVM::LLVMFuncOp task = startFunction(name, nothing, {pointer, word, word});
  int64_t numLoaded = 0;
  auto loadNext = [&](Type type) -> Value {
    return LLVM::LoadOp::create(
        b, type, Address(b, task.getArgument(0)) + numLoaded++ * wordBytes);
  };
  Value frame = loadNext(pointer);
  auto values = llvm::map_to_vector(getArgumentTypes(group, pointer), loadNext);
  Term first = b.constant(word, 0), begin = b.term(Value(task.getArgument(1))),
       end = b.term(Value(task.getArgument(2)));
  for (const KernelGroup::Member &member : group.members) {
    Term next = &member == &group.members.back() ? end : b.term(loadNext(word));
    SmallVector<Value> operands = {frame};
    operands.append(member.pick(values));
    operands.append({begin - first, end.min(next) - first});
    LLVM::CallOp::create(b, getBody(member), operands);
    first = next;
  }
  LLVM::ReturnOp::create(b, ValueRange());
  return task;
}

LLVM::LLVMFuncOp ModuleGenerator::generateLauncher(const KernelGroup &group,
                                                   size_t number) {
  std::string name = "qpf.kernel." + std::to_string(number);
  LLVM::LLVMFuncOp task = generateTask(group, name);
  SmallVector<Type> types = getArgumentTypes(group, pointer);
  types.insert(types.begin(), pointer);
  LLVM::LLVMFuncOp launcher = startFunction(name + ".launch", nothing, types);
  launcher.setNoInline(true);
  Address frame(b, launcher.getArgument(0));

  auto stored = llvm::to_vector_of<Value>(launcher.getArguments());
  Term items = b.index(0), grain = b.index(INT64_MAX);
  for (const KernelGroup::Member &member : group.members) {
    if (&member != group.members.begin())
      stored.push_back(items.to(word));
    KernelArguments arguments(
        b, member.pick(launcher.getArguments().drop_front()));
    CpuEmitter elements(b, member.kernel, frame, arguments);
    Generated generator =
        createGenerator(member.kernel, elements, arguments.output);
    generator->explainChoices();
    // What is too small for a second thread does not ask for one here either.
    Term own = generator->countItems(), ownGrain = generator->chooseGrain(b);
    grain = (own > ownGrain).select(grain.min(ownGrain), grain);
    items = items + own;
  }
  callRuntime(frame, offsetof(Frame, launch),
              {LLVM::AddressOfOp::create(b, task), storeWords(stored),
               items.to(word), grain.min(items.max(1)).to(word)});
  LLVM::ReturnOp::create(b, ValueRange());
  return launcher;
}

void ModuleGenerator::handleChecks(Address frame, int64_t numEarlier) {
  Address slot = b.loadAddress(frame + offsetof(Frame, failure));
  Term failure = b.load(word, 1, slot);
  b.ifElse(failure > 0, [&] { b.store(failure + numEarlier, word, slot); });
  cf::AssertOp::create(b, failure.equals(0), "");
}

namespace {
struct GenerateCpuCode
    : quant_peft::impl::GenerateCpuCodePassBase<GenerateCpuCode> {
  using Base::Base;

  void getDependentDialects(DialectRegistry &registry) const override {
    Base::getDependentDialects(registry);
    registry.addExtension(attachGenerators);
  }

  void runOnOperation() override {
    FailureOr<CpuChip> chip = CpuChip::get(cpu, UnknownLoc::get(&getContext()));
    if (failed(chip) ||
        failed(verifyPlannedFor(getOperation(), "cpu",
                                llvm::IsaPred<CpuKernelOpInterface>)))
      return signalPassFailure();
    CpuBuilder builder(getOperation().getLoc(), *chip);
    ModuleGenerator(getOperation(), builder).run();
    for (auto function : getOperation().getOps<LLVM::LLVMFuncOp>())
      function.setTuneCpu(chip->getName());
  }
};
} // namespace
