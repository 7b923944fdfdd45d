//===- ExecOps.cpp - The exec dialect -------------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Dialect/Exec/Exec.h"

#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/DialectImplementation.h"
#include "mlir/Interfaces/FunctionInterfaces.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::quant_peft;
using namespace mlir::quant_peft::exec;

#include "quant-peft/Dialect/Exec/ExecDialect.cpp.inc"
#include "quant-peft/Dialect/Exec/ExecInterfaces.cpp.inc"

#define GET_TYPEDEF_CLASSES
#include "quant-peft/Dialect/Exec/ExecTypes.cpp.inc"

#define GET_ATTRDEF_CLASSES
#include "quant-peft/Dialect/Exec/ExecAttrs.cpp.inc"

#define GET_OP_CLASSES
#include "quant-peft/Dialect/Exec/ExecOps.cpp.inc"

void ExecDialect::initialize() {
  addTypes<BufferType>();
  addAttributes<DepthAttr, FragmentsAttr, PanelsAttr, TilesAttr>();
  addOperations<
#define GET_OP_LIST
#include "quant-peft/Dialect/Exec/ExecOps.cpp.inc"
      >();
}

SmallVector<Operation *> exec::findChecks(Operation *op) {
  SmallVector<Operation *> checks;
  op->walk([&](cf::AssertOp check) { checks.push_back(check); });
  return checks;
}

bool exec::isHarmless(Operation *kernel) {
  return !kernel
              ->walk([](Operation *op) {
                return isa<tensor::ExtractOp, ScatterOp, HistogramOp,
                           LoopLikeOpInterface>(op)
                           ? WalkResult::interrupt()
                           : WalkResult::advance();
              })
              .wasInterrupted();
}

int64_t exec::countExtents(TypeRange types) {
  int64_t count = 0;
  for (Type type : types) {
    auto tensor = dyn_cast<RankedTensorType>(type);
    count += tensor ? static_cast<int64_t>(tensor.getNumDynamicDims()) : 1;
  }
  return count;
}

//===----------------------------------------------------------------------===//
// Packed data
//===----------------------------------------------------------------------===//

static LogicalResult verifyPacked(Operation *op, Value packed,
                                  PackedLayout panels) {
  if (!getTensorType(packed).hasStaticShape() ||
      getByteSize(packed.getType()) != panels.getByteSize())
    return op->emitOpError("has panels of ")
           << panels.getByteSize() << " bytes in " << packed.getType();
  return success();
}

/// Checks that `matrix` has the leading axes of `rows`, then `count` elements.
static LogicalResult verifyMatrix(Operation *op, Value rows, Value matrix,
                                  int64_t count) {
  ArrayRef<int64_t> leading = getTensorType(rows).getShape().drop_back();
  ArrayRef<int64_t> shape = getTensorType(matrix).getShape();
  if (shape.take_front(leading.size()) != leading ||
      ShapedType::isDynamicShape(shape.drop_front(leading.size())) ||
      ShapedType::getNumElements(shape.drop_front(leading.size())) != count)
    return op->emitOpError("has rows of ")
           << count << " values in " << matrix.getType();
  return success();
}

static LogicalResult verifyRows(Operation *op, Value rows, TilesAttr tiles) {
  RankedTensorType type = getTensorType(rows);
  if (type.getRank() == 0 || type.getShape().back() != tiles.getRowBytes() ||
      !type.getElementType().isInteger(8))
    return op->emitOpError("has rows of ")
           << tiles.getRowBytes() << " bytes in " << type;
  return success();
}

LogicalResult PackOp::verify() {
  PackedLayout panels = getPanels();
  RankedTensorType values = getValues().getType();
  if (std::ssize(getOrder()) != values.getRank() ||
      !isPermutationVector(getOrder()) ||
      values.getNumElements() != panels.getBatches() * panels.getColumns() *
                                     panels.getDepth().getSize() ||
      values.getElementType() != panels.getElementType() ||
      !getScale() != !panels.getScheme())
    return emitOpError("has operands or an order that do not fit its panels");
  if (getScale()) {
    auto axes = llvm::to_vector(getOrder().take_back(
        countDepthAxes(applyPermutation(values.getShape(), getOrder()),
                       panels.getDepth().getSize())));
    llvm::sort(axes);
    if (failed(verifyCodesAndScale(getLoc(), panels.getScheme(), values,
                                   getScale().getType(), axes)))
      return failure();
  }
  return verifyPacked(*this, getResult(), panels);
}

