//===- AssignBuffers.cpp - From calls to a plan ---------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Arena.h"
#include "Schedule.h"

#include "quant-peft/Analysis/Extents.h"
#include "quant-peft/Dialect/Exec/Exec.h"
#include "quant-peft/Transforms/Passes.h"
#include "quant-peft/Transforms/SliceCloner.h"

#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace mlir::quant_peft {
#define GEN_PASS_DEF_ASSIGNBUFFERSPASS
#include "quant-peft/Transforms/Passes.h.inc"
} // namespace mlir::quant_peft

using namespace mlir;
using namespace mlir::quant_peft;

namespace {
/// Turns the actions of a schedule into the body of an entry.
class BodyBuilder {
public:
  /// `cloner` inserts into that body, which has the `bindings`.
  BodyBuilder(SliceCloner &cloner, ArrayRef<BlockArgument> bindings,
              Location location)
      : cloner(cloner), bindings(bindings), b(location, cloner.getBuilder()) {}

  void build(ArrayRef<Action> actions);

private:
  void buildAction(const Action &action);
  void buildControl(const Action &action);
  Value getAddress(Buffer *buffer);
  Value getIndex(Value index) {
    Value counter = counters.lookup(index);
    return counter ? counter : cloner.clone(index);
  }

  SliceCloner &cloner;
  ArrayRef<BlockArgument> bindings;
  ImplicitLocOpBuilder b;
  DenseMap<Buffer *, Value> addresses;
  /// The induction variables of the function's loops, and those of the entry's.
  DenseMap<Value, Value> counters;
};

/// Plans one function. Sizes are first built as ops in that function, and then
/// cloned into the regions of the entry that need them.
class Planner {
public:
  Planner(func::FuncOp function, SymbolTable &symbols)
      : function(function),
        b(function.getLoc(), function.front().getTerminator()), extents(b),
        schedule(function, symbols, b) {}

  FailureOr<exec::EntryOp> plan();

private:
  Term placeInArena();
  exec::EntryOp createEntry(Term arenaSize);
  SliceCloner startRegion(Region &region);
  void buildBody(Region &region);

  func::FuncOp function;
  ScalarBuilder b;
  ExtentResolver extents;
  Schedule schedule;
  bool dependsOnData = false;
};
} // namespace

Value BodyBuilder::getAddress(Buffer *buffer) {
  buffer = buffer->getPlace();
  if (buffer->binding)
    return bindings[*buffer->binding];
  Type type = b.getType<exec::BufferType>();
  Value &address = addresses[buffer];
  if (!address && buffer->global)
    address = exec::ConstantOp::create(cloner.getBuilder(), b.getLoc(), type,
                                       buffer->global);
  else if (!address)
    address = exec::ArenaOp::create(cloner.getBuilder(), b.getLoc(), type,
                                    cloner.clone(buffer->offset));
  return address;
}

void BodyBuilder::buildControl(const Action &action) {
  Location location = action.op->getLoc();
  auto readFlag = [&]() -> Value {
    return exec::ReadFlagOp::create(b, location, b.getI1Type(),
                                    getAddress(action.inputs.front()));
  };
  auto counted = dyn_cast<scf::ForOp>(action.op);
  Operation *control = nullptr;
  if (counted) {
    Value begin = getIndex(counted.getLowerBound()),
          end = getIndex(counted.getUpperBound()),
          step = getIndex(counted.getStep());
    auto loop = scf::ForOp::create(b, location, begin, end, step);
    counters[counted.getInductionVar()] = loop.getInductionVar();
    control = loop;
  } else if (isa<scf::IfOp>(action.op)) {
    control = scf::IfOp::create(b, location, readFlag(),
                                /*withElseRegion=*/action.regions.size() > 1);
  } else {
    control = scf::WhileOp::create(b, location, TypeRange(), ValueRange(),
                                   nullptr, nullptr);
  }

  // Sizes and addresses are computed outside all loops and branches.
  OpBuilder::InsertionGuard inner(b), outer(cloner.getBuilder());
  if (isa<exec::EntryOp>(control->getParentOp()))
    cloner.getBuilder().setInsertionPoint(control);
  for (auto [region, actions] :
       llvm::zip(control->getRegions(), action.regions)) {
    region.front().clear();
    b.setInsertionPointToStart(&region.front());
    build(actions);
    if (isa<scf::WhileOp>(control) && region.getRegionNumber() == 0)
      scf::ConditionOp::create(b, location, readFlag(), ValueRange());
    else
      scf::YieldOp::create(b, location, ValueRange());
  }
}

