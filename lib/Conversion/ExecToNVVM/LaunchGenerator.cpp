//===- LaunchGenerator.cpp - Kernels and their launches -------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// Follows the calling convention in Runtime/Format.h.
//
//===----------------------------------------------------------------------===//

#include "LaunchGenerator.h"

#include "quant-peft/Analysis/Remarks.h"
#include "quant-peft/Runtime/Format.h"

#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

#include <deque>

using namespace mlir;
using namespace mlir::quant_peft;
using qpf::format::DeviceStatus;
using qpf::format::Frame;
using qpf::format::TensorMap;

/// The words that precede a kernel's own arguments, and the limit on all of
/// them.
static constexpr size_t numHiddenArguments = 3, maxArguments = 4095;
static constexpr int64_t largeSharedBytes = 16 << 10;

/// Those that may be launched after a check has failed, and could then fault or
/// spoil a caller's tensor. Asking costs each of them the time of a load.
static DenseSet<StringAttr> findGuardedKernels(ModuleOp module) {
  SymbolTable symbols(module);
  DenseSet<StringAttr> kernels;
  for (auto entry : module.getOps<exec::EntryOp>()) {
    bool followsCheck = false;
    for (Operation &op : entry.getBody().front()) {
      // A loop may come back to any of its launches, and a kernel with checks
      // may take several.
      op.walk([&](exec::LaunchOp launch) {
        followsCheck |= launch.getChecks().has_value();
      });
      op.walk([&](exec::LaunchOp launch) {
        if (followsCheck &&
            (!launch.getOutput().getDefiningOp<exec::ArenaOp>() ||
             !exec::isHarmless(
                 symbols.lookup<func::FuncOp>(launch.getKernel()))))
          kernels.insert(launch.getKernelAttr().getAttr());
      });
    }
  }
  return kernels;
}

namespace {
/// The members of a group, at the builder's place.
class GroupPlanner {
public:
  GroupPlanner(CudaBuilder &builder, TileChooser &tiles,
               const KernelGroup &group, ValueRange values)
      : b(builder), tiles(tiles), group(group), values(values) {}

  /// `state` is null on the host.
  Grids plan(size_t member, const ThreadState &state);

private:
  GridContext createContext(size_t member, ThreadState state);
  Value findRows(const KernelGroup::Member &member) const;

  CudaBuilder &b;
  TileChooser &tiles;
  const KernelGroup &group;
  ValueRange values;
  /// What the grids refer to.
  std::deque<CudaEmitter> emitters;
  std::deque<SmallVector<func::FuncOp>> siblings;
  std::deque<GridContext> prologues;
};
} // namespace

GridContext GroupPlanner::createContext(size_t member, ThreadState state) {
  const KernelGroup::Member &own = group.members[member];
  func::FuncOp kernel = own.kernel;
  KernelArguments arguments(b, own.pick(values));
  CudaEmitter &elements = emitters.emplace_back(b, kernel, arguments);
  elements.numEarlierChecks = own.numEarlierChecks;
  elements.maxCounters =
      std::ssize(DeviceStatus().arrivals) / std::ssize(group.members);
  state.firstCounter = static_cast<int64_t>(member) * elements.maxCounters;
  elements.state = state;
  return {b, elements, kernel.front().getTerminator()->getOperand(0),
          arguments.output, &tiles};
}

/// Null unless the member is a matmul.
Value GroupPlanner::findRows(const KernelGroup::Member &member) const {
  func::FuncOp kernel = member.kernel;
  for (auto matmul : kernel.getOps<exec::MatmulOp>())
    return values[member.arguments[llvm::count_if(
        kernel.getArgumentTypes().take_front(
            cast<BlockArgument>(exec::getViewedTensor(matmul.getRows()))
                .getArgNumber()),
        llvm::IsaPred<RankedTensorType>)]];
  return {};
}

Grids GroupPlanner::plan(size_t member, const ThreadState &state) {
  GridContext context = createContext(member, state);
  if (Value rows = findRows(group.members[member])) {
    siblings.emplace_back();
    for (const KernelGroup::Member &other : group.members)
      if (findRows(other) == rows)
        siblings.back().push_back(other.kernel);
    context.siblings = siblings.back();
    if (group.hasPrologue)
      context.prologue = &prologues.emplace_back(createContext(0, state));
  }
  if (!context.elements.getRowValues().empty())
    return planRows(context);
  Grids grids;
  for (Operation &op : *context.result.getParentBlock()) {
    if (auto shaping = dyn_cast<CudaKernelOpInterface>(op)) {
      grids = shaping.planGrids(context);
    } else if (auto structured = dyn_cast<linalg::LinalgOp>(op)) {
      grids = planContraction(context, structured);
      if (grids.empty())
        grids = planReduction(context, structured);
    }
    if (!grids.empty())
      return grids;
  }
  return planElements(context);
}

