//===- BlockDot.cpp - Integer products of a block of rows -----------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "BlockDot.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

using namespace mlir;
using namespace mlir::quant_peft;
using exec::BitPlane;
using exec::DepthAttr;
using exec::PanelsAttr;
using Terms = CpuBuilder::Terms;

/// The slots in the four bytes of a lane.
static constexpr int64_t quadSlots = 4;

BlockDot::BlockDot(CpuBuilder &builder, exec::TilesAttr tiles, int64_t lanes,
                   int64_t lowest, int64_t highest)
    : b(builder), tiles(tiles), kind(chooseDotKind(builder.chip)), lanes(lanes),
      bias(
          static_cast<int64_t>(llvm::bit_ceil(static_cast<uint64_t>(-lowest)))),
      largestByte(bias + highest), isWide(largestByte > INT8_MAX) {
  if (isWide)
    bias = kind == DotKind::UnsignedQuads ? -INT8_MIN : 0;
}

BlockDot::BlockDot(CpuBuilder &builder, exec::TilesAttr tiles,
                   PanelsAttr stored, ArrayRef<Term> distances)
    : BlockDot(
          builder, tiles, (1 + std::ssize(distances)) * PanelsAttr::width,
          static_cast<int64_t>(stored.getScheme().getValue().getLowestLevel()),
          static_cast<int64_t>(
              stored.getScheme().getValue().getHighestLevel())) {
  panels = stored;
  others.assign(distances);
  if (!isWide && stored.getScheme().hasMinimum())
    bias = 0;
}

// Weights

/// The first or second four slots of a chunk of one panel, a column to a lane.
Term BlockDot::decodeQuad(Address chunk, int64_t half) {
  const qpf::Scheme &scheme = panels.getScheme().getValue();
  PanelDecoder decoder(b, panels, b.index(0), PanelsAttr::width);
  Term slot = b.index(half * quadSlots), bytes;
  for (const BitPlane &plane : BitPlane::split(scheme.getBits())) {
    auto [words, offsets] = decoder.loadWords(chunk, plane, slot);
    if (plane.bits == 8)
      return bias ? words ^ static_cast<int32_t>(0x80808080) : words;
    // A higher plane's bits may have to move either way.
    Term moved =
        plane.firstBit
            ? b.term(Value(LLVM::FshrOp::create(
                  b, words, words,
                  b.splat((offsets - plane.firstBit) & 31, PanelsAttr::width))))
            : words.shiftRightLogical(offsets);
    moved = moved & (plane.getMask() << plane.firstBit) * 0x01010101;
    bytes = bytes ? bytes | moved : moved;
  }
  if (!scheme.hasTable())
    return bytes;
  std::array<uint8_t, 16> table = {};
  for (auto [byte, level] : llvm::zip(table, scheme.getTable()))
    byte = static_cast<uint8_t>(static_cast<int64_t>(level) + bias);
  return b.reinterpret(
      shuffleBytes(b, table, b.reinterpret(bytes, b.getI8Type())),
      b.getI32Type());
}

/// `slot` counts within the piece.
Term BlockDot::loadQuad(const Piece &piece, int64_t slot) {
  if (piece.isDecoded)
    return b.load(b.getI32Type(), lanes, piece.chunks + slot * lanes,
                  lanes * quadSlots);
  Address chunk =
      piece.chunks + slot / DepthAttr::chunk * panels.getChunkBytes();
  int64_t half = slot / quadSlots % 2;
  Terms quads = {decodeQuad(chunk, half)};
  for (const Term &distance : others)
    quads.push_back(decodeQuad(chunk + distance, half));
  return b.concatenate(quads);
}

Term BlockDot::findSizes(Term quad) {
  Term levels = b.reinterpret(quad, b.getI8Type());
  return b.reinterpret(applySigns(b, levels, levels), b.getI32Type());
}

void BlockDot::decode(const Piece &piece, Address target) {
  auto store = [&](Term quad, int64_t slot) {
    b.store(quad, b.getI32Type(), target + slot * lanes, lanes * quadSlots);
  };
  for (int64_t slot = 0; slot < piece.numSlots; slot += quadSlots) {
    Term quad = loadQuad(piece, slot);
    store(quad, slot);
    if (isWide)
      store(findSizes(quad), piece.numSlots + slot);
  }
}

// Activations

/// The four bytes at `from`, repeated for every column.
Term BlockDot::broadcastWord(Address from, Type lane) {
  return b.reinterpret(b.splat(b.load(b.getI32Type(), 1, from), lanes), lane);
}

Term BlockDot::loadCorrection(Address record, int64_t firstSlot) {
  Address from = record + tiles.getCorrectionOffset(firstSlot);
  return b
      .load(kind == DotKind::Pairs ? b.getI16Type() : b.getI32Type(), 1, from)
      .to(b.getF32Type());
}

Term BlockDot::repeatCorrection(Address record, int64_t firstSlot) {
  if (kind != DotKind::Pairs)
    return loadCorrection(record, firstSlot);
  Address from = record + tiles.getCorrectionOffset(firstSlot);
  // Converting a scalar, and then repeating it, takes more instructions.
  constexpr int64_t perRegister = 8;
  Term words = pin(b, b.splat(b.load(b.getI32Type(), 1, from), perRegister));
  return b.concatenate(
      Terms(lanes / perRegister, (words >> 16).to(b.getF32Type())));
}

double BlockDot::getSumPerCorrection() const {
  return (kind == DotKind::Pairs ? -2.0 : -1.0) / PanelsAttr::nibbleBias;
}

