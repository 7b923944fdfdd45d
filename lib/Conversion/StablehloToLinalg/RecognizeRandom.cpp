//===- RecognizeRandom.cpp - Finding the hash behind jax.random -----------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "KnownIntegers.h"
#include "Rules.h"

#include "quant-peft/Conversion/Passes.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/TypeUtilities.h"

namespace mlir::quant_peft {
#define GEN_PASS_DEF_RECOGNIZERANDOMPASS
#include "quant-peft/Conversion/Passes.h.inc"
} // namespace mlir::quant_peft

using namespace mlir;
using namespace mlir::quant_peft;

/// A known answer of Random123, from digits of pi: key, counter and result.
static constexpr std::array<uint32_t, 4> testInput = {0x13198a2e, 0x03707344,
                                                      0x243f6a88, 0x85a308d3};
static constexpr std::array<uint32_t, 2> testOutput = {0xc4923a9c, 0x483df7a0};

static constexpr int64_t numRounds = 20;

static bool holdsWords(Type type) {
  return isa<RankedTensorType>(type) &&
         getElementTypeOrSelf(type).isUnsignedInteger(32);
}

/// With symbolic shapes, extents come before the words.
static bool isThreefry(func::FuncOp function) {
  if (!function.getName().starts_with("threefry2x32") ||
      !function.getBody().hasOneBlock() ||
      function.getNumArguments() < testInput.size() ||
      !llvm::all_of(function.getArgumentTypes().take_back(testInput.size()),
                    holdsWords) ||
      !llvm::all_of(function.getResultTypes(), holdsWords))
    return false;
  auto toIntegers = [&](uint32_t word) {
    return Integers{
        Builder(function).getI32IntegerAttr(static_cast<int32_t>(word))};
  };
  IntegerInterpreter::State arguments(function.getNumArguments() -
                                      testInput.size());
  llvm::append_range(arguments, llvm::map_range(testInput, toIntegers));
  IRMapping nothing;
  return llvm::equal(
      IntegerInterpreter(nothing, numRounds).run(function.front(), arguments),
      llvm::map_range(testOutput, toIntegers));
}

namespace {
struct RecognizeRandom
    : quant_peft::impl::RecognizeRandomPassBase<RecognizeRandom> {
  void runOnOperation() override {
    DenseSet<StringRef> hashes;
    for (auto function : getOperation().getOps<func::FuncOp>()) {
      if (isThreefry(function))
        hashes.insert(function.getName());
      if (function.getName().starts_with("_normal_real"))
        for (Operation &op : function.getOps())
          if (op.getName().getStringRef() == "chlo.erf_inv")
            op.setDiscardableAttr(samplesAttrName,
                                  UnitAttr::get(&getContext()));
    }

    getOperation().walk([&](func::CallOp call) {
      if (!hashes.contains(call.getCallee()))
        return;
      OpBuilder b(call);
      call.replaceAllUsesWith(b.create(
          call.getLoc(), b.getStringAttr("stablehlo.custom_call"),
          call.getOperands().take_back(testInput.size()), call.getResultTypes(),
          b.getNamedAttr("call_target_name",
                         b.getStringAttr("quant_peft.threefry2x32"))));
      call.erase();
    });
  }
};
} // namespace
