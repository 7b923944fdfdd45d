//===- MatmulBlock.cpp - The pipelines of a matmul ------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "MatmulBlock.h"
#include "TensorCores.h"

#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;
using namespace mlir::quant_peft;
using exec::FragmentsAttr;
using Terms = KernelBuilder::Terms;

static constexpr int64_t tilesPerStep =
    FragmentsAttr::stepSlots / FragmentsAttr::tileSlots;
/// The 16-byte pieces in a step of one row, and in a half of that.
static constexpr int64_t piecesPerStep =
                             FragmentsAttr::stepSlots * 2 / vectorBytes,
                         piecesPerHalf = piecesPerStep / 2;

MatmulShape::MatmulShape(exec::MatmulOp op, const CudaTarget &target,
                         int64_t rows)
    : layout(cast<FragmentsAttr>(op.getPanels())),
      activationType(op.getRows().getType().getElementType()),
      parts(op.getRows().getType().getShape().back() / layout.getSlotsPerRow()),
      tile(target.chooseTile(rows, layout.getDepth().getSize(),
                             layout.getColumns())) {
  while (tile.rows > swizzleRows && tile.rows / 2 >= rows)
    tile.rows /= 2;
  while (getPanels() / 2 >= layout.getPanelsPerBatch() &&
         (tile.panels > 1 || tile.warps > (tile.usesWarpGroups ? 4 : 1)))
    (tile.panels > 1 ? tile.panels : tile.warps) /= 2;

  // Short segments and 8-bit codes take more registers than two panels leave.
  if (tile.rows >= 64 &&
      (layout.getSlotsPerSegment() < FragmentsAttr::stepSlots ||
       layout.getBits() > 4))
    tile.panels = 1;
  while (getSharedBytes() > target.getSharedBytes()) {
    if (tile.stages > tile.getMinStages())
      --tile.stages;
    else
      tile.rows /= 2;
  }
}

int64_t MatmulShape::getStageBytes() const {
  return static_cast<int64_t>(
      llvm::alignTo(getRecordsOffset() + getPanels() * layout.getRecordBytes(),
                    swizzleBytes * swizzleRows));
}

int64_t MatmulShape::getBarriersOffset() const {
  return std::max(tile.stages * getStageBytes(), tile.rows * getSumsPitch());
}

namespace {
/// A thread's sums are those of its first panel, 4 for each 8 rows, and then
/// those of its second. Steps count from the block's first.
class BlockMultiplier {
public:
  BlockMultiplier(CudaBuilder &builder, CudaEmitter &elements,
                  const MatmulShape &shape, const MatmulWork &work)
      : b(builder), elements(elements), shape(shape), tile(shape.tile),
        layout(shape.layout), work(work), cores(b, shape.activationType),
        word(b.getI32Type()), thread(elements.state.thread),
        lane(thread % warpSize), ownPanel(thread / warpSize * tile.panels),
        shared(b.getSharedMemory()), sumsPerPanel(tile.rows / 2),
        tilesPerSegment(layout.getSlotsPerSegment() /
                        FragmentsAttr::tileSlots) {}

  void run() {
    Terms zeros(tile.panels * sumsPerPanel, b.zeros(b.getF32Type(), 1));
    storeSums(tile.usesWarpGroups ? runWarpGroups(zeros) : runWarps(zeros));
  }

private:
  /// What to multiply the sums of a thread's near and far column by.
  using Factors = std::array<Term, 2>;
  /// A step or a half of one in shared memory: its rows, and the codes and
  /// scales of the warp's first panel.
  struct Stretch {
    Address rows, codes, scales;
    int64_t tiles;
  };

  /// Loops carry the number of the current stage, since a remainder costs more.
  Term advanceStage(Term number, int64_t distance) {
    return (number < tile.stages - distance)
        .select(number + distance, number - (tile.stages - distance));
  }
  Address getStage(Term number) {
    return shared + (number * shape.getStageBytes()).to(b.getIndexType());
  }
  Address getWeights(Term step) {
    return work.packed + layout.getRecordOffset(work.batch,
                                                work.firstStep + step,
                                                work.firstPanel);
  }