LaunchGenerator::LaunchGenerator(ModuleOp module, CudaBuilder &builder)
    : PlanGenerator(module, builder), b(builder), tiles(builder.chip),
      device(ModuleOp::create(module.getLoc(), deviceModuleName)),
      guarded(findGuardedKernels(module)) {}

LogicalResult LaunchGenerator::generate() {
  run();
  module.push_back(device);
  return success(fits);
}

//===----------------------------------------------------------------------===//
// On the GPU
//===----------------------------------------------------------------------===//

/// A graph cannot stop, so what follows a failed check must not touch its
/// unfinished results. A failure in this very launch does not count, which
/// keeps all threads in agreement.
Term LaunchGenerator::mayProceed(const ThreadState &state) {
  Term failure =
      b.load(word, 1, state.status + offsetof(DeviceStatus, failure));
  return (failure ^ -1).shiftRightLogical(32) >= state.launchNumber;
}

LLVM::LLVMFuncOp LaunchGenerator::declareKernel(StringRef name,
                                                const Grid &grid,
                                                ArrayRef<Type> arguments) {
  using NVVM::NVVMDialect;
  Type buffer = b.getGlobalPointerType();
  SmallVector<Type> types = {buffer, buffer, word};
  llvm::append_range(types, arguments);
  if (grid.mapped)
    types.push_back(pointer);
  b.setInsertionPointToEnd(device.getBody());
  auto function = LLVM::LLVMFuncOp::create(
      b, name, LLVM::LLVMFunctionType::get(nothing, types));
  function.setConvergent(true);
  function->setDiscardableAttr(NVVMDialect::getKernelFuncAttrName(),
                               b.getUnitAttr());
  function->setDiscardableAttr(
      NVVMDialect::getMaxntidAttrName(),
      b.getDenseI32ArrayAttr(static_cast<int32_t>(grid.threads)));
  // Otherwise ptxas spills to fit more blocks than shared memory might allow.
  if (grid.blocksPerProcessor || grid.sharedBytes > largeSharedBytes)
    function->setDiscardableAttr(
        NVVMDialect::getMaxnregAttrName(),
        b.getI32IntegerAttr(static_cast<int32_t>(CudaChip::countRegisters(
            grid.threads, std::max<int64_t>(grid.blocksPerProcessor, 1)))));
  // Otherwise it saves registers by making loads wait for each other.
  if (grid.waitsForLoads)
    function->setDiscardableAttr(
        NVVMDialect::getMinctasmAttrName(),
        b.getI32IntegerAttr(static_cast<int32_t>(
            std::max<int64_t>(grid.blocksPerProcessor, 1))));
  if (grid.clusterSize > 1)
    function->setDiscardableAttr(
        NVVMDialect::getClusterDimAttrName(),
        b.getDenseI32ArrayAttr({static_cast<int32_t>(grid.clusterSize), 1, 1}));
  if (grid.mapped)
    function.setArgAttrs(
        types.size() - 1,
        ArrayRef<NamedAttribute>{
            {LLVM::LLVMDialect::getByValAttrName(),
             TypeAttr::get(
                 LLVM::LLVMArrayType::get(b.getI8Type(), sizeof(TensorMap)))},
            {LLVM::LLVMDialect::getAlignAttrName(),
             b.getI64IntegerAttr(alignof(TensorMap))},
            {NVVMDialect::getGridConstantAttrName(), b.getUnitAttr()}});
  return function;
}

