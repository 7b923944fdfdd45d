//===- GridKinds.cpp - The phases of each kind of grid --------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "GridBuilder.h"

#include "quant-peft/Analysis/LinalgMatchers.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::quant_peft;
using Axis = GridSketch::Axis;

void GridBuilder::buildMap() {
  addPadding(getTensorType(result).getRank());
  identity = addAxes(result);
  sketch.canStage = true;
  startGrid();
  startTiles(Phase::Each);
  compute([&] {
    Value value = emit(result, identity);
    tiled::StoreOp::create(b, value, addOutput().buffer);
  });
}

/// Whether `op` only finds the extremes of its groups.
static bool findsExtremes(exec::MapGroupsOp op) {
  return op && op.getApply().empty() && op.getType().getElementType().isF32() &&
         llvm::hasSingleElement(op.getPrepare().front()) &&
         op.getInput().getType().getElementType().isF32();
}

void GridBuilder::buildExtremes(exec::MapGroupsOp op) {
  addPadding(op.getType().getRank());
  Indices from = identity = addAxes(op.getInput());
  for (int64_t axis : op.getAxes()) {
    identity[axis].number = static_cast<int64_t>(op.getGroupSize().value_or(0));
    if (!op.getGroupSize())
      identity[axis].axis.reset();
  }
  startGrid();
  startTiles(Phase::Each);
  compute([&] {
    Value value = emit(op.getInput(), from);
    GridSketch::Window window = addOutput();
    window.buffer.setZeroed(true);
    tiled::KeepExtremeOp::create(b, value, window.buffer, getEvery(window),
                                 op.getIsSigned());
  });
}

void GridBuilder::buildTake(exec::TakeOp op) {
  Index row = addAxis(getExtent(result, 0), Axis::Stepped);
  sketch.axes.front().longestBlock = 1;
  addPadding(1);
  identity = {row, addAxis(getExtent(result, 1))};
  startGrid();
  startTiles(Phase::Each);
  tiled::AllocOp rows = copyIn(op.getTable(), identity, op.getIds()).buffer;
  compute([&] { tiled::StoreOp::create(b, load(rows), addOutput().buffer); });
}

void GridBuilder::buildScatter(exec::ScatterOp op) {
  if (op.getType().getRank() != 1) {
    refuse(op, "scatters into more than a line", op.getType());
    return;
  }
  // A TPU reads the updates one by one, from its small scalar memory.
  constexpr int64_t updatesPerStep = 1024;
  Index update = addAxis(getExtent(op.getIndices(), 0), Axis::Listed);
  sketch.axes.front().longestBlock = updatesPerStep;
  addPadding(1);
  identity = addAxes(result);
  startGrid();
  startTiles(Phase::First);
  compute([&] {
    Value old = emit(op.getData(), identity);
    tiled::StoreOp::create(b, old, addOutput().buffer);
  });
  Value targets = copyIn(op.getIndices(), {update}).buffer,
        updates = copyIn(op.getUpdates(), {update}).buffer;
  b.setInsertionPointAfter(tiles);
  auto scatter = tiled::ScatterOp::create(b, updates, targets, output);
  Block &given = op.getCombiner().front();
  Block *body = b.createBlock(&scatter.getCombiner());
  IRMapping values;
  for (Value argument : given.getArguments())
    values.map(argument, body->addArgument(argument.getType(), b.getLoc()));
  tiled::YieldOp::create(b, emitBlock(given, values, {}));
}

//===----------------------------------------------------------------------===//
// Reductions
//===----------------------------------------------------------------------===//

/// How `tiled.reduce` would combine the values of `op`, if it can.
static std::optional<ScatterKind> findKind(linalg::LinalgOp op) {
  Operation *combiner = findCombiner(op);
  if (!combiner)
    return std::nullopt;
  Type element = combiner->getResult(0).getType();
  using Kind = std::optional<ScatterKind>;
  auto only = [](bool holds, ScatterKind kind) {
    return [=](Operation *) { return holds ? Kind(kind) : std::nullopt; };
  };
  bool isFlag = element.isInteger(1);
  Kind kind =
      TypeSwitch<Operation *, Kind>(combiner)
          .Case<arith::AddFOp, arith::AddIOp>(only(true, ScatterKind::Add))
          .Case<arith::MinimumFOp, arith::MinSIOp>(
              only(!isFlag, ScatterKind::Min))
          .Case<arith::MaximumFOp, arith::MaxSIOp>(
              only(!isFlag, ScatterKind::Max))
          .Case<arith::AndIOp, arith::MinUIOp>(only(isFlag, ScatterKind::Min))
          .Case<arith::OrIOp, arith::MaxUIOp>(only(isFlag, ScatterKind::Max))
          .Default(std::nullopt);
  return kind && tiled::ReduceOp::canCombine(*kind, element) ? kind
                                                             : std::nullopt;
}

