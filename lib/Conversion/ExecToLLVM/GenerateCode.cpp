//===- GenerateCode.cpp - Kernels and plans as functions ------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// Follows the calling convention in Runtime/Format.h.
//
//===----------------------------------------------------------------------===//

#include "KernelGenerator.h"

#include "quant-peft/Conversion/Passes.h"
#include "quant-peft/Runtime/Format.h"
#include "quant-peft/Transforms/Passes.h"

#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/Pass/PassManager.h"
#include "llvm/ADT/TypeSwitch.h"

namespace mlir::quant_peft {
#define GEN_PASS_DEF_GENERATECPUCODEPASS
#include "quant-peft/Conversion/Passes.h.inc"
} // namespace mlir::quant_peft

using namespace mlir;
using namespace mlir::quant_peft;
using qpf::format::Frame;

/// The size of a pointer and of an extent.
static constexpr int64_t wordBytes = 8;

namespace {
class ModuleGenerator {
public:
  ModuleGenerator(ModuleOp module, const CpuTarget &target)
      : module(module), b(module.getLoc(), target),
        pointer(b.getType<LLVM::LLVMPointerType>()), word(b.getI64Type()),
        nothing(b.getType<LLVM::LLVMVoidType>()) {}

  void run();

private:
  LLVM::LLVMFuncOp startFunction(const Twine &name, Type result,
                                 ArrayRef<Type> arguments,
                                 LLVM::Linkage linkage);
  std::unique_ptr<KernelGenerator> createGenerator(func::FuncOp kernel,
                                                   ElementEmitter &elements,
                                                   Address output);
  KernelArguments splitArguments(ValueRange values);
  LLVM::LLVMFuncOp generateBody(func::FuncOp kernel, StringRef name,
                                ArrayRef<Type> types);
  LLVM::LLVMFuncOp generateTask(LLVM::LLVMFuncOp body, StringRef name);
  LLVM::LLVMFuncOp generateLauncher(func::FuncOp kernel, StringRef name);
  void generateSizes(exec::EntryOp entry, size_t number);
  void generateRun(exec::EntryOp entry, size_t number);
  void stopOnFailure(Address frame, int64_t numChecks);
  void lowerPlanOp(Operation *op, Address frame);
  Block *inlineRegion(Region &region, Address extents, Address bindings);

  ModuleOp module;
  KernelBuilder b;
  Type pointer, word, nothing;
  DenseMap<StringAttr, LLVM::LLVMFuncOp> launchers;
  DenseMap<StringAttr, int64_t> globalOffsets;
  /// The requirements of the current entry that have been generated.
  int64_t numRequirements = 0;
};
} // namespace

LLVM::LLVMFuncOp ModuleGenerator::startFunction(const Twine &name, Type result,
                                                ArrayRef<Type> arguments,
                                                LLVM::Linkage linkage) {
  b.setInsertionPointToEnd(module.getBody());
  auto function = LLVM::LLVMFuncOp::create(
      b, name.str(), LLVM::LLVMFunctionType::get(result, arguments), linkage);
  function.setTuneCpu(b.target.getName());
  function.setNoUnwind(true);
  b.setInsertionPointToStart(function.addEntryBlock(b));
  return function;
}

//===----------------------------------------------------------------------===//
// Kernels
//===----------------------------------------------------------------------===//

std::unique_ptr<KernelGenerator>
ModuleGenerator::createGenerator(func::FuncOp kernel, ElementEmitter &elements,
                                 Address output) {
  Value result = kernel.front().getTerminator()->getOperand(0);
  if (auto tileRows = result.getDefiningOp<exec::TileRowsOp>())
    return createTileRowsGenerator(b, elements, tileRows, output);
  if (auto scatter = result.getDefiningOp<exec::ScatterOp>())
    return createScatterGenerator(b, elements, scatter, output);
  if (auto histogram = result.getDefiningOp<exec::HistogramOp>())
    return createHistogramGenerator(b, elements, histogram, output);
  if (auto loop = result.getDefiningOp<scf::ForOp>())
    return createSerialGenerator(b, elements, loop);
  if (auto maps = kernel.getOps<exec::MapGroupsOp>(); !maps.empty())
    return createGroupGenerator(b, elements, *maps.begin(), result);
  if (auto matmuls = kernel.getOps<exec::MatmulOp>(); !matmuls.empty())
    return createMatmulGenerator(b, elements, *matmuls.begin(), result);
  return createLoopGenerator(b, elements, result);
}

/// `values` has the frame, the inputs, the output, and then the extents.
KernelArguments ModuleGenerator::splitArguments(ValueRange values) {
  KernelArguments arguments;
  arguments.frame = Address(b, values.front());
  for (Value value : values.drop_front()) {
    if (value.getType() == pointer)
      arguments.inputs.emplace_back(b, value);
    else
      arguments.extents.push_back(b.term(value).to(b.getIndexType()));
  }
  arguments.output = arguments.inputs.pop_back_val();
  return arguments;
}

