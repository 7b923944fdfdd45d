//===- ManyRows.cpp - Attention as in prefill -----------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// With a lane for each row, the softmax crosses no lanes, and both products
// take keys and values as they are stored, one number at a time. Only the
// queries and the result are transposed.
//
//===----------------------------------------------------------------------===//

#include "AttentionRows.h"
#include "IntegerDot.h"

#include "mlir/Dialect/Vector/IR/VectorOps.h"

#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;
using namespace mlir::quant_peft;

namespace {
class ManyRows : public AttentionRows {
public:
  ManyRows(CpuBuilder &builder, CpuEmitter &elements, exec::AttentionOp op,
           Value result, int64_t rows)
      : AttentionRows(builder, elements, op, result) {
    // The registers across a block, which with 4 lines of sums leave some free.
    int64_t maxWidth = registerLanes == 16 ? 4 : 3;
    int64_t registers =
        llvm::divideCeilSigned(std::max<int64_t>(rows, 1), registerLanes);
    height = llvm::divideCeilSigned(
                 registers, llvm::divideCeilSigned(registers, maxWidth)) *
             registerLanes;
  }

private:
  static constexpr int64_t linesAtOnce = 4;

  void start() override;
  void addTile(const Tile &tile) override;
  Term findLowestMaximum() override {
    return b.reduceLanes(vector::CombiningKind::MINIMUMF,
                         b.load(f32, height, maxima));
  }
  void finish() override;

  int64_t pad(int64_t count) const {
    return llvm::divideCeilSigned(count, registerLanes) * registerLanes;
  }
  /// A line has a float for each row.
  Address getLine(Address lines, Term::Operand number) {
    return lines + b.asIndex(number) * (height * 4);
  }
  Terms transpose(Terms square);
  void storeAsLines(Address lines, int64_t count,
                    function_ref<Term(Term, int64_t)> readRow);
  void copyTile(Value tensor, Term firstKey);
  void multiply(Address target, Address lines, Term steps, int64_t unrolled,
                function_ref<Address(Term, int64_t)> locateFactor,
                bool decayed);
  void takeSoftmax(const Tile &tile, Term offset);

  /// The tile's keys up to the last that counts, in groups of `linesAtOnce`.
  Term keyGroups;
  /// These are lines, but for `copied`, which has the keys or values of a tile.
  Address queries, products, scores, biases, maxima, sums, decays, mixed,
      copied;
};
} // namespace

ManyRows::Terms ManyRows::transpose(Terms square) {
  for (int64_t done = 1; done < registerLanes; done *= 2) {
    Terms next;
    for (int64_t i : llvm::seq(registerLanes / 2)) {
      Term both = b.interleave(square[i], square[i + registerLanes / 2]);
      next.append({b.getLanes(both, 0, registerLanes),
                   b.getLanes(both, registerLanes, registerLanes)});
    }
    square = next;
  }
  return square;
}

/// `readRow` gives a register of a row's `count` floats, from some first one.
void ManyRows::storeAsLines(Address lines, int64_t count,
                            function_ref<Term(Term, int64_t)> readRow) {
  int64_t pitch = pad(count);
  Address rows = b.allocateOnStack(registerLanes * pitch * 4);
  b.forEach(0, height / registerLanes, [&](Term group) {
    b.forEach(0, registerLanes, [&](Term row) {
      for (int64_t first = 0; first < count; first += registerLanes)
        b.store(readRow(group * registerLanes + row, first), f32,
                rows + (row * pitch + first) * 4);
    });
    b.forEach(0, pitch / registerLanes, [&](Term square) {
      Term first = square * registerLanes;
      Terms columns = transpose(
          llvm::map_to_vector(llvm::seq(registerLanes), [&](int64_t row) {
            return b.load(f32, registerLanes, rows + (first + row * pitch) * 4);
          }));
      for (auto [line, column] : llvm::enumerate(columns))
        b.store(column, f32,
                getLine(lines, first + line) + group * registerLanes * 4);
    });
  });
}

void ManyRows::start() {
  auto allocate = [&](int64_t lines) {
    return b.allocateOnStack(lines * height * 4);
  };
  queries = allocate(pad(depth));
  // Masking in place would become `vmaskmov`, which is slow on AMD's cores.
  products = allocate(tileKeys);
  scores = allocate(tileKeys);
  biases = allocate(tileKeys);
  maxima = allocate(1);
  sums = allocate(1);
  decays = allocate(1);
  mixed = allocate(pad(features));
  copied = b.allocateOnStack(tileKeys * pad(std::max(depth, features)) * 4);
  storeAsLines(queries, depth, [&](Term row, int64_t first) {
    return readPadded(op.getQuery(), locateRow(row), first, registerLanes);
  });
  b.store(b.constant(b.getLanesType(f32, height), -INFINITY), f32, maxima);
  b.store(b.zeros(f32, height), f32, sums);
  b.forEach(0, pad(features), [&](Term line) {
    b.store(b.zeros(f32, height), f32, getLine(mixed, line));
  });
}

void ManyRows::copyTile(Value tensor, Term firstKey) {
  int64_t pitch = pad(getTensorType(tensor).getShape().back());
  b.forEach(0, keyGroups * linesAtOnce, [&](Term key) {
    for (int64_t first = 0; first < pitch; first += registerLanes)
      b.store(readOfKey(tensor, firstKey + key, first), f32,
              copied + (key * pitch + first) * 4);
  });
}

