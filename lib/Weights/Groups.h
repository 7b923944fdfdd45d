//===- Groups.h - Groups of weights on the host -----------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_WEIGHTS_GROUPS_H
#define QUANT_PEFT_LIB_WEIGHTS_GROUPS_H

#include "quant-peft/Weights/Quantizer.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "llvm/Support/Parallel.h"

namespace mlir::quant_peft {

/// What a group stores beside its codes.
struct GroupScale {
  float scale = 0, offset = 0;
};

/// Reads and writes a tensor of scales by the number of the group.
class ScaleCodec {
public:
  explicit ScaleCodec(SchemeAttr scheme)
      : codec(scheme.getScaleType()), parts(scheme.getNumScaleParts()) {}

  GroupScale load(const HostTensor &scales, int64_t group) const {
    return {codec.load(scales.at(group * parts)),
            parts > 1 ? codec.load(scales.at(group * parts + 1)) : 0};
  }
  void store(HostTensor &scales, int64_t group, GroupScale value) const {
    codec.store(scales.mutableAt(group * parts), value.scale);
    if (parts > 1)
      codec.store(scales.mutableAt(group * parts + 1), value.offset);
  }
  GroupScale round(GroupScale value) const {
    return {codec.round(value.scale), codec.round(value.offset)};
  }

private:
  FloatCodec codec;
  int64_t parts;
};

/// A transpose that leaves any axis for offsets last.
inline HostTensor transposeLeading(const HostTensor &tensor,
                                   SmallVector<int64_t> order) {
  if (tensor.getShape().size() > order.size())
    order.push_back(std::ssize(order));
  return tensor.transpose(order);
}

/// The scales of values that `order` makes `[batch, column, depth]`, as
/// `[batch, column, group]`.
HostTensor expandScales(const HostTensor &scale, ArrayRef<int64_t> valueShape,
                        int64_t depth, ArrayRef<int64_t> order);

/// A tensor seen as rows, each holding the elements along the quantized axes.
struct RowView {
  RowView(ArrayRef<int64_t> shape, SchemeAttr scheme, ArrayRef<int64_t> axes) {
    for (int64_t axis : llvm::seq<int64_t>(std::ssize(shape)))
      if (!llvm::is_contained(axes, axis)) {
        order.push_back(axis);
        rows *= shape[axis];
      }
    for (int64_t axis : axes) {
      order.push_back(axis);
      length *= shape[axis];
    }
    groupSize = scheme.isGrouped() ? scheme.getGroupSize() : length;
  }

  /// Calls `visit(row, group, begin, end)` with flat positions, rows in
  /// parallel.
  template <typename Visitor>
  void forEachGroup(Visitor visit) const {
    llvm::parallelFor(0, rows, [&](int64_t row) {
      int64_t group = row * llvm::divideCeilSigned(length, groupSize);
      for (int64_t begin = row * length, end = begin + length; begin < end;
           begin += groupSize)
        visit(row, group++, begin, std::min(begin + groupSize, end));
    });
  }

  HostTensor arrange(const HostTensor &tensor) const {
    return transposeLeading(tensor, order);
  }
  HostTensor restore(const HostTensor &tensor) const {
    return transposeLeading(tensor, invertPermutationVector(order));
  }

  SmallVector<int64_t> order;
  int64_t rows = 1, length = 1, groupSize;
};

/// For sizes below 2^22: adding and removing this constant rounds, ties to
/// even.
inline float roundToEven(float value) { return value + 0x1.8p23f - 0x1.8p23f; }

/// The place in `nf4::values` of the nearest.
inline int findNormalFloat(float value) {
  int index = 0;
  for (size_t below = 0; below + 1 < nf4::values.size(); ++below)
    index += value > nf4::getThreshold(below);
  return index;
}

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_WEIGHTS_GROUPS_H
