//===- ElementEmitter.cpp - Memory, views and slices ----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Codegen/Emitters/ElementEmitter.h"
#include "quant-peft/Analysis/KernelAccess.h"
#include "quant-peft/Analysis/LinalgMatchers.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "llvm/ADT/TypeSwitch.h"

#include <numeric>

using namespace mlir;
using namespace mlir::quant_peft;

static Type getElementType(Value tensor) {
  return getTensorType(tensor).getElementType();
}

KernelArguments::KernelArguments(KernelBuilder &b, ValueRange values) {
  for (Value value : values) {
    if (isa<LLVM::LLVMPointerType>(value.getType()))
      inputs.emplace_back(b, value);
    else
      extents.push_back(b.term(value).to(b.getIndexType()));
  }
  output = inputs.pop_back_val();
}

ElementEmitter::ElementEmitter(KernelBuilder &builder, func::FuncOp kernel,
                               const KernelArguments &arguments)
    : ExtentResolver(builder), indices(builder), b(builder),
      result(kernel.front().getTerminator()->getOperand(0)),
      output(arguments.output), checks(exec::findChecks(kernel)),
      flatTensors(findFlatTensors(kernel.front())) {
  const Address *input = arguments.inputs.begin();
  const Term *extent = arguments.extents.begin();
  for (Value argument : kernel.getArguments()) {
    auto type = dyn_cast<RankedTensorType>(argument.getType());
    if (!type) {
      outer.values[argument] = *extent++;
      continue;
    }
    addresses[argument] = *input++;
    isInPlace |= kernel.getArgAttr(cast<BlockArgument>(argument).getArgNumber(),
                                   exec::inPlaceAttrName) != nullptr;
    for (int64_t size : type.getShape())
      argumentExtents[argument].push_back(
          ShapedType::isDynamic(size) ? *extent++ : b.index(size));
  }
  for (Operation &op : kernel.front().without_terminator())
    if (!isa<RankedTensorType>(op.getResult(0).getType()))
      emitScalarOp(&op, outer);
    else if (op.hasAttr(exec::perRowAttrName))
      rowValues.push_back(cast<linalg::LinalgOp>(op));
}

void ElementEmitter::bindRowValues(Term row, Reducer reduce) {
  for (linalg::LinalgOp op : rowValues) {
    Value tensor = op->getResult(0);
    Position position = locateItem(indices, row, getExtents(tensor));
    bound.erase(tensor);
    bind(tensor, withLanes(1, [&] {
           return reduce && op.getNumReductionLoops() ? reduce(op, position)
                                                      : emit(tensor, position);
         }));
  }
}

/// All that `body` computes is dead, but its loads are found again.
void ElementEmitter::preload(ValueRange unknown, function_ref<void()> body) {
  auto isUnfit = [](Operation *op) {
    // Many loads would take too many registers meanwhile.
    constexpr unsigned maxOperands = 8;
    return isa<tensor::ExtractOp>(op) || op->getNumOperands() > maxOperands
               ? WalkResult::interrupt()
               : WalkResult::advance();
  };
  if (hasChecks() || result.getParentBlock()->walk(isUnfit).wasInterrupted())
    return;
  llvm::SaveAndRestore saved(bound);
  for (Value tensor : unknown)
    bind(tensor, b.zeros(b.getRegisterType(getElementType(tensor)), 1));
  body();
  std::erase_if(emitted, [](const auto &entry) {
    return !isa<BlockArgument>(entry.second.first);
  });
}

Term ElementEmitter::getArgumentExtent(BlockArgument tensor, int64_t axis) {
  return argumentExtents[tensor][axis];
}

Term ElementEmitter::getIndex(OpFoldResult index) {
  auto value = dyn_cast<Value>(index);
  return value ? outer.values.lookup(value) : b.term(index);
}

