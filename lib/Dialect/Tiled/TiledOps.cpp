//===- TiledOps.cpp - The tiled dialect -----------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Dialect/Tiled/Tiled.h"

#include "quant-peft/Dialect/Exec/Exec.h"

#include "mlir/IR/Builders.h"
#include "mlir/IR/DialectImplementation.h"
#include "mlir/Interfaces/ViewLikeInterface.h"
#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/InterleavedRange.h"

using namespace mlir;
using namespace mlir::quant_peft;
using namespace mlir::quant_peft::tiled;

#include "quant-peft/Dialect/Tiled/TiledDialect.cpp.inc"

#define GET_TYPEDEF_CLASSES
#include "quant-peft/Dialect/Tiled/TiledTypes.cpp.inc"

#define GET_OP_CLASSES
#include "quant-peft/Dialect/Tiled/TiledOps.cpp.inc"

void TiledDialect::initialize() {
  addTypes<BufferType>();
  addOperations<
#define GET_OP_LIST
#include "quant-peft/Dialect/Tiled/TiledOps.cpp.inc"
      >();
}

std::string tiled::spellShape(ArrayRef<int64_t> shape) {
  return llvm::interleaved_array(shape).str();
}

LogicalResult tiled::verifyTiling(function_ref<InFlightDiagnostic()> emitError,
                                  ArrayRef<int64_t> block,
                                  ArrayRef<int64_t> tile) {
  if (block.size() != tile.size())
    return emitError() << "block " << spellShape(block) << " has rank "
                       << block.size() << ", but tile " << spellShape(tile)
                       << " has rank " << tile.size();
  for (auto [axis, whole, part] : llvm::enumerate(block, tile))
    if (part < 1 || whole % part)
      return emitError() << "tile " << spellShape(tile)
                         << " does not divide block " << spellShape(block)
                         << " on axis " << axis;
  return success();
}

//===----------------------------------------------------------------------===//
// Buffers
//===----------------------------------------------------------------------===//

Type BufferType::parse(AsmParser &parser) {
  SmallVector<int64_t> shape;
  Type element;
  SMLoc place = parser.getCurrentLocation();
  if (parser.parseLess() ||
      parser.parseDimensionList(shape, /*allowDynamic=*/false) ||
      parser.parseType(element) || parser.parseGreater())
    return {};
  auto contents =
      parser.getChecked<RankedTensorType>(place, shape, element, Attribute());
  return contents ? parser.getChecked<BufferType>(place, parser.getContext(),
                                                  contents)
                  : Type();
}

void BufferType::print(AsmPrinter &printer) const {
  printer << "<";
  printer.printDimensionList(getShape());
  printer << "x" << getElementType() << ">";
}

LogicalResult BufferType::verify(function_ref<InFlightDiagnostic()> emitError,
                                 RankedTensorType contents) {
  double count = 1;
  for (int64_t extent : contents.getShape())
    count *= static_cast<double>(std::max<int64_t>(extent, 0));
  Type element = contents.getElementType();
  if (count < 1 || count > 0x1p48 || !element.isIntOrIndexOrFloat() ||
      exec::getElementBytes(element) > 8)
    return emitError() << "a buffer needs 1 to 2^48 numbers of up to 64 bits";
  return success();
}

int64_t AllocOp::getBytes() {
  return static_cast<int64_t>(
      getSlots() * llvm::alignTo(exec::getByteSize(getType().getContents()),
                                 getParentOp().getAlignment()));
}

bool AllocOp::isAccumulator() {
  auto phases =
      llvm::map_to_vector(getResult().getUsers(), [&](Operation *user) {
        return getOperation()->getBlock()->findAncestorOpInBlock(*user);
      });
  return llvm::none_of(phases, llvm::IsaPred<WaitOp>) &&
         !llvm::all_equal(phases);
}

static LogicalResult verifyRank(Operation *op, BufferType buffer) {
  int64_t rank = op->getParentOfType<GridOp>().getRank();
  if (buffer.getContents().getRank() != rank)
    return op->emitOpError() << "needs a buffer of the grid's rank, " << rank
                             << ", but got " << buffer;
  return success();
}