/// After the group's arguments come the first block and the offset in the
/// workspace of each part, where those are no constants.
void LaunchGenerator::generateKernel(const KernelGroup &group,
                                     ArrayRef<Part> parts, const Grid &whole,
                                     StringRef name) {
  OpBuilder::InsertionGuard guard(b);
  SmallVector<Type> types = getArgumentTypes(group, b.getGlobalPointerType());
  size_t numShared = types.size();
  for (const Part &part : parts)
    types.append(!part.firstBlock.getConstant() +
                     !part.workspaceOffset.getConstant(),
                 word);
  LLVM::LLVMFuncOp function = declareKernel(name, whole, types);
  b.setInsertionPointToStart(function.addEntryBlock(b));
  ValueRange values =
      function.getArguments().slice(numHiddenArguments, numShared);
  ThreadState common{{b, function.getArgument(0)},
                     {b, function.getArgument(1)},
                     b.term(Value(function.getArgument(2))),
                     b.getBlockIndex(whole.blocks.getConstant()),
                     b.getThreadIndex(whole.threads)};
  if (whole.mapped)
    common.tensorMap = {b, function.getArguments().back()};

  unsigned next = numHiddenArguments + numShared;
  auto receive = [&](Term onHost) {
    std::optional<int64_t> known = onHost.getConstant();
    return known ? b.index(*known)
                 : b.term(Value(function.getArgument(next++)))
                       .to(b.getIndexType());
  };
  SmallVector<Term> firstBlocks, offsets;
  for (const Part &part : parts) {
    firstBlocks.push_back(receive(part.firstBlock));
    offsets.push_back(receive(part.workspaceOffset));
  }

  // An emitter starts by loading scalars, so each stage needs its own.
  auto emitStage = [&](std::function<void()> Grid::*stage) {
    for (auto [index, part] : llvm::enumerate(parts)) {
      if (!(part.grid.*stage))
        continue;
      ThreadState state = common;
      state.workspace = common.workspace + offsets[index];
      Term isOwn = b.constant(b.getI1Type(), 1);
      if (index > 0) {
        isOwn = common.block >= firstBlocks[index];
        state.block = (common.block - firstBlocks[index]).max(0);
      }
      if (index + 1 < parts.size())
        isOwn = isOwn & (common.block < firstBlocks[index + 1]);
      if (part.grid.threads < whole.threads)
        isOwn = isOwn & (common.thread < part.grid.threads);
      b.ifElse(isOwn, [&] {
        GroupPlanner planner(b, tiles, group, values);
        (planner.plan(part.member, state)[part.number].*stage)();
      });
    }
  };
  emitStage(&Grid::start);
  if (b.chip.overlapsLaunches()) {
    if (!whole.start)
      b.admitNextLaunch();
    b.awaitEarlierLaunches();
  }
  if (llvm::any_of(group.members, [&](const KernelGroup::Member &member) {
        return guarded.contains(func::FuncOp(member.kernel).getSymNameAttr());
      })) {
    Term proceeds = mayProceed(common);
    b.ifElse(proceeds ^ 1, [&] { emitStage(&Grid::cancel); });
    cf::AssertOp::create(b, proceeds, "");
  }
  emitStage(&Grid::emit);
  LLVM::ReturnOp::create(b, ValueRange());
}

//===----------------------------------------------------------------------===//
// On the host
//===----------------------------------------------------------------------===//

void LaunchGenerator::handleChecks(Address frame, int64_t numEarlier) {
  callRuntime(frame, offsetof(Frame, placeChecks),
              b.constant(word, numEarlier));
}

Term LaunchGenerator::readFlag(Address frame, Address flag) {
  return b.term(callRuntime(frame, offsetof(Frame, readFlag), flag, word)) > 0;
}

/// Spare warps of a plain grid just end.
static bool canShareLaunch(const Grid &lhs, const Grid &rhs) {
  auto describe = [](const Grid &grid) {
    bool isPlain =
        !grid.start && !grid.blocksPerProcessor && grid.threads % warpSize == 0;
    return std::tuple(
        isPlain ? 0 : grid.threads, bool(grid.start), grid.blocksPerProcessor,
        grid.clusterSize, bool(grid.moreSharedBytes),
        grid.mapped ? Value(grid.mapped->data) : Value(),
        grid.mapped ? grid.mapped->box : std::array<int64_t, 3>());
  };
  return describe(lhs) == describe(rhs);
}

/// The launches of `group`, in order. Each has grids with the same number.
SmallVector<SmallVector<LaunchGenerator::Part, 1>, 0>
LaunchGenerator::planParts(const KernelGroup &group, ValueRange values) {
  GroupPlanner planner(b, tiles, group, values);
  SmallVector<Part, 0> parts;
  Term offset = b.index(0), needsRows = b.constant(b.getI1Type(), 1);
  for (size_t member : llvm::seq(group.members.size())) {
    Term workspace = b.index(0);
    for (auto [number, grid] : llvm::enumerate(planner.plan(member, {}))) {
      if (grid.blocks.getConstant() == 0)
        continue;
      if (grid.workspaceBytes)
        workspace =
            workspace.max((grid.blocks > 0).select(grid.workspaceBytes, 0));
      if (grid.computesRows)
        needsRows = needsRows & grid.blocks.equals(0);
      parts.push_back({member, number, grid, {}, offset});
    }
    offset = offset + workspace.divideCeil(qpf::format::bufferAlignment) *
                          qpf::format::bufferAlignment;
  }
  auto isPrologue = [&](const Part &part) {
    return group.hasPrologue && part.member == 0;
  };
  llvm::sort(parts, [&](const Part &lhs, const Part &rhs) {
    return std::tuple(!isPrologue(lhs), lhs.number, lhs.member) <
           std::tuple(!isPrologue(rhs), rhs.number, rhs.member);
  });

  SmallVector<SmallVector<Part, 1>, 0> launches;
  for (Part &part : parts) {
    if (isPrologue(part))
      part.grid.onlyIf(needsRows);
    if (part.grid.blocks.getConstant() == 0)
      continue;
    auto *shared = llvm::find_if(launches, [&](ArrayRef<Part> others) {
      return !isPrologue(others.front()) &&
             others.front().number == part.number &&
             canShareLaunch(others.front().grid, part.grid);
    });
    (shared == launches.end() ? launches.emplace_back() : *shared)
        .push_back(part);
  }
  return launches;
}

