//===- CudaInfo.cpp - Planning for a GPU ----------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "BuiltInTargets.h"
#include "quant-peft/Codegen/Builders/Codes.h"
#include "quant-peft/Target/Cuda/CudaChip.h"
#include "quant-peft/Target/TargetInfo.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace mlir::quant_peft;
using exec::FragmentsAttr;

/// Tensor cores get each level of a table as a sum of 16-bit floats.
static bool suitsTensorCores(SchemeAttr scheme, exec::DepthAttr depth) {
  const qpf::Scheme &value = scheme.getValue();
  float largestLevel =
      std::max(-value.getLowestLevel(), value.getHighestLevel());
  return FragmentsAttr::canHold(scheme, depth) && largestLevel >= 0.5f &&
         largestLevel <= 0x1p15f;
}

namespace {
struct CudaInfo : TargetInfo {
  CudaInfo()
      : TargetInfo("cuda", {.multipliesHalves = true,
                            .packsCodesAtRunTime = true,
                            .computesRowValues = true,
                            .groupsLaunches = true,
                            .takesPrologues = true,
                            .recomputesIndices = true,
                            .emulatesHalves = false,
                            .histogramPieceSize = 1 << 15}) {}

  exec::PackedLayout chooseLayout(const MatrixShape &shape) const override {
    auto scheme = dyn_cast<SchemeAttr>(shape.content);
    if (!scheme)
      return {};
    if (!suitsTensorCores(scheme, shape.depth))
      return exec::PanelsAttr::get(scheme.getContext(), shape.batches,
                                   shape.columns, shape.depth, scheme);
    return FragmentsAttr::get(scheme.getContext(), shape.batches, shape.columns,
                              shape.depth, scheme);
  }

  bool canMultiply(exec::PackedLayout layout, bool transposed) const override {
    return isa<FragmentsAttr>(layout) && !transposed;
  }

  Value prepareRows(TensorBuilder &b, Value input, int64_t numLeading,
                    exec::PackedLayout layout,
                    ActivationRounding rounding) const override {
    auto fragments = cast<FragmentsAttr>(layout);
    Value rows = b.mergeAxes(input, numLeading);
    auto layOut = [&](Type element, int64_t length) -> Value {
      SmallVector<int64_t> shape(getTensorType(rows).getShape());
      shape.back() = length;
      return exec::SlabRowsOp::create(b, RankedTensorType::get(shape, element),
                                      rows, layout.getDepth());
    };
    if (rounding.toInt8 && fragments.takesBytes())
      return layOut(b.getI8Type(),
                    fragments.getNumSlabs() * FragmentsAttr::rowBytesPerSlab);
    if (rounding.toInt8)
      rows = roundToInt8(b, rows);
    if (rounding.toFloat && getElementTypeOrSelf(rows).isF32())
      rows = b.convert(rows, rounding.toFloat);
    // Three bf16 hold the 24 bits of an f32, so their products with codes are
    // exact.
    int64_t slots = fragments.getSlotsPerRow();
    if (getElementTypeOrSelf(rows).isF32())
      return layOut(b.getBF16Type(), 3 * slots);
    return slots == layout.getDepth().getSize()
               ? rows
               : layOut(getElementTypeOrSelf(rows), slots);
  }

  bool canJoin(Operation *op, ArrayRef<Operation *> anchors) const override {
    auto matmul = dyn_cast<exec::MatmulOp>(op);
    return anchors.empty() ||
           (matmul && anchors.size() == 1 && matmul.isTwinOf(anchors.front()));
  }

  bool isOwnOp(Operation *op) const override {
    return op->hasAttrOfType<FragmentsAttr>("panels") ||
           isa<exec::SlabRowsOp>(op);
  }

  /// A GPU has instructions for these alone.
  bool needsMathLibrary(StringRef name) const override {
    return !llvm::is_contained({"math.absf", "math.ceil", "math.floor",
                                "math.fma", "math.round", "math.roundeven",
                                "math.rsqrt", "math.sqrt", "math.trunc"},
                               name);
  }
};
} // namespace

const TargetInfo &quant_peft::getCudaInfo() {
  static const CudaInfo info;
  return info;
}
