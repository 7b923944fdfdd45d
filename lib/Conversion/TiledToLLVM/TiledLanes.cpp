//===- TiledLanes.cpp - A tile's elements, a vector at a time -------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "BlockEmitter.h"
#include "quant-peft/Conversion/QuantPeftToLinalg/Generators.h"

#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::quant_peft;
using Every = std::optional<ArrayRef<int64_t>>;

namespace {
/// Goes through the elements of the current tile that lie within the grid.
class TileLanes {
public:
  /// `shape` is that of a tile, or has 1 on some axes.
  TileLanes(BlockEmitter &current, tiled::TilesOp tiles,
            ArrayRef<int64_t> shape);

  /// With vectors of up to `preferred` lanes, which `body` finds set up.
  void forEachVector(int64_t preferred, function_ref<void()> body);
  /// The lanes run along this one.
  int64_t getAxis() const { return axis; }

  /// `first` plus each offset within the tile times its stride.
  Term weighOffsets(Term first, ArrayRef<Term> strides);
  Term getCoordinate(int64_t number);
  Term load(Value buffer, Every every);
  void store(Term value, Value buffer, Every every = {});
  void keepExtreme(tiled::KeepExtremeOp op);

private:
  /// The first lane's element, and the bytes to the next lane's.
  std::pair<Address, int64_t> locate(Value buffer, Every every);
  Term getLaneNumbers() {
    return current.elements.indices.materialize(
        current.elements.indices.consecutive(
            current.elements.indices.constant(0)));
  }
  int64_t getLanes() const { return current.elements.indices.lanes; }

  BlockEmitter &current;
  CpuBuilder &b;
  SmallVector<int64_t> shape;
  SmallVector<Term> corner, offsets;
  int64_t axis;
};
} // namespace

static Type getElement(Value buffer) {
  return cast<tiled::BufferType>(buffer.getType()).getElementType();
}

TileLanes::TileLanes(BlockEmitter &current, tiled::TilesOp tiles,
                     ArrayRef<int64_t> shape)
    : current(current), b(current.b), shape(shape),
      axis(std::ssize(shape) - 1) {
  for (Value coordinate : tiles.getBody()->getArguments())
    corner.push_back(current.lookUp(coordinate));
  if (shape[axis] < b.chip.getTuning().lanes / 2)
    axis = llvm::max_element(shape) - shape.begin();
}

void TileLanes::forEachVector(int64_t preferred, function_ref<void()> body) {
  SmallVector<Term> counts;
  for (auto [extent, first, length] : llvm::zip(current.extents, corner, shape))
    counts.push_back(current.countInside(extent, first, length));
  Term count = std::exchange(counts[axis], b.index(1));
  CpuEmitter &elements = current.elements;
  current.forEachPosition(counts, [&](ArrayRef<Term> position) {
    offsets.assign(position);
    elements.forEachVector(
        elements.indices.constant(0), count,
        {std::min<int64_t>(preferred, llvm::bit_floor<uint64_t>(shape[axis]))},
        [&](const LaneIndex &, Term offset) {
          offsets[axis] = offset;
          body();
        });
  });
}

Term TileLanes::weighOffsets(Term first, ArrayRef<Term> strides) {
  for (auto [offset, stride] : llvm::zip(offsets, strides))
    first = first + offset * stride;
  return getLaneNumbers() * strides[axis] + first;
}

Term TileLanes::getCoordinate(int64_t number) {
  Term first = corner[number] + offsets[number];
  return number == axis ? getLaneNumbers() + first : first;
}

std::pair<Address, int64_t> TileLanes::locate(Value buffer, Every every) {
  ArrayRef<int64_t> extents =
      cast<tiled::BufferType>(buffer.getType()).getShape();
  SmallVector<int64_t> strides = computeStrides(extents);
  int64_t size = exec::getElementBytes(getElement(buffer));
  Term number = b.index(0);
  for (int64_t each : llvm::seq<int64_t>(std::ssize(extents))) {
    int64_t group = tiled::getDivisor(every, each);
    if (extents[each] > 1)
      number = number +
               (corner[each] / group % extents[each] + offsets[each] / group) *
                   strides[each];
  }
  bool isShared = extents[axis] == 1 || tiled::getDivisor(every, axis) > 1 ||
                  getLanes() == 1;
  return {current.getBuffer(buffer) + number * size,
          isShared ? 0 : strides[axis] * size};
}

Term TileLanes::load(Value buffer, Every every) {
  auto [first, distance] = locate(buffer, every);
  Type element = getElement(buffer);
  if (distance <= exec::getElementBytes(element))
    return b.load(element, distance ? getLanes() : 1, first);
  return b.fillLanes(b.getRegisterType(element), getLanes(), [&](Term lane) {
    return b.load(element, 1, first + lane * distance);
  });
}