  void copyRows(Term step, Address stage);
  void copyRecords(Term step, Address stage);
  Factors loadFactors(Address scales);
  Factors loadSegmentFactors(const Stretch &stretch, int64_t panel,
                             int64_t firstTile);
  void accumulate(MutableArrayRef<Term> sums, ArrayRef<Term> products,
                  const Factors &factors);
  Terms multiplyInWarps(const Stretch &stretch, ArrayRef<Term> sums);
  Terms multiplyInWarpGroups(const Stretch &stretch, ArrayRef<Term> sums);
  Terms multiplyStep(Address stage, ArrayRef<Term> sums);
  /// These return the sums, and after them what else their loops carry.
  Terms runWarps(Terms zeros);
  Terms runWarpGroups(Terms zeros);
  void storeSums(ArrayRef<Term> sums);

  CudaBuilder &b;
  CudaEmitter &elements;
  const MatmulShape &shape;
  const MatmulTile &tile;
  FragmentsAttr layout;
  const MatmulWork &work;
  TensorCores cores;
  Type word;
  Term thread, lane, ownPanel;
  Address shared;
  int64_t sumsPerPanel, tilesPerSegment;
};
} // namespace

//===----------------------------------------------------------------------===//
// Copies
//===----------------------------------------------------------------------===//

/// Rows and panels past the end are left as they are, since only their own sums
/// see them. The depth past the end must be zeros.
void BlockMultiplier::copyRows(Term step, Address stage) {
  constexpr int64_t swizzleRows = MatmulShape::swizzleRows;
  int64_t rowsPerPass = shape.getThreads() / piecesPerStep,
          partBytes = layout.getSlotsPerRow() * 2,
          rowBytes = shape.parts * partBytes;
  Term piece = thread % piecesPerStep, row = thread / piecesPerStep,
       offset = ((work.firstStep + step) * piecesPerStep + piece) * vectorBytes,
       isReal;
  if (layout.getSlotsPerRow() % FragmentsAttr::stepSlots) {
    isReal = offset < partBytes;
    offset = isReal.select(offset, 0);
  }
  Address source = work.rows + (row * rowBytes + offset),
          target = stage + (piece / piecesPerHalf * shape.getHalfBytes() +
                            row * MatmulShape::swizzleBytes);
  for (int64_t first = 0; first < tile.rows; first += rowsPerPass) {
    Term place =
        (piece ^ (row + first % swizzleRows)) % piecesPerHalf * vectorBytes;
    b.ifElse(row + first < work.rowCount, [&] {
      for (int64_t part : llvm::seq(shape.parts))
        b.copyAsync(target + place +
                        (part * 2 * shape.getHalfBytes() +
                         first * MatmulShape::swizzleBytes),
                    source + (first * rowBytes + part * partBytes), isReal);
    });
  }
}

void BlockMultiplier::copyRecords(Term step, Address stage) {
  Address source = getWeights(step), target = stage + shape.getRecordsOffset();
  int64_t pieces = layout.getRecordBytes() / vectorBytes;
  elements.forEachShareUnrolled(
      shape.getPanels() * pieces, shape.getThreads(), [&](Term piece) {
        b.ifElse(piece < work.panelCount * pieces, [&] {
          b.copyAsync(target + piece * vectorBytes,
                      source + piece * vectorBytes);
        });
      });
}

//===----------------------------------------------------------------------===//
// One step
//===----------------------------------------------------------------------===//

