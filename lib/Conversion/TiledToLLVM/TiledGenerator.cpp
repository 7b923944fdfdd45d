//===- TiledGenerator.cpp - A grid of blocks, on a CPU --------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// A work item is a core, which takes an equal stretch of the grid.
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Conversion/TiledToLLVM/TiledGenerator.h"
#include "BlockEmitter.h"
#include "quant-peft/Conversion/ExecToLLVM/KernelGenerator.h"
#include "quant-peft/Conversion/QuantPeftToLinalg/LoweringBuilder.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::quant_peft;

void BlockEmitter::forEachPosition(ArrayRef<Term> counts,
                                   function_ref<void(ArrayRef<Term>)> body,
                                   SmallVector<Term> outer) {
  if (counts.empty())
    return body(outer);
  outer.emplace_back();
  b.forEach(0, counts.front(), [&](Term index) {
    outer.back() = index;
    forEachPosition(counts.drop_front(), body, outer);
  });
}

SmallVector<Term> BlockEmitter::countInTile(tiled::TilesOp tiles) {
  SmallVector<Term> counts;
  for (auto [extent, corner, length] :
       llvm::zip(extents, tiles.getBody()->getArguments(), tiles.getShape()))
    counts.push_back(countInside(extent, lookUp(corner), length));
  return counts;
}

void BlockEmitter::emitScalarOp(Operation *op) {
  auto getAll = [&](ValueRange scalars) {
    return llvm::map_to_vector(scalars,
                               [&](Value scalar) { return lookUp(scalar); });
  };
  if (auto read = dyn_cast<tensor::ExtractOp>(op)) {
    auto position =
        llvm::map_to_vector(getAll(read.getIndices()), [&](Term index) {
          return elements.indices.uniform(index);
        });
    values[read] = elements.withLanes(
        1, [&] { return elements.emit(read.getTensor(), position); });
  } else if (isa<tiled::ThreefryOp, tiled::PhiloxOp>(op)) {
    SmallVector<Term> words = getAll(op->getOperands());
    LoweringBuilder plain(b.getLoc(), b);
    for (auto [result, word] : llvm::zip(
             op->getResults(), plain.encrypt(ArrayRef(words).take_front(2),
                                             ArrayRef(words).drop_front(2))))
      values[result] = b.term(Value(word));
  } else {
    Term value = repeatOp(b, op, getAll(op->getOperands()));
    values[op->getResult(0)] = value;
  }
}

namespace {
class TiledGenerator : public KernelGenerator {
public:
  TiledGenerator(CpuBuilder &builder, CpuEmitter &elements, tiled::GridOp grid,
                 Address output);

  Term countItems() override {
    return b.multiply(parallel).min(current.elements.loadThreadCount());
  }
  int64_t getGrain() override { return 1; }
  void emitItem(Term core) override;

private:
  void emitBlockOfResult(Term number);
  void emitCopyIn(tiled::CopyInOp op);
  void emitTiles(tiled::TilesOp op);
  void emitOps(Block &block);

  CpuBuilder &b;
  BlockEmitter current;
  /// In the grid's order, the blocks along each axis of that kind, or else 1.
  SmallVector<Term> parallel, sequential;
  /// Of the steps that write the current block of the result.
  Term isFirst, isLast;
};
} // namespace

TiledGenerator::TiledGenerator(CpuBuilder &builder, CpuEmitter &elements,
                               tiled::GridOp grid, Address output)
    : b(builder), current{builder, elements, grid, {},
                          output,  {},       {},   DenseMap<Value, Term>()} {
  for (OpFoldResult extent : grid.getMixedExtents())
    current.extents.push_back(elements.getIndex(extent));
  for (int64_t axis : grid.getOrder()) {
    Term blocks = current.extents[axis].divideCeil(grid.getBlock()[axis]);
    // A block of the result is written even if nothing goes into it.
    if (!grid.getCopyOut().getMap().isFunctionOfDim(axis))
      blocks = blocks.max(1);
    parallel.push_back(grid.isSequential(axis) ? b.index(1) : blocks);
    sequential.push_back(grid.isSequential(axis) ? blocks : b.index(1));
  }
}

void TiledGenerator::emitCopyIn(tiled::CopyInOp op) {
  auto getAddress = [&](Value array) {
    return current.elements.getAddress(exec::getViewedTensor(array));
  };
  SmallVector<Term> position = current.blockIndex;
  if (Value ids = op.getIds())
    position.front() =
        b.load(b.getI32Type(), 1,
               getAddress(ids) + position.front() * sizeof(int32_t))
            .to(b.getIndexType());
  current.emitCopy(op.getSource(), getAddress(op.getSource()), op.getMap(),
                   op.getBuffer(), position, /*isInward=*/true);
}

