//===- AssignBuffers.cpp - From calls to a plan ---------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Arena.h"
#include "SliceCloner.h"

#include "quant-peft/Analysis/Extents.h"
#include "quant-peft/Analysis/KernelAccess.h"
#include "quant-peft/Dialect/Exec/Exec.h"
#include "quant-peft/Transforms/Passes.h"

#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

#include <deque>

namespace mlir::quant_peft {
#define GEN_PASS_DEF_ASSIGNBUFFERSPASS
#include "quant-peft/Transforms/Passes.h.inc"
} // namespace mlir::quant_peft

using namespace mlir;
using namespace mlir::quant_peft;

namespace {
struct Buffer {
  Term size;
  /// The steps during which it holds something that is needed.
  int64_t first = 0, last = 0;
  bool isWritable = true;
  /// Where it lives: in the caller's input or result, in a global, or else at
  /// an offset into the arena.
  std::optional<unsigned> binding = {};
  FlatSymbolRefAttr global = {};
  Term offset = {};

  bool isInArena() const { return !binding && !global; }
};

/// A launch, or else a copy of the one input.
struct Action {
  Location location;
  FlatSymbolRefAttr kernel;
  SmallVector<Buffer *> inputs;
  Buffer *output;
  SmallVector<Value> extents = {};
  ArrayAttr checks = {};
};

/// Plans one function. Sizes are first built as ops in that function, and then
/// cloned into the regions of the entry that need them.
class Planner {
public:
  Planner(func::FuncOp function, SymbolTable &symbols)
      : function(function), symbols(symbols),
        b(function.getLoc(), function.front().getTerminator()), extents(b) {}

  FailureOr<exec::EntryOp> plan();
  size_t countCopies() const {
    return llvm::count_if(actions,
                          [](const Action &action) { return !action.kernel; });
  }

private:
  void findLastUses();
  LogicalResult bindArguments();
  Buffer *chooseOutput(func::CallOp call, ArrayRef<Buffer *> inputs,
                       int64_t step);
  void planCall(func::CallOp call, int64_t step);
  void planResults(int64_t step);
  Term placeInArena();
  exec::EntryOp createEntry(Term arenaSize);
  SliceCloner startRegion(Region &region);
  void buildBody(Region &region);

  Buffer *createBuffer(Value tensor, int64_t first);
  Buffer *getBuffer(Value tensor) const {
    return bufferOf.lookup(getViewedTensor(tensor));
  }
  void copy(Buffer *source, Buffer *target) {
    actions.push_back({b.getLoc(), {}, {source}, target});
  }

  func::FuncOp function;
  SymbolTable &symbols;
  ScalarBuilder b;
  ExtentResolver extents;
  std::deque<Buffer> buffers;
  DenseMap<Value, Buffer *> bufferOf;
  DenseMap<Value, int64_t> lastUse;
  /// The donated argument's buffer for each result that has one, and for the
  /// tensor that is returned there.
  DenseMap<unsigned, Buffer *> donors;
  DenseMap<Value, Buffer *> finalPlaces;
  std::vector<Action> actions;
  bool dependsOnData = false;
};
} // namespace

Buffer *Planner::createBuffer(Value tensor, int64_t first) {
  Term size =
      b.index(exec::getElementBytes(getTensorType(tensor).getElementType()));
  for (const Term &extent : extents.getExtents(tensor))
    size = size * extent;
  return &buffers.emplace_back(
      Buffer{size, first, std::max(first, lastUse.lookup(tensor))});
}

void Planner::findLastUses() {
  int64_t step = 0;
  for (Operation &op : function.front()) {
    if (!isa<func::CallOp, func::ReturnOp>(op))
      continue;
    ++step;
    for (Value operand : op.getOperands())
      lastUse[getViewedTensor(operand)] = step;
  }
}

