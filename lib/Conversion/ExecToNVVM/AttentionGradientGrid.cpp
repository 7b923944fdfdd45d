//===- AttentionGradientGrid.cpp - The gradient of attention --------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// A block owns 64 rows, or else 64 keys, and goes through tiles of the other
// side. All products run on tensor cores, as sums of bf16 terms. Their operands
// pass through shared memory in chunks of columns, so any head fits.
//
//===----------------------------------------------------------------------===//

#include "AttentionBlock.h"

#include "TensorCores.h"

#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;
using namespace mlir::quant_peft;
using exec::QueryGradientOp;

static constexpr int64_t side = 16, ownCount = 4 * side, chunkColumns = 64,
                         maxTerms = 3;
/// With an odd number of 16-byte pieces, rows start in different banks.
static constexpr int64_t pitch = chunkColumns * 2 + vectorBytes;
static constexpr int64_t tileOffset = maxTerms * ownCount * pitch;

namespace {
/// Some columns of the result. They are the sum of a tensor's rows, each times
/// a share if `ofValues`, and else times the gradient of a product.
struct Chunk {
  Value tensor;
  int64_t first, count, firstInResult;
  bool ofValues;

  int64_t countSums() const { return llvm::divideCeilSigned(count, side) * 8; }
};

class AttentionGradient : AttentionOperands {
public:
  AttentionGradient(GridContext context, AttentionOpInterface op, Value earlier,
                    Value cotangent, ArrayRef<Chunk> chunks)
      : AttentionOperands(context, op), earlier(earlier), cotangent(cotangent),
        chunks(chunks), ownsKeys(isa<exec::KeyGradientOp>(op)),
        f32(b.getF32Type()), cores(b, b.getBF16Type()),
        numOwn(ownsKeys ? numKeys : numRows),
        numOthers(ownsKeys ? numRows : numKeys),
        tileCount(depth > chunkColumns ? side : 2 * side) {}

  Grid createGrid() {
    return {ownsKeys ? "key_gradient" : "query_gradient",
            b.multiply(getGridExtents()), threads,
            [*this]() mutable { emit(); },
            tileOffset + maxTerms * tileCount * pitch};
  }

private:
  SmallVector<Term> getGridExtents() const {
    SmallVector<Term> extents = batchExtents;
    extents.push_back(numOwn.divideCeil(ownCount));
    return extents;
  }
  /// Of the score or the sum at `index` among a thread's.
  static int64_t getHalf(int64_t index) { return index / 2 % 2; }
  Term getOwn(int64_t index) const {
    return firstOwn + warpRow + lane / 4 + getHalf(index) * 8;
  }
  Term getColumn(int64_t index) const {
    return lane % 4 * 2 + (index / 4 * 8 + index % 2);
  }
  Term getRow(int64_t index) const {
    return ownsKeys ? firstOther + getColumn(index) : getOwn(index);
  }
  Term getKey(int64_t index) const {
    return ownsKeys ? getOwn(index) : firstOther + getColumn(index);
  }
  Position locate(bool isKey, Term number, const LaneIndex &last) {
    return isKey ? locateKey(number.min(numKeys - 1), last)
                 : locateRow(number, last);
  }
  Term readStatistic(int64_t index, int64_t which) {
    return elements.emit(
        earlier, locateRow(getRow(index), elements.indices.constant(which)));
  }

  void copyChunk(Value tensor, bool isOwn, int64_t first, int64_t count);
  std::array<SmallVector<Fragment, 3>, 2>
  loadOthers(Value tensor, int64_t first, Term tile, bool transposes);
  Terms multiplyPairs(Value ofRows, Value ofKeys);
  void mix(const Chunk &chunk, ArrayRef<Term> weights,
           MutableArrayRef<Term> sums);
  Term differentiate(Term product, Term share, Term excess);
  Terms takeKeys(ArrayRef<Term> isSeen, Terms state);
  Terms takeRows(ArrayRef<Term> isSeen, Terms sums);
  Terms takeTile(ArrayRef<Term> state);
  Term computeMean(int64_t half);
  void storeColumn(int64_t index, Term column, Term value);
  void normalize(MutableArrayRef<Term> state);
  void readThreadIndex();
  void emit();