/// Sets a few lines at `target`, each to the sum of `steps * unrolled` lines
/// times its own factors. With `decayed`, it adds that to what remains of them.
void ManyRows::multiply(Address target, Address lines, Term steps,
                        int64_t unrolled,
                        function_ref<Address(Term, int64_t)> locateFactor,
                        bool decayed) {
  // Registers stay apart, since LLVM takes a vector of three lane by lane.
  int64_t width = height / registerLanes;
  auto load = [&](Address first, int64_t number) {
    return b.load(f32, registerLanes, first + number * registerLanes * 4);
  };
  Terms totals;
  for (int64_t i : llvm::seq(linesAtOnce * width))
    totals.push_back(decayed ? load(target, i) * load(decays, i % width)
                             : b.zeros(f32, registerLanes));
  totals = b.loop(0, steps, totals, [&](Term step, ArrayRef<Term> running) {
    Terms next(running);
    for (int64_t within : llvm::seq(unrolled)) {
      Term number = step * unrolled + within;
      for (int64_t i : llvm::seq(linesAtOnce * width)) {
        Term factor = b.load(f32, 1, locateFactor(number, i / width));
        next[i] =
            pinFloats(b, b.multiplyAdd(load(getLine(lines, number), i % width),
                                       factor, next[i]));
      }
    }
    return next;
  });
  for (int64_t i : llvm::seq(linesAtOnce * width))
    b.store(totals[i], f32, target + i * registerLanes * 4);
}

/// Turns products into shares, for the register at `offset` in each line.
void ManyRows::takeSoftmax(const Tile &tile, Term offset) {
  auto load = [&](Address line) {
    return b.load(f32, registerLanes, line + offset);
  };
  auto store = [&](Term floats, Address line) {
    b.store(floats, f32, line + offset);
  };
  Term earlier = load(maxima);
  Term largest =
      b.loop(
           0, keyGroups * linesAtOnce,
           {earlier, b.load(b.getI32Type(), registerLanes, tile.bits + offset)},
           [&](Term key, ArrayRef<Term> state) -> Terms {
             Term own = computeScores(tile, load(getLine(products, key)),
                                      op.getBias() ? load(getLine(biases, key))
                                                   : Term(),
                                      (state[1] & 1).equals(0) ^ 1);
             store(own, getLine(scores, key));
             // A NaN reaches the result through its share.
             return {(own > state[0]).select(own, state[0]), state[1] >> 1};
           })
          .front();
  Term decay = computeDecay(earlier, largest);
  Term sum = b.loop(0, keyGroups * linesAtOnce, b.zeros(f32, registerLanes),
                    [&](Term key, ArrayRef<Term> running) -> Terms {
                      Term share =
                          computeShares(load(getLine(scores, key)), largest);
                      store(share, getLine(scores, key));
                      return {running[0] + share};
                    })
                 .front();
  store(largest, maxima);
  store(decay, decays);
  store(b.multiplyAdd(load(sums), decay, sum), sums);
}

void ManyRows::addTile(const Tile &tile) {
  keyGroups = (-tile.seen.apply<math::CountLeadingZerosOp>() + tileKeys)
                  .to(b.getIndexType())
                  .divideCeil(linesAtOnce);
  int64_t unrolled = std::gcd(depth, linesAtOnce);
  copyTile(op.getKey(), tile.firstKey);
  b.forEach(0, keyGroups, [&](Term group) {
    Term first = group * linesAtOnce;
    multiply(
        getLine(products, first), queries, b.index(depth / unrolled), unrolled,
        [&](Term index, int64_t key) {
          return copied + ((first + key) * pad(depth) + index) * 4;
        },
        /*decayed=*/false);
  });

  if (op.getBias())
    storeAsLines(biases, tileKeys, [&](Term row, int64_t first) {
      return b.getLanes(readAlongKeys(op.getBias(), row, tile.firstKey), first,
                        registerLanes);
    });
  b.forEach(0, height / registerLanes,
            [&](Term group) { takeSoftmax(tile, group * registerLanes * 4); });

  copyTile(op.getValue(), tile.firstKey);
  b.forEach(0, llvm::divideCeilSigned(features, linesAtOnce), [&](Term group) {
    Term first = group * linesAtOnce;
    multiply(
        getLine(mixed, first), scores, keyGroups, linesAtOnce,
        [&](Term key, int64_t feature) {
          return copied + (key * pad(features) + first + feature) * 4;
        },
        /*decayed=*/true);
  });
}

void ManyRows::finish() {
  int64_t pitch = pad(features);
  Address rows = b.allocateOnStack(registerLanes * pitch * 4);
  b.forEach(0, height / registerLanes, [&](Term group) {
    Term offset = group * registerLanes * 4,
         sum = getDivisor(b.load(f32, registerLanes, sums + offset));
    b.forEach(0, pitch / registerLanes, [&](Term square) {
      Term first = square * registerLanes;
      Terms parts = transpose(
          llvm::map_to_vector(llvm::seq(registerLanes), [&](int64_t line) {
            return b.load(f32, registerLanes,
                          getLine(mixed, first + line) + offset) /
                   sum;
          }));
      for (auto [row, part] : llvm::enumerate(parts))
        b.store(part, f32, rows + (first + row * pitch) * 4);
    });
    b.forEach(0, registerLanes, [&](Term row) {
      for (int64_t first = 0; first < features; first += registerLanes)
        storeFeatures(
            group * registerLanes + row, first,
            b.load(f32, registerLanes, rows + (row * pitch + first) * 4));
    });
  });
}

std::unique_ptr<AttentionRows>
quant_peft::createManyRows(CpuBuilder &builder, CpuEmitter &elements,
                           exec::AttentionOp op, Value result, int64_t rows) {
  return std::make_unique<ManyRows>(builder, elements, op, result, rows);
}
