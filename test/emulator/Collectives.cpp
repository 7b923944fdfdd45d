//===- Collectives.cpp - What threads do together -------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// The layouts of fragments are those of the PTX manual's figures. Every mask
// is taken to name the whole warp, and threads that have ended take part with
// whatever their registers hold.
//
//===----------------------------------------------------------------------===//

#include "Machine.h"

#include <cmath>
#include <cstring>

using namespace emulator;
using Operands = std::vector<std::vector<Operand>>;
using Party = std::span<Thread>;

static constexpr size_t warpGroupSize = 4 * warpSize;
static constexpr Type f32 = {'f', 32};

static Instruction together(size_t scope,
                            const std::function<void(Party)> &run) {
  return {nullptr,
          [=](Party party) {
            if (scope != wholeBlock && party.size() != scope)
              throw Fault("a warp or a warp group is not whole");
            run(party);
          },
          scope};
}

static Instruction uniteBits(size_t scope, Operand result, Operand source,
                             uint64_t mask) {
  return together(scope, [=](Party party) {
    uint64_t bits = 0;
    for (const Thread &thread : party)
      bits |=
          thread.state == Thread::State::Done ? 0 : thread.get(source) & mask;
    for (const Thread &thread : party)
      thread.set(result, bits);
  });
}

static void shuffle(const Operands &operands, bool isButterfly, Party warp) {
  std::array<uint64_t, warpSize> values;
  for (size_t lane = 0; lane < warpSize; ++lane)
    values[lane] =
        warp[((isButterfly ? lane : 0) ^ warp[lane].get(operands[2][0])) %
             warpSize]
            .get(operands[1][0]);
  for (size_t lane = 0; lane < warpSize; ++lane)
    warp[lane].set(operands[0][0], values[lane]);
}

/// Thread `8 * m + r` has the address of row `r` of matrix `m`.
static void loadMatrices(const Operands &operands, bool transposes,
                         Party warp) {
  std::array<std::array<uint16_t, 8>, warpSize> rows;
  for (size_t row = 0; row < 8 * operands[0].size(); ++row)
    std::memcpy(rows[row].data(),
                access(warp[row], 's', warp[row].get(operands[1][0]), 16, 16),
                16);
  for (size_t matrix = 0; matrix < operands[0].size(); ++matrix) {
    for (size_t lane = 0; lane < warpSize; ++lane) {
      auto read = [&](size_t column) -> uint32_t {
        return transposes ? rows[matrix * 8 + column][lane / 4]
                          : rows[matrix * 8 + lane / 4][column];
      };
      warp[lane].set(operands[0][matrix],
                     read(lane % 4 * 2) | read(lane % 4 * 2 + 1) << 16);
    }
  }
}

using Line = std::array<double, 16>;

/// The rows of A, 16 by 16.
static std::array<Line, 16>
gatherRows(Party warp, const std::vector<Operand> &registers, Type type) {
  std::array<Line, 16> rows;
  for (size_t lane = 0; lane < warpSize; ++lane)
    for (size_t i = 0; i < 8; ++i)
      rows[lane / 4 + (i / 2 % 2) * 8][lane % 4 * 2 + i % 2 + (i / 4) * 8] =
          type.toReal(warp[lane].get(registers[i / 2]) >> i % 2 * 16);
  return rows;
}

/// Like the hardware, truncates the sum. `addends` may be empty.
static void multiply(Party warp, const std::array<Line, 16> &rows,
                     std::span<const Line> columns,
                     const std::vector<Operand> &addends,
                     const std::vector<Operand> &results) {
  std::vector<float> sums(results.size());
  for (size_t lane = 0; lane < warpSize; ++lane) {
    for (size_t i = 0; i < results.size(); ++i) {
      const Line &row = rows[lane / 4 + (i / 2 % 2) * 8],
                 &column = columns[i / 4 * 8 + lane % 4 * 2 + i % 2];
      double sum = addends.empty() ? 0 : f32.toReal(warp[lane].get(addends[i]));
      for (size_t k = 0; k < row.size(); ++k)
        sum += row[k] * column[k];
      sums[i] = static_cast<float>(sum);
      if (std::isfinite(sums[i]) && std::abs(sums[i]) > std::abs(sum))
        sums[i] = std::nextafter(sums[i], 0.0F);
    }
    for (size_t i = 0; i < results.size(); ++i)
      warp[lane].set(results[i], f32.fromReal(sums[i]));
  }
}