static void markDisjointBuffers(LLVM::LLVMFuncOp body, func::FuncOp kernel,
                                const ElementEmitter &elements,
                                Address output) {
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
LLVM::LLVMFuncOp ModuleGenerator::generateBody(func::FuncOp kernel,
                                               StringRef name,
                                               ArrayRef<Type> types) {
  SmallVector<Type> withRange(types);
  withRange.append(2, word);
  LLVM::LLVMFuncOp body = startFunction(name + ".body", nothing, withRange,
                                        LLVM::Linkage::Internal);
  KernelArguments arguments = splitArguments(body.getArguments());

  Term end = arguments.extents.pop_back_val(),
       begin = arguments.extents.pop_back_val();
  ElementEmitter elements(b, kernel, arguments);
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

/// The form that the thread pool calls, with the arguments in memory.
LLVM::LLVMFuncOp ModuleGenerator::generateTask(LLVM::LLVMFuncOp body,
                                               StringRef name) {
  LLVM::LLVMFuncOp task = startFunction(name, nothing, {pointer, word, word},
                                        LLVM::Linkage::Internal);
  SmallVector<Value> operands;
  for (auto [index, type] :
       llvm::enumerate(body.getArgumentTypes().drop_back(2)))
    operands.push_back(LLVM::LoadOp::create(
        b, type, Address(b, task.getArgument(0)) + index * wordBytes));
  llvm::append_range(operands, task.getArguments().take_back(2));
  LLVM::CallOp::create(b, body, operands);
  LLVM::ReturnOp::create(b, ValueRange());
  return task;
}

/// Takes the frame and the kernel's arguments, and runs all the work items.
LLVM::LLVMFuncOp ModuleGenerator::generateLauncher(func::FuncOp kernel,
                                                   StringRef name) {
  b.setLoc(kernel.getLoc());
  SmallVector<Type> types(llvm::count_if(kernel.getArgumentTypes(),
                                         llvm::IsaPred<RankedTensorType>) +
                              2,
                          pointer);
  types.append(exec::countExtents(kernel.getArgumentTypes()), word);
  LLVM::LLVMFuncOp task = generateTask(generateBody(kernel, name, types), name);

  LLVM::LLVMFuncOp launcher =
      startFunction(name + ".launch", nothing, types, LLVM::Linkage::Internal);
  launcher.setNoInline(true);
  Address frame(b, launcher.getArgument(0));
  ValueRange values = launcher.getArguments();
  Address stored = b.allocateOnStack(std::ssize(values) * wordBytes);
  for (auto [index, value] : llvm::enumerate(values))
    LLVM::StoreOp::create(b, value, stored + index * wordBytes);

  KernelArguments arguments = splitArguments(values);
  ElementEmitter elements(b, kernel, arguments);
  std::unique_ptr<KernelGenerator> generator =
      createGenerator(kernel, elements, arguments.output);
  SmallVector<Value> operands = {b.loadAddress(frame + offsetof(Frame, launch)),
                                 frame,
                                 LLVM::AddressOfOp::create(b, task),
                                 stored,
                                 generator->countItems().to(word),
                                 b.constant(word, generator->getGrain())};
  LLVM::CallOp::create(b,
                       LLVM::LLVMFunctionType::get(
                           nothing, {pointer, pointer, pointer, word, word}),
                       operands);
  LLVM::ReturnOp::create(b, ValueRange());
  return launcher;
}

//===----------------------------------------------------------------------===//
// Plans
//===----------------------------------------------------------------------===//

/// Moves the ops of an entry's region to the builder's block, which it returns.
Block *ModuleGenerator::inlineRegion(Region &region, Address extents,
                                     Address bindings) {
  int64_t numExtents = 0, numBindings = 0;
  for (BlockArgument argument : region.getArguments()) {
    if (argument.getType().isIndex())
      argument.replaceAllUsesWith(
          b.load(argument.getType(), 1, extents + numExtents++ * wordBytes));
    else
      argument.replaceAllUsesWith(
          b.loadAddress(bindings + numBindings++ * wordBytes));
  }
  Block *block = b.getInsertionBlock();
  block->getOperations().splice(block->end(), region.front().getOperations());
  return block;
}

void ModuleGenerator::generateSizes(exec::EntryOp entry, size_t number) {
  auto function =
      startFunction(qpf::format::sizesSymbolPrefix + Twine(number), word,
                    {pointer, pointer}, LLVM::Linkage::External);
  Block *block =
      inlineRegion(entry.getSizes(), Address(b, function.getArgument(0)), {});
  SmallVector<Value> sizes = block->back().getOperands();
  block->back().erase();
  for (auto [index, extent] : llvm::enumerate(ArrayRef(sizes).drop_front()))
    b.store(b.term(extent), extent.getType(),
            Address(b, function.getArgument(1)) + index * wordBytes);

  // Backwards, so that the first requirement that fails is the one reported.
  Term status = b.term(sizes.front());
  auto checks = llvm::to_vector(block->getOps<cf::AssertOp>());
  numRequirements = std::ssize(checks);
  for (int64_t index : llvm::reverse(llvm::seq<int64_t>(std::ssize(checks)))) {
    status = b.term(checks[index].getArg()).select(status, -1 - index);
    checks[index].erase();
  }
  LLVM::ReturnOp::create(b, status.to(word));
}

/// A kernel counts its checks from its own first, and the runtime from the
/// entry's.
void ModuleGenerator::stopOnFailure(Address frame, int64_t numChecks) {
  Address slot = b.loadAddress(frame + offsetof(Frame, failure));
  Term failure = b.load(word, 1, slot);
  b.ifElse(failure > 0,
           [&] { b.store(failure + numRequirements, word, slot); });
  cf::AssertOp::create(b, failure.equals(0), "");
  numRequirements += numChecks;
}

void ModuleGenerator::lowerPlanOp(Operation *op, Address frame) {
  b.setInsertionPoint(op);
  auto toWord = [&](Value index) -> Value { return b.term(index).to(word); };
  TypeSwitch<Operation *>(op)
      .Case([&](exec::ArenaOp arena) {
        arena.replaceAllUsesWith(
            Value(b.loadAddress(frame + offsetof(Frame, arena)) +
                  Value(arena.getOffset())));
      })
      .Case([&](exec::ConstantOp constant) {
        int64_t offset =
            globalOffsets.lookup(constant.getGlobalAttr().getAttr());
        constant.replaceAllUsesWith(
            Value(b.loadAddress(frame + offsetof(Frame, weights)) + offset));
      })
      .Case([&](exec::CopyOp copy) {
        LLVM::MemcpyOp::create(b, op->getOperand(1), op->getOperand(0),
                               toWord(copy.getSize()), /*isVolatile=*/false);
      })
      .Case([&](exec::LaunchOp launch) {
        SmallVector<Value> operands = {frame};
        for (Value operand : op->getOperands())
          operands.push_back(operand.getType().isIndex() ? toWord(operand)
                                                         : operand);
        LLVM::CallOp::create(
            b, launchers.lookup(launch.getKernelAttr().getAttr()), operands);
        if (ArrayAttr checks = launch.getChecksAttr())
          stopOnFailure(frame, std::ssize(checks));
      })
      .Case([&](exec::YieldOp) { LLVM::ReturnOp::create(b, ValueRange()); });
  op->erase();
}

void ModuleGenerator::generateRun(exec::EntryOp entry, size_t number) {
  auto function = startFunction(qpf::format::runSymbolPrefix + Twine(number),
                                nothing, pointer, LLVM::Linkage::External);
  // A long list of calls, which optimizing would only spend time on.
  function.setOptimizeNone(true);
  function.setNoInline(true);
  Address frame(b, function.getArgument(0));
  Address extents = b.loadAddress(frame + offsetof(Frame, extents));
  inlineRegion(entry.getBody(), extents,
               b.loadAddress(frame + offsetof(Frame, bindings)));
  function.walk([&](Operation *op) {
    if (isa<exec::ExecDialect>(op->getDialect()))
      lowerPlanOp(op, frame);
  });
}

void ModuleGenerator::run() {
  SmallVector<Operation *> planned =
      llvm::to_vector(llvm::make_pointer_range(*module.getBody()));
  for (auto global : module.getOps<exec::GlobalOp>())
    globalOffsets[global.getSymNameAttr()] =
        static_cast<int64_t>(global.getOffset());
  // No name of the user's reaches the code, where it could bind to libm.
  for (auto [number, kernel] :
       llvm::enumerate(llvm::to_vector(module.getOps<func::FuncOp>())))
    launchers[kernel.getSymNameAttr()] =
        generateLauncher(kernel, "qpf.kernel." + std::to_string(number));
  for (auto [number, entry] :
       llvm::enumerate(llvm::to_vector(module.getOps<exec::EntryOp>()))) {
    b.setLoc(entry.getLoc());
    generateSizes(entry, number);
    generateRun(entry, number);
  }
  for (Operation *op : planned)
    op->erase();
}

namespace {
struct GenerateCpuCode
    : quant_peft::impl::GenerateCpuCodePassBase<GenerateCpuCode> {
  using Base::Base;

  void runOnOperation() override {
    FailureOr<CpuTarget> target =
        CpuTarget::get(cpu, UnknownLoc::get(&getContext()));
    OpPassManager checks(ModuleOp::getOperationName());
    checks.addPass(createVerifyStagePass({"plan"}));
    if (failed(target) || failed(runPipeline(checks, getOperation())))
      return signalPassFailure();
    ModuleGenerator(getOperation(), *target).run();
  }
};
} // namespace
