//===- Shapes.cpp - The extents of results, from operands -----------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Codegen/Builders/TensorBuilder.h"
#include "quant-peft/Interfaces/Models.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::quant_peft;

static Term getExtent(TensorBuilder &b, Value tensor, int64_t axis) {
  return b.term(tensor::getMixedSize(b, b.getLoc(), tensor, axis));
}

/// For a result that has the axes of any `keys`, and then `sizes`.
static Term getSampleExtent(TensorBuilder &b, RankedTensorType type, Value keys,
                            ValueRange sizes, int64_t axis) {
  int64_t keyRank = keys ? getTensorType(keys).getRank() : 0;
  if (axis < keyRank)
    return getExtent(b, keys, axis);
  return b.term(
      sizes[llvm::count_if(type.getShape().take_front(axis).drop_front(keyRank),
                           ShapedType::isDynamic)]);
}

static Term getScaleExtent(TensorBuilder &b, QuantizeOp op, int64_t axis) {
  if (op.getGivenScale())
    return getExtent(b, op.getGivenScale(), axis);
  if (!llvm::is_contained(op.getAxes(), axis))
    return getExtent(b, op.getInput(), axis);
  Term depth = b.index(1);
  for (int64_t grouped : op.getAxes())
    depth = depth * getExtent(b, op.getInput(), grouped);
  return depth.divideCeil(op.getScheme().getGroupSize());
}

/// Only for an extent that the result's type leaves open.
static Term findExtent(TensorBuilder &b, OpResult result, int64_t axis) {
  RankedTensorType type = getTensorType(result);
  auto getTotal = [&](auto op) {
    return b.term(getMixedValues(op.getTotal(), op.getSizes(), b)[axis]);
  };
  return TypeSwitch<Operation *, Term>(result.getOwner())
      .Case([&](RecurrenceOp op) {
        return getExtent(
            b, result == op.getLast() ? op.getState() : op.getValue(), axis);
      })
      .Case([&](LayerOpInterface op) {
        if (op.getExperts())
          return getExtent(b, op.getExperts(), axis);
        Contraction labels = op.getContraction();
        int64_t own =
            Contraction::findAxes(labels.output[axis], labels.input).front();
        return own < std::ssize(labels.input)
                   ? getExtent(b, op.getInput(), own)
                   : getExtent(b, op.getKernel(),
                               Contraction::findAxes(labels.output[axis],
                                                     labels.kernel)
                                   .front());
      })
      .Case([&](EmbedOp op) {
        int64_t idRank = op.getIds().getType().getRank();
        return axis < idRank ? getExtent(b, op.getIds(), axis)
                             : getExtent(b, op.getTable(), axis - idRank + 1);
      })
      .Case([&](AttentionOp op) {
        return axis + 1 < type.getRank()
                   ? getExtent(b, op.getQuery(), axis)
                   : getExtent(b, op.getValue(),
                               op.getValue().getType().getRank() - 1);
      })
      .Case([&](AttentionGradientOp op) {
        return getExtent(b, op.getOperand(result.getResultNumber()), axis);
      })
      .Case([&](QuantizeOp op) {
        return result == op.getCodes() ? getExtent(b, op.getInput(), axis)
                                       : getScaleExtent(b, op, axis);
      })
      .Case([&](PackQ4_0Op op) { return getExtent(b, op.getScale(), axis); })
      .Case([&](UnpackQ4_0Op op) {
        return getExtent(b, op.getBlocks(), axis) *
               (result == op.getCodes() && axis + 1 == type.getRank()
                    ? ggmlBlockSize
                    : 1);
      })
      .Case([&](FoldInOp op) {
        return getExtent(b,
                         op.getKey().getType().getRank() ? Value(op.getKey())
                                                         : op.getData(),
                         axis);
      })
      .Case<Threefry2x32Op, Philox4x32Op>(
          [&](auto op) { return getExtent(b, op.getCounter(), axis); })
      .Case([&](SplitOp op) {
        return getSampleExtent(b, type, op.getKey(), op.getSizes(), axis);
      })
      .Case([&](BlockedFoldInOp op) {
        return getTotal(op).divideCeil(op.getTile()[axis]);
      })
      .Case([&](SampleBlockOp op) { return getTotal(op); })
      .Case([&](SamplerOpInterface op) {
        return getSampleExtent(b, type, op.getKeyOrNull(), op.getSizes(), axis);
      })
      .Case([&](ResetOptimizerOp op) {
        return getExtent(b, op.getState()[result.getResultNumber()], axis);
      })
      .Default(
          [&](Operation *op) { return getExtent(b, op->getOperand(0), axis); });
}

namespace {
template <typename Op>
struct ShapeModel
    : ReifyRankedShapedTypeOpInterface::ExternalModel<ShapeModel<Op>, Op> {
  LogicalResult reifyResultShapes(Operation *op, OpBuilder &builder,
                                  ReifiedRankedShapedTypeDims &shapes) const {
    TensorBuilder b(op->getLoc(), builder);
    for (OpResult result : op->getResults()) {
      TensorBuilder::Shape &shape = shapes.emplace_back();
      for (int64_t extent : getTensorType(result).getShape())
        shape.push_back(ShapedType::isStatic(extent)
                            ? OpFoldResult(b.getIndexAttr(extent))
                            : Value(findExtent(b, result, std::ssize(shape))));
    }
    return success();
  }
};
} // namespace

template <typename... Ops>
static void attachModels(MLIRContext &context) {
  (Ops::template attachInterface<ShapeModel<Ops>>(context), ...);
}

void quant_peft::registerShapeModels(DialectRegistry &registry) {
  registry.addExtension(+[](MLIRContext *context, QuantPeftDialect *) {
    context->loadDialect<arith::ArithDialect, tensor::TensorDialect>();
    attachModels<
#define GET_OP_LIST
#include "quant-peft/Dialect/QuantPeft/QuantPeftOps.cpp.inc"
        >(*context);
  });
}
