//===- TiledCopies.cpp - Between arrays and local memory ------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "BlockEmitter.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;
using namespace mlir::quant_peft;

void BlockEmitter::emitCopy(Value array, Address data, AffineMap map,
                            Value buffer, ArrayRef<Term> position,
                            bool isInward) {
  RankedTensorType type =
      cast<tiled::BufferType>(buffer.getType()).getContents();
  ArrayRef<int64_t> shape = type.getShape();
  int64_t size = exec::getElementBytes(type.getElementType());

  // By axis of the buffer: the elements to copy, and their distance in the
  // array.
  SmallVector<Term> counts(shape.size(), b.index(1)),
      strides(shape.size(), b.index(0));
  Term stride = b.index(1), isInside = b.constant(b.getI1Type(), 1);
  SmallVector<Term> arrayExtents = elements.getExtents(array);
  for (auto [index, extent] :
       llvm::reverse(llvm::zip(map.getResults(), arrayExtents))) {
    Term first;
    if (auto loop = dyn_cast<AffineDimExpr>(index)) {
      unsigned axis = loop.getPosition();
      first = position[axis] * shape[axis];
      counts[axis] = countInside(extent, first, shape[axis]);
      strides[axis] = stride;
    } else {
      first = b.index(cast<AffineConstantExpr>(index).getValue());
    }
    isInside = isInside & (first >= 0) & (first < extent);
    data = data + first * stride * size;
    stride = stride * extent;
  }

  // The last axes go in one piece for as long as both sides agree on them.
  SmallVector<int64_t> localStrides = computeStrides(shape);
  Term run = b.index(1);
  while (!counts.empty()) {
    size_t axis = counts.size() - 1;
    if (run.getConstant() != localStrides[axis] ||
        (shape[axis] > 1 && strides[axis].getConstant() != localStrides[axis]))
      break;
    run = run * counts.pop_back_val();
  }
  b.ifElse(isInside, [&] {
    forEachPosition(counts, [&](ArrayRef<Term> offsets) {
      Address far = data, near = getBuffer(buffer);
      for (auto [axis, index] : llvm::enumerate(offsets)) {
        far = far + index * strides[axis] * size;
        near = near + index * (localStrides[axis] * size);
      }
      LLVM::MemcpyOp::create(b, isInward ? near : far, isInward ? far : near,
                             (run * size).to(b.getI64Type()),
                             /*isVolatile=*/false);
    });
  });
}