  /// The forward result, or for keys the statistics.
  Value earlier, cotangent;
  SmallVector<Chunk, 2> chunks;
  bool ownsKeys;
  Type f32;
  TensorCores cores;
  Term numOwn, numOthers, firstOwn, firstOther, lane, warpRow;
  /// Of the other side. Wide heads leave registers for half as many.
  int64_t tileCount;
  /// The scores of a tile that a thread has: two of every 8, in two of its own.
  int64_t scoresPerThread = tileCount / 2;
  std::array<Term, 2> means;
};

/// For rows, a thread's state starts with these, for each of its two. The sums
/// follow.
enum RowState : uint8_t { Largest = 0, Sum = 2, Hidden = 4, RowStateSize = 6 };
} // namespace

//===----------------------------------------------------------------------===//
// Products
//===----------------------------------------------------------------------===//

void AttentionGradient::copyChunk(Value tensor, bool isOwn, int64_t first,
                                  int64_t count) {
  Term start = isOwn ? firstOwn : firstOther;
  copyTile(
      tensor, isOwn ? ownCount : tileCount,
      llvm::divideCeilSigned(count, side) * side, b.getBF16Type(),
      b.getSharedMemory() + (isOwn ? 0 : tileOffset), pitch,
      [&](Term row, const LaneIndex &last) {
        return locate(isOwn == ownsKeys, start + row, last);
      },
      [&](Term row) { return start + row < (isOwn ? numOwn : numOthers); },
      first);
}

/// The terms of two B operands, from a square of the other side's tile.
std::array<SmallVector<Fragment, 3>, 2>
AttentionGradient::loadOthers(Value tensor, int64_t first, Term tile,
                              bool transposes) {
  std::array<SmallVector<Fragment, 3>, 2> halves;
  for (int64_t term : llvm::seq(cores.countTerms(tensor))) {
    Fragment both = cores.loadMatrices(
        b.getSharedMemory() + tileOffset +
            ((lane % side + (term * tileCount + first)) * pitch +
             (tile * 2 + lane / side) * vectorBytes),
        transposes);
    for (int64_t half : {0, 1})
      halves[half].push_back(transposes
                                 ? Fragment{both[half * 2], both[half * 2 + 1]}
                                 : Fragment{both[half], both[half + 2]});
  }
  return halves;
}

AttentionGradient::Terms AttentionGradient::multiplyPairs(Value ofRows,
                                                          Value ofKeys) {
  Value own = ownsKeys ? ofKeys : ofRows, other = ownsKeys ? ofRows : ofKeys;
  int64_t columns = getTensorType(own).getShape().back();
  Terms products(scoresPerThread, b.zeros(f32, 1));
  for (int64_t start = 0; start < columns; start += chunkColumns) {
    int64_t count = std::min(chunkColumns, columns - start);
    b.syncThreads();
    copyChunk(own, /*isOwn=*/true, start, count);
    copyChunk(other, /*isOwn=*/false, start, count);
    b.syncThreads();
    products =
        b.loop(0, llvm::divideCeilSigned(count, side), products,
               [&](Term tile, ArrayRef<Term> sums) {
                 if (columns > chunkColumns)
                   b.forbidUnrolling();
                 auto left = llvm::map_to_vector<3>(
                     llvm::seq(cores.countTerms(own)), [&](int64_t term) {
                       return cores.loadMatrices(
                           b.getSharedMemory() +
                           ((warpRow + lane % side + term * ownCount) * pitch +
                            (tile * 2 + lane / side) * vectorBytes));
                     });
                 Terms next;
                 for (int64_t first = 0; first < tileCount; first += side)
                   for (ArrayRef<Fragment> right :
                        loadOthers(other, first, tile, /*transposes=*/false))
                     next.append(cores.multiplyTerms(
                         left, right, sums.slice(next.size(), 4)));
                 return next;
               });
  }
  return products;
}

