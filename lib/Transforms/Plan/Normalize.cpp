//===- Normalize.cpp - Few ops, and known extents -------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "../DeadOps.h"
#include "KernelOps.h"

#include "quant-peft/Analysis/Extents.h"
#include "quant-peft/Analysis/LinalgMatchers.h"
#include "quant-peft/Builders/TensorBuilder.h"
#include "quant-peft/Transforms/Passes.h"

#include "mlir/Conversion/AffineToStandard/AffineToStandard.h"
#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/Affine/Utils.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/Transforms/Transforms.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/Transforms/WalkPatternRewriteDriver.h"
#include "llvm/ADT/TypeSwitch.h"

namespace mlir::quant_peft {
#define GEN_PASS_DEF_NORMALIZEPASS
#include "quant-peft/Transforms/Passes.h.inc"
} // namespace mlir::quant_peft

using namespace mlir;
using namespace mlir::quant_peft;

//===----------------------------------------------------------------------===//
// Fewer kinds of ops
//===----------------------------------------------------------------------===//

static Value insertElement(TensorBuilder &b, Value scalar, Value tensor,
                           ArrayRef<OpFoldResult> position) {
  TensorBuilder::Shape ones(position.size(), b.getIndexAttr(1));
  return tensor::InsertSliceOp::create(b, b.fill(ones, scalar), tensor,
                                       position, ones, ones);
}

static Value rewriteGenerate(TensorBuilder &b, tensor::GenerateOp op) {
  Block &body = op.getBody().front();
  return b.generate(
      getMixedValues(op.getType().getShape(), op.getDynamicExtents(), b), {},
      [&](ArrayRef<Term>) {
        IRMapping mapping;
        for (BlockArgument index : body.getArguments())
          mapping.map(Value(index), b.loopIndex(index.getArgNumber()));
        for (Operation &inner : body.without_terminator())
          b.clone(inner, mapping);
        return mapping.lookupOrDefault(body.back().getOperand(0));
      });
}

/// A rearrangement that moves only axes of extent 1 moves no data.
static Value rewriteAsReshape(TensorBuilder &b, Value result) {
  std::optional<MappedOperand> source = matchRearrangement(result);
  RankedTensorType type = getTensorType(result);
  if (!source || !type.hasStaticShape() ||
      !getTensorType(source->tensor).hasStaticShape() ||
      getTensorType(source->tensor).getNumElements() != type.getNumElements())
    return {};
  int64_t previous = -1;
  for (auto [index, extent] :
       llvm::zip(source->map.getResults(),
                 getTensorType(source->tensor).getShape())) {
    auto loop = dyn_cast<AffineDimExpr>(index);
    if (extent != 1 &&
        (!loop ||
         loop.getPosition() <= std::exchange(previous, loop.getPosition())))
      return {};
  }
  return b.reshape(source->tensor, type.getShape());
}

/// Returns a simpler value for the one result of `op`, or null.
static Value simplify(TensorBuilder &b, Operation *op, RankedTensorType type) {
  if (type.hasStaticShape() && type.getNumElements() == 0 &&
      !isa<tensor::EmptyOp>(op))
    return b.empty(b.getShape(type.getShape()), type.getElementType());
  return TypeSwitch<Operation *, Value>(op)
      .Case([&](tensor::SplatOp splat) {
        return b.fill(
            getMixedValues(type.getShape(), splat.getDynamicSizes(), b),
            splat.getInput());
      })
      .Case([&](tensor::InsertOp insert) {
        return insertElement(b, insert.getScalar(), insert.getDest(),
                             getAsOpFoldResult(insert.getIndices()));
      })
      .Case([&](tensor::FromElementsOp list) {
        Value result =
            b.empty(b.getShape(type.getShape()), type.getElementType());
        for (auto [index, element] : llvm::enumerate(list.getElements()))
          result = insertElement(
              b, element, result,
              b.getShape(delinearize(static_cast<int64_t>(index),
                                     computeStrides(type.getShape()))));
        return result;
      })
      .Case([&](tensor::GenerateOp generate) {
        return rewriteGenerate(b, generate);
      })
      .Case([&](tensor::ReshapeOp reshape) {
        bool isStatic = type.hasStaticShape() &&
                        reshape.getSource().getType().hasStaticShape();
        return isStatic ? b.reshape(reshape.getSource(), type.getShape())
                        : Value();
      })
      .Case([&](linalg::SoftmaxOp softmax) {
        return softmax.decomposeOperation(b)->front();
      })
      .Default(
          [&](Operation *) { return rewriteAsReshape(b, op->getResult(0)); });
}

