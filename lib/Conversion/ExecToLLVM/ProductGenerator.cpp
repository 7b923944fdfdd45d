//===- ProductGenerator.cpp - Contractions of unpacked floats -------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// For products that are not worth packing, such as those with an adapter's
// factors, and for those that sum over a dynamic extent, as the gradient of a
// weight does. One operand gives the result's columns, and is copied to the
// stack a stretch at a time. The other gives its rows, and is read in place.
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Conversion/ExecToLLVM/KernelGenerator.h"

#include "IntegerDot.h"
#include "quant-peft/Analysis/LinalgMatchers.h"

using namespace mlir;
using namespace mlir::quant_peft;
using Terms = CpuBuilder::Terms;

namespace {
/// The roles of a contraction's loops.
struct ProductLoops {
  OpOperand *left = nullptr, *right = nullptr;
  unsigned column = 0;
  /// The parallel loops that only `left` has, the other parallel ones, and the
  /// summed ones.
  SmallVector<unsigned> rows, outer, summed;

  static std::optional<ProductLoops> find(linalg::LinalgOp op);
};

class ProductGenerator : public KernelGenerator {
public:
  ProductGenerator(const GeneratorContext &context, linalg::LinalgOp op,
                   ProductLoops roles);

  Term countItems() override { return b.multiply(getItemExtents()); }
  int64_t getGrain() override;
  void emitItem(Term item) override;

private:
  SmallVector<Term> getExtents(ArrayRef<unsigned> numbers) {
    return llvm::map_to_vector(numbers, [&](unsigned loop) {
      return elements.getLoopExtent(op, loop);
    });
  }
  SmallVector<Term> getItemExtents();
  /// Sets the indices of some loops to those of their `step` together.
  void moveTo(ArrayRef<unsigned> numbers, Term step);
  Term read(OpOperand *operand) {
    return elements.emitOperand(operand->get(),
                                op.getMatchingIndexingMap(operand), loops);
  }
  /// Runs `body` for each vector of the item's columns, with its distance.
  void forEachColumn(function_ref<void(Term)> body);
  Address locate(Address matrix, Term row, Term column) {
    return matrix + (row * blockColumns + column) * 4;
  }
  void addStretch(Term first, Term count);
  void addTile(Term row, Term column, Term first, Term count);

  CpuBuilder &b;
  CpuEmitter &elements;
  linalg::LinalgOp op;
  ProductLoops roles;
  Value result;
  Type f32;
  Term rows, columns;
  int64_t lanes, tileRows, tileVectors, blockRows, blockColumns, stretch;

  Position loops;
  Term firstRow, rowCount, columnBlock, columnCount;
  Address sums, copied;
};
} // namespace

std::optional<ProductLoops> ProductLoops::find(linalg::LinalgOp op) {
  std::optional<MatchedContraction> matched = matchContraction(op);
  if (!matched || matched->init ||
      !getElementTypeOrSelf(op->getResult(0)).isF32() ||
      llvm::any_of(op->getOperandTypes(), [](Type type) {
        return getElementTypeOrSelf(type).isF64();
      }))
    return std::nullopt;
  SmallVector<int64_t> extents = op.getStaticLoopRanges();
  AffineMap written = op.getIndexingMapsArray().back();
  SmallVector<unsigned> parallel;
  for (unsigned axis : llvm::seq(written.getNumResults()))
    if (extents[written.getDimPosition(axis)] != 1)
      parallel.push_back(written.getDimPosition(axis));
  if (parallel.empty() || llvm::is_contained(extents, 0))
    return std::nullopt;

  ProductLoops roles;
  roles.left = op.getDpsInputOperand(0);
  roles.right = op.getDpsInputOperand(1);
  roles.column = parallel.pop_back_val();
  auto has = [&](OpOperand *operand, unsigned loop) {
    return op.getMatchingIndexingMap(operand).isFunctionOfDim(loop);
  };
  if (has(roles.left, roles.column))
    std::swap(roles.left, roles.right);
  for (unsigned loop : parallel)
    (has(roles.right, loop) ? roles.outer : roles.rows).push_back(loop);
  op.getReductionDims(roles.summed);
  llvm::erase_if(roles.summed,
                 [&](unsigned loop) { return extents[loop] == 1; });

  // Less would leave most of a tile empty.
  constexpr int64_t fewest = 4;
  auto isLong = [&](ArrayRef<unsigned> numbers) {
    int64_t steps = 1;
    for (unsigned loop : numbers)
      steps *= ShapedType::isDynamic(extents[loop]) ? fewest : extents[loop];
    return steps >= fewest;
  };
  if (has(roles.left, roles.column) || !isLong(roles.column) ||
      !isLong(roles.rows) || !isLong(roles.summed))
    return std::nullopt;
  return roles;
}