/// Scores come out of `mma` in the layout that its A operand has.
void AttentionGradient::mix(const Chunk &chunk, ArrayRef<Term> weights,
                            MutableArrayRef<Term> sums) {
  b.syncThreads();
  copyChunk(chunk.tensor, /*isOwn=*/false, chunk.first, chunk.count);
  b.syncThreads();
  for (int64_t first = 0; first < tileCount; first += side) {
    SmallVector<Fragment, 3> left(maxTerms);
    for (int64_t index = first / 2; index < (first + side) / 2; index += 2)
      for (auto [part, registers] : llvm::zip(
               cores.splitPair(weights[index], weights[index + 1], maxTerms),
               left))
        registers.push_back(part);
    MutableArrayRef<Term> rest = sums;
    for (int64_t tile : llvm::seq(chunk.countSums() / 8))
      for (ArrayRef<Fragment> right : loadOthers(
               chunk.tensor, first, b.index(tile), /*transposes=*/true)) {
        llvm::copy(cores.multiplyTerms(left, right, rest.take_front(4)),
                   rest.begin());
        rest = rest.drop_front(4);
      }
  }
}

//===----------------------------------------------------------------------===//
// Tiles
//===----------------------------------------------------------------------===//

/// `excess` is the gradient of a share, less the row's mean of those. That of a
/// row that sees nothing is NaN.
Term AttentionGradient::differentiate(Term product, Term share, Term excess) {
  float scale = op.getScale().convertToFloat();
  Term gradient = share * excess * scale;
  if (std::optional<APFloat> cap = op.getSoftCap()) {
    Term squashed =
        (product * scale * (1 / cap->convertToFloat())).apply<math::TanhOp>();
    gradient = gradient * (-(squashed * squashed) + 1);
  }
  return share.equals(0).select(0, gradient);
}

/// An online softmax, whose sums decay as those of the forward kernel do.
AttentionGradient::Terms AttentionGradient::takeKeys(ArrayRef<Term> isSeen,
                                                     Terms state) {
  Terms products = multiplyPairs(op.getQuery(), op.getKey()),
        weights = multiplyPairs(cotangent, op.getValue()), scores;
  std::array<Term, 2> largest = {state[Largest], state[Largest + 1]}, decays;
  for (int64_t index : llvm::seq(scoresPerThread)) {
    scores.push_back(computeScore(products[index], getRow(index), getKey(index),
                                  isSeen[index]));
    largest[getHalf(index)] = largest[getHalf(index)].max(scores.back());
  }
  for (int64_t half : {0, 1}) {
    largest[half] = b.reduceThreads(
        largest[half], 4, [](Term lhs, Term rhs) { return lhs.max(rhs); });
    decays[half] =
        b.approximateExp(std::exchange(state[Largest + half], largest[half]) -
                         getReference(largest[half]));
    state[Sum + half] = state[Sum + half] * decays[half];
  }
  for (int64_t index : llvm::seq(scoresPerThread)) {
    int64_t half = getHalf(index);
    Term share = b.approximateExp(scores[index] - getReference(largest[half]));
    state[Sum + half] = state[Sum + half] + share;
    weights[index] =
        differentiate(products[index], share, weights[index] - means[half]);
  }
  MutableArrayRef<Term> sums = MutableArrayRef(state).drop_front(RowStateSize);
  for (auto [index, sum] : llvm::enumerate(sums))
    sum = sum * decays[getHalf(static_cast<int64_t>(index))];
  for (const Chunk &chunk : chunks) {
    mix(chunk, weights, sums);
    sums = sums.drop_front(chunk.countSums());
  }
  return state;
}

