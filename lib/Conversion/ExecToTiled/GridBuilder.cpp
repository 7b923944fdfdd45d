//===- GridBuilder.cpp - The ops of a kernel's grid -----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// Follows the result back to the kernel's arguments, as the other targets do.
// But an index stays a description, so that the part of an argument that a
// block needs is known, and can be copied.
//
//===----------------------------------------------------------------------===//

#include "GridBuilder.h"
#include "quant-peft/Conversion/QuantPeftToLinalg/Generators.h"

#include "quant-peft/Analysis/Extents.h"

#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace mlir::quant_peft;

using Index = GridBuilder::Index;
using Indices = GridBuilder::Indices;

Value GridBuilder::refuse(Operation *op, const Twine &what, Type type) {
  if (!std::exchange(hasFailed, true))
    emitError(op->getLoc())
        << "the tiled target lacks " << what << "; use --target cpu or cuda";
  return b.constant(getElementTypeOrSelf(type), 0);
}

//===----------------------------------------------------------------------===//
// Structure
//===----------------------------------------------------------------------===//

Block *GridBuilder::addBody(Operation *op) {
  size_t rank = sketch.grid.getStaticExtents().size();
  return b.createBlock(&op->getRegion(0), {},
                       SmallVector<Type>(rank, b.getIndexType()),
                       SmallVector<Location>(rank, b.getLoc()));
}

Index GridBuilder::addAxis(OpFoldResult extent, GridSketch::Axis::Kind kind) {
  extents.push_back(extent);
  sketch.axes.push_back({kind});
  return {std::ssize(extents) - 1, 1};
}

Indices GridBuilder::addAxes(Value tensor) {
  Indices indices;
  for (int64_t axis : llvm::seq(getTensorType(tensor).getRank()))
    indices.push_back(addAxis(getExtent(tensor, axis)));
  return indices;
}

void GridBuilder::addPadding(int64_t count) {
  for (; count < 2; ++count)
    addAxis(b.getIndexAttr(1));
  sketch.padding = std::ssize(extents);
}

OpFoldResult GridBuilder::getExtent(Value tensor, int64_t axis) {
  return b.toExtent(ExtentResolver(b).getExtent(tensor, axis),
                    !getTensorType(tensor).isDynamicDim(axis));
}

OpFoldResult GridBuilder::getLoopExtent(linalg::LinalgOp op, unsigned loop) {
  SmallVector<std::pair<Value, unsigned>> places;
  for (OpOperand &operand : op->getOpOperands())
    if (std::optional<unsigned> axis =
            op.getMatchingIndexingMap(&operand).getResultPosition(
                b.getAffineDimExpr(loop)))
      places.emplace_back(operand.get(), *axis);
  auto [tensor, axis] = *llvm::min_element(places, [](auto lhs, auto rhs) {
    return getTensorType(lhs.first).isDynamicDim(lhs.second) <
           getTensorType(rhs.first).isDynamicDim(rhs.second);
  });
  return getExtent(tensor, axis);
}

void GridBuilder::startGrid() {
  auto [fixed, varying] = decomposeMixedValues(extents);
  SmallVector<int64_t> ones(extents.size(), 1);
  sketch.grid = tiled::GridOp::create(
      b, result.getType(), ExtentResolver(b).getDynamicExtents(result), varying,
      fixed, ones, ones, /*memory=*/1, /*alignment=*/1, /*scratch=*/nullptr);
  b.createBlock(&sketch.grid.getRegion());
}

void GridBuilder::startTiles(Phase phase) {
  b.setInsertionPointToEnd(sketch.grid.getBody());
  tiles = tiled::TilesOp::create(b, sketch.grid.getBlock(),
                                 phase == Phase::First, phase == Phase::Last);
  addBody(tiles);
}

void GridBuilder::compute(function_ref<void()> body, const Axes &along) {
  OpBuilder::InsertionGuard guard(b);
  if (current)
    b.setInsertionPoint(current);
  llvm::SaveAndRestore outer(
      current, tiled::ComputeOp::create(
                   b, along.empty() ? nullptr : b.getDenseI64ArrayAttr(along)));
  llvm::SaveAndRestore known(emitted, {});
  addBody(current);
  body();
}

tiled::AllocOp GridBuilder::allocate(Type element, int64_t slots) {
  OpBuilder::InsertionGuard guard(b);
  Block *step = sketch.grid.getBody();
  b.setInsertionPoint(step,
                      llvm::find_if_not(*step, llvm::IsaPred<tiled::AllocOp>));
  return tiled::AllocOp::create(
      b,
      tiled::BufferType::get(
          b.getContext(),
          RankedTensorType::get(sketch.grid.getBlock(), element)),
      slots, /*offset=*/0);
}