LogicalResult UnpackOp::verify() {
  PackedLayout panels = getPanels();
  auto expected = RankedTensorType::get(
      {panels.getBatches(), panels.getColumns(), panels.getDepth().getSize()},
      Float32Type::get(getContext()));
  if (getType() != expected)
    return emitOpError("must return ") << expected;
  return verifyPacked(*this, getPacked(), panels);
}

LogicalResult TileRowsOp::verify() {
  return success(succeeded(verifyRows(*this, getResult(), getTiles())) &&
                 succeeded(verifyMatrix(*this, getResult(), getInput(),
                                        getTiles().getDepth().getSize())));
}

/// For a matmul by fragments.
static LogicalResult verifyRows(Operation *op, Value rows, DepthAttr depth) {
  RankedTensorType type = getTensorType(rows);
  int64_t slots = depth.getFragmentSlotsPerRow(),
          bytes = llvm::divideCeilSigned(slots, FragmentsAttr::slabSlots) *
                  FragmentsAttr::rowBytesPerSlab,
          length = type.getRank() ? type.getShape().back() : 0;
  Type element = type.getElementType();
  if (element.isInteger(8) ? length == bytes
                           : isa<Float16Type, BFloat16Type>(element) &&
                                 (length == slots || length == 3 * slots))
    return success();
  return op->emitOpError("needs rows of ")
         << slots << " or " << 3 * slots << " 16-bit floats, or of " << bytes
         << " bytes";
}

LogicalResult SlabRowsOp::verify() {
  if (failed(verifyRows(*this, getResult(), getDepth())))
    return failure();
  if (getInput().getType().getRank() != getType().getRank())
    return emitOpError("needs the depth as one axis");
  return verifyMatrix(*this, getResult(), getInput(), getDepth().getSize());
}

static LogicalResult verifyRows(MatmulOp op, PanelsAttr panels) {
  TilesAttr tiles = op.getTilesAttr();
  // Any other grouping would leave gaps between the blocks of bytes.
  auto fits = [&] {
    bool hasHalves = tiles.getCorrections() == 2;
    DepthAttr own = tiles.getDepth(), other = panels.getDepth();
    return hasHalves ? own.getSize() == other.getSize() &&
                           other.getGroup() == tiles.getSlotsPerCorrection()
                     : own.mergeGroups() == other.mergeGroups();
  };
  if (!tiles || !fits() ||
      tiles.getBatches() != (op.getExperts() ? 1 : panels.getBatches()) ||
      (tiles.isQuantized() && !op.getTransposed() &&
       !(panels.getScheme() && hasIntegerProducts(panels.getScheme()))))
    return op.emitOpError("has tiles that do not fit its panels");
  if (!op.getWindows() || tiles.isQuantized())
    return verifyRows(op, op.getRows(), tiles);
  RankedTensorType rows = op.getRows().getType();
  if (!rows.getElementType().isF32() || rows.getRank() == 0 ||
      rows.getShape().back() != tiles.getDepth().getSize())
    return op.emitOpError("needs windows of ")
           << tiles.getDepth().getSize() << " f32 values";
  return success();
}

static LogicalResult verifyRows(MatmulOp op, FragmentsAttr fragments) {
  if (op.getTiles() || op.getWindows())
    return op.emitOpError("takes no tiles or windows with fragments");
  if (op.getRows().getType().getElementType().isInteger(8) &&
      !fragments.takesBytes())
    return op.emitOpError("cannot multiply these fragments by bytes");
  return verifyRows(op, op.getRows(), fragments.getDepth());
}

PackedLayout MatmulOp::getRightOperand() {
  return getTransposed() ? cast<PanelsAttr>(getPanels()).transpose()
                         : getPanels();
}

