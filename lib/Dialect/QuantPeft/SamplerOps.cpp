//===- SamplerOps.cpp - Drawing random numbers ----------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Dialect/QuantPeft/QuantPeft.h"

#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace mlir::quant_peft;

//===----------------------------------------------------------------------===//
// Samplers
//===----------------------------------------------------------------------===//

static LogicalResult verifyElementType(SamplerOpInterface op, Type element) {
  auto expect = [&](bool holds, StringRef expected) -> LogicalResult {
    if (!holds)
      return op.emitOpError("draws ") << element << ", expected " << expected;
    return success();
  };
  if (op.getDistribution() == Distribution::Bernoulli)
    return expect(element.isSignlessInteger(1), "i1");
  if (op.getDistribution() == Distribution::Bits)
    return expect(element.isSignlessInteger() &&
                      llvm::is_contained({8u, 16u, 32u, 64u},
                                         element.getIntOrFloatBitWidth()),
                  "i8, i16, i32 or i64");
  return expect(isa<Float16Type, BFloat16Type, Float32Type>(element),
                "f16, bf16 or f32");
}

static bool broadcastsTo(ArrayRef<int64_t> shape, ArrayRef<int64_t> target) {
  return shape.size() <= target.size() &&
         llvm::all_of_zip(shape, target.take_back(shape.size()),
                          [](int64_t extent, int64_t full) {
                            return extent == 1 || mayBeEqual(extent, full);
                          });
}

static LogicalResult verifyParameters(SamplerOpInterface op,
                                      RankedTensorType result) {
  size_t count = op.getParameters().size();
  bool isUniform = op.getDistribution() == Distribution::Uniform;
  size_t expected = op.getDistribution() == Distribution::Bernoulli;
  if (count != expected && !(isUniform && count == 2))
    return op.emitOpError("has ") << count << " parameters, expected "
                                  << expected << (isUniform ? " or 2" : "");
  for (Type type : op.getParameters().getTypes())
    if (auto tensor = dyn_cast<RankedTensorType>(type);
        tensor && !broadcastsTo(tensor.getShape(), result.getShape()))
      return op.emitOpError("has a parameter of type ")
             << type << ", which does not broadcast to " << result;
  return success();
}

LogicalResult SamplerOpInterface::verifyGenerator(KeyType key) {
  Type element = getElementTypeOrSelf(getOperation()->getResult(0));
  unsigned width = element.getIntOrFloatBitWidth();
  if (key.isPallas() && width != 32 && width != 1)
    return emitOpError("draws ")
           << width << " bits, but a Pallas key gives only 32";
  return success();
}

LogicalResult SamplerOpInterface::verifySample() {
  RankedTensorType result = getTensorType(getOperation()->getResult(0));
  if (failed(verifyElementType(*this, result.getElementType())) ||
      failed(verifyParameters(*this, result)))
    return failure();
  ArrayRef<int64_t> sample = result.getShape();
  if (Value key = getKeyOrNull()) {
    ArrayRef<int64_t> batch = getTensorType(key).getShape();
    if (sample.take_front(batch.size()) != batch)
      return emitOpError("returns ")
             << result << ", expected a shape that starts with that of "
             << key.getType();
    sample = sample.drop_front(batch.size());
    if (failed(verifyGenerator(getKeyType(key))))
      return failure();
  }
  // Its sizes are those of the whole array.
  if (isa<SampleBlockOp>(getOperation()))
    return success();
  return verifySizes(*this, sample, getSizes());
}

LogicalResult DropoutOp::verify() {
  double rate = getRate().convertToDouble();
  if (!(rate >= 0 && rate <= 1))
    return emitOpError("has rate ") << rate << ", expected one in [0, 1]";
  return success();
}

OpFoldResult DropoutOp::fold(FoldAdaptor) {
  return getRate().isZero() ? getInput() : OpFoldResult();
}

//===----------------------------------------------------------------------===//
// Blocked samplers
//===----------------------------------------------------------------------===//

/// The tiles that cover `total`, along each axis.
static SmallVector<int64_t> countTiles(ArrayRef<int64_t> total,
                                       ArrayRef<int64_t> tile) {
  SmallVector<int64_t> counts;
  for (auto [whole, part] : llvm::zip(total, tile))
    counts.push_back(ShapedType::isDynamic(whole)
                         ? whole
                         : llvm::divideCeilSigned(whole, part));
  return counts;
}

template <typename Op>
static LogicalResult verifyTiling(Op op) {
  ArrayRef<int64_t> total = op.getTotal(), block = op.getBlock(),
                    tile = op.getTile();
  size_t rank = total.size(), indices = op.getBlockIndex().size();
  if (rank == 0 || block.size() != rank || tile.size() != rank)
    return op.emitOpError("has total, block and tile of ranks ")
           << rank << ", " << block.size() << " and " << tile.size()
           << ", expected one rank above 0";
  if (indices && indices != rank)
    return op.emitOpError("has ")
           << indices << " block indices, expected " << rank;
  for (size_t axis : llvm::seq(rank)) {
    if (tile[axis] < 1 || block[axis] < 1)
      return op.emitOpError("has block [") << block << "] and tile [" << tile
                                           << "], expected positive extents";
    if (ShapedType::isStatic(total[axis]) && total[axis] < 0)
      return op.emitOpError("has a total of ")
             << total[axis] << " on axis " << axis << ", expected at least 0";
    if (block[axis] % tile[axis])
      return op.emitOpError("tile [") << tile << "] does not divide block ["
                                      << block << "] on axis " << axis;
  }
  if (failed(verifySizes(op, total, op.getSizes())))
    return failure();
  if (ShapedType::isDynamicShape(total) || llvm::is_contained(total, 0))
    return success();

  uint64_t last = 0;
  for (auto [whole, tiles] : llvm::zip(total, countTiles(total, tile)))
    last = llvm::SaturatingMultiplyAdd<uint64_t>(
        last, op.getNumbering_2024() ? whole : tiles, tiles - 1);
  if (!llvm::isUInt<32>(last))
    return op.emitOpError("numbers its tiles up to ")
           << last << ", expected less than 2^32";
  return success();
}

static LogicalResult verifyResult(Operation *op, RankedTensorType expected) {
  if (op->getResult(0).getType() != expected)
    return op->emitOpError("returns ")
           << op->getResult(0).getType() << ", expected " << expected;
  return success();
}

LogicalResult BlockedFoldInOp::verify() {
  if (failed(verifyTiling(*this)))
    return failure();
  ArrayRef<int64_t> covered = getBlockIndex().empty() ? getTotal() : getBlock();
  return verifyResult(*this,
                      getKey().getType().clone(countTiles(covered, getTile())));
}

LogicalResult SampleBlockOp::verify() {
  if (failed(verifyTiling(*this)))
    return failure();
  return verifyResult(
      *this,
      getType().clone(getBlockIndex().empty() ? getTotal() : getBlock()));
}