BlockMultiplier::Factors BlockMultiplier::loadFactors(Address scales) {
  SchemeAttr scheme = layout.getScheme();
  int64_t pairBytes = 2 * exec::getElementBytes(scheme.getScaleType());
  Term pair = b.load(scheme.getScaleType(), 2, scales + lane / 4 * pairBytes,
                     pairBytes);
  Factors factors = {b.getLanes(pair, 0, 1), b.getLanes(pair, 1, 1)};
  if (scheme.dividesByScale())
    for (Term &factor : factors)
      factor = b.approximateReciprocal(factor);
  return factors;
}

/// Null if there is one group, whose scales apply at the end.
BlockMultiplier::Factors
BlockMultiplier::loadSegmentFactors(const Stretch &stretch, int64_t panel,
                                    int64_t firstTile) {
  if (layout.hasOneGroup())
    return {};
  return loadFactors(stretch.scales +
                     (panel * layout.getRecordBytes() +
                      firstTile / tilesPerSegment * layout.getScaleBytes()));
}

/// Tensor cores truncate as they add, so even unscaled sums move out of them
/// after every step.
void BlockMultiplier::accumulate(MutableArrayRef<Term> sums,
                                 ArrayRef<Term> products,
                                 const Factors &factors) {
  for (auto [index, sum, product] : llvm::enumerate(sums, products))
    sum = factors[0] ? product.fma(factors[index / 2 % 2], sum) : sum + product;
}

Terms BlockMultiplier::multiplyInWarps(const Stretch &stretch,
                                       ArrayRef<Term> sums) {
  constexpr int64_t swizzleRows = MatmulShape::swizzleRows;
  SmallVector<TensorCores::Record, 2> records;
  for (int64_t panel : llvm::seq(tile.panels))
    records.emplace_back(cores, layout,
                         stretch.codes + panel * layout.getRecordBytes(), lane);

  // One load covers two tiles of 8 rows.
  std::map<std::array<int64_t, 3>, Fragment> loaded;
  auto getRows = [&](int64_t firstRow, int64_t part, int64_t depthTile) {
    Fragment &pair = loaded[{firstRow, part, depthTile / 2}];
    int64_t firstPiece = depthTile / 2 * 4;
    if (pair.empty())
      pair = cores.loadMatrices(
          stretch.rows +
          (lane % swizzleRows * MatmulShape::swizzleBytes +
           ((lane / swizzleRows + firstPiece % piecesPerHalf) ^
            lane % swizzleRows) *
               vectorBytes) +
          ((part * 2 + firstPiece / piecesPerHalf) * shape.getHalfBytes() +
           firstRow * MatmulShape::swizzleBytes));
    return ArrayRef(pair).slice(depthTile % 2 * 2, 2);
  };

  Terms next(sums);
  for (int64_t first = 0; first < stretch.tiles; first += tilesPerSegment) {
    SmallVector<SmallVector<Fragment, 0>> weights(tile.panels);
    SmallVector<Factors, 2> factors;
    for (int64_t panel : llvm::seq(tile.panels)) {
      for (int64_t offset : llvm::seq(tilesPerSegment))
        weights[panel].push_back(records[panel].decode(first + offset));
      factors.push_back(loadSegmentFactors(stretch, panel, first));
    }
    for (int64_t row = 0; row < tile.rows; row += swizzleRows) {
      for (int64_t panel : llvm::seq(tile.panels)) {
        Fragment products(4, b.zeros(b.getF32Type(), 1));
        // The smallest part first, which truncation would lose otherwise.
        for (int64_t part : llvm::reverse(llvm::seq(shape.parts)))
          for (int64_t offset : llvm::seq(tilesPerSegment))
            products =
                cores.multiply(weights[panel][offset],
                               getRows(row, part, first + offset), products);
        accumulate(
            MutableArrayRef(next).slice(panel * sumsPerPanel + row / 2, 4),
            products, factors[panel]);
      }
    }
  }
  return next;
}