static LogicalResult verifyCopy(Operation *op, RankedTensorType array,
                                AffineMap map, BufferType buffer) {
  if (failed(verifyRank(op, buffer)))
    return failure();
  if (array.getElementType() != buffer.getElementType())
    return op->emitOpError()
           << "cannot copy between " << array << " and " << buffer;
  if (map.getNumDims() != buffer.getShape().size() || map.getNumSymbols() ||
      map.getNumResults() != array.getRank())
    return op->emitOpError() << "needs a map from " << buffer.getShape().size()
                             << " axes to " << array.getRank();
  SmallVector<bool> isNamed(map.getNumDims());
  for (auto [axis, index, extent] :
       llvm::enumerate(map.getResults(), array.getShape())) {
    auto loop = dyn_cast<AffineDimExpr>(index);
    auto constant = dyn_cast<AffineConstantExpr>(index);
    // As an unsigned number, a dynamic extent is the longest.
    if (loop ? std::exchange(isNamed[loop.getPosition()], true)
             : !constant || static_cast<uint64_t>(constant.getValue()) >=
                                static_cast<uint64_t>(extent))
      return op->emitOpError() << "needs a constant within the array, or an "
                                  "axis of its own, for axis "
                               << axis;
  }
  for (auto [axis, extent] : llvm::enumerate(buffer.getShape()))
    if (!isNamed[axis] && extent != 1)
      return op->emitOpError() << "needs a buffer of extent 1 on axis " << axis
                               << ", which its map leaves out";
  return success();
}

LogicalResult CopyInOp::verify() {
  GridOp grid = getParentOp();
  if (getIds() &&
      (grid.getBlock().front() != 1 ||
       getIds().getType().getDimSize(0) != grid.getStaticExtents().front()))
    return emitOpError("needs an id for each block of one element along the "
                       "grid's first axis");
  return verifyCopy(*this, getSource().getType(), getMap(),
                    getBuffer().getType());
}

LogicalResult CopyOutOp::verify() {
  return verifyCopy(*this, getParentOp().getType(), getMap(),
                    getBuffer().getType());
}

//===----------------------------------------------------------------------===//
// Tiles
//===----------------------------------------------------------------------===//

static LogicalResult verifyCoordinates(Operation *op) {
  int64_t rank = op->getParentOfType<GridOp>().getRank();
  TypeRange types = op->getRegion(0).getArgumentTypes();
  if (std::ssize(types) != rank ||
      !llvm::all_of(types, llvm::IsaPred<IndexType>))
    return op->emitOpError()
           << "needs a body that takes " << rank << " indices";
  return success();
}

bool TilesOp::skips(int64_t axis) {
  return runsOnce() &&
         !getParentOp().getCopyOut().getMap().isFunctionOfDim(axis);
}

LogicalResult TilesOp::verify() {
  if (getFirst() && getLast())
    return emitOpError("cannot be both first and last");
  if (failed(verifyTiling([&] { return emitOpError(); },
                          getParentOp().getBlock(), getShape())))
    return failure();
  return verifyCoordinates(*this);
}

/// Whether `axes` are different axes of the grid around `op`.
static bool areDistinctAxes(Operation *op, ArrayRef<int64_t> axes) {
  int64_t rank = op->getParentOfType<GridOp>().getRank();
  return llvm::all_of(axes, [&](int64_t axis) {
    return axis >= 0 && axis < rank && llvm::count(axes, axis) == 1;
  });
}

SmallVector<int64_t> tiled::keepAxes(ArrayRef<int64_t> shape,
                                     ArrayRef<int64_t> axes) {
  SmallVector<int64_t> kept(shape.size(), 1);
  for (int64_t axis : axes)
    kept[axis] = shape[axis];
  return kept;
}

SmallVector<int64_t> ComputeOp::getAxes() {
  if (std::optional<ArrayRef<int64_t>> along = getAlong())
    return llvm::to_vector(*along);
  return llvm::to_vector(llvm::seq<int64_t>(getBody()->getNumArguments()));
}