bool MatmulOp::isTwinOf(Operation *op) {
  auto other = dyn_cast<MatmulOp>(op);
  return other && other.getRows() == getRows() &&
         other.getExperts() == getExperts() && other.getType() == getType() &&
         other.getTilesAttr() == getTilesAttr() &&
         other.getTransposed() == getTransposed() &&
         other.getWindows() == getWindows() &&
         other.getPanels().getBatches() == getPanels().getBatches() &&
         other.getRightOperand().getDepth().getSize() ==
             getRightOperand().getDepth().getSize();
}

LogicalResult MatmulOp::verify() {
  if (auto stored = dyn_cast<PanelsAttr>(getPanels());
      getTransposed() && !(stored && stored.canBeTransposed()))
    return emitOpError(
        "can only transpose panels of codes, in groups of whole chunks");
  auto panels = dyn_cast<PanelsAttr>(getRightOperand());
  if (failed(panels ? verifyRows(*this, panels)
                    : verifyRows(*this, cast<FragmentsAttr>(getPanels()))) ||
      failed(verifyPacked(*this, getPacked(), getPanels())))
    return failure();
  if (getExperts()) {
    int64_t rank = getExperts().getType().getRank();
    SmallVector<int64_t> shape(getRows().getType().getShape().drop_back());
    if (panels && rank >= std::ssize(shape))
      shape.assign(getExperts().getType().getShape().begin(),
                   getExperts().getType().getShape().end());
    shape.push_back(getRightOperand().getColumns());
    if (getWindows() || getType().getRank() != (panels ? rank + 1 : 3) ||
        (!panels && rank != 1) ||
        getType() !=
            RankedTensorType::get(shape, Float32Type::get(getContext())))
      return emitOpError("has experts that do not fit its rows and its result");
    return success();
  }
  return verifyMatrix(*this, getRows(), getResult(),
                      getRightOperand().getColumns());
}

//===----------------------------------------------------------------------===//
// Ops with kernels of their own
//===----------------------------------------------------------------------===//

/// Checks the arguments of `region`, and returns the types that it yields.
static FailureOr<TypeRange> verifyScalarRegion(Region &region,
                                               TypeRange arguments) {
  auto yield = dyn_cast<YieldOp>(region.front().back());
  if (!yield || !llvm::equal(region.getArgumentTypes(), arguments))
    return region.getParentOp()->emitOpError("needs region ")
           << region.getRegionNumber() << " to take " << arguments
           << " and end in exec.yield";
  return TypeRange(yield.getValues());
}

static LogicalResult verifyYieldsElement(Operation *op,
                                         FailureOr<TypeRange> yielded) {
  Type element = getTensorType(op->getResult(0)).getElementType();
  if (succeeded(yielded) && !llvm::equal(*yielded, ArrayRef(element)))
    return op->emitOpError("yields ") << *yielded << ", expected " << element;
  return yielded;
}

LogicalResult exec::ScatterOp::verifyRegions() {
  if (getAxis() < 0 || getAxis() >= getType().getRank())
    return emitOpError("has axis ") << getAxis() << " outside its rank";
  Type element = getType().getElementType();
  return verifyYieldsElement(
      *this, verifyScalarRegion(getCombiner(), {element, element}));
}

LogicalResult exec::AttentionOp::verify() {
  return verifyAttention(*this, getResult());
}

/// Checks that `tensor` has the shape of `model`, but for its last extent.
static LogicalResult verifyWidth(Operation *op, StringRef role, Value tensor,
                                 Value model, int64_t width) {
  SmallVector<int64_t> shape(getTensorType(model).getShape());
  shape.back() = width;
  if (succeeded(verifyCompatibleShape(getTensorType(tensor).getShape(), shape)))
    return success();
  return op->emitOpError("needs its ")
         << role << " to be " << getTensorType(tensor).clone(shape);
}

static int64_t getWidth(Value tensor) {
  return getTensorType(tensor).getShape().back();
}

LogicalResult QueryGradientOp::verify() {
  return success(succeeded(verifyAttention(*this, getMixed())) &&
                 succeeded(verifyAttention(*this, getCotangent())) &&
                 succeeded(verifyWidth(*this, "result", getResult(), getQuery(),
                                       getWidth(getKey()) + numStatistics)));
}