static void reduceOpSet(func::FuncOp function) {
  MLIRContext *context = function.getContext();
  RewritePatternSet patterns(context);
  linalg::populateElementwiseToLinalgConversionPatterns(patterns);
  linalg::populateDecomposePadPatterns(patterns);
  walkAndApplyPatterns(function, std::move(patterns));

  for (Operation &op : function.front()) {
    auto type = op.getNumResults() == 1
                    ? dyn_cast<RankedTensorType>(op.getResult(0).getType())
                    : nullptr;
    TensorBuilder b(op.getLoc(), &op);
    if (Value simpler = type ? simplify(b, &op, type) : Value())
      op.getResult(0).replaceAllUsesWith(
          b.createOrFold<tensor::CastOp>(type, simpler));
  }
  // An output that is only overwritten gives a shape and needs no data.
  function.walk([](linalg::LinalgOp op) {
    TensorBuilder b(op.getLoc(), op);
    for (OpOperand &init : op.getDpsInitsMutable())
      if (op.hasPureTensorSemantics() && op.isAllParallelLoops() &&
          !op.payloadUsesValueFromOperand(&init) &&
          !init.get().getDefiningOp<tensor::EmptyOp>())
        init.set(
            b.empty(b.getShape(init.get()), getElementTypeOrSelf(init.get())));
  });
  eraseDeadOps(function);

  RewritePatternSet affinePatterns(context);
  populateAffineToStdConversionPatterns(affinePatterns);
  walkAndApplyPatterns(function, std::move(affinePatterns));
}

//===----------------------------------------------------------------------===//
// Dynamic extents
//===----------------------------------------------------------------------===//

static bool dependsOnData(Value index) {
  Operation *op = index.getDefiningOp();
  return !isa_and_present<tensor::DimOp>(op) &&
         (!op || isa<tensor::ExtractOp>(op) ||
          llvm::any_of(op->getOperands(), dependsOnData));
}

namespace {
/// Asserts what an op assumes of its dynamic extents.
class ExtentChecker {
public:
  explicit ExtentChecker(Operation *op)
      : op(op), b(op->getLoc(), op), extents(b) {}

  void check() {
    TypeSwitch<Operation *>(op)
        .Case([&](linalg::LinalgOp structured) { checkLoops(structured); })
        .Case([&](tensor::CastOp cast) {
          for (auto [from, to] : llvm::zip(extents.getExtents(cast.getSource()),
                                           extents.getExtents(cast)))
            require(from.equals(to), "the extent that it expects");
        })
        .Case([&](tensor::ExpandShapeOp expand) {
          SmallVector<Term> from = extents.getExtents(expand.getSrc()),
                            to = extents.getExtents(expand);
          for (auto [extent, group] :
               llvm::zip(from, expand.getReassociationIndices())) {
            Term product = b.index(1);
            for (int64_t axis : group)
              product = product * to[axis];
            require(product.equals(extent), "an extent that it can split");
          }
        })
        .Case([&](tensor::ConcatOp concat) { checkConcat(concat); })
        .Case([&](tensor::EmptyOp empty) {
          for (Value size : empty.getDynamicSizes())
            require(b.term(size) >= 0, "extents that are not negative");
        })
        .Case([&](tensor::ExtractSliceOp slice) {
          checkSlice(slice, slice.getSource());
        })
        .Case([&](tensor::InsertSliceOp slice) {
          checkSlice(slice, slice.getDest());
          for (auto [size, extent] :
               llvm::zip(slice.getSizes(),
                         extents.getDynamicExtents(slice.getSource())))
            require(b.term(size).equals(extent),
                    "an update of the slice's size");
        });
  }

private:
  void require(Term condition, StringRef need) {
    if (condition.getConstant().value_or(0) != 0 || dependsOnData(condition))
      return;
    std::string message;
    llvm::raw_string_ostream stream(message);
    stream << "'" << op->getName() << "'";
    if (auto place = op->getLoc()->findInstanceOf<FileLineColLoc>())
      stream << " at " << place.getFilename().getValue() << ":"
             << place.getLine();
    cf::AssertOp::create(b, condition, message + " needs " + need.str());
  }