void TileLanes::store(Term value, Value buffer, Every every) {
  auto [first, distance] = locate(buffer, every);
  Type element = getElement(buffer);
  if (distance <= exec::getElementBytes(element))
    return b.store(b.splat(value, distance ? getLanes() : 1), element, first);
  for (int64_t lane : llvm::seq(getLanes()))
    b.store(b.getLanes(value, lane, 1), element, first + lane * distance);
}

/// On the bits, among which NaN has the largest magnitude.
void TileLanes::keepExtreme(tiled::KeepExtremeOp op) {
  Type word = b.getI32Type();
  Term bits = current.lookUp(op.getValue()).bitcast(word),
       magnitude = bits & INT32_MAX;
  if (!op.getIsSigned())
    bits = magnitude;
  if (locate(op.getBuffer(), op.getEvery()).second == 0 &&
      isa<VectorType>(bits.getType())) {
    Term largest = b.reduceLanes(vector::CombiningKind::MAXSI, magnitude),
         laneAndSign =
             getLaneNumbers().to(word) * 2 + bits.shiftRightLogical(31);
    Term earliest =
        b.reduceLanes(vector::CombiningKind::MINSI,
                      magnitude.equals(largest).select(laneAndSign, INT32_MAX));
    bits = op.getIsSigned() ? largest | earliest << 31 : largest;
    magnitude = largest;
  }
  Term old = load(op.getBuffer(), op.getEvery()).bitcast(word);
  store(
      (magnitude > (old & INT32_MAX)).select(bits, old).bitcast(b.getF32Type()),
      op.getBuffer(), op.getEvery());
}

/// The long chains of a hash need several registers in flight, but no more than
/// fit. Philox works in 64 bits.
static int64_t getPreferredLanes(const CpuTuning &tuning, bool isThreefry) {
  return isThreefry ? tuning.wideLanes : tuning.wideLanes / 2;
}

void BlockEmitter::emitCompute(tiled::ComputeOp op) {
  TileLanes lanes(*this, op.getParentOp(), op.getShape());
  int64_t width = getPreferredLanes(b.chip.getTuning(),
                                    !op.getOps<tiled::ThreefryOp>().empty());
  // A vector must not straddle groups.
  for (Operation &inner : op.getOps())
    if (auto every = inner.getAttrOfType<DenseI64ArrayAttr>("every");
        every && every[lanes.getAxis()] > 1)
      width = std::gcd(width, every[lanes.getAxis()]);
  lanes.forEachVector(width, [&] {
    for (BlockArgument coordinate : op.getBody()->getArguments())
      values[coordinate] = lanes.getCoordinate(coordinate.getArgNumber());
    for (Operation &inner : op.getOps())
      TypeSwitch<Operation *>(&inner)
          .Case([&](tiled::LoadOp load) {
            values[load] = lanes.load(load.getBuffer(), load.getEvery());
          })
          .Case([&](tiled::StoreOp store) {
            lanes.store(lookUp(store.getValue()), store.getBuffer());
          })
          .Case([&](tiled::KeepExtremeOp keep) { lanes.keepExtreme(keep); })
          .Case([&](cf::AssertOp check) {
            elements.emitCheck(check, lookUp(check.getArg()));
          })
          .Default([&](Operation *scalar) { emitScalarOp(scalar); });
  });
}

void BlockEmitter::emitDraw(tiled::PrngRandomBitsOp op) {
  tiled::PrngSeedOp seed = op.findSeed();
  auto get = [&](Value value) { return lookUp(value); };
  Term first = op.getPosition() ? lookUp(op.getPosition())
                                : b.index(op.countEarlierWords());
  SmallVector<Term> strides = llvm::map_to_vector(op.getStrides(), get);
  if (strides.empty())
    for (int64_t stride : computeStrides(op.getParentOp().getShape()))
      strides.push_back(b.index(stride));

  TileLanes lanes(*this, op.getParentOp(), op.getParentOp().getShape());
  lanes.forEachVector(
      getPreferredLanes(b.chip.getTuning(),
                        seed.getGenerator() != Generator::Philox),
      [&] {
        LoweringBuilder plain(b.getLoc(), b);
        RandomGenerator generator(
            plain, KeyType::get(b.getContext(), seed.getGenerator()));
        Term bits = generator.drawBits(
            generator.makeKey(llvm::map_to_vector(seed.getWords(), get)),
            lanes.weighOffsets(first, strides).to(b.getI64Type()),
            getElement(op.getBuffer()));
        lanes.store(b.term(Value(bits)), op.getBuffer());
      });
}