Term ElementEmitter::emit(Value tensor, ArrayRef<LaneIndex> position) {
  if (Term value = bound.lookup(tensor))
    return value;
  SmallVector<intptr_t> key = {
      reinterpret_cast<intptr_t>(tensor.getAsOpaquePointer()), indices.lanes};
  for (const LaneIndex &index : position)
    key.append({reinterpret_cast<intptr_t>(index.base.getAsOpaquePointer()),
                index.stride});
  Term &known = emitted.try_emplace(key, tensor, Term()).first->second.second;
  if (known &&
      known.getParentRegion()->isAncestor(b.getInsertionBlock()->getParent()))
    return known;

  Term value = tryEmit(tensor, position);
  if (!value)
    value = emitLaneByLane(getElementType(tensor), [&](LaneOf laneOf, Term) {
      return emit(tensor, llvm::map_to_vector(position, laneOf));
    });
  return known = value;
}

Term ElementEmitter::emitFlat(Value tensor, ArrayRef<LaneIndex> leading,
                              const LaneIndex &flat) {
  SmallVector<Term> extents = getExtents(tensor);
  std::optional<Position> position =
      indices.delinearize(flat, ArrayRef(extents).drop_front(leading.size()));
  if (!position)
    return emitLaneByLane(getElementType(tensor), [&](LaneOf laneOf, Term) {
      return emitFlat(tensor, leading, laneOf(flat));
    });
  position->insert(position->begin(), leading.begin(), leading.end());
  return emit(tensor, *position);
}

void ElementEmitter::forEachVector(
    const LaneIndex &first, Term count, ArrayRef<int64_t> widths,
    function_ref<void(const LaneIndex &, Term)> body) {
  LaneIndex done = indices.constant(0);
  auto runSteps = [&](Term steps, int64_t lanes) {
    b.forEach(0, steps, [&](Term step) {
      LaneIndex offset = done + indices.uniform(step) * lanes;
      withLanes(lanes, [&] {
        body(indices.consecutive(first + offset), indices.getBase(offset));
      });
    });
  };
  Term left = count;
  for (int64_t lanes : widths) {
    runSteps(left / lanes, lanes);
    done = indices.uniform(count / lanes) * lanes;
    left = count % lanes;
  }
  if (std::optional<int64_t> rest = left.getConstant())
    runSteps(b.index(*rest > 0), *rest);
  else
    runSteps(left, 1);
}

Term ElementEmitter::emitLaneByLane(Type element,
                                    function_ref<Term(LaneOf, Term)> emitLane) {
  return b.fillLanes(b.getRegisterType(element), indices.lanes, [&](Term lane) {
    auto laneOf = [&](const LaneIndex &index) {
      return LaneIndex{index.base} + indices.uniform(lane) * index.stride;
    };
    return withLanes(1, [&] { return emitLane(laneOf, lane); });
  });
}

Term ElementEmitter::tryEmit(Value tensor, ArrayRef<LaneIndex> position) {
  if (isa<BlockArgument>(tensor))
    return emitLoad(tensor, position);
  return TypeSwitch<Operation *, Term>(tensor.getDefiningOp())
      .Case([&](linalg::LinalgOp op) {
        return emitStructured(op, cast<OpResult>(tensor).getResultNumber(),
                              position);
      })
      .Case([&](arith::ConstantOp op) {
        return b.scalarConstant(
            cast<SplatElementsAttr>(op.getValue()).getSplatValue<TypedAttr>());
      })
      .Case([&](tensor::EmptyOp) {
        return b.zeros(b.getRegisterType(getElementType(tensor)), 1);
      })
      .Case([&](tensor::CastOp op) { return emit(op.getSource(), position); })
      .Case([&](tensor::CollapseShapeOp op) {
        return emitCollapse(op, position);
      })
      .Case([&](tensor::ExpandShapeOp op) { return emitExpand(op, position); })
      .Case([&](tensor::ConcatOp op) {
        return emitConcat(op, op.getInputs(), Position(position));
      })
      .Case([&](tensor::ExtractSliceOp op) {
        std::optional<Position> source =
            locateInSlice(op, op.getDroppedDims(), position);
        return source ? emit(op.getSource(), *source) : Term();
      })
      .Case([&](exec::UnpackOp op) { return emitUnpack(op, position); })
      .DefaultUnreachable("fusion puts no other op inside a kernel");
}