Terms BlockMultiplier::multiplyInWarpGroups(const Stretch &stretch,
                                            ArrayRef<Term> sums) {
  constexpr int64_t tilesPerHalf = tilesPerStep / 2;
  Term rows = cores.describe(stretch.rows);
  Terms next(sums);
  for (int64_t panel : llvm::seq(tile.panels)) {
    TensorCores::Record record(
        cores, layout, stretch.codes + panel * layout.getRecordBytes(), lane);
    for (int64_t first = 0; first < stretch.tiles; first += tilesPerSegment) {
      auto weights = llvm::map_to_vector<0>(
          llvm::seq(first, first + tilesPerSegment),
          [&](int64_t depthTile) { return record.decode(depthTile); });
      Factors factors = loadSegmentFactors(stretch, panel, first);
      SmallVector<std::pair<Fragment, Term>, 0> products;
      for (int64_t part : llvm::reverse(llvm::seq(shape.parts)))
        for (int64_t depthTile : llvm::seq(first, first + tilesPerSegment))
          products.emplace_back(weights[depthTile - first],
                                rows + ((part * 2 + depthTile / tilesPerHalf) *
                                            shape.getHalfBytes() / vectorBytes +
                                        depthTile % tilesPerHalf * 2));
      accumulate(
          MutableArrayRef(next).slice(panel * sumsPerPanel, sumsPerPanel),
          cores.multiplyInWarpGroup(products, tile.rows), factors);
    }
  }
  return next;
}

/// Given all the segments of many rows at once, ptxas starts on more of them
/// than it has registers for. So those come half a step at a time.
Terms BlockMultiplier::multiplyStep(Address stage, ArrayRef<Term> sums) {
  int64_t stretches = tile.rows >= 64 && tilesPerSegment < tilesPerStep ? 2 : 1,
          tiles = tilesPerStep / stretches;
  Address record =
      stage + shape.getRecordsOffset() + ownPanel * layout.getRecordBytes();
  return b.loop(0, stretches, sums, [&](Term half, ArrayRef<Term> running) {
    if (stretches > 1)
      b.emitPtx(".pragma \"nounroll\";", "", {}, {});
    Stretch stretch{stage + half * shape.getHalfBytes(),
                    record + half * (layout.getCodeBytes() / 2),
                    record + layout.getCodeBytes() +
                        half *
                            (tiles / tilesPerSegment * layout.getScaleBytes()),
                    tiles};
    return tile.usesWarpGroups ? multiplyInWarpGroups(stretch, running)
                               : multiplyInWarps(stretch, running);
  });
}

//===----------------------------------------------------------------------===//
// All steps
//===----------------------------------------------------------------------===//

/// After the barrier of a step, the stage of the step before is free.
Terms BlockMultiplier::runWarps(Terms zeros) {
  auto fetch = [&](Term step, Term stage) {
    b.ifElse(step < work.stepCount, [&] {
      copyRecords(step, getStage(stage));
      copyRows(step, getStage(stage));
    });
    b.commitCopies();
  };
  int64_t ahead = tile.stages - 1;
  b.forEach(0, ahead, [&](Term step) { fetch(step, step.to(word)); });
  zeros.push_back(b.constant(word, 0));
  return b.loop(0, work.stepCount, zeros, [&](Term step, ArrayRef<Term> state) {
    Term stage = state.back();
    b.waitForCopies(ahead - 1);
    b.syncThreads();
    fetch(step + ahead, advanceStage(stage, ahead));
    Terms next = multiplyStep(getStage(stage), state.drop_back());
    next.push_back(advanceStage(stage, 1));
    return next;
  });
}