ProductGenerator::ProductGenerator(const GeneratorContext &context,
                                   linalg::LinalgOp op, ProductLoops given)
    : b(context.b), elements(context.elements), op(op), roles(std::move(given)),
      result(context.result), f32(b.getF32Type()),
      rows(b.multiply(getExtents(roles.rows))),
      columns(elements.getLoopExtent(op, roles.column)) {
  int64_t expected = rows.getConstant().value_or(typicalExtent),
          width = columns.getConstant().value_or(typicalExtent);
  lanes = std::min(b.chip.getTuning().registerLanes,
                   static_cast<int64_t>(llvm::PowerOf2Ceil(width)));
  // A tile has 8 to 12 sums, which keeps both units of a core busy.
  int64_t vectors = llvm::divideCeilSigned(width, lanes);
  tileVectors =
      std::min<int64_t>(vectors, expected % 6 && expected < 24 ? 3 : 2);
  tileRows = std::min(expected, tileVectors == 1 ? 8 : 12 / tileVectors);

  constexpr int64_t maxRows = 96, maxColumns = 192, minItems = 12,
                    copiedBytes = 24 << 10;
  auto cut = [](int64_t extent, int64_t pieces, int64_t unit, int64_t limit) {
    return std::clamp<int64_t>(extent / pieces / unit, 1, limit / unit) * unit;
  };
  blockRows = expected <= 4 * tileRows
                  ? llvm::divideCeilSigned(expected, tileRows) * tileRows
                  : cut(expected, vectors > tileVectors ? 1 : minItems / 2,
                        tileRows, maxRows);
  blockColumns =
      cut(width, llvm::divideCeilSigned(minItems * blockRows, expected),
          tileVectors * lanes, maxColumns);
  // Rows that lie across the sum are new cache lines at each step.
  bool isAcross = findInnermostLoop({roles.left->get(),
                                     op.getMatchingIndexingMap(roles.left)}) !=
                  roles.summed.back();
  stretch = isAcross ? 64 : copiedBytes / 4 / blockColumns;
}

SmallVector<Term> ProductGenerator::getItemExtents() {
  return {b.multiply(getExtents(roles.outer)), rows.divideCeil(blockRows),
          columns.divideCeil(blockColumns)};
}

int64_t ProductGenerator::getGrain() {
  int64_t depth = b.multiply(getExtents(roles.summed))
                      .getConstant()
                      .value_or(typicalExtent);
  return std::max<int64_t>(1, b.chip.getTuning().minTaskCost /
                                  (blockRows * blockColumns * depth));
}

void ProductGenerator::moveTo(ArrayRef<unsigned> numbers, Term step) {
  for (auto [loop, index] : llvm::zip(
           numbers, locateItem(elements.indices, step, getExtents(numbers))))
    loops[loop] = index;
}

void ProductGenerator::forEachColumn(function_ref<void(Term)> body) {
  auto cover = [&](Term count) {
    elements.forEachVector(elements.indices.uniform(columnBlock) * blockColumns,
                           count, elements.getWidths(lanes),
                           [&](const LaneIndex &index, Term distance) {
                             loops[roles.column] = index;
                             body(distance);
                           });
  };
  // Where the columns are static, so is each count.
  b.ifElse((columns % blockColumns).getConstant() == 0
               ? b.constant(b.getI1Type(), 1)
               : columnBlock < columns / blockColumns,
           [&] { cover(b.index(blockColumns)); },
           [&] { cover(columns % blockColumns); });
}