/// A reduction that `tiled.reduce` cannot do takes one element at a time. Its
/// reduced axes come first, where a TPU can index them.
void GridBuilder::buildReduction(linalg::LinalgOp op) {
  std::optional<ScatterKind> kind = findKind(op);
  SmallVector<unsigned> summed;
  op.getReductionDims(summed);
  Indices loops(op.getNumLoops());
  if (!kind)
    for (unsigned loop : summed)
      loops[loop] = addAxis(getLoopExtent(op, loop), Axis::Stepped);
  addPadding(kind ? op.getNumLoops() : op.getNumParallelLoops());
  for (auto [loop, index] : llvm::enumerate(loops))
    if (!index.axis)
      index = addAxis(getLoopExtent(op, loop), llvm::is_contained(summed, loop)
                                                   ? Axis::Reduced
                                                   : Axis::Usual);
  auto locate = [&](OpResult tensor) {
    return apply(op, op.getIndexingMapMatchingResult(tensor), loops);
  };
  identity = locate(*llvm::find_if(
      op->getResults(), [](Value tensor) { return !tensor.use_empty(); }));
  startGrid();

  SmallVector<tiled::AllocOp> accumulators;
  startTiles(Phase::First);
  compute([&] {
    for (auto [tensor, init] : llvm::zip(op->getResults(), op.getDpsInits())) {
      tiled::AllocOp buffer = accumulators.emplace_back(
          addWindow(tensor, locate(tensor), /*slots=*/1).first.buffer);
      tiled::StoreOp::create(b, emit(init, locate(tensor)), buffer);
      reduced[tensor] = [this, buffer] { return load(buffer); };
    }
  });

  startTiles(Phase::Each);
  Block &body = *op.getBlock();
  IRMapping values;
  if (kind) {
    Operation *combiner = findCombiner(op);
    Value running = body.getArguments().back(),
          term = combiner->getOperand(combiner->getOperand(0) == running);
    tiled::AllocOp terms = addTemporary(
        term.getType(), llvm::to_vector(llvm::seq(sketch.grid.getRank())));
    compute([&] {
      // Neither is computed here.
      values.map(running, running);
      values.map(combiner->getResult(0), running);
      emitOperands(op, loops, values);
      emitBlock(body, values, loops);
      tiled::StoreOp::create(b, values.lookupOrDefault(term), terms);
    });
    tiled::ReduceOp::create(b, *kind, terms, accumulators.front());
  } else {
    compute([&] {
      for (auto [running, buffer] :
           llvm::zip(op.getRegionOutputArgs(), accumulators))
        values.map(Value(running), load(buffer));
      emitOperands(op, loops, values);
      emitBlock(body, values, loops);
      for (auto [next, buffer] :
           llvm::zip(body.back().getOperands(), accumulators))
        tiled::StoreOp::create(b, values.lookupOrDefault(next), buffer);
    });
  }

  startTiles(Phase::Last);
  compute([&] {
    Value value = emit(result, identity);
    tiled::StoreOp::create(b, value, addOutput().buffer);
  });
}

//===----------------------------------------------------------------------===//
// Dots
//===----------------------------------------------------------------------===//

tiled::AllocOp GridBuilder::multiply(linalg::LinalgOp op, const Indices &loops,
                                     std::array<int64_t, 3> axes) {
  auto [row, depth, column] = axes;
  auto locate = [&](linalg::LinalgOp user, unsigned number, const Indices &at) {
    return apply(user, user.getIndexingMapsArray()[number], at);
  };
  auto stage = [&](unsigned number, const Axes &along) {
    Value tensor = op->getOperand(number);
    tiled::AllocOp buffer = addTemporary(getElementTypeOrSelf(tensor), along);
    compute(
        [&] {
          tiled::StoreOp::create(b, emit(tensor, locate(op, number, loops)),
                                 buffer);
        },
        along);
    return buffer;
  };
  // The right factor keeps the layout of the array that it is decoded from.
  Value source = op->getOperand(1);
  Indices at = locate(op, 1, loops);
  for (linalg::LinalgOp map; (map = source.getDefiningOp<linalg::LinalgOp>()) &&
                             map.getNumDpsInputs();
       source = map->getOperand(0))
    at = locate(map, 0, locateLoops(map, cast<OpResult>(source), at));
  bool isTransposed =
      llvm::find(at, Index{depth, 1}) == std::prev(at.end(), !at.empty());

  Value lhs = stage(0, {row, depth}),
        rhs =
            stage(1, isTransposed ? Axes{column, depth} : Axes{depth, column});
  tiled::AllocOp product =
      addTemporary(getElementTypeOrSelf(op->getResult(0)), {row, column});
  tiled::DotOp::create(b, lhs, rhs, product, axes);
  return product;
}