LogicalResult Planner::bindArguments() {
  ValueRange results = function.front().getTerminator()->getOperands();
  for (auto [index, argument] : llvm::enumerate(function.getArguments())) {
    Buffer *buffer = bufferOf[argument] = createBuffer(argument, 0);
    Attribute donation = function.getArgAttr(index, donatedAttrName);
    buffer->binding = index;
    buffer->isWritable = donation != nullptr;
    if (!donation)
      continue;
    auto number = dyn_cast<IntegerAttr>(donation);
    if (!number)
      return emitError(argument.getLoc())
             << "argument " << index << " is donated to " << donation
             << ", which is no result number";
    uint64_t result = number.getValue().getLimitedValue();
    if (result >= results.size() ||
        results[result].getType() != argument.getType() ||
        !donors.try_emplace(result, buffer).second)
      return emitError(argument.getLoc())
             << "argument " << index << " is donated to result " << result
             << ", which must exist, have its type and have no other donor";
    finalPlaces[getViewedTensor(results[result])] = buffer;
    for (auto [before, after] :
         llvm::zip(extents.getDynamicExtents(argument),
                   extents.getDynamicExtents(results[result])))
      cf::AssertOp::create(b, b.term(before).equals(after),
                           "a donated input needs the shape of its result");
  }
  return success();
}

Buffer *Planner::chooseOutput(func::CallOp call, ArrayRef<Buffer *> inputs,
                              int64_t step) {
  auto kernel = symbols.lookup<func::FuncOp>(call.getCallee());
  Value computed = kernel.front().getTerminator()->getOperand(0),
        result = call.getResult(0);
  auto getOperand = [&](Value argument) {
    return call.getOperand(cast<BlockArgument>(argument).getArgNumber());
  };
  auto isFree = [&](Value operand) {
    return getBuffer(operand)->isWritable &&
           lastUse.lookup(getViewedTensor(operand)) == step &&
           llvm::count(inputs, getBuffer(operand)) == 1;
  };

  if (OpOperand *updated = getUpdatedOperand(computed)) {
    Value old = getOperand(updated->get());
    if (isFree(old))
      return getBuffer(old);
    Buffer *output = createBuffer(result, step);
    copy(getBuffer(old), output);
    return output;
  }

  // Overwriting an input pays if it saves a copy: that into a donated buffer,
  // or that of what a scatter leaves unchanged.
  auto scatter = computed.getDefiningOp<exec::ScatterOp>();
  for (auto [argument, operand] :
       llvm::zip(kernel.getArguments(), call.getOperands())) {
    if (operand.getType().isIndex())
      continue;
    bool savesCopy =
        finalPlaces.lookup(result) == getBuffer(operand) ||
        (scatter && getViewedTensor(scatter.getData()) == argument);
    if (savesCopy && isFree(operand) && canOverwrite(argument)) {
      kernel.setArgAttr(argument.getArgNumber(), exec::inPlaceAttrName,
                        b.getUnitAttr());
      return getBuffer(operand);
    }
  }
  return createBuffer(result, step);
}

void Planner::planCall(func::CallOp call, int64_t step) {
  Action launch{call.getLoc(), call.getCalleeAttr(), {}, nullptr};
  for (Value operand : call.getOperands()) {
    if (operand.getType().isIndex()) {
      launch.extents.push_back(operand);
      continue;
    }
    launch.inputs.push_back(getBuffer(operand));
    llvm::append_range(launch.extents, extents.getDynamicExtents(operand));
  }

  Value result = call.getResult(0);
  launch.checks = call->getAttrOfType<ArrayAttr>(exec::checksAttrName);
  launch.output = bufferOf[result] = chooseOutput(call, launch.inputs, step);
  launch.output->last =
      std::max({launch.output->last, step, lastUse.lookup(result)});
  actions.push_back(std::move(launch));
}

