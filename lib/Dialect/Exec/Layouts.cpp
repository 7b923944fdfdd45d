//===- Layouts.cpp - Packed layouts ---------------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Dialect/Exec/Exec.h"

#include "quant-peft/Runtime/Format.h"

#include <numeric>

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

int64_t exec::assignOffsets(ModuleOp module) {
  uint64_t end = 0;
  for (auto global : module.getOps<GlobalOp>()) {
    global.setOffset(llvm::alignTo(end, qpf::format::bufferAlignment));
    end = global.getOffset() + getByteSize(global.getValue().getType());
  }
  return static_cast<int64_t>(end);
}

size_t exec::countDepthAxes(ArrayRef<int64_t> shape, int64_t depth) {
  size_t count = 0;
  for (int64_t covered = 1;
       count < shape.size() && (count == 0 || covered < depth);)
    covered *= shape[shape.size() - ++count];
  return count;
}

DepthAttr PackedLayout::getDepth() const {
  return llvm::cast<DepthAttr>(getAnyDepth());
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

SmallVector<BitPlane, 3> BitPlane::split(int64_t bits) {
  SmallVector<BitPlane, 3> planes;
  for (int64_t first = 0; first < bits; first += planes.back().bits)
    planes.push_back({int64_t(llvm::bit_floor(uint64_t(bits - first))), first});
  return planes;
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

PanelsAttr PanelsAttr::transpose() const {
  return get(getContext(), getBatches(), getDepth().getSize(),
             DepthAttr::get(getContext(), getColumns(), getColumns()),
             TypeAttr::get(Float32Type::get(getContext())));
}

int64_t PanelsAttr::getPanelsPerBatch() const {
  return divideCeilSigned(getColumns(), width);
}

static int64_t getScaleBytesPerGroup(quant_peft::SchemeAttr scheme) {
  return scheme.getNumGroupParts() * getElementBytes(scheme.getScaleType());
}

int64_t PanelsAttr::getScaleBytes() const {
  return getScheme() && !getScheme().hasBlockScales()
             ? width * getScaleBytesPerGroup(getScheme())
             : 0;
}

int64_t PanelsAttr::getBytesPerSlot() const {
  return width * getElementType().getIntOrFloatBitWidth() / 8;
}

int64_t PanelsAttr::getGroupBytes() const {
  return getScaleBytes() + getDepth().getSlotsPerGroup() * getBytesPerSlot();
}

int64_t PanelsAttr::getNumBlocks() const {
  if (!getScheme() || !getScheme().hasBlockScales())
    return 0;
  return divideCeilSigned(getDepth().getNumGroups(), getGroupsPerBlock());
}

int64_t PanelsAttr::getHeaderPartBytes() const {
  return getMultipliersOffset(
      divideCeilSigned(getGroupsPerBlock(), DepthAttr::chunk));
}

int64_t PanelsAttr::getSparedBytes() const {
  if (getScheme().hasOffsets())
    return 0;
  int64_t last = (getDepth().getNumGroups() - 1) % getGroupsPerBlock() + 1;
  return getHeaderPartBytes() -
         getMultipliersOffset(divideCeilSigned(last, DepthAttr::chunk));
}

int64_t PanelsAttr::getPanelBytes() const {
  DepthAttr depth = getDepth();
  return getGroupOffset(depth.getNumGroups() - 1) + getScaleBytes() +
         depth.pad(depth.getLastGroupSize()) * getBytesPerSlot();
}

int64_t PanelsAttr::getByteSize() const {
  return getBatches() * getPanelsPerBatch() * getPanelBytes();
}

RankedTensorType PanelsAttr::getPackedType() const {
  return RankedTensorType::get(getByteSize(),
                               IntegerType::get(getContext(), 8));
}

bool FragmentsAttr::canHold(SchemeAttr scheme, DepthAttr depth) {
  // Tables are looked up by nibbles, and a byte leaves no room for a bias.
  if ((scheme.hasTable() || scheme.getBits() == 8) &&
      !scheme.getValue().hasWholeCodes())
    return false;
  if (!scheme.hasBlockScales())
    return true;
  int64_t group = depth.getGroup(),
          block = group * scheme.getValue().getBlockScales().groups;
  return depth.getNumGroups() > 1 && group % tileSlots == 0 &&
         halfSlots % group == 0 && block % slabSlots == 0 &&
         !scheme.hasZeroPoint();
}

LogicalResult
FragmentsAttr::verify(function_ref<InFlightDiagnostic()> emitError,
                      int64_t batches, int64_t columns, DepthAttr depth,
                      SchemeAttr scheme) {
  if (batches < 1 || columns < 1 || !scheme.hasCodes())
    return emitError() << "fragments need batches, columns, and a scheme with "
                          "integer codes";
  if (!canHold(scheme, depth))
    return emitError() << "fragments cannot hold " << scheme.str()
                       << ", which needs panels";
  return success();
}

int64_t DepthAttr::getFragmentSlotsPerGroup() const {
  int64_t unit =
      getNumGroups() == 1 ? FragmentsAttr::slabSlots : FragmentsAttr::tileSlots;
  return divideCeilSigned(getGroup(), unit) * unit;
}

int64_t DepthAttr::getFragmentSlotsPerRow() const {
  return (getNumGroups() - 1) * getFragmentSlotsPerGroup() +
         divideCeilSigned(getLastGroupSize(), chunk) * chunk;
}

int64_t FragmentsAttr::getSlotsPerSegment() const {
  return std::gcd(getSlotsPerGroup(), slabSlots);
}

bool FragmentsAttr::takesBytes() const {
  // A byte less its zero point would be no byte, and padding would move the
  // blocks that share a step.
  return !getScheme().hasTable() &&
         (getBits() < 8 || !getScheme().hasOffsets()) &&
         (hasOneGroup() || getSlotsPerGroup() == getDepth().getGroup());
}

int64_t FragmentsAttr::getNumSlabs() const {
  return divideCeilSigned(getSlotsPerRow(), slabSlots);
}

int64_t FragmentsAttr::getPanelsPerBatch() const {
  return divideCeilSigned(getColumns(), width);
}

int64_t FragmentsAttr::getScaleBytes() const {
  return width * getScaleBytesPerGroup(getScheme());
}

int64_t FragmentsAttr::getMultiplierBytes() const {
  int64_t fields = 2 * halfSlots / getSlotsPerSegment();
  return strings * divideCeilSigned(fields * getMultiplierBits(), 8);
}

int64_t FragmentsAttr::getRecordBytes() const {
  if (getScheme().hasBlockScales())
    return getMultipliersOffset<int64_t>(/*half=*/2, /*part=*/0);
  int64_t segments = hasScalesAtEnd() ? 0 : slabSlots / getSlotsPerSegment();
  return getCodeBytes() + segments * getScaleBytes();
}

int64_t FragmentsAttr::getByteSize() const {
  return getBatches() * getPanelsPerBatch() *
         (getNumSlabs() * getRecordBytes() +
          (hasScalesAtEnd() ? getScaleBytes() : 0));
}

RankedTensorType FragmentsAttr::getPackedType() const {
  return RankedTensorType::get(getByteSize() / 4,
                               IntegerType::get(getContext(), 32));
}

LogicalResult TilesAttr::verify(function_ref<InFlightDiagnostic()> emitError,
                                int64_t batches, int64_t height,
                                DepthAttr depth, Type type,
                                int64_t corrections) {
  if (batches < 1 || height < 1 ||
      !(type.isF32() || (type.isInteger(8) && depth.hasWholeBlocks())))
    return emitError()
           << "tiles need batches, a height, and f32 or whole blocks of i8";
  if (corrections != 1 && corrections != 2)
    return emitError() << "a record has 1 or 2 corrections";
  return success();
}

TilesAttr TilesAttr::fit(PackedLayout layout, int64_t height, Type type) {
  MLIRContext *context = type.getContext();
  DepthAttr depth = layout.getDepth().mergeGroups();
  bool hasHalves = !type.isF32() && 2 * depth.getGroup() == DepthAttr::block &&
                   !depth.hasWholeBlocks();
  if (hasHalves)
    depth = DepthAttr::get(context, depth.getSize(), depth.getSize());
  return get(context, layout.getBatches(), height, depth, type,
             hasHalves ? 2 : 1);
}
