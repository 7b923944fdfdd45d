//===- ExecOps.cpp - The exec dialect -------------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Dialect/Exec/Exec.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/DialectImplementation.h"
#include "mlir/Interfaces/FunctionInterfaces.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::quant_peft;
using namespace mlir::quant_peft::exec;

#include "quant-peft/Dialect/Exec/ExecDialect.cpp.inc"

#define GET_TYPEDEF_CLASSES
#include "quant-peft/Dialect/Exec/ExecTypes.cpp.inc"

#define GET_ATTRDEF_CLASSES
#include "quant-peft/Dialect/Exec/ExecAttrs.cpp.inc"

#define GET_OP_CLASSES
#include "quant-peft/Dialect/Exec/ExecOps.cpp.inc"

void ExecDialect::initialize() {
  addTypes<BufferType>();
  addAttributes<DepthAttr, PanelsAttr, TilesAttr>();
  addOperations<
#define GET_OP_LIST
#include "quant-peft/Dialect/Exec/ExecOps.cpp.inc"
      >();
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
                                  PanelsAttr panels) {
  if (!getTensorType(packed).hasStaticShape() ||
      getByteSize(packed.getType()) != panels.getByteSize())
    return op->emitOpError("has panels of ")
           << panels.getByteSize() << " bytes in " << packed.getType();
  return success();
}

/// Checks that `matrix` has the leading axes of `rows`, then `count` elements.
static LogicalResult verifyRows(Operation *op, Value rows, TilesAttr tiles,
                                Value matrix, int64_t count) {
  ArrayRef<int64_t> rowShape = getTensorType(rows).getShape();
  ArrayRef<int64_t> shape = getTensorType(matrix).getShape();
  if (rowShape.empty() || rowShape.back() != tiles.getRowBytes())
    return op->emitOpError("has rows of ")
           << tiles.getRowBytes() << " bytes in " << rows.getType();
  size_t leading = rowShape.size() - 1;
  if (shape.take_front(leading) != rowShape.drop_back() ||
      ShapedType::isDynamicShape(shape.drop_front(leading)) ||
      ShapedType::getNumElements(shape.drop_front(leading)) != count)
    return op->emitOpError("has rows of ")
           << count << " values in " << matrix.getType();
  return success();
}

LogicalResult PackOp::verify() {
  PanelsAttr panels = getPanels();
  RankedTensorType values = getValues().getType();
  if (std::ssize(getOrder()) != values.getRank() ||
      !isPermutationVector(getOrder()) ||
      values.getNumElements() != panels.getBatches() * panels.getColumns() *
                                     panels.getDepth().getSize() ||
      values.getElementType() != panels.getElementType() ||
      !getScale() != !panels.getScheme())
    return emitOpError("has operands or an order that do not fit its panels");
  if (getScale()) {
    // The depth is on the last axes in `order`.
    SmallVector<int64_t> axes;
    int64_t depth = 1;
    for (int64_t axis : llvm::reverse(getOrder()))
      if (axes.empty() || depth < panels.getDepth().getSize())
        depth *= values.getDimSize(axes.emplace_back(axis));
    llvm::sort(axes);
    if (failed(verifyCodesAndScale(getLoc(), panels.getScheme(), values,
                                   getScale().getType(), axes)))
      return failure();
  }
  return verifyPacked(*this, getResult(), panels);
}

LogicalResult UnpackOp::verify() {
  PanelsAttr panels = getPanels();
  auto expected = RankedTensorType::get(
      {panels.getBatches(), panels.getColumns(), panels.getDepth().getSize()},
      Float32Type::get(getContext()));
  if (getType() != expected)
    return emitOpError("must return ") << expected;
  return verifyPacked(*this, getPacked(), panels);
}

LogicalResult TileRowsOp::verify() {
  return verifyRows(*this, getResult(), getTiles(), getInput(),
                    getTiles().getDepth().getSize());
}

LogicalResult MatmulOp::verify() {
  if (getTiles().getDepth() != getPanels().getDepth() ||
      getTiles().getBatches() != getPanels().getBatches() ||
      (getTiles().isQuantized() && !getPanels().getScheme()))
    return emitOpError("has tiles that do not fit its panels");
  return success(succeeded(verifyPacked(*this, getPacked(), getPanels())) &&
                 succeeded(verifyRows(*this, getRows(), getTiles(), getResult(),
                                      getPanels().getColumns())));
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
  return success();
}
