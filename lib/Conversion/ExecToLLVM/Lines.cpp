//===- Lines.cpp - Matrices with a lane for each row ----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Lines.h"

#include "IntegerDot.h"

#include <numeric>

using namespace mlir;
using namespace mlir::quant_peft;

Lines::Lines(CpuBuilder &builder, int64_t rows)
    : b(builder), f32(builder.getF32Type()),
      registerLanes(builder.chip.getTuning().registerLanes) {
  // With a group of lines of sums, this leaves some registers free.
  int64_t maxWidth = registerLanes == 16 ? 4 : 3,
          registers =
              llvm::divideCeilSigned(std::max<int64_t>(rows, 1), registerLanes);
  width = llvm::divideCeilSigned(registers,
                                 llvm::divideCeilSigned(registers, maxWidth));
  lanes = width * registerLanes;
}

Address Lines::allocateZeros(int64_t count) {
  Address lines = allocate(count);
  b.forEach(0, count, [&](Term line) {
    b.store(b.zeros(f32, lanes), f32, get(lines, line));
  });
  return lines;
}

void Lines::forEachRegister(function_ref<void(Term)> body) {
  b.forEach(0, width, [&](Term number) { body(number * registerLanes * 4); });
}

Lines::Terms Lines::transpose(Terms square) {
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

Address Lines::transposeRows(int64_t count,
                             function_ref<Term(Term, int64_t)> read) {
  Matrix rows = allocateMatrix(registerLanes, count);
  Address lines = allocate(rows.pitch);
  forEachRegister([&](Term offset) {
    b.forEach(0, registerLanes, [&](Term row) {
      for (int64_t first = 0; first < count; first += registerLanes)
        b.store(read(offset / 4 + row, first), f32, rows.locate(row, first));
    });
    b.forEach(0, rows.pitch / registerLanes, [&](Term square) {
      Term first = square * registerLanes;
      Terms columns = transpose(
          llvm::map_to_vector(llvm::seq(registerLanes), [&](int64_t row) {
            return loadRegister(rows.locate(b.index(row), first), 0);
          }));
      for (auto [line, column] : llvm::enumerate(columns))
        b.store(column, f32, get(lines, first + line) + offset);
    });
  });
  return lines;
}

void Lines::readRows(Address lines, int64_t count,
                     function_ref<Term(Term, Term)> adjust,
                     function_ref<void(Term, int64_t, Term)> take) {
  Matrix rows = allocateMatrix(registerLanes, count);
  forEachRegister([&](Term offset) {
    b.forEach(0, rows.pitch / registerLanes, [&](Term square) {
      Term first = square * registerLanes;
      Terms parts = transpose(
          llvm::map_to_vector(llvm::seq(registerLanes), [&](int64_t line) {
            Term values = loadRegister(get(lines, first + line) + offset, 0);
            return adjust ? adjust(values, offset) : values;
          }));
      for (auto [row, part] : llvm::enumerate(parts))
        b.store(part, f32,
                rows.locate(b.index(static_cast<int64_t>(row)), first));
    });
    b.forEach(0, registerLanes, [&](Term row) {
      for (int64_t first = 0; first < count; first += registerLanes)
        take(offset / 4 + row, first, loadRegister(rows.locate(row, first), 0));
    });
  });
}

/// Adds to each line of `totals` the sum of `steps * unrolled` lines times its
/// own factors, and stores them. Registers stay apart, since LLVM takes a
/// vector of three lane by lane.
void Lines::accumulate(Address target, Terms totals, Address lines, Term steps,
                       int64_t unrolled,
                       function_ref<Address(Term, int64_t)> locateFactor) {
  totals = b.loop(0, steps, totals, [&](Term step, ArrayRef<Term> running) {
    Terms next(running);
    for (int64_t within : llvm::seq(unrolled)) {
      Term number = step * unrolled + within;
      for (int64_t i : llvm::seq(group * width)) {
        Term factor = b.load(f32, 1, locateFactor(number, i / width));
        next[i] = pinFloats(
            b, b.multiplyAdd(loadRegister(get(lines, number), i % width),
                             factor, next[i]));
      }
    }
    return next;
  });
  for (int64_t i : llvm::seq(group * width))
    b.store(totals[i], f32, target + i * registerLanes * 4);
}

void Lines::multiplyRows(Address target, const Matrix &matrix, Term groups,
                         Address lines) {
  int64_t unrolled = std::gcd(matrix.columns, group);
  b.forEach(0, groups, [&](Term number) {
    Term first = number * group;
    accumulate(get(target, first),
               Terms(group * width, b.zeros(f32, registerLanes)), lines,
               b.index(matrix.columns / unrolled), unrolled,
               [&](Term column, int64_t row) {
                 return matrix.locate(first + row, column);
               });
  });
}

void Lines::addColumns(Address target, const Matrix &matrix, Term groups,
                       Address lines, Address decays) {
  b.forEach(0, llvm::divideCeilSigned(matrix.columns, group), [&](Term number) {
    Term first = number * group;
    Terms totals;
    for (int64_t i : llvm::seq(group * width)) {
      Term earlier = loadRegister(get(target, first), i);
      totals.push_back(decays ? earlier * loadRegister(decays, i % width)
                              : earlier);
    }
    accumulate(get(target, first), totals, lines, groups, group,
               [&](Term row, int64_t column) {
                 return matrix.locate(row, first + column);
               });
  });
}
