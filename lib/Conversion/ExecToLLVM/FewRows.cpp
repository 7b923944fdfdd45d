//===- FewRows.cpp - Attention as in decoding -----------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// The rows of a block share each load of a key or a value.
//
//===----------------------------------------------------------------------===//

#include "AttentionRows.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;
using namespace mlir::quant_peft;

namespace {
class FewRows : public AttentionRows {
public:
  FewRows(CpuBuilder &builder, CpuEmitter &elements, exec::AttentionOp op,
          Value result)
      : AttentionRows(builder, elements, op, result),
        paddedDepth(llvm::divideCeilSigned(depth, registerLanes) *
                    registerLanes),
        paddedFeatures(llvm::divideCeilSigned(features, registerLanes) *
                       registerLanes) {
    constexpr int64_t maxHeight = 4;
    // A dynamic extent is most often 1 here, as in decoding.
    int64_t rows = 1;
    for (const Term &extent : rowExtents)
      rows *= std::max<int64_t>(extent.getConstant().value_or(1), 1);
    height =
        llvm::divideCeilSigned(rows, llvm::divideCeilSigned(rows, maxHeight));
  }

private:
  void start() override;
  void addTile(const Tile &tile) override;
  Term findLowestMaximum() override {
    return b.reduceLanes(vector::CombiningKind::MINNUMF,
                         b.load(f32, height, maxima));
  }
  void finish() override;

  void multiplyKeys(Term firstKey);
  Term sumEach(Terms vectors);
  void takeSoftmax(const Tile &tile, Term row);
  void mixValues(Term firstKey);

  int64_t paddedDepth, paddedFeatures;
  /// Each has a part for each row. `partials` has a register for each key.
  Address queries, partials, shares, maxima, sums, mixed;
};
} // namespace

void FewRows::start() {
  auto allocate = [&](int64_t floats) {
    return b.allocateOnStack(height * floats * 4);
  };
  queries = allocate(paddedDepth);
  partials = allocate(tileKeys * registerLanes);
  shares = allocate(tileKeys);
  maxima = allocate(1);
  sums = allocate(tileKeys);
  mixed = allocate(paddedFeatures);
  b.forEach(0, height, [&](Term row) {
    for (int64_t first = 0; first < depth; first += registerLanes)
      b.store(readPadded(op.getQuery(), locateRow(row), first, registerLanes),
              f32, queries + (row * paddedDepth + first) * 4);
    b.store(b.constant(f32, -INFINITY), f32, maxima + row * 4);
    b.store(b.zeros(f32, tileKeys), f32, sums + row * tileKeys * 4);
    b.store(b.zeros(f32, paddedFeatures), f32,
            mixed + row * paddedFeatures * 4);
  });
}

void FewRows::multiplyKeys(Term firstKey) {
  b.forEach(0, tileKeys, [&](Term key) {
    Terms products(height);
    for (int64_t first = 0; first < depth; first += registerLanes) {
      Term part = readOfKey(op.getKey(), firstKey + key, first);
      for (auto [row, product] : llvm::enumerate(products)) {
        Term query = b.load(f32, registerLanes,
                            queries + (row * paddedDepth + first) * 4);
        product = product ? b.multiplyAdd(part, query, product) : part * query;
      }
    }
    for (auto [row, product] : llvm::enumerate(products))
      b.store(product, f32,
              partials + (key + row * tileKeys) * registerLanes * 4);
  });
}

/// A lane for each of `vectors`, with the sum of its lanes.
Term FewRows::sumEach(Terms vectors) {
  while (vectors.size() > 1) {
    for (size_t i : llvm::seq(vectors.size() / 2)) {
      Term both = b.concatenate({vectors[2 * i], vectors[2 * i + 1]});
      vectors[i] = b.getLanes(both, 0, registerLanes, 2) +
                   b.getLanes(both, 1, registerLanes, 2);
    }
    vectors.truncate(vectors.size() / 2);
  }
  return vectors.front();
}