/// Each stage has an mbarrier, which opens when its bulk copy of weights is
/// done and every thread has announced its copies of rows. A thread announces
/// one step ahead, so warp groups can drift apart, and one decodes while
/// another multiplies. An open barrier also shows that the stage two steps back
/// is free.
Terms BlockMultiplier::runWarpGroups(Terms zeros) {
  auto getBarrier = [&](Term stage) {
    return shared + shape.getBarriersOffset() +
           (stage * 8).to(b.getIndexType());
  };
  // Bulk copies and wgmma do not otherwise see what threads wrote.
  auto publish = [&] {
    NVVM::FenceProxyOp::create(
        b, NVVM::ProxyKind::async_shared,
        b.getAttr<NVVM::SharedSpaceAttr>(NVVM::SharedSpace::shared_cta));
  };
  auto fetch = [&](Term step, Term stage) {
    b.ifElse(step < work.stepCount, [&] {
      b.ifElse(thread.equals(0), [&] {
        Term bytes = (work.panelCount * layout.getRecordBytes()).to(word);
        NVVM::MBarrierExpectTxOp::create(b, getBarrier(stage), bytes);
        b.emitPtx("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::"
                  "bytes [$0], [$1], $2, [$3];",
                  "l,l,r,l", {},
                  {getStage(stage) + shape.getRecordsOffset(), getWeights(step),
                   bytes, getBarrier(stage)});
      });
      copyRows(step, getStage(stage));
    });
    b.commitCopies();
  };
  auto announce = [&](Term stage, int64_t laterSteps) {
    b.waitForCopies(laterSteps);
    publish();
    NVVM::MBarrierArriveOp::create(b, b.getI64Type(), getBarrier(stage),
                                   /*count=*/Value());
  };

  b.ifElse(thread < tile.stages, [&] {
    NVVM::MBarrierInitOp::create(b, getBarrier(thread.to(word)),
                                 b.constant(word, shape.getThreads()),
                                 /*predicate=*/Value());
    publish();
  });
  b.syncThreads();
  int64_t ahead = tile.stages - 2;
  b.forEach(0, ahead, [&](Term step) { fetch(step, step.to(word)); });
  announce(b.constant(word, 0), ahead - 1);
  zeros.append(2, b.constant(word, 0));
  return b.loop(0, work.stepCount, zeros, [&](Term step, ArrayRef<Term> state) {
    Term stage = state.end()[-2], parity = state.back(),
         following = advanceStage(stage, 1);
    b.repeat({}, [&](ArrayRef<Term>) -> Terms {
      return {
          b.emitPtx("mbarrier.try_wait.parity.shared::cta.b64 $0, [$1], $2;",
                    "=b,l,r", b.getI1Type(), {getBarrier(stage), parity})
              .front() ^
          1};
    });
    announce(following, ahead - 2);
    fetch(step + ahead, advanceStage(stage, ahead));
    b.syncWarp();
    Terms next = multiplyStep(getStage(stage), state.drop_back(2));
    next.append({following, parity ^ following.equals(0).to(word)});
    return next;
  });
}

void BlockMultiplier::storeSums(ArrayRef<Term> sums) {
  b.syncThreads();
  for (int64_t panel : llvm::seq(tile.panels)) {
    Factors factors;
    if (layout.hasOneGroup()) {
      Term real = work.firstPanel + (ownPanel + panel).min(work.panelCount - 1);
      factors = loadFactors(
          work.packed +
          layout.getScalesOffset(work.batch, b.index(0), real, b.index(0)));
    }
    Address corner =
        shared + (lane % 4 * 2 * shape.getSumsPitch() +
                  ((ownPanel + panel) * FragmentsAttr::width + lane / 4) * 4);
    for (int64_t index : llvm::seq(sumsPerPanel)) {
      Term sum = sums[panel * sumsPerPanel + index];
      int64_t row = index / 4 * 8 + index % 2, isFar = index / 2 % 2;
      b.store(factors[isFar] ? sum * factors[isFar] : sum, b.getF32Type(),
              corner + (row * shape.getSumsPitch() + isFar * 8 * 4));
    }
  }
  b.syncThreads();
}

void quant_peft::multiplyBlock(CudaBuilder &b, CudaEmitter &elements,
                               const MatmulShape &shape,
                               const MatmulWork &work) {
  BlockMultiplier(b, elements, shape, work).run();
}