std::pair<GridSketch::Window, AffineMap>
GridBuilder::addWindow(Value array, const Indices &at, int64_t slots) {
  GridSketch::Window window{allocate(getElementTypeOrSelf(array), slots),
                            SmallVector<int64_t>(sketch.grid.getRank(), 0)};
  SmallVector<AffineExpr> block;
  for (auto [axis, number] : at) {
    block.push_back(axis ? b.getAffineDimExpr(*axis)
                         : b.getAffineConstantExpr(number));
    if (axis && std::exchange(window.groups[*axis], number))
      refuse(result.getDefiningOp(), "reads along a diagonal", array.getType());
  }
  sketch.windows.push_back(window);
  return {window,
          AffineMap::get(window.groups.size(), 0, block, b.getContext())};
}

tiled::AllocOp GridBuilder::addTemporary(Type element, const Axes &axes) {
  sketch.temporaries.push_back({allocate(element, /*slots=*/1), axes});
  return sketch.temporaries.back().buffer;
}

GridSketch::Window GridBuilder::copyIn(Value array, const Indices &at,
                                       Value ids) {
  OpBuilder::InsertionGuard guard(b);
  auto [window, map] = addWindow(array, at);
  // All copies start before the first wait.
  Block *step = sketch.grid.getBody();
  b.setInsertionPoint(
      step, llvm::find_if(*step, llvm::IsaPred<tiled::WaitOp, tiled::TilesOp>));
  tiled::CopyInOp::create(b, array, map, window.buffer, ids);
  b.setInsertionPoint(*step->getOps<tiled::TilesOp>().begin());
  tiled::WaitOp::create(b, window.buffer);
  return window;
}

GridSketch::Window GridBuilder::addOutput() {
  GridSketch::Window window;
  std::tie(window, outputMap) = addWindow(result, identity);
  output = window.buffer;
  return window;
}

Value GridBuilder::load(tiled::AllocOp buffer) {
  return tiled::LoadOp::create(b, buffer.getType().getElementType(), buffer,
                               /*every=*/nullptr);
}

DenseI64ArrayAttr GridBuilder::getEvery(const GridSketch::Window &window) {
  if (*llvm::max_element(window.groups) <= 1)
    return {};
  return b.getDenseI64ArrayAttr(
      llvm::map_to_vector(window.groups, [](int64_t group) {
        return std::max<int64_t>(group, 1);
      }));
}

//===----------------------------------------------------------------------===//
// Elements
//===----------------------------------------------------------------------===//

Term GridBuilder::materialize(Index index) {
  if (!index.axis)
    return b.index(index.number);
  return b.term(Value(current.getBody()->getArgument(*index.axis))) /
         index.number;
}

Indices GridBuilder::apply(Operation *op, AffineMap map, const Indices &loops) {
  Indices at;
  for (AffineExpr index : map.getResults()) {
    int64_t divisor = 1;
    if (index.getKind() == AffineExprKind::FloorDiv) {
      auto quotient = cast<AffineBinaryOpExpr>(index);
      divisor = cast<AffineConstantExpr>(quotient.getRHS()).getValue();
      index = quotient.getLHS();
    }
    auto loop = dyn_cast<AffineDimExpr>(index);
    auto constant = dyn_cast<AffineConstantExpr>(index);
    if ((!loop && !constant) || divisor < 1) {
      refuse(op, "indices other than a loop, its quotient or a constant",
             b.getIndexType());
      divisor = 1;
    }
    Index whole = loop
                      ? loops[loop.getPosition()]
                      : Index{std::nullopt, constant ? constant.getValue() : 0};
    at.push_back({whole.axis, whole.axis ? whole.number * divisor
                                         : whole.number / divisor});
  }
  return at;
}

Value GridBuilder::emitLoad(Value array, const Indices &at) {
  if (llvm::none_of(at, [](Index index) { return index.axis; }))
    return b.extract(array, llvm::map_to_vector(at, [&](Index index) -> Value {
                       return materialize(index);
                     }));
  GridSketch::Window &window =
      windows[{{array.getAsOpaquePointer(), at}, current.getAxes()}];
  if (!window.buffer)
    window = copyIn(array, at);
  return tiled::LoadOp::create(b, getElementTypeOrSelf(array), window.buffer,
                               getEvery(window));
}

/// A tile takes both sides of a branch.
Value GridBuilder::emitBlock(Block &block, IRMapping &values,
                             const Indices &loops, unsigned number) {
  for (Operation &op : block.without_terminator()) {
    if (op.getNumResults() && values.contains(op.getResult(0)))
      continue;
    auto read = dyn_cast<tensor::ExtractOp>(op);
    if (auto index = dyn_cast<linalg::IndexOp>(op)) {
      values.map(index.getResult(), Value(materialize(loops[index.getDim()])));
    } else if (auto branch = dyn_cast<scf::IfOp>(op)) {
      Value taken = emitBlock(*branch.thenBlock(), values, loops);
      Value other = emitBlock(*branch.elseBlock(), values, loops);
      values.map(branch.getResult(0),
                 Value(b.term(values.lookupOrDefault(branch.getCondition()))
                           .select(taken, other)));
    } else if (op.getNumRegions()) {
      return refuse(&op, "loops",
                    block.getTerminator()->getOperand(number).getType());
    } else if (read && !loops.empty()) {
      return refuse(&op, "gathers that depend on a running value",
                    block.getTerminator()->getOperand(number).getType());
    } else if (Operation *clone = b.clone(op, values); isa<cf::AssertOp>(op)) {
      sketch.checks[clone] = &op;
    }
  }
  return values.lookupOrDefault(block.getTerminator()->getOperand(number));
}