void Planner::planResults(int64_t step) {
  SmallVector<std::pair<Buffer *, Buffer *>> ontoDonors;
  for (auto [index, result] :
       llvm::enumerate(function.front().getTerminator()->getOperands())) {
    Buffer *source = getBuffer(result), *donor = donors.lookup(index);
    unsigned binding = function.getNumArguments() + index;
    if (source == donor)
      continue;
    if (source->isInArena() && (!donor || donor->last < source->first)) {
      source->binding = binding;
      continue;
    }
    if (!donor) {
      Buffer *target = createBuffer(result, step);
      target->binding = binding;
      copy(source, target);
      continue;
    }
    // The source may be another donor, which is about to be overwritten.
    if (source->isWritable && !source->isInArena()) {
      Buffer *staged = createBuffer(result, step);
      copy(std::exchange(source, staged), staged);
    }
    ontoDonors.emplace_back(source, donor);
  }
  for (auto [source, donor] : ontoDonors)
    copy(source, donor);
}

Term Planner::placeInArena() {
  auto temporaries = llvm::make_filter_range(
      buffers, [](const Buffer &buffer) { return buffer.isInArena(); });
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
  OpBuilder &builder = cloner.getBuilder();
  Type bufferType = exec::BufferType::get(b.getContext());
  SmallVector<Value> bindings;
  while (bindings.size() <
         function.getNumArguments() + function.getNumResults())
    bindings.push_back(region.addArgument(bufferType, b.getLoc()));

  DenseMap<Buffer *, Value> addresses;
  auto getAddress = [&](Buffer *buffer) {
    Value &address = addresses[buffer];
    if (buffer->binding)
      address = bindings[*buffer->binding];
    else if (!address && buffer->global)
      address = exec::ConstantOp::create(builder, b.getLoc(), bufferType,
                                         buffer->global);
    else if (!address)
      address = exec::ArenaOp::create(builder, b.getLoc(), bufferType,
                                      cloner.clone(buffer->offset));
    return address;
  };
  for (const Action &action : actions) {
    SmallVector<Value> inputs = llvm::map_to_vector(action.inputs, getAddress);
    Value output = getAddress(action.output);
    if (action.kernel)
      exec::LaunchOp::create(builder, action.location, action.kernel, inputs,
                             output,
                             llvm::map_to_vector(action.extents,
                                                 [&](Value extent) {
                                                   return cloner.clone(extent);
                                                 }),
                             action.checks);
    else
      exec::CopyOp::create(builder, action.location, inputs.front(), output,
                           cloner.clone(action.output->size));
  }
  exec::YieldOp::create(builder, b.getLoc(), ValueRange());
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
  for (auto check : function.getOps<cf::AssertOp>())
    cloner.cloneOp(check);
  for (Value &size : sizes)
    size = cloner.clone(size);
  exec::YieldOp::create(cloner.getBuilder(), b.getLoc(), sizes);
  buildBody(entry.getBody());
  return entry;
}

FailureOr<exec::EntryOp> Planner::plan() {
  for (Operation &op : function.front())
    if (llvm::any_of(op.getResultTypes(), llvm::IsaPred<TensorType>) &&
        !isa<func::CallOp, exec::ConstantOp>(op) && !isBufferView(&op))
      return emitError(op.getLoc())
             << "'" << op.getName()
             << "' is in no kernel; run quant-peft-form-kernels first";
  findLastUses();
  if (failed(bindArguments()))
    return failure();
  for (auto constant : function.getOps<exec::ConstantOp>()) {
    Buffer *buffer = bufferOf[constant] = createBuffer(constant, 0);
    buffer->global = constant.getGlobalAttr();
    buffer->isWritable = false;
  }
  int64_t step = 0;
  for (auto call : function.getOps<func::CallOp>())
    planCall(call, ++step);
  planResults(++step);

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
      Planner planner(function, symbols);
      if (failed(planner.plan()))
        return signalPassFailure();
      numCopies += planner.countCopies();
      symbols.erase(function);
    }
  }
};
} // namespace