  void checkLoops(linalg::LinalgOp structured) {
    SmallVector<Value> lastPoint(structured.getNumLoops());
    SmallVector<std::pair<AffineExpr, Term>> derived;
    for (OpOperand &operand : op->getOpOperands()) {
      for (auto [axis, index] : llvm::enumerate(
               structured.getMatchingIndexingMap(&operand).getResults())) {
        Term extent =
            extents.getExtent(operand.get(), static_cast<int64_t>(axis));
        auto loop = dyn_cast<AffineDimExpr>(index);
        if (!loop)
          derived.emplace_back(index, extent);
        else if (Value known =
                     std::exchange(lastPoint[loop.getPosition()], extent))
          require(extent.equals(known), "operands whose extents agree");
      }
    }
    for (Value &last : lastPoint)
      last = b.term(last) - 1;
    for (auto [index, extent] : derived)
      require(extent >
                  affine::expandAffineExpr(b, b.getLoc(), index, lastPoint, {}),
              "operands that are large enough");
  }

  void checkConcat(tensor::ConcatOp concat) {
    SmallVector<Term> rest = extents.getExtents(concat);
    for (Value part : concat.getInputs()) {
      for (auto [axis, whole, extent] :
           llvm::enumerate(rest, extents.getExtents(part))) {
        if (axis == concat.getDim())
          whole = whole - extent;
        else
          require(whole.equals(extent), "operands whose extents agree");
      }
    }
    require(rest[concat.getDim()].equals(0), "operands that fill its result");
  }

  void checkSlice(OffsetSizeAndStrideOpInterface slice, Value whole) {
    for (auto [offset, size, stride, extent] :
         llvm::zip(slice.getMixedOffsets(), slice.getMixedSizes(),
                   slice.getMixedStrides(), extents.getExtents(whole))) {
      Term first = b.term(offset), count = b.term(size),
           last = first + (count - 1) * b.term(stride);
      require(count.equals(0) | ((count > 0) & (first.min(last) >= 0) &
                                 (first.max(last) < extent)),
              "a slice that is in bounds");
    }
  }

  Operation *op;
  ScalarBuilder b;
  ExtentResolver extents;
};
} // namespace

static LogicalResult resolveExtents(func::FuncOp function) {
  WalkResult walked = function.walk([](tensor::DimOp dim) -> WalkResult {
    std::optional<int64_t> axis = dim.getConstantIndex();
    if (!axis || *axis < 0 || *axis >= getTensorType(dim.getSource()).getRank())
      return emitError(dim.getLoc(),
                       "'tensor.dim' needs a constant axis within the rank");
    // Outside any body, where the plan can compute it.
    ScalarBuilder b(
        dim.getLoc(),
        dim->getParentOfType<func::FuncOp>().front().findAncestorOpInBlock(
            *dim));
    dim.replaceAllUsesWith(
        Value(ExtentResolver(b).getExtent(dim.getSource(), *axis)));
    return success();
  });
  if (walked.wasInterrupted())
    return failure();

  auto isDynamic = [](Type type) {
    return isa<ShapedType>(type) && !cast<ShapedType>(type).hasStaticShape();
  };
  for (Operation &op : function.front())
    if (llvm::any_of(op.getOperandTypes(), isDynamic) ||
        llvm::any_of(op.getResultTypes(), isDynamic) ||
        isa<OffsetSizeAndStrideOpInterface>(op))
      ExtentChecker(&op).check();
  eraseDeadOps(function);
  return success();
}

namespace {
struct Normalize : quant_peft::impl::NormalizePassBase<Normalize> {
  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>()) {
      if (!function.isPublic())
        continue;
      reduceOpSet(function);
      if (failed(checkKernelOps(function)) || failed(resolveExtents(function)))
        return signalPassFailure();
    }
  }
};
} // namespace
