//===- QuantPeftToLinalg.cpp - The plain lowering -------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Quantization.h"

#include "quant-peft/Conversion/Passes.h"
#include "quant-peft/Dialect/Exec/Exec.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/MLProgram/IR/MLProgram.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Transforms/WalkPatternRewriteDriver.h"

namespace mlir::quant_peft {
#define GEN_PASS_DEF_CONVERTQUANTPEFTTOLINALGPASS
#include "quant-peft/Conversion/Passes.h.inc"
} // namespace mlir::quant_peft

using namespace mlir;
using namespace mlir::quant_peft;

static SmallVector<Value> lower(TensorBuilder &b, QuantizeOp op) {
  auto [codes, scale] = PlainQuantizer(b, op.getScheme(), op.getAxes())
                            .quantize(op.getInput(), op.getGivenScale());
  return {codes, scale};
}

static Value lower(TensorBuilder &b, DequantizeOp op) {
  return PlainQuantizer(b, op.getScheme(), op.getAxes())
      .dequantize(op.getCodes(), op.getScale(), op.getType().getElementType());
}

static Value lower(TensorBuilder &b, SimulateQuantOp op) {
  return PlainQuantizer(b, op.getScheme(), op.getAxes())
      .simulate(op.getInput());
}

static Value lower(TensorBuilder &b, LayerOpInterface op) {
  Contraction contraction = op.getContraction();
  Value input = op.getInput(), kernel = op.getKernel();
  if (auto quantized = dyn_cast<IntLayerOpInterface>(*op)) {
    SmallVector<int64_t> axes = contraction.getContractedAxes();
    kernel = PlainQuantizer(b, quantized.getScheme(), axes)
                 .dequantize(kernel, quantized.getScale(), b.getF32Type());
    if (quantized.getInt8Activations()) {
      auto blocks =
          SchemeAttr::get(b.getContext(), CodeFormat::Int8, Granularity::Group,
                          activationBlockSize, b.getF32Type());
      axes = Contraction::findAxes(contraction.getKernelLabels(axes),
                                   contraction.input);
      input = PlainQuantizer(b, blocks, axes).roundActivations(input);
    }
  }
  Type resultType = getTensorType(op->getResult(0)).getElementType();
  SmallVector<Type> types(op->getOperandTypes());
  types.push_back(resultType);
  Value sum = b.contract(contraction, input, kernel, getSumType(types));
  return b.addBias(sum, contraction.output, op.getBias(),
                   contraction.getBiasLabels(), resultType);
}

static Value lower(TensorBuilder &b, EmbedOp op) {
  TensorBuilder::Shape shape = b.getShape(op.getIds()),
                       table = b.getShape(op.getTable());
  int64_t firstFeature = std::ssize(shape);
  shape.append(table.begin() + 1, table.end());
  return b.generate(shape, b.whole(op.getIds()), [&](ArrayRef<Term> id) {
    SmallVector<Value> position = {
        id[0].to(b.getIndexType()).clamp(0, b.term(table.front()) - 1)};
    for (int64_t loop : llvm::seq<int64_t>(firstFeature, std::ssize(shape)))
      position.push_back(b.loopIndex(loop));
    return b.extract(op.getTable(), position);
  });
}

namespace {
template <typename Op>
struct PlainLowering : OpRewritePattern<Op> {
  using OpRewritePattern<Op>::OpRewritePattern;
  LogicalResult matchAndRewrite(Op op,
                                PatternRewriter &rewriter) const override {
    TensorBuilder builder(op.getLoc(), rewriter);
    rewriter.replaceOp(op, lower(builder, op));
    return success();
  }
};

struct ConvertQuantPeftToLinalg
    : quant_peft::impl::ConvertQuantPeftToLinalgPassBase<
          ConvertQuantPeftToLinalg> {
  using Base::Base;

  void runOnOperation() override {
    RewritePatternSet patterns(&getContext());
    populateQuantPeftToLinalgPatterns(patterns);
    FrozenRewritePatternSet frozen(std::move(patterns));
    // Not in the globals of a plan, which the compiler computes itself.
    for (Operation &op : *getOperation().getBody())
      if (!isa<exec::GlobalOp>(op))
        walkAndApplyPatterns(&op, frozen);
    if (!keepWeights)
      lowerWeights();
  }

  void lowerWeights() {
    SymbolTable symbols(getOperation());
    DenseMap<std::pair<Attribute, Type>, StringAttr> globals;
    IRRewriter rewriter(&getContext());
    getOperation().walk([&](WeightOp op) {
      StringAttr &symbol = globals[{op.getNameAttr(), op.getType()}];
      if (!symbol) {
        rewriter.clearInsertionPoint();
        auto global = ml_program::GlobalOp::create(
            rewriter, op.getLoc(), op.getName(), op.getType(),
            /*is_mutable=*/false,
            ml_program::ExternAttr::get(&getContext(), op.getType()),
            rewriter.getStringAttr("private"));
        symbol = symbols.insert(global, getOperation().getBody()->begin());
      }
      rewriter.setInsertionPoint(op);
      rewriter.replaceOpWithNewOp<ml_program::GlobalLoadConstOp>(
          op, op.getType(), SymbolRefAttr::get(symbol));
    });
  }
};
} // namespace

void quant_peft::populateQuantPeftToLinalgPatterns(
    RewritePatternSet &patterns) {
  patterns.add<PlainLowering<QuantizeOp>, PlainLowering<DequantizeOp>,
               PlainLowering<SimulateQuantOp>, PlainLowering<DenseOp>,
               PlainLowering<EinsumOp>, PlainLowering<IntDenseOp>,
               PlainLowering<IntEinsumOp>, PlainLowering<EmbedOp>>(
      patterns.getContext());
}
