//===- Layouts.cpp - Packed layouts ---------------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Dialect/Exec/Exec.h"

using namespace mlir;
using namespace mlir::quant_peft;
using namespace mlir::quant_peft::exec;
using llvm::divideCeilSigned;

int64_t exec::getElementBytes(Type elementType) {
  return elementType.isIndex() ? 8
                               : divideCeilSigned<int64_t>(
                                     elementType.getIntOrFloatBitWidth(), 8);
}

int64_t exec::getByteSize(Type tensorType) {
  auto type = cast<RankedTensorType>(tensorType);
  return type.getNumElements() * getElementBytes(type.getElementType());
}

LogicalResult DepthAttr::verify(function_ref<InFlightDiagnostic()> emitError,
                                int64_t size, int64_t group) {
  if (group < 1 || group > size)
    return emitError() << "group " << group
                       << " must lie between 1 and the depth " << size;
  return success();
}

int64_t DepthAttr::getNumGroups() const {
  return divideCeilSigned(getSize(), getGroup());
}

int64_t DepthAttr::getLastGroupSize() const {
  return (getSize() - 1) % getGroup() + 1;
}

int64_t DepthAttr::pad(int64_t count) const {
  int64_t unit = hasWholeBlocks() ? block : chunk;
  return divideCeilSigned(count, unit) * unit;
}

int64_t DepthAttr::getNumSlots() const {
  return (getNumGroups() - 1) * getSlotsPerGroup() + pad(getLastGroupSize());
}

LogicalResult PanelsAttr::verify(function_ref<InFlightDiagnostic()> emitError,
                                 int64_t batches, int64_t columns, DepthAttr,
                                 Attribute content) {
  auto type = dyn_cast<TypeAttr>(content);
  bool holdsFloats =
      type && isa<Float32Type, Float16Type, BFloat16Type>(type.getValue());
  if (batches < 1 || columns < 1 || !(holdsFloats || isa<SchemeAttr>(content)))
    return emitError()
           << "panels need batches, columns, and a scheme or f32, f16 or bf16";
  return success();
}

Type PanelsAttr::getElementType() const {
  if (SchemeAttr scheme = getScheme())
    return scheme.getCodeType();
  return llvm::cast<TypeAttr>(getContent()).getValue();
}

int64_t PanelsAttr::getPanelsPerBatch() const {
  return divideCeilSigned(getColumns(), width);
}

int64_t PanelsAttr::getScaleBytes() const {
  return getScheme() ? width * getElementBytes(getScheme().getScaleType()) : 0;
}

int64_t PanelsAttr::getBytesPerSlot() const {
  return width * getElementType().getIntOrFloatBitWidth() / 8;
}

int64_t PanelsAttr::getGroupBytes() const {
  return getScaleBytes() + getDepth().getSlotsPerGroup() * getBytesPerSlot();
}

int64_t PanelsAttr::getPanelBytes() const {
  return getDepth().getNumGroups() * getScaleBytes() +
         getDepth().getNumSlots() * getBytesPerSlot();
}

int64_t PanelsAttr::getByteSize() const {
  return getBatches() * getPanelsPerBatch() * getPanelBytes();
}

LogicalResult TilesAttr::verify(function_ref<InFlightDiagnostic()> emitError,
                                int64_t batches, int64_t height,
                                DepthAttr depth, Type type) {
  if (batches < 1 || height < 1 ||
      !(type.isF32() || (type.isInteger(8) && depth.hasWholeBlocks())))
    return emitError()
           << "tiles need batches, a height, and f32 or whole blocks of i8";
  return success();
}