/// What the sums of a row start from.
Term BlockDot::cancelBias(Address record, int64_t firstSlot) {
  if (!bias)
    return b.zeros(b.getI32Type(), lanes);
  Address from = record + tiles.getCorrectionOffset(firstSlot);
  Term correction = kind == DotKind::Pairs
                        ? addPairs(b, broadcastWord(from, b.getI16Type()))
                        : broadcastWord(from, b.getI32Type());
  return bias < PanelsAttr::nibbleBias
             ? correction >> llvm::Log2_64(PanelsAttr::nibbleBias / bias)
             : correction * (bias / PanelsAttr::nibbleBias);
}

// Products

/// Sums stay in i16 for as long as they surely fit. For nibbles that is a whole
/// block, even from its correction.
Terms BlockDot::multiplyInPairs(const Piece &piece) {
  Type i8 = b.getI8Type(), i16 = b.getI16Type();
  int64_t run = INT16_MAX / (2 * largestByte * INT8_MAX) * quadSlots;
  bool startsNarrow = bias == PanelsAttr::nibbleBias && run >= DepthAttr::block;
  Terms totals(piece.records.size()), sums(totals);
  for (auto [record, total, sum] : llvm::zip(piece.records, totals, sums)) {
    if (startsNarrow)
      sum = broadcastWord(record + tiles.getCorrectionOffset(piece.firstSlot),
                          i16);
    else if (bias)
      total = cancelBias(record, piece.firstSlot);
  }
  auto add = [](Term sum, Term term) { return sum ? sum + term : term; };
  for (int64_t slot = 0; slot < piece.numSlots; slot += quadSlots) {
    Term weights = b.reinterpret(loadQuad(piece, slot), i8);
    int64_t done = slot + quadSlots;
    for (auto [record, total, sum] : llvm::zip(piece.records, totals, sums)) {
      Term activations = broadcastWord(record + piece.firstSlot + slot, i8);
      sum = pin(b, add(sum, multiplyBytePairs(b, weights, activations)));
      if (done % run == 0 || done == piece.numSlots)
        total = add(total, addPairs(b, std::exchange(sum, {})));
      if (run == quadSlots)
        total = pin(b, total);
    }
  }
  return totals;
}

/// Whole bytes move their signs to the activations, and widen after each
/// product.
Terms BlockDot::multiplyWithSigns(const Piece &piece) {
  Type i8 = b.getI8Type();
  Terms sums(piece.records.size(), b.zeros(b.getI32Type(), lanes));
  for (int64_t slot = 0; slot < piece.numSlots; slot += quadSlots) {
    Term quad = loadQuad(piece, slot), levels = b.reinterpret(quad, i8),
         sizes = b.reinterpret(piece.isDecoded
                                   ? loadQuad(piece, piece.numSlots + slot)
                                   : findSizes(quad),
                               i8);
    for (auto [record, sum] : llvm::zip(piece.records, sums)) {
      Term activations = applySigns(
          b, broadcastWord(record + piece.firstSlot + slot, i8), levels);
      sum = pin(b, sum + addPairs(b, multiplyBytePairs(b, sizes, activations)));
    }
  }
  return sums;
}

Terms BlockDot::multiplyInQuads(const Piece &piece) {
  int64_t height = std::ssize(piece.records);
  Type i8 = b.getI8Type(), i32 = b.getI32Type(), i64 = b.getI64Type();
  auto locate = [&](int64_t row, int64_t slot) {
    return piece.records[row] + piece.firstSlot + slot;
  };
  Terms sums = llvm::map_to_vector(piece.records, [&](Address record) {
    return cancelBias(record, piece.firstSlot);
  });
  // With i8mm, rows go in pairs, whose sums alternate two columns at a time.
  Terms pairs(b.chip.hasFeature("i8mm") ? height / 2 : 0,
              b.zeros(i32, 2 * lanes));
  for (int64_t slot = 0; slot < piece.numSlots; slot += DepthAttr::chunk) {
    std::array quads = {loadQuad(piece, slot),
                        loadQuad(piece, slot + quadSlots)};
    for (int64_t row = 0; row < 2 * std::ssize(pairs); row += 2) {
      auto repeatRow = [&](int64_t which) {
        return b.splat(b.load(i64, 1, locate(which, slot)), lanes / 2);
      };
      pairs[row / 2] = addMatrixProducts(
          b, pairs[row / 2],
          b.reinterpret(b.interleave(repeatRow(row), repeatRow(row + 1)), i8),
          b.reinterpret(b.interleave(quads[0], quads[1]), i8));
    }
    for (int64_t half : {0, 1})
      for (int64_t row : llvm::seq<int64_t>(2 * std::ssize(pairs), height))
        sums[row] = addQuadProducts(
            b, sums[row], b.reinterpret(quads[half], i8),
            broadcastWord(locate(row, slot + half * quadSlots), i8));
  }
  for (int64_t row : llvm::seq<int64_t>(2 * std::ssize(pairs)))
    sums[row] =
        sums[row] + b.reinterpret(b.getLanes(b.reinterpret(pairs[row / 2], i64),
                                             row % 2, lanes / 2, 2),
                                  i32);
  return sums;
}

Terms BlockDot::multiply(const Piece &piece) {
  if (kind != DotKind::Pairs)
    return multiplyInQuads(piece);
  return isWide ? multiplyWithSigns(piece) : multiplyInPairs(piece);
}