void BodyBuilder::buildAction(const Action &action) {
  auto inputs = llvm::map_to_vector(
      action.inputs, [&](Buffer *input) { return getAddress(input); });
  Value output = getAddress(action.output);
  if (!action.op) {
    exec::CopyOp::create(b, inputs.front(), output,
                         cloner.clone(action.output->size));
    return;
  }
  auto launch = exec::LaunchOp::create(
      b, action.op->getLoc(), cast<func::CallOp>(action.op).getCalleeAttr(),
      inputs, output,
      llvm::map_to_vector(action.extents,
                          [&](Value extent) { return getIndex(extent); }),
      action.op->getAttrOfType<ArrayAttr>(exec::checksAttrName),
      action.op->getAttrOfType<UnitAttr>(exec::besideAttrName),
      action.op->getAttrOfType<UnitAttr>(exec::prologueAttrName));
  // A copy may have come between the two.
  if (!launch.getEarlier())
    launch.setBeside(false);
}

void BodyBuilder::build(ArrayRef<Action> actions) {
  for (const Action &action : actions)
    action.output ? buildAction(action) : buildControl(action);
}

Term Planner::placeInArena() {
  auto temporaries =
      llvm::make_filter_range(schedule.buffers, [](const Buffer &buffer) {
        return buffer.isInArena();
      });
  SmallVector<ArenaRequest> requests;
  for (const Buffer &buffer : temporaries)
    requests.push_back({buffer.size, buffer.first, buffer.last});
  ArenaLayout layout = layOutArena(b, requests);
  for (auto [buffer, offset] : llvm::zip(temporaries, layout.offsets))
    buffer.offset = offset;
  return layout.size;
}

SliceCloner Planner::startRegion(Region &region) {
  Block *block = &region.emplaceBlock();
  for ([[maybe_unused]] int64_t extent :
       llvm::seq(exec::countExtents(function.getArgumentTypes())))
    block->addArgument(b.getIndexType(), b.getLoc());
  return SliceCloner(
      block, b.getContext(), [this, block](Value value) -> Value {
        if (isa<RankedTensorType>(value.getType())) {
          dependsOnData = true;
          return value;
        }
        auto dim = value.getDefiningOp<tensor::DimOp>();
        if (!dim)
          return {};
        auto argument = cast<BlockArgument>(dim.getSource());
        return block->getArgument(
            exec::countExtents(function.getArgumentTypes().take_front(
                argument.getArgNumber())) +
            getTensorType(argument).getDynamicDimIndex(
                dim.getConstantIndex().value_or(0)));
      });
}

void Planner::buildBody(Region &region) {
  SliceCloner cloner = startRegion(region);
  size_t numBindings = function.getNumArguments() + function.getNumResults();
  for ([[maybe_unused]] size_t binding : llvm::seq(numBindings))
    region.addArgument(b.getType<exec::BufferType>(), b.getLoc());
  BodyBuilder(cloner, region.getArguments().take_back(numBindings), b.getLoc())
      .build(schedule.actions);
  exec::YieldOp::create(cloner.getBuilder(), b.getLoc(), ValueRange());
}

exec::EntryOp Planner::createEntry(Term arenaSize) {
  SmallVector<Value> sizes = {arenaSize};
  for (Value result : function.front().getTerminator()->getOperands())
    llvm::append_range(sizes, extents.getDynamicExtents(result));

  OpBuilder builder(function);
  SmallVector<DictionaryAttr> inputAttrs, resultAttrs;
  function.getAllArgAttrs(inputAttrs);
  function.getAllResultAttrs(resultAttrs);
  auto toArray = [&](ArrayRef<DictionaryAttr> list) {
    return builder.getArrayAttr(llvm::to_vector_of<Attribute>(list));
  };
  auto entry = exec::EntryOp::create(builder, b.getLoc(), function.getName(),
                                     function.getFunctionType(),
                                     toArray(inputAttrs), toArray(resultAttrs));
  SliceCloner cloner = startRegion(entry.getSizes());
  // Only the first check that fails is reported.
  DenseSet<Value> conditions;
  for (auto check : function.getOps<cf::AssertOp>())
    if (conditions.insert(check.getArg()).second)
      cloner.cloneOp(check);
  for (Value &size : sizes)
    size = cloner.clone(size);
  exec::YieldOp::create(cloner.getBuilder(), b.getLoc(), sizes);
  buildBody(entry.getBody());
  return entry;
}

FailureOr<exec::EntryOp> Planner::plan() {
  if (failed(schedule.build()))
    return failure();

  exec::EntryOp entry = createEntry(placeInArena());
  if (!dependsOnData)
    return entry;
  entry.erase();
  return emitError(function.getLoc())
         << "'" << function.getName()
         << "' has a shape that depends on data, which is not supported";
}

namespace {
struct AssignBuffers : quant_peft::impl::AssignBuffersPassBase<AssignBuffers> {
  void runOnOperation() override {
    SymbolTable symbols(getOperation());
    for (func::FuncOp function :
         llvm::to_vector(getOperation().getOps<func::FuncOp>())) {
      if (!function.isPublic())
        continue;
      if (failed(Planner(function, symbols).plan()))
        return signalPassFailure();
      symbols.erase(function);
    }
  }
};
} // namespace