SmallVector<int64_t> ComputeOp::getShape() {
  return keepAxes(getParentOp().getShape(), getAxes());
}

LogicalResult ComputeOp::verify() {
  if (failed(verifyCoordinates(*this)))
    return failure();
  if (!areDistinctAxes(*this, getAxes()))
    return emitOpError("needs two different axes of its grid");
  return success();
}

/// Unless it `isShared`, each element of a tile needs one of the buffer.
static LogicalResult verifyAccess(Operation *op, BufferType buffer,
                                  std::optional<ArrayRef<int64_t>> every,
                                  bool isShared) {
  if (failed(verifyRank(op, buffer)))
    return failure();
  auto grid = op->getParentOfType<GridOp>();
  auto compute = dyn_cast<ComputeOp>(op->getParentOp());
  SmallVector<int64_t> shape =
      compute ? compute.getShape()
              : llvm::to_vector(op->getParentOfType<TilesOp>().getShape());
  if (every &&
      (std::ssize(*every) != grid.getRank() || *llvm::min_element(*every) < 1))
    return op->emitOpError()
           << "needs " << grid.getRank() << " positive divisors";
  for (auto [axis, extent, tile] : llvm::enumerate(buffer.getShape(), shape)) {
    auto index = static_cast<int64_t>(axis);
    int64_t group = getDivisor(every, index);
    bool isOnlyTile = grid.hasOneBlock(index) && grid.getBlock()[axis] == tile;
    if ((isShared && extent == 1) || tile == 1 ||
        ((tile % group == 0 || isOnlyTile) &&
         extent % llvm::divideCeilSigned(tile, group) == 0))
      continue;
    return op->emitOpError() << "needs whole tiles of " << spellShape(shape)
                             << " in " << buffer << " on axis " << axis;
  }
  return success();
}

LogicalResult LoadOp::verify() {
  return verifyAccess(*this, getBuffer().getType(), getEvery(),
                      /*isShared=*/true);
}

LogicalResult StoreOp::verify() {
  return verifyAccess(*this, getBuffer().getType(), std::nullopt,
                      /*isShared=*/false);
}

LogicalResult KeepExtremeOp::verify() {
  if (failed(verifyAccess(*this, getBuffer().getType(), getEvery(),
                          /*isShared=*/true)))
    return failure();
  if (getIsSigned() && findReducedAxes().size() > 1)
    return emitOpError("cannot keep the sign along several axes");
  return success();
}

SmallVector<int64_t> KeepExtremeOp::findReducedAxes() {
  SmallVector<int64_t> tile = getParentOp().getShape();
  return llvm::filter_to_vector(
      llvm::seq<int64_t>(std::ssize(tile)), [&](int64_t axis) {
        return tile[axis] > 1 && (getDivisor(getEvery(), axis) > 1 ||
                                  getBuffer().getType().getShape()[axis] == 1);
      });
}

//===----------------------------------------------------------------------===//
// Combining elements
//===----------------------------------------------------------------------===//

LogicalResult DotOp::verify() {
  ArrayRef<int64_t> axes = getAxes(), tile = getParentOp().getShape();
  if (!areDistinctAxes(*this, axes))
    return emitOpError("needs three different axes of its grid");
  for (const auto &[buffer, shape] :
       {std::pair(getLhs(), keepAxes(tile, axes.drop_back())),
        std::pair(getRhs(), keepAxes(tile, axes.drop_front())),
        std::pair(getProduct(), keepAxes(tile, {axes.front(), axes.back()}))})
    if (buffer.getType().getShape() != ArrayRef(shape))
      return emitOpError() << "needs a buffer of " << spellShape(shape)
                           << ", but got " << buffer.getType();
  Type factor = getLhs().getType().getElementType(),
       sum = getProduct().getType().getElementType();
  if (factor != getRhs().getType().getElementType() ||
      !(factor.isF64() ? sum.isF64()
                       : sum.isF32() && (factor.isF32() || factor.isBF16())))
    return emitOpError("needs factors of bf16 or f32 for a product of f32, or "
                       "f64 throughout");
  return success();
}