/// A sum of each stretch by itself loses less than one long sum.
void ProductGenerator::addTile(Term row, Term column, Term first, Term count) {
  // Past the end, a tile takes the last row again.
  SmallVector<Position> starts;
  for (int64_t offset : llvm::seq(tileRows)) {
    Term own = firstRow + row + offset;
    moveTo(roles.rows,
           (rows % tileRows).getConstant() == 0 ? own : own.min(rows - 1));
    starts.push_back(loops);
  }
  Terms totals = b.loop(
      0, count, Terms(tileRows * tileVectors, b.zeros(f32, lanes)),
      [&](Term step, ArrayRef<Term> running) {
        Terms next;
        for (const Position &start : starts) {
          loops = start;
          loops[roles.summed.back()] = elements.indices.uniform(first + step);
          Term factor = elements.withLanes(1, [&] { return read(roles.left); });
          for (int64_t vector : llvm::seq(tileVectors)) {
            Term sum = b.multiplyAdd(
                b.load(f32, lanes,
                       locate(copied, step, column + vector * lanes)),
                factor, running[next.size()]);
            next.push_back(lanes < 8 ? sum : pinFloats(b, sum));
          }
        }
        return next;
      });
  for (auto [index, total] : llvm::enumerate(totals)) {
    Address target = locate(sums, row + index / tileVectors,
                            column + index % tileVectors * lanes);
    b.store(b.load(f32, lanes, target) + total, f32, target);
  }
}

void ProductGenerator::addStretch(Term first, Term count) {
  b.forEach(0, count, [&](Term step) {
    loops[roles.summed.back()] = elements.indices.uniform(first + step);
    // Columns of padding would else be subnormal by chance, and slow.
    if ((columns % (tileVectors * lanes)).getConstant() != 0)
      b.store(b.zeros(f32, blockColumns), f32,
              locate(copied, step, b.index(0)));
    forEachColumn([&](Term column) {
      b.store(b.splat(read(roles.right), elements.indices.lanes), f32,
              locate(copied, step, column));
    });
  });
  loops[roles.column] = elements.indices.constant(0);
  b.forEach(0, rowCount.divideCeil(tileRows), [&](Term tile) {
    b.forEach(0, columnCount.divideCeil(tileVectors * lanes), [&](Term strip) {
      addTile(tile * tileRows, strip * (tileVectors * lanes), first, count);
    });
  });
}

void ProductGenerator::emitItem(Term item) {
  IndexAlgebra &indices = elements.indices;
  Position at = locateItem(indices, item, getItemExtents());
  loops.assign(op.getNumLoops(), indices.constant(0));
  moveTo(roles.outer, indices.getBase(at[0]));
  firstRow = indices.getBase(at[1]) * blockRows;
  rowCount = (rows - firstRow).min(blockRows);
  columnBlock = indices.getBase(at[2]);
  columnCount = (columnBlock * -blockColumns + columns).min(blockColumns);

  sums = b.allocateOnStack(blockRows * blockColumns * 4);
  copied = b.allocateOnStack(stretch * blockColumns * 4);
  b.forEach(0, blockRows * blockColumns / lanes, [&](Term vector) {
    b.store(b.zeros(f32, lanes), f32, sums + vector * (lanes * 4));
  });
  ArrayRef<unsigned> slower = ArrayRef(roles.summed).drop_back();
  Term depth = elements.getLoopExtent(op, roles.summed.back());
  b.forEach(0, b.multiply(getExtents(slower)), [&](Term step) {
    moveTo(slower, step);
    b.forEach(0, depth.divideCeil(stretch), [&](Term number) {
      addStretch(number * stretch, (depth - number * stretch).min(stretch));
    });
  });

  AffineMap written = op.getIndexingMapsArray().back();
  b.forEach(0, rowCount, [&](Term row) {
    moveTo(roles.rows, firstRow + row);
    forEachColumn([&](Term column) {
      Position position;
      for (unsigned axis : llvm::seq(written.getNumResults()))
        position.push_back(loops[written.getDimPosition(axis)]);
      elements.bind(op->getResult(0),
                    b.load(f32, indices.lanes, locate(sums, row, column)));
      elements.store(elements.emit(result, position), position);
    });
  });
}

Generated quant_peft::generateProduct(const GeneratorContext &context) {
  // Any contraction is the kernel's anchor, so the rest is elementwise.
  for (auto op :
       Value(context.result).getParentBlock()->getOps<linalg::LinalgOp>())
    if (std::optional<ProductLoops> roles = ProductLoops::find(op))
      return std::make_unique<ProductGenerator>(context, op, std::move(*roles));
  return nullptr;
}