void TiledGenerator::emitTiles(tiled::TilesOp op) {
  SmallVector<Term> corner, counts;
  for (auto [axis, extent, index, block, tile] :
       llvm::enumerate(current.extents, current.blockIndex,
                       current.grid.getBlock(), op.getShape())) {
    corner.push_back(index * block);
    counts.push_back(
        op.skips(static_cast<int64_t>(axis))
            ? b.index(1)
            : (extent - corner.back()).min(block).divideCeil(tile));
  }
  Term isDue = op.getFirst()  ? isFirst
               : op.getLast() ? isLast
                              : b.constant(b.getI1Type(), 1);
  b.ifElse(isDue, [&] {
    current.forEachPosition(counts, [&](ArrayRef<Term> position) {
      for (auto [coordinate, first, index, tile] : llvm::zip(
               op.getBody()->getArguments(), corner, position, op.getShape()))
        current.values[coordinate] = first + index * tile;
      emitOps(*op.getBody());
    });
  });
}

void TiledGenerator::emitOps(Block &block) {
  for (Operation &op : block)
    TypeSwitch<Operation *>(&op)
        .Case<tiled::AllocOp, tiled::WaitOp, tiled::PrngSeedOp>(
            [](Operation *) {})
        .Case([&](tiled::CopyInOp copy) { emitCopyIn(copy); })
        .Case([&](tiled::CopyOutOp copy) {
          b.ifElse(isLast, [&] {
            current.emitCopy(current.grid, current.output, copy.getMap(),
                             copy.getBuffer(), current.blockIndex,
                             /*isInward=*/false);
          });
        })
        .Case([&](tiled::DotOp dot) { current.emitDot(dot); })
        .Case([&](tiled::ReduceOp reduce) { current.emitReduce(reduce); })
        .Case([&](tiled::ScatterOp scatter) { current.emitScatter(scatter); })
        .Case([&](tiled::TilesOp tiles) { emitTiles(tiles); })
        .Case([&](tiled::ComputeOp compute) { current.emitCompute(compute); })
        .Case([&](tiled::PrngRandomBitsOp draw) { current.emitDraw(draw); })
        .Default([&](Operation *scalar) { current.emitScalarOp(scalar); });
}

void TiledGenerator::emitBlockOfResult(Term number) {
  IndexAlgebra &indices = current.elements.indices;
  Position outer = locateItem(indices, number, parallel);
  for (auto buffer : current.grid.getOps<tiled::AllocOp>())
    if (buffer.getZeroed())
      LLVM::MemsetOp::create(
          b, current.getBuffer(buffer), b.constant(b.getI8Type(), 0),
          b.constant(b.getI64Type(),
                     exec::getByteSize(buffer.getType().getContents())),
          /*isVolatile=*/false);
  current.forEachPosition(sequential, [&](ArrayRef<Term> inner) {
    isFirst = isLast = b.constant(b.getI1Type(), 1);
    for (auto [step, count] : llvm::zip(inner, sequential)) {
      isFirst = isFirst & step.equals(0);
      isLast = isLast & step.equals(count - 1);
    }
    current.blockIndex.resize(inner.size());
    for (auto [axis, slow, fast] :
         llvm::zip(current.grid.getOrder(), outer, inner))
      current.blockIndex[axis] = indices.getBase(slow) + fast;
    emitOps(*current.grid.getBody());
  });
}

void TiledGenerator::emitItem(Term core) {
  Term blocks = b.multiply(parallel), cores = countItems();
  if (blocks.getConstant() == 0)
    return;
  current.localMemory = current.elements.getLocalMemory(core);
  b.forEach(blocks * core / cores, blocks * (core + 1) / cores,
            [&](Term number) { emitBlockOfResult(number); });
}

static Generated generateGrid(const GeneratorContext &context,
                              tiled::GridOp grid) {
  return std::make_unique<TiledGenerator>(context.b, context.elements, grid,
                                          context.output);
}

void quant_peft::registerTiledGenerator(DialectRegistry &registry) {
  registry.addExtension(+[](MLIRContext *context, tiled::TiledDialect *) {
    tiled::GridOp::attachInterface<CpuKernelModel<tiled::GridOp, generateGrid>>(
        *context);
  });
}