/// Also sets the first block of each part.
Grid LaunchGenerator::unite(MutableArrayRef<Part> parts) {
  Grid whole = parts.front().grid;
  whole.blocks = whole.workspaceBytes = b.index(0);
  for (Part &part : parts) {
    const Grid &grid = part.grid;
    part.firstBlock = std::exchange(whole.blocks, whole.blocks + grid.blocks);
    whole.threads = std::max(whole.threads, grid.threads);
    whole.sharedBytes = std::max(whole.sharedBytes, grid.sharedBytes);
    if (grid.moreSharedBytes)
      whole.moreSharedBytes = whole.moreSharedBytes.max(grid.moreSharedBytes);
    if (grid.workspaceBytes)
      whole.workspaceBytes =
          (grid.blocks > 0)
              .select(part.workspaceOffset + grid.workspaceBytes,
                      whole.workspaceBytes);
  }
  whole.waitsForLoads |=
      !whole.blocksPerProcessor &&
      whole.blocks.getConstant().value_or(INT64_MAX) <= b.chip.processors;
  return whole;
}

void LaunchGenerator::launch(Address frame, const std::string &name,
                             const Grid &grid, ValueRange arguments) {
  Term shared = b.index(grid.sharedBytes) +
                (grid.moreSharedBytes ? grid.moreSharedBytes : b.index(0));
  // In the order of DeviceLaunch, and of DeviceTensor.
  Value launch =
      storeWords({addressString(name), grid.blocks.to(word),
                  b.constant(word, grid.threads), shared.to(word),
                  grid.workspaceBytes.to(word), storeWords(arguments),
                  b.constant(word, arguments.size())});
  if (!grid.mapped) {
    callRuntime(frame, offsetof(Frame, launchOnDevice), launch);
    return;
  }
  SmallVector<Value> tensor = {grid.mapped->data};
  for (const Term &extent : grid.mapped->extents)
    tensor.push_back(extent.to(word));
  for (int64_t extent : grid.mapped->box)
    tensor.push_back(b.constant(word, extent));
  callRuntime(frame, offsetof(Frame, launchWithTensor),
              {launch, storeWords(tensor)});
}

Value LaunchGenerator::addressString(const std::string &text) {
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

LLVM::LLVMFuncOp LaunchGenerator::generateLauncher(const KernelGroup &group,
                                                   size_t number) {
  b.setLoc(group.members.back().kernel->getLoc());
  SmallVector<Type> types = getArgumentTypes(group, pointer);
  types.insert(types.begin(), pointer);
  LLVM::LLVMFuncOp launcher =
      startFunction("qpf.launch." + Twine(number), nothing, types);
  launcher.setNoInline(true);
  ValueRange values = launcher.getArguments().drop_front();
  for (auto [index, parts] : llvm::enumerate(planParts(group, values))) {
    Grid whole = unite(parts);
    SmallVector<Value> arguments(values);
    for (const Part &part : parts)
      for (Term extra : {part.firstBlock, part.workspaceOffset})
        if (!extra.getConstant())
          arguments.push_back(extra.to(word));
    if (whole.sharedBytes > b.chip.sharedBytes ||
        numHiddenArguments + arguments.size() > maxArguments) {
      emitError(b.getLoc())
          << "a kernel with " << arguments.size() << " arguments and "
          << whole.sharedBytes << " bytes of shared memory is too large for "
          << b.chip.getName();
      fits = false;
    }
    std::string name =
        (whole.name + "_" + Twine(number) + "_" + Twine(index)).str();
    explain(b.getLoc(), Choice::Generate,
            "{0} has blocks of {1} threads, with {2} bytes of shared memory",
            name, whole.threads, whole.sharedBytes);
    generateKernel(group, parts, whole, name);
    launch(Address(b, launcher.getArgument(0)), name, whole, arguments);
  }
  LLVM::ReturnOp::create(b, ValueRange());
  return launcher;
}