static void multiplyInWarp(const Operands &operands, Type type, Party warp) {
  std::array<Line, 8> columns;
  for (size_t lane = 0; lane < warpSize; ++lane)
    for (size_t i = 0; i < 4; ++i)
      columns[lane / 4][lane % 4 * 2 + i % 2 + (i / 2) * 8] =
          type.toReal(warp[lane].get(operands[2][i / 2]) >> i % 2 * 16);
  multiply(warp, gatherRows(warp, operands[1], type), columns, operands[3],
           operands[0]);
}

/// Of signed bytes, 16 by 32 by 8.
static void multiplyBytesInWarp(const Operands &operands, Party warp) {
  auto read = [&](size_t operand, size_t line, size_t k) {
    size_t number = operand == 1 ? k / 16 * 2 + line / 8 : k / 16;
    return static_cast<int8_t>(
        warp[line % 8 * 4 + k % 16 / 4].get(operands[operand][number]) >>
        k % 4 * 8);
  };
  std::array<std::array<uint64_t, 4>, warpSize> sums;
  for (size_t lane = 0; lane < warpSize; ++lane) {
    for (size_t i = 0; i < 4; ++i) {
      sums[lane][i] = warp[lane].get(operands[3][i]);
      for (size_t k = 0; k < 32; ++k)
        sums[lane][i] +=
            static_cast<uint64_t>(int64_t{read(1, lane / 4 + i / 2 * 8, k)} *
                                  read(2, lane % 4 * 2 + i % 2, k));
    }
  }
  for (size_t lane = 0; lane < warpSize; ++lane)
    for (size_t i = 0; i < 4; ++i)
      warp[lane].set(operands[0][i], sums[lane][i]);
}

/// With A in registers, and B along K in 128-byte swizzled rows. It is done at
/// once, which is faithful only if the wait follows with nothing in between.
static void multiplyInWarpGroup(const Operands &operands, Type type,
                                Party group) {
  uint64_t descriptor = group[0].get(operands[2][0]);
  for (const Thread &thread : group)
    if (thread.get(operands[2][0]) != descriptor || descriptor >> 62 != 1 ||
        (descriptor >> 49 & 7))
      throw Fault("wgmma needs one descriptor, of 128-byte swizzled rows");
  uint64_t start = (descriptor & 0x3fff) << 4,
           stride = (descriptor >> 32 & 0x3fff) << 4;
  std::vector<Line> columns(operands[0].size() * 2);
  for (size_t n = 0; n < columns.size(); ++n) {
    for (size_t k = 0; k < 16; ++k) {
      uint64_t address = start + n / 8 * stride + n % 8 * 128 + k * 2;
      uint16_t bits;
      std::memcpy(
          &bits, access(group[0], 's', address ^ (address >> 7 & 7) << 4, 2, 2),
          2);
      columns[n][k] = type.toReal(bits);
    }
  }
  bool accumulates = group[0].get(operands[3][0]) & 1;
  for (size_t first = 0; first < warpGroupSize; first += warpSize) {
    Party warp = group.subspan(first, warpSize);
    multiply(warp, gatherRows(warp, operands[1], type), columns,
             accumulates ? operands[0] : std::vector<Operand>(), operands[0]);
  }
}

Instruction emulator::decodeCollective(const Statement &statement) {
  const std::string &name = statement.words.front();
  const Operands &operands = statement.operands;
  if (name == "bar" && statement.has("red"))
    return statement.has("or")
               ? uniteBits(wholeBlock, operands[0][0], operands[2][0], 1)
               : Instruction();
  if (name == "elect")
    return together(warpSize, [result = operands[0][1]](Party warp) {
      for (const Thread &thread : warp)
        thread.set(result, &thread == warp.data());
    });
  if (name == "bar" && operands.size() == 1)
    return together(statement.has("warp") ? warpSize : wholeBlock,
                    [](Party) {});
  if (name == "redux" && statement.has("or"))
    return uniteBits(warpSize, operands[0][0], operands[1][0], UINT32_MAX);
  if (name == "shfl" && (statement.has("bfly") || statement.has("idx")))
    return together(warpSize,
                    std::bind_front(shuffle, operands, statement.has("bfly")));
  if (name == "ldmatrix")
    return together(warpSize, std::bind_front(loadMatrices, operands,
                                              statement.has("trans")));
  if (name == "mma" && statement.has("m16n8k16"))
    return together(warpSize, std::bind_front(multiplyInWarp, operands,
                                              findTypes(statement)[1]));
  if (name == "mma" && statement.has("m16n8k32") && statement.has("s8"))
    return together(warpSize, std::bind_front(multiplyBytesInWarp, operands));
  if (name == "wgmma" && statement.has("mma_async"))
    return together(warpGroupSize,
                    std::bind_front(multiplyInWarpGroup, operands,
                                    findTypes(statement)[1]));
  if (name == "wgmma")
    return together(warpSize, [](Party) {});
  return {};
}