Value GridBuilder::addProduct(linalg::LinalgOp op, const Indices &loops,
                              tiled::AllocOp product, Value running) {
  Block &body = *op.getBlock();
  Value sum = load(product);
  IRMapping values;
  values.map(Value(body.getArguments().back()), running);
  // The factors are no longer read.
  for (Value factor : body.getArguments().take_front(2))
    values.map(factor, sum);
  for (Operation &inner : body) {
    values.map(inner.getResult(0), sum);
    if (isa<arith::MulFOp>(inner))
      break;
  }
  emitOperands(op, loops, values);
  return emitBlock(body, values, loops);
}

/// The first of `ops` has the accumulator. Any other is one tile deep, and runs
/// in the last phase.
void GridBuilder::buildDots(ArrayRef<linalg::LinalgOp> ops) {
  linalg::LinalgOp main = ops.front();
  ArrayRef<int64_t> roles =
      main->getAttrOfType<DenseI64ArrayAttr>(tiled::dotAttrName);
  int64_t rank = getTensorType(result).getRank();
  auto depths = llvm::map_to_vector(ops, [&](linalg::LinalgOp op) {
    return addAxis(getLoopExtent(op, rank), Axis::Contracted);
  });
  addPadding(2);
  identity.resize(rank);
  for (int64_t axis : llvm::seq(rank))
    if (!llvm::is_contained(roles, axis))
      identity[axis] = addAxis(getExtent(result, axis), Axis::Stepped);
  Axes along;
  for (int64_t axis : roles) {
    Index index =
        addAxis(axis < 0 ? b.getIndexAttr(1) : getExtent(result, axis),
                along.empty() ? Axis::Rows : Axis::Usual);
    along.push_back(*index.axis);
    if (axis >= 0)
      identity[axis] = index;
  }
  auto getLoops = [&](Index depth) {
    Indices loops = identity;
    loops.push_back(depth);
    return loops;
  };
  auto multiplyTiles = [&](linalg::LinalgOp op, Index depth) {
    return multiply(op, getLoops(depth), {along[0], *depth.axis, along[1]});
  };
  auto emitStart = [&](linalg::LinalgOp op) {
    return emit(op.getDpsInits().front(), identity);
  };
  startGrid();

  tiled::AllocOp sums =
      addWindow(main->getResult(0), identity, /*slots=*/1).first.buffer;
  reduced[main->getResult(0)] = [&] { return load(sums); };
  startTiles(Phase::First);
  compute([&] { tiled::StoreOp::create(b, emitStart(main), sums); }, along);

  startTiles(Phase::Each);
  tiled::AllocOp product = multiplyTiles(main, depths.front());
  compute(
      [&] {
        tiled::StoreOp::create(
            b, addProduct(main, getLoops(depths.front()), product, load(sums)),
            sums);
      },
      along);

  startTiles(Phase::Last);
  for (auto [op, depth] : llvm::drop_begin(llvm::zip(ops, depths)))
    reduced[op->getResult(0)] = [&, op = op, loops = getLoops(depth),
                                 update = multiplyTiles(op, depth)] {
      return addProduct(op, loops, update, emitStart(op));
    };
  compute(
      [&] {
        Value value = emit(result, identity);
        tiled::StoreOp::create(b, value, addOutput().buffer);
      },
      along);
}

FailureOr<GridSketch> GridBuilder::run() {
  Block *kernel = result.getParentBlock();
  for (auto draw : kernel->getOps<exec::DrawOp>())
    sketch.draw = draw;
  auto reductions =
      llvm::filter_to_vector(kernel->getOps<linalg::LinalgOp>(), [](auto op) {
        return op.getNumReductionLoops() > 0;
      });
  // The deepest first, which as an unsigned number a dynamic one is.
  llvm::sort(reductions, [](linalg::LinalgOp lhs, linalg::LinalgOp rhs) {
    auto getRank = [](linalg::LinalgOp op) {
      return static_cast<uint64_t>(op.getStaticLoopRanges().back()) - 1;
    };
    return getRank(lhs) == getRank(rhs) ? lhs->isBeforeInBlock(rhs)
                                        : getRank(lhs) > getRank(rhs);
  });

  if (auto op = result.getDefiningOp<exec::MapGroupsOp>(); findsExtremes(op))
    buildExtremes(op);
  else if (auto op = result.getDefiningOp<exec::TakeOp>())
    buildTake(op);
  else if (auto op = result.getDefiningOp<exec::ScatterOp>())
    buildScatter(op);
  else if (reductions.empty())
    buildMap();
  else if (reductions.front()->hasAttr(tiled::dotAttrName))
    buildDots(reductions);
  else
    buildReduction(reductions.front());
  if (hasFailed)
    return failure();
  b.setInsertionPointToEnd(sketch.grid.getBody());
  tiled::CopyOutOp::create(b, output, outputMap);
  tiled::WaitOp::create(b, output);
  return sketch;
}

FailureOr<GridSketch> quant_peft::sketchGrid(func::FuncOp kernel) {
  return GridBuilder(kernel).run();
}