AttentionGradient::Terms AttentionGradient::takeRows(ArrayRef<Term> isSeen,
                                                     Terms state) {
  Terms products = multiplyPairs(op.getQuery(), op.getKey()), shares, weights;
  for (int64_t index : llvm::seq(scoresPerThread)) {
    Term score =
             isSeen[index].select(computeScore(products[index], getRow(index),
                                               getKey(index), isSeen[index]),
                                  getHiddenScore(op)),
         largest = getReference(readStatistic(index, QueryGradientOp::Largest));
    shares.push_back(
        (getRow(index) < numRows)
            .select(b.approximateExp(score - largest) *
                        readStatistic(index, QueryGradientOp::InverseSum),
                    0));
  }
  // After the shares, whose statistics then need no registers any more.
  if (!chunks.front().ofValues)
    weights = multiplyPairs(cotangent, op.getValue());
  for (int64_t index : llvm::seq(static_cast<int64_t>(weights.size())))
    weights[index] = differentiate(
        products[index], isSeen[index].select(shares[index], 0),
        weights[index] - readStatistic(index, QueryGradientOp::Mean));
  MutableArrayRef<Term> sums = state;
  for (const Chunk &chunk : chunks) {
    mix(chunk, chunk.ofValues ? shares : weights, sums);
    sums = sums.drop_front(chunk.countSums());
  }
  return state;
}

AttentionGradient::Terms AttentionGradient::takeTile(ArrayRef<Term> running) {
  // In f32, the exponential of anything less is 0.
  constexpr float minExponent = -104;
  bool hiddenCount = std::isfinite(getHiddenScore(op));
  Terms state(running), isSeen;
  Term isNeeded = b.constant(b.getI1Type(), 0);
  for (int64_t index : llvm::seq(scoresPerThread)) {
    Term exists = (getRow(index) < numRows) & (getKey(index) < numKeys);
    isSeen.push_back(exists &
                     isVisible(getRow(index), getKey(index).min(numKeys - 1)));
    isNeeded = isNeeded | isSeen.back();
    if (hiddenCount && ownsKeys)
      isNeeded = isNeeded | (-readStatistic(index, QueryGradientOp::Largest) +
                                 getHiddenScore(op) >
                             minExponent);
    else if (hiddenCount)
      state[Hidden + getHalf(index)] =
          state[Hidden + getHalf(index)] + (exists ^ isSeen.back()).to(f32);
  }
  return b.onlyIf(b.syncThreadsAny(isNeeded), state, [&] {
    return ownsKeys ? takeRows(isSeen, state) : takeKeys(isSeen, state);
  });
}

//===----------------------------------------------------------------------===//
// Blocks
//===----------------------------------------------------------------------===//

Term AttentionGradient::computeMean(int64_t half) {
  Terms part = b.loop(
      0, llvm::divideCeilSigned(features, 4), b.zeros(f32, 1),
      [&](Term step, ArrayRef<Term> sum) -> Terms {
        Term feature = step * 4 + lane % 4;
        Position position =
            locateRow(getRow(half * 2),
                      elements.indices.uniform(feature.min(features - 1)));
        return {sum[0] + (feature < features)
                             .select(elements.emit(earlier, position) *
                                         elements.emit(cotangent, position),
                                     0)};
      });
  return b.reduceThreads(part[0], 4, std::plus());
}

void AttentionGradient::storeColumn(int64_t index, Term column, Term value) {
  b.ifElse(getOwn(index) < numOwn, [&] {
    elements.store(value, locate(ownsKeys, getOwn(index),
                                 elements.indices.uniform(column)));
  });
}

/// Divides the sums of rows by those of their shares, and stores the
/// statistics.
void AttentionGradient::normalize(MutableArrayRef<Term> state) {
  for (int64_t half : {0, 1}) {
    Term hidden = b.reduceThreads(state[Hidden + half], 4, std::plus()),
         hiddenScore =
             (hidden > 0).select(hidden.like(getHiddenScore(op)), -INFINITY),
         largest = state[Largest + half].max(hiddenScore),
         decay =
             b.approximateExp(state[Largest + half] - getReference(largest)),
         sum = b.reduceThreads(state[Sum + half], 4, std::plus()) * decay +
               hidden * b.approximateExp(hiddenScore - getReference(largest)),
         inverse = sum.equals(0).select(0, sum.like(1) / sum);
    for (auto [index, own] : llvm::enumerate(state.drop_front(RowStateSize)))
      if (getHalf(static_cast<int64_t>(index)) == half)
        own = own * (decay * inverse);
    Term which = lane % 4;
    if (chunks.front().first == 0)
      storeColumn(
          half * 2, which + depth,
          which.equals(+QueryGradientOp::Largest)
              .select(largest, which.equals(+QueryGradientOp::InverseSum)
                                   .select(inverse, means[half])));
  }
}