void FewRows::takeSoftmax(const Tile &tile, Term row) {
  Terms products;
  for (int64_t first = 0; first < tileKeys; first += registerLanes)
    products.push_back(
        sumEach(llvm::map_to_vector(llvm::seq(registerLanes), [&](int64_t key) {
          return b.load(f32, registerLanes,
                        partials + (row * tileKeys + (first + key)) *
                                       registerLanes * 4);
        })));
  Term counts = b.term(Value(
      LLVM::BitcastOp::create(b, b.getLanesType(b.getI1Type(), tileKeys),
                              b.load(b.getI32Type(), 1, tile.bits + row * 4))));
  Term scores = computeScores(
      tile, b.concatenate(products),
      op.getBias() ? readAlongKeys(op.getBias(), row, tile.firstKey, tileKeys)
                   : Term(),
      counts);

  Address ownSums = sums + row * tileKeys * 4,
          ownMixed = mixed + row * paddedFeatures * 4;
  auto scale = [&](Address floats, int64_t count, Term factor) {
    b.store(b.load(f32, count, floats) * factor, f32, floats);
  };
  Term earlier = b.load(f32, 1, maxima + row * 4);
  b.ifElse(b.reduceLanes(vector::CombiningKind::OR, scores > earlier), [&] {
    Term largest = b.reduceLanes(vector::CombiningKind::MAXIMUMF, scores),
         factor = b.getLanes(
             computeDecay(b.splat(earlier, registerLanes), largest), 0, 1);
    b.store(largest, f32, maxima + row * 4);
    scale(ownSums, tileKeys, factor);
    scale(ownMixed, paddedFeatures, factor);
  });
  Term weights = computeShares(scores, b.load(f32, 1, maxima + row * 4));
  b.store(weights, f32, shares + row * tileKeys * 4);
  b.store(b.load(f32, tileKeys, ownSums) + weights, f32, ownSums);
}

void FewRows::mixValues(Term firstKey) {
  // As many features at once as leave the sums of all rows in registers.
  int64_t stretch = registerLanes * (registerLanes == 16 || height < 4 ? 4 : 2);
  for (int64_t first = 0; first < features; first += stretch) {
    int64_t width = std::min(stretch, paddedFeatures - first) / registerLanes;
    auto locate = [&](int64_t i) {
      return mixed +
             (i / width * paddedFeatures + first + i % width * registerLanes) *
                 4;
    };
    Terms totals = b.loop(
        0, tileKeys,
        llvm::map_to_vector(
            llvm::seq(height * width),
            [&](int64_t i) { return b.load(f32, registerLanes, locate(i)); }),
        [&](Term key, ArrayRef<Term> running) {
          Terms next(running);
          for (int64_t part : llvm::seq(width)) {
            Term values = readOfKey(op.getValue(), firstKey + key,
                                    first + part * registerLanes);
            for (int64_t row : llvm::seq(height))
              next[row * width + part] = b.multiplyAdd(
                  values, b.load(f32, 1, shares + (key + row * tileKeys) * 4),
                  next[row * width + part]);
          }
          return next;
        });
    for (int64_t i : llvm::seq(height * width))
      b.store(totals[i], f32, locate(i));
  }
}

void FewRows::addTile(const Tile &tile) {
  multiplyKeys(tile.firstKey);
  b.forEach(0, height, [&](Term row) { takeSoftmax(tile, row); });
  mixValues(tile.firstKey);
}

void FewRows::finish() {
  b.forEach(0, height, [&](Term row) {
    Term sum = getDivisor(
        b.reduceLanes(vector::CombiningKind::ADD,
                      b.load(f32, tileKeys, sums + row * tileKeys * 4)));
    for (int64_t first = 0; first < features; first += registerLanes)
      storeFeatures(row, first,
                    b.load(f32, registerLanes,
                           mixed + (row * paddedFeatures + first) * 4) /
                        sum);
  });
}

std::unique_ptr<AttentionRows> quant_peft::createFewRows(CpuBuilder &builder,
                                                         CpuEmitter &elements,
                                                         exec::AttentionOp op,
                                                         Value result) {
  return std::make_unique<FewRows>(builder, elements, op, result);
}