LogicalResult KeyGradientOp::verify() {
  return success(
      succeeded(verifyAttention(*this, getCotangent())) &&
      succeeded(verifyWidth(*this, "statistics", getStatistics(), getQuery(),
                            QueryGradientOp::numStatistics)) &&
      succeeded(verifyWidth(*this, "result", getResult(), getKey(),
                            getWidth(getKey()) + getWidth(getValue()))));
}

LogicalResult exec::RecurrenceOp::verify() {
  if (failed(verifyRecurrence(*this, getOperands().drop_front())))
    return failure();
  SmallVector<int64_t> shape(getState().getType().getShape());
  int64_t tokens = getQuery().getType().getDimSize(1);
  bool fits = shape[2] <= maxDepth;
  shape[2] = ShapedType::isDynamic(tokens) ? tokens : shape[2] + tokens;
  if (!fits || getType().getShape() != ArrayRef(shape))
    return emitOpError("needs a depth of at most ")
           << maxDepth << ", and the result " << getType().clone(shape);
  return success();
}

LogicalResult DrawOp::verifyRegions() {
  size_t rank = getType().getRank();
  auto isWhole = [](int64_t extent) { return extent == 0; };
  ArrayRef<int64_t> rest =
      getUnit().drop_while([](int64_t extent) { return extent == 1; });
  bool isTile = llvm::all_of(
      rest, [](int64_t extent) { return extent > 0 && extent <= INT32_MAX; });
  if (getUnit().size() != rank || !(isTile || llvm::all_of(rest, isWhole)) ||
      getSizes().size() != getType().getNumDynamicDims() ||
      (getBlock() && getBlock()->size() != rank))
    return emitOpError() << "needs a unit, any block and sizes that suit "
                         << getType();
  Builder types(getContext());
  auto yield = dyn_cast<YieldOp>(getKey().front().getTerminator());
  if (!llvm::equal(getKey().getArgumentTypes(),
                   SmallVector<Type>(rank, types.getIndexType())) ||
      !yield ||
      !llvm::equal(yield.getOperandTypes(), ArrayRef<Type>(types.getI64Type())))
    return emitOpError() << "needs a region from " << rank
                         << " indices to an i64";
  return success();
}

LogicalResult exec::SortOp::verify() {
  ArrayRef<int64_t> given = getInput().getType().getShape(),
                    shape = getType().getShape();
  if (given.empty() || shape.size() != given.size() + 1 ||
      shape.drop_back(2) != given.drop_back() || shape.end()[-2] != 2)
    return emitOpError("needs two rows for each of its input's");
  auto count = static_cast<int64_t>(getCount().value_or(0));
  if (shape.back() == given.back()
          ? ShapedType::isStatic(given.back()) && count > given.back()
          : count == 0 || shape.back() <= count + slack)
    return emitOpError("has too little room in its rows");
  return success();
}

LogicalResult HistogramOp::verify() {
  int64_t pieces = getInput().getType().getDimSize(0);
  if (ShapedType::isStatic(pieces))
    pieces = static_cast<int64_t>(llvm::divideCeil(pieces, getPieceSize()));
  if (getType().getDimSize(0) != pieces || getType().getDimSize(1) < 1)
    return emitOpError(
        "needs a row for each piece, and a static count of bins");
  return success();
}

LogicalResult TakeOp::verify() {
  if (getType().getDimSize(0) != getIds().getType().getDimSize(0) ||
      getType().getDimSize(1) != getTable().getType().getDimSize(1))
    return emitOpError("needs a result with a row of the table for each id");
  return success();
}

LogicalResult MapGroupsOp::verifyRegions() {
  RankedTensorType input = getInput().getType();
  ArrayRef<int64_t> axes = getAxes();
  if (axes.empty() || !llvm::is_sorted(axes, std::less_equal()) ||
      axes.front() < 0 || axes.back() >= input.getRank() ||
      ((getGroupSize() || getIsSigned()) && axes.size() > 1))
    return emitOpError("needs ascending axes within its rank, and only one for "
                       "sized or signed groups");
  SmallVector<int64_t> shape(input.getShape());
  for (int64_t axis : getApply().empty() ? axes : ArrayRef<int64_t>())
    if (!getGroupSize() || ShapedType::isStatic(shape[axis]))
      shape[axis] = getGroupSize() ? static_cast<int64_t>(llvm::divideCeil(
                                         shape[axis], *getGroupSize()))
                                   : 1;
  if (getType().getShape() != ArrayRef(shape))
    return emitOpError("must return ") << getType().clone(shape);

  SmallVector<Type> arguments = {input.getElementType()};
  FailureOr<TypeRange> yielded = verifyScalarRegion(getPrepare(), arguments);
  if (succeeded(yielded) && !getApply().empty()) {
    llvm::append_range(arguments, *yielded);
    yielded = verifyScalarRegion(getApply(), arguments);
  }
  return verifyYieldsElement(*this, yielded);
}