Term ElementEmitter::emitLoad(Value argument, ArrayRef<LaneIndex> position) {
  std::optional<LaneIndex> flat =
      indices.linearize(position, getExtents(argument));
  if (!flat)
    return {};
  Type element = getElementType(argument);
  int64_t size = exec::getElementBytes(element);
  Address first = getAddress(argument) + indices.getBase(*flat * size);
  if (flat->isUniform())
    return b.load(element, 1, first);
  if (flat->stride == 1) {
    prepareLoad(argument, first);
    return b.load(element, indices.lanes, first, (*flat * size).getAlignment());
  }
  SmallVector<Value> scalars;
  for (int64_t lane : llvm::seq(indices.lanes))
    scalars.push_back(b.load(element, 1, first + lane * flat->stride * size));
  return b.term(Value(vector::FromElementsOp::create(
      b, VectorType::get(indices.lanes, scalars[0].getType()), scalars)));
}

int64_t ElementEmitter::fitLanes(int64_t lanes) {
  auto fit = [&](int64_t extent) {
    lanes = ShapedType::isDynamic(extent) ? 1 : std::gcd(lanes, extent);
  };
  for (Operation &op : *result.getParentBlock()) {
    if (isa<tensor::ConcatOp, exec::UnpackOp>(op))
      fit(1);
    if (auto collapse = dyn_cast<tensor::CollapseShapeOp>(op);
        collapse && !allowsFlatIndex(collapse.getSrc()))
      fit(collapse.getSrcType().getShape().back());
    if (auto structured = dyn_cast<linalg::LinalgOp>(op))
      for (AffineMap map : structured.getIndexingMapsArray())
        for (AffineExpr index : map.getResults())
          if (index.getKind() == AffineExprKind::FloorDiv)
            fit(cast<AffineBinaryOpExpr>(index)
                    .getRHS()
                    .getLargestKnownDivisor());
  }
  return lanes;
}

void ElementEmitter::store(Term value, ArrayRef<LaneIndex> position) {
  Type element = getElementType(result);
  SmallVector<Term> extents = getExtents(result);
  auto storeAt = [&](Term lanes, const LaneIndex &flat) {
    LaneIndex offset = flat * exec::getElementBytes(element);
    storeLanes(lanes, element, output + indices.getBase(offset),
               offset.getAlignment());
  };
  std::optional<LaneIndex> flat = indices.linearize(position, extents);
  if (flat && (flat->stride == 1 || indices.lanes == 1))
    return storeAt(b.splat(value, indices.lanes), *flat);
  for (int64_t lane : llvm::seq(indices.lanes)) {
    Position one = llvm::map_to_vector(position, [&](const LaneIndex &index) {
      return LaneIndex{index.base + lane * index.stride};
    });
    storeAt(b.getLanes(value, lane, 1),
            indices.linearize(one, extents).value_or(LaneIndex()));
  }
}

std::optional<Position>
ElementEmitter::locateInSlice(OffsetSizeAndStrideOpInterface slice,
                              const llvm::SmallBitVector &dropped,
                              ArrayRef<LaneIndex> position) {
  Position whole;
  for (auto [axis, offset, stride] :
       llvm::enumerate(slice.getMixedOffsets(), slice.getMixedStrides())) {
    std::optional<LaneIndex> step =
        dropped[axis]
            ? indices.constant(0)
            : indices.multiply(position.consume_front(), getIndex(stride));
    if (!step)
      return std::nullopt;
    whole.push_back(*step + indices.uniform(getIndex(offset)));
  }
  return whole;
}

std::optional<Position>
ElementEmitter::locateBeforeCollapse(tensor::CollapseShapeOp op,
                                     ArrayRef<LaneIndex> position) {
  SmallVector<Term> extents = getExtents(op.getSrc());
  Position source;
  for (auto [index, group] :
       llvm::zip(position, op.getReassociationIndices())) {
    std::optional<Position> parts = indices.delinearize(
        index, ArrayRef(extents).slice(group.front(), group.size()));
    if (!parts)
      return std::nullopt;
    source.append(*parts);
  }
  source.resize(extents.size(), indices.constant(0));
  return source;
}