Indices GridBuilder::locateLoops(linalg::LinalgOp op, OpResult tensor,
                                 const Indices &at) {
  Indices loops(op.getNumLoops());
  for (auto [written, index] :
       llvm::zip(op.getIndexingMapMatchingResult(tensor).getResults(), at))
    if (auto loop = dyn_cast<AffineDimExpr>(written))
      loops[loop.getPosition()] = index;
  return loops;
}

void GridBuilder::emitOperands(linalg::LinalgOp op, const Indices &loops,
                               IRMapping &values) {
  for (auto [operand, argument] :
       llvm::zip(op->getOpOperands(), op.getBlock()->getArguments())) {
    if (!isa<RankedTensorType>(operand.get().getType()))
      values.map(Value(argument), operand.get());
    else if (!argument.use_empty() && !values.contains(argument))
      values.map(Value(argument),
                 emit(operand.get(),
                      apply(op, op.getMatchingIndexingMap(&operand), loops)));
  }
}

Value GridBuilder::emitStructured(linalg::LinalgOp op, OpResult tensor,
                                  const Indices &at) {
  if (op.getNumReductionLoops())
    return refuse(op, "a reduction inside another op's kernel",
                  tensor.getType());
  Indices loops = locateLoops(op, tensor, at);
  IRMapping values;
  emitOperands(op, loops, values);
  return emitBlock(*op.getBlock(), values, loops, tensor.getResultNumber());
}

Value GridBuilder::emitStaged(linalg::LinalgOp op, OpResult tensor,
                              const Indices &at) {
  sketch.scratch = allocate(getElementTypeOrSelf(tensor), /*slots=*/1);
  compute([&] {
    tiled::StoreOp::create(b, emitStructured(op, tensor, at), sketch.scratch);
  });
  return load(sketch.scratch);
}

/// Fusion reads a draw only at the grid's own coordinates.
Value GridBuilder::emitDraw(exec::DrawOp op) {
  sketch.scratch = allocate(op.getType().getElementType(), /*slots=*/1);
  Value words = load(sketch.scratch);
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPoint(current);

  IRMapping values;
  SmallVector<Value> strides(sketch.grid.getRank(), b.index(0));
  Term position = op.getFirst() ? b.term(Value(op.getFirst())) : b.index(0),
       stride = b.index(1);
  for (int64_t axis : llvm::reverse(llvm::seq(op.getType().getRank()))) {
    int64_t own = sketch.padding + axis, unit = op.getUnit()[axis];
    Term corner = b.term(Value(tiles.getBody()->getArgument(own)));
    values.map(Value(op.getKey().getArgument(axis)),
               Value(unit ? corner / unit : b.index(0)));
    if (unit)
      continue;
    strides[own] = stride;
    position = position + corner * stride;
    stride = stride * b.term(sketch.grid.getMixedExtents()[own]);
  }
  RandomGenerator generator(b, KeyType::get(b.getContext(), op.getGenerator()));
  Words key =
      generator.getWords(b.term(emitBlock(op.getKey().front(), values, {})));
  tiled::PrngSeedOp::create(b, op.getGenerator(),
                            llvm::to_vector_of<Value>(key));
  SmallVector<Value> place;
  if (op.getFirst() || llvm::is_contained(op.getUnit(), 0)) {
    place.push_back(position);
    place.append(strides);
  }
  tiled::PrngRandomBitsOp::create(b, sketch.scratch, place);
  return words;
}

Value GridBuilder::emit(Value tensor, const Indices &at) {
  Element element = {tensor.getAsOpaquePointer(), at};
  if (auto known = emitted.find(element); known != emitted.end())
    return known->second;
  Operation *op = tensor.getDefiningOp();
  Value value;
  if (isa<BlockArgument>(exec::getViewedTensor(tensor))) {
    value = emitLoad(tensor, at);
  } else if (reduced.contains(tensor)) {
    value = reduced.lookup(tensor)();
  } else if (auto structured = dyn_cast<linalg::LinalgOp>(op)) {
    bool isStaged = op->hasAttr(tiled::stagedAttrName) && sketch.canStage &&
                    !sketch.draw && !sketch.scratch && at == identity;
    value = isStaged ? emitStaged(structured, cast<OpResult>(tensor), at)
                     : emitStructured(structured, cast<OpResult>(tensor), at);
  } else if (op == sketch.draw && at == identity) {
    value = emitDraw(sketch.draw);
  } else if (auto constant = dyn_cast<arith::ConstantOp>(op)) {
    value = arith::ConstantOp::create(
        b, cast<SplatElementsAttr>(constant.getValue())
               .getSplatValue<TypedAttr>());
  } else if (isa<tensor::EmptyOp>(op)) {
    value = b.constant(getElementTypeOrSelf(tensor), 0);
  } else {
    value = refuse(op, "'" + op->getName().getStringRef() + "' in a kernel",
                   tensor.getType());
  }
  return emitted[element] = value;
}