/// LLVM cannot move this out of a loop. It would else keep every address that
/// follows from the index in a register, and spill.
void AttentionGradient::readThreadIndex() {
  Term index = b.emitPtx("mov.u32 $0, %tid.x;", "=r", b.getI32Type(), {})[0];
  elements.state.thread = (index & (threads - 1)).to(b.getIndexType());
  lane = elements.state.thread % warpSize;
  warpRow = elements.state.thread / warpSize * side;
}

void AttentionGradient::emit() {
  batch = locateItem(elements.indices, elements.state.block, getGridExtents());
  firstOwn = elements.indices.getBase(batch.pop_back_val()) * ownCount;
  firstRow = b.index(0);
  readThreadIndex();

  Terms state(ownsKeys ? 0 : RowStateSize, b.zeros(f32, 1));
  if (!ownsKeys) {
    state[Largest] = state[Largest + 1] = b.constant(f32, -INFINITY);
    means = {computeMean(0), computeMean(1)};
  }
  size_t firstSum = state.size();
  for (const Chunk &chunk : chunks)
    state.append(chunk.countSums(), b.zeros(f32, 1));
  state = b.loop(0, numOthers.divideCeil(tileCount), state,
                 [&](Term tile, ArrayRef<Term> running) {
                   firstOther = tile * tileCount;
                   readThreadIndex();
                   return takeTile(running);
                 });
  readThreadIndex();
  if (!ownsKeys)
    normalize(state);
  ArrayRef<Term> sums = ArrayRef(state).drop_front(firstSum);
  for (const Chunk &chunk : chunks) {
    for (int64_t index : llvm::seq(chunk.countSums()))
      b.ifElse(getColumn(index) < chunk.count, [&] {
        storeColumn(index, getColumn(index) + chunk.firstInResult, sums[index]);
      });
    sums = sums.drop_front(chunk.countSums());
  }
}

static void addChunks(SmallVectorImpl<Chunk> &chunks, Value tensor,
                      bool ofValues) {
  int64_t columns = getTensorType(tensor).getShape().back(),
          start = chunks.empty()
                      ? 0
                      : chunks.back().firstInResult + chunks.back().count;
  for (int64_t first = 0; first < columns; first += chunkColumns)
    chunks.push_back({tensor, first, std::min(chunkColumns, columns - first),
                      start + first, ofValues});
}

/// The sums of two chunks fill a thread's registers.
static Grids planChunks(GridContext context, AttentionOpInterface op,
                        Value earlier, Value cotangent,
                        ArrayRef<Chunk> chunks) {
  Grids grids;
  for (size_t first = 0; first < chunks.size(); first += 2)
    grids.push_back(AttentionGradient(context, op, earlier, cotangent,
                                      chunks.drop_front(first).take_front(2))
                        .createGrid());
  return grids;
}

Grids quant_peft::planQueryGradient(GridContext context, QueryGradientOp op) {
  SmallVector<Chunk> chunks;
  addChunks(chunks, op.getKey(), /*ofValues=*/false);
  return planChunks(context, op, op.getMixed(), op.getCotangent(), chunks);
}

Grids quant_peft::planKeyGradient(GridContext context, exec::KeyGradientOp op) {
  SmallVector<Chunk> chunks;
  addChunks(chunks, op.getQuery(), /*ofValues=*/false);
  addChunks(chunks, op.getCotangent(), /*ofValues=*/true);
  return planChunks(context, op, op.getStatistics(), op.getCotangent(), chunks);
}