bool ReduceOp::canCombine(ScatterKind kind, Type element) {
  return (kind == ScatterKind::Min || kind == ScatterKind::Max ||
          (kind == ScatterKind::Add && !element.isInteger(1))) &&
         (element.isFloat() ||
          (element.isInteger() && element.getIntOrFloatBitWidth() <= 32));
}

LogicalResult ReduceOp::verify() {
  BufferType values = getValues().getType(), kept = getAccumulator().getType();
  if (values.getElementType() != kept.getElementType() ||
      !canCombine(getKind(), kept.getElementType()))
    return emitOpError() << "cannot combine " << values << " into " << kept
                         << " by " << stringifyEnum(getKind());
  if (values.getShape() != getParentOp().getShape())
    return emitOpError() << "needs values in the shape of a tile, "
                         << spellShape(getParentOp().getShape());
  return verifyAccess(*this, kept, std::nullopt, /*isShared=*/true);
}

LogicalResult tiled::ScatterOp::verifyRegions() {
  ArrayRef<int64_t> block = getParentOp().getBlock();
  SmallVector<int64_t> list = keepAxes(block, 0),
                       line = keepAxes(block, std::ssize(block) - 1);
  if (getUpdates().getType().getShape() != ArrayRef(list) ||
      getTargets().getType().getShape() != ArrayRef(list) ||
      getLine().getType().getShape() != ArrayRef(line))
    return emitOpError() << "needs updates and targets of " << spellShape(list)
                         << ", and a line of " << spellShape(line);
  Type element = getLine().getType().getElementType();
  auto yield = dyn_cast<YieldOp>(getBody()->back());
  if (!getTargets().getType().getElementType().isIndex() ||
      getUpdates().getType().getElementType() != element || !yield ||
      yield.getValue().getType() != element ||
      !llvm::equal(getBody()->getArgumentTypes(), std::array{element, element}))
    return emitOpError() << "needs indices as targets, and updates and a "
                            "region of "
                         << element;
  return success();
}

//===----------------------------------------------------------------------===//
// Random bits
//===----------------------------------------------------------------------===//

LogicalResult PrngSeedOp::verify() {
  int64_t count =
      KeyType::get(getContext(), getGenerator()).getDataShape().back();
  if (std::ssize(getWords()) != count)
    return emitOpError() << "needs " << count << " words, but got "
                         << getWords().size();
  return success();
}

PrngSeedOp PrngRandomBitsOp::findSeed() {
  Operation *op = *this;
  while (op && !isa<PrngSeedOp>(op))
    op = op->getPrevNode();
  return cast_if_present<PrngSeedOp>(op);
}

int64_t PrngRandomBitsOp::countEarlierWords() {
  int64_t count = 0;
  for (Operation *op = findSeed(); op != *this; op = op->getNextNode())
    if (auto draw = dyn_cast<PrngRandomBitsOp>(op); draw && !draw.getPosition())
      count += draw.getBuffer().getType().getContents().getNumElements();
  return count;
}

LogicalResult PrngRandomBitsOp::verify() {
  PrngSeedOp seed = findSeed();
  if (!seed)
    return emitOpError("draws before any prng_seed of its tile");
  BufferType buffer = getBuffer().getType();
  ArrayRef<int64_t> tile = getParentOp().getShape();
  bool isPallas = KeyType::get(getContext(), seed.getGenerator()).isPallas();
  Type word = buffer.getElementType();
  if (buffer.getShape() != tile ||
      !(word.isInteger(32) || (word.isInteger(64) && !isPallas)))
    return emitOpError() << "needs a buffer of " << spellShape(tile)
                         << (isPallas ? " i32" : " i32 or i64") << ", but got "
                         << buffer;
  if (getPosition() && getStrides().size() != tile.size())
    return emitOpError() << "needs " << tile.size()
                         << " strides after its position";
  return success();
}