//===----------------------------------------------------------------------===//
// The plan
//===----------------------------------------------------------------------===//

LogicalResult GlobalOp::verifyRegions() {
  auto yield = dyn_cast<YieldOp>(getBody().front().back());
  if (!yield || yield.getNumOperands() != 1 ||
      !isa<RankedTensorType>(getValue().getType()) ||
      !getTensorType(getValue()).hasStaticShape())
    return emitOpError("must yield one tensor of static shape");
  return success();
}

LogicalResult ConstantOp::verifySymbolUses(SymbolTableCollection &symbols) {
  if (!symbols.lookupNearestSymbolFrom<GlobalOp>(*this, getGlobalAttr()))
    return emitOpError("refers to ")
           << getGlobalAttr() << ", which is no global";
  return success();
}

SmallVector<StringRef> EntryOp::getRequirements() {
  SmallVector<StringRef> messages;
  for (auto check : getSizes().getOps<cf::AssertOp>())
    messages.push_back(check.getMsg());
  getBody().walk([&](LaunchOp launch) {
    if (ArrayAttr checks = launch.getChecksAttr())
      llvm::append_range(messages, checks.getAsValueRange<StringAttr>());
  });
  return messages;
}

LogicalResult EntryOp::verifyRegions() {
  FunctionType signature = getSignature();
  if (getInputAttrs().size() != signature.getNumInputs() ||
      getResultAttrs().size() != signature.getNumResults())
    return emitOpError("needs attributes for each input and result");

  Type index = IndexType::get(getContext());
  SmallVector<Type> arguments(countExtents(signature.getInputs()), index);
  SmallVector<Type> sizes(1 + countExtents(signature.getResults()), index);
  if (!llvm::equal(getSizes().getArgumentTypes(), arguments) ||
      !llvm::equal(getSizes().front().back().getOperandTypes(), sizes))
    return emitOpError("must size with ")
           << arguments.size() << " extents in and " << sizes.size() << " out";
  arguments.append(signature.getNumInputs() + signature.getNumResults(),
                   BufferType::get(getContext()));
  if (!llvm::equal(getBody().getArgumentTypes(), arguments))
    return emitOpError("must have a body that takes ") << arguments;
  return success();
}

LaunchOp LaunchOp::getEarlier() {
  Operation *op = getOperation()->getPrevNode();
  while (op && op->getNumRegions() == 0 && isPure(op))
    op = op->getPrevNode();
  return dyn_cast_if_present<LaunchOp>(op);
}

LogicalResult LaunchOp::verify() {
  if (getBeside() &&
      (getPrologue() || !getEarlier() || getEarlier().getPrologue()))
    return emitOpError("has no launch to be beside");
  return success();
}

LogicalResult LaunchOp::verifySymbolUses(SymbolTableCollection &symbols) {
  auto kernel = symbols.lookupNearestSymbolFrom<FunctionOpInterface>(
      *this, getKernelAttr());
  if (!kernel)
    return emitOpError("refers to ")
           << getKernelAttr() << ", which is no kernel";
  int64_t tensors = llvm::count_if(kernel.getArgumentTypes(),
                                   llvm::IsaPred<RankedTensorType>);
  int64_t extents = countExtents(kernel.getArgumentTypes());
  if (std::ssize(getInputs()) != tensors || std::ssize(getExtents()) != extents)
    return emitOpError("must pass ")
           << tensors << " inputs and " << extents << " extents";
  size_t checks = findChecks(kernel).size();
  if (checks != (getChecks() ? getChecks()->size() : 0))
    return emitOpError("must have messages for ") << checks << " checks";
  return success();
}