std::pair<Address, Term> ElementEmitter::locateInArgument(Value view,
                                                          Position position) {
  while (!isa<BlockArgument>(view)) {
    if (auto merge = view.getDefiningOp<tensor::CollapseShapeOp>())
      position = locateBeforeCollapse(merge, position).value_or(Position());
    else if (std::optional<MappedOperand> source = matchRearrangement(view))
      position = indices.apply(source->map, position).value_or(Position());
    view = view.getDefiningOp()->getOperand(0);
  }
  LaneIndex flat =
      indices.linearize(position, getExtents(view)).value_or(LaneIndex());
  return {getAddress(view),
          indices.getBase(flat * exec::getElementBytes(getElementType(view)))};
}

Term ElementEmitter::emitCollapse(tensor::CollapseShapeOp op,
                                  ArrayRef<LaneIndex> position) {
  if (int64_t rank = op.getSrcType().getRank();
      allowsFlatIndex(op.getSrc()) && rank) {
    std::optional<LaneIndex> flat = indices.linearize(position, getExtents(op));
    Position source(rank, indices.constant(0));
    source.back() = flat.value_or(LaneIndex());
    return flat ? emit(op.getSrc(), source) : Term();
  }
  std::optional<Position> source = locateBeforeCollapse(op, position);
  return source ? emit(op.getSrc(), *source) : Term();
}

Term ElementEmitter::emitExpand(tensor::ExpandShapeOp op,
                                ArrayRef<LaneIndex> position) {
  SmallVector<Term> extents = getExtents(op);
  Position source;
  for (const ReassociationIndices &group : op.getReassociationIndices()) {
    std::optional<LaneIndex> flat =
        indices.linearize(position.slice(group.front(), group.size()),
                          ArrayRef(extents).slice(group.front(), group.size()));
    if (!flat)
      return {};
    source.push_back(*flat);
  }
  return emit(op.getSrc(), source);
}

/// Splits `parts` in two and branches, so that only the right one is read.
Term ElementEmitter::emitConcat(tensor::ConcatOp op, ValueRange parts,
                                Position position) {
  if (parts.size() == 1)
    return emit(parts.front(), position);
  auto axis = static_cast<int64_t>(op.getDim());
  ValueRange front = parts.take_front(parts.size() / 2),
             back = parts.drop_front(front.size());
  Term boundary = b.index(0);
  for (Value part : front)
    boundary = boundary + getExtent(part, axis);
  if (boundary.getConstant() == 0)
    return emitConcat(op, back, position);

  auto emitParts = [&](ValueRange some, const Position &at) {
    if (Term value = emitConcat(op, some, at))
      return value;
    return emitLaneByLane(getElementType(op), [&](LaneOf laneOf, Term) {
      return emitConcat(op, some, llvm::map_to_vector(at, laneOf));
    });
  };
  // All lanes must lie on one side of the boundary.
  auto side = indices.divide(position[axis], boundary);
  if (!side || !side->first.isUniform())
    return {};
  bool isUniform = llvm::all_of(position, std::mem_fn(&LaneIndex::isUniform));
  Type type = b.getLanesType(b.getRegisterType(getElementType(op)),
                             isUniform ? 1 : indices.lanes);
  // Two short halves, as in a rotary embedding, are both read, at one index.
  constexpr int64_t maxHalf = 128;
  int64_t half = boundary.getConstant().value_or(INT64_MAX);
  if (runsInLockstep() && half <= maxHalf && parts.size() == 2 &&
      axis + 1 == std::ssize(position) &&
      getExtent(back.front(), axis).getConstant() == half) {
    Term isFront = indices.getBase(position[axis]) < boundary;
    position[axis] = side->second;
    auto emitSide = [&](ValueRange some) {
      Term value = emitParts(some, position);
      return isUniform ? value : b.splat(value, indices.lanes);
    };
    Term first = emitSide(front);
    return isFront.select(first, emitSide(back));
  }
  return b.choose(
      indices.getBase(position[axis]) < boundary, type,
      [&] { return emitParts(front, position); },
      [&] {
        position[axis] = position[axis] + indices.uniform(boundary) * -1;
        return emitParts(back, position);
      });
}
