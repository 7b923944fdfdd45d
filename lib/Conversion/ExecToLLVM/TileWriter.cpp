//===- TileWriter.cpp - Stores the rows of a matmul -----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "TileWriter.h"

#include "IntegerDot.h"

#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;
using namespace mlir::quant_peft;
using exec::DepthAttr;
using exec::TilesAttr;

void TileWriter::storeQuantized(Term values, Address record) {
  auto reduce = [&](vector::CombiningKind kind, Term vector) {
    return b.term(Value(vector::ReductionOp::create(b, kind, vector)));
  };
  // As integers, magnitudes keep their order and NaN is the largest, so it
  // reaches the step and from there the result.
  Term size =
      reduce(vector::CombiningKind::MAXSI, values.abs().bitcast(b.getI32Type()))
          .bitcast(b.getF32Type());
  Term inverse = size.like(127) / size;
  constexpr float largest = std::numeric_limits<float>::max();
  inverse = (inverse < largest).select(inverse, largest);
  // This addition leaves the nearest integer in the low bits.
  Term codes = (values * inverse + 0x1.8p23).bitcast(b.getI32Type());
  b.store(codes.to(b.getI8Type()), b.getI8Type(), record);
  b.store(size / 127, b.getF32Type(), record + TilesAttr::stepOffset);
  int64_t count = tiles.getSlotsPerCorrection();
  for (int64_t slot = 0; slot < DepthAttr::block; slot += count) {
    Term sum =
        reduce(vector::CombiningKind::ADD, b.getLanes(codes, slot, count))
            .to(b.getI16Type());
    Term correction =
        chooseDotKind(b.chip) == DotKind::Pairs
            ? b.splat(sum * (-exec::PanelsAttr::nibbleBias / 2), 2)
            : sum.to(b.getI32Type()) * -exec::PanelsAttr::nibbleBias;
    b.store(correction, correction.getElementType(),
            record + tiles.getCorrectionOffset(slot));
  }
}

Address TileWriter::locateRecord(Term row, Term record) {
  Term inBatch = tiles.getBatches() == 1 ? row : row % rows.perBatch;
  Term inTile = inBatch % tiles.getHeight();
  Term height = (rows.perBatch - (inBatch - inTile)).min(tiles.getHeight());
  return output + (row - inTile) * tiles.getRowBytes() +
         (record * height + inTile) * tiles.getRecordBytes();
}

void TileWriter::write(Term row, Term record, int64_t count,
                       function_ref<Term(int64_t)> read) {
  SmallVector<Term> pieces;
  int64_t width = std::max(DepthAttr::chunk,
                           elements.fitLanes(b.chip.getTuning().registerLanes));
  for (int64_t done = 0; done < count; done += width) {
    int64_t lanes = std::min(width, count - done);
    pieces.push_back(
        elements.withLanes(lanes, [&] { return b.splat(read(done), lanes); }));
  }
  if (int64_t padding = getSlotsPerRecord() - count)
    pieces.push_back(b.zeros(b.getF32Type(), padding));
  if (tiles.isQuantized())
    storeQuantized(b.concatenate(pieces), locateRecord(row, record));
  else
    b.store(b.concatenate(pieces), b.getF32Type(), locateRecord(row, record));
}
