//===- Pipelines.cpp - One pipeline for each stage ------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Pipelines/Pipelines.h"

#include "quant-peft/Conversion/Passes.h"
#include "quant-peft/Dialect/Exec/Exec.h"
#include "quant-peft/Interfaces/Models.h"
#include "quant-peft/Pipelines/Passes.h"
#include "quant-peft/Transforms/Passes.h"

#include "mlir/Conversion/ArithToLLVM/ArithToLLVM.h"
#include "mlir/Conversion/ControlFlowToLLVM/ControlFlowToLLVM.h"
#include "mlir/Conversion/FuncToLLVM/ConvertFuncToLLVMPass.h"
#include "mlir/Conversion/MathToLLVM/MathToLLVM.h"
#include "mlir/Conversion/ReconcileUnrealizedCasts/ReconcileUnrealizedCasts.h"
#include "mlir/Conversion/SCFToControlFlow/SCFToControlFlow.h"
#include "mlir/Conversion/UBToLLVM/UBToLLVM.h"
#include "mlir/Conversion/VectorToLLVM/ConvertVectorToLLVMPass.h"
#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/MLProgram/IR/MLProgram.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Quant/IR/Quant.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/TensorInferTypeOpInterfaceImpl.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/Target/LLVMIR/Dialect/Builtin/BuiltinToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/LLVMIR/LLVMToLLVMIRTranslation.h"
#include "mlir/Transforms/Passes.h"

#include <mutex>

using namespace mlir;
using namespace mlir::quant_peft;

static SmallVector<std::string> toList(const std::vector<std::string> &values) {
  return {values.begin(), values.end()};
}

static const Backend &getBackend(const CompileOptions &options) {
  const Backend *backend = findBackend(options.target);
  if (!backend)
    llvm::reportFatalUsageError("no back end is called " +
                                Twine(options.target));
  return *backend;
}

static void addStablehloPasses(OpPassManager &passes,
                               ArrayRef<std::string> weights,
                               bool keepLongLoops) {
  passes.addPass(createConvertQuantToQuantPeftPass());
  passes.addPass(createMarkWeightsPass({llvm::to_vector(weights)}));
  passes.addPass(createConvertStablehloPass({keepLongLoops}));
}

void quant_peft::buildConversionPipeline(OpPassManager &passes,
                                         const CompileOptions &options) {
  passes.addPass(createNameSignaturePass());
  passes.addPass(createRecognizeRandomPass());
  passes.addPass(createInlinePass());
  // StableHLO defines all of its results, and so needs no check.
  passes.addPass(createCheckOperandsPass());
  if (!options.needsGradients())
    passes.addPass(createDropGradientMarksPass());
  addStablehloPasses(passes, options.weights, options.keepsControlFlow());
}

void quant_peft::buildImportPipeline(OpPassManager &passes,
                                     const CompileOptions &options) {
  buildConversionPipeline(passes, options);
  passes.addPass(createExposeKeysPass());
  passes.addPass(
      createBindWeightsPass({toList(options.weights), toList(options.inputs)}));
  passes.addPass(createVerifyStagePass({"import"}));
}

void quant_peft::buildRaisePipeline(OpPassManager &passes,
                                    const CompileOptions &options) {
  if (!options.trainable.empty() && !options.simulate)
    passes.addPass(createExposeWeightsPass({toList(options.trainable)}));
  // Nothing may follow from the data of weights that can be replaced.
  passes.addPass(createRaisePass(
      {options.externalWeights ? SmallVector<std::string>()
                               : toList(options.weights),
       /*keepScales=*/(options.grad || options.train) && !options.lora}));
  getBackend(options).addRaisePasses(passes, options);
  passes.addPass(createVerifyStagePass({"raise"}));
}

static LogicalResult
addTrainingPasses(OpPassManager &passes, const CompileOptions &options,
                  function_ref<LogicalResult(const Twine &)> report) {
  auto add = [&](std::unique_ptr<Pass> pass,
                 const std::optional<std::string> &text) {
    if (!text)
      return true;
    auto explain = [&](const Twine &given) {
      std::string problem = given.str();
      return report("bad options '" + *text + "' for " + pass->getArgument() +
                    (problem.empty() ? "" : ": ") + StringRef(problem).trim());
    };
    if (failed(pass->initializeOptions(*text, explain)))
      return false;
    passes.addPass(std::move(pass));
    return true;
  };
  if (!add(createLoraPass(), options.lora))
    return failure();
  if (!options.trainable.empty() && options.simulate)
    passes.addPass(createExposeWeightsPass({toList(options.trainable)}));
  return success(add(createGradPass(), options.grad) &&
                 add(createTrainPass(), options.train));
}

static LogicalResult
checkOptions(const CompileOptions &options,
             function_ref<LogicalResult(const Twine &)> report) {
  if (!findBackend(options.target))
    return report("target '" + options.target + "' is not available; use " +
                  listAlternatives(llvm::map_to_vector(
                      listBackends(), [](const Backend *backend) {
                        return backend->getInfo().name;
                      })));
  OpPassManager trial(ModuleOp::getOperationName());
  return addTrainingPasses(trial, options, report);
}

LogicalResult quant_peft::checkPassOptions(const CompileOptions &options,
                                           Location location) {
  return checkOptions(options, [&](const Twine &problem) {
    return emitError(location, problem);
  });
}

void quant_peft::buildRewritePipeline(OpPassManager &passes,
                                      const CompileOptions &options) {
  if (options.simulate)
    passes.addPass(createSimulatePass(
        {options.scheme, toList(options.rules), toList(options.weights)}));
  else
    passes.addPass(
        createQuantizePass({options.scheme, toList(options.rules),
                            options.int8Activations, toList(options.weights)}));
  // A builder cannot fail, so callers run checkPassOptions() first.
  std::ignore = addTrainingPasses(passes, options,
                                  [](const Twine &) { return failure(); });
  passes.addPass(createVerifyStagePass({"rewrite"}));
}

/// The canonicalizer is left out: it would fold weights into new constants.
void quant_peft::buildKernelsPipeline(OpPassManager &passes,
                                      const CompileOptions &options) {
  passes.addPass(createVerifyStagePass({"rewrite"}));
  passes.addPass(createDropGradientMarksPass());
  const Backend &backend = getBackend(options);
  backend.addPackingPasses(passes, options);
  passes.addPass(createOutlineGlobalsPass());
  if (options.externalWeights)
    passes.addPass(createDetachWeightsPass());
  backend.addLoweringPasses(passes, options);
  passes.addPass(createConvertQuantPeftToLinalgPass({.keepWeights = true}));
  passes.addPass(createNormalizePass());
  passes.addNestedPass<func::FuncOp>(createCSEPass());
  if (!options.plain) {
    passes.addNestedPass<func::FuncOp>(createSimplifyViewsPass());
    passes.addNestedPass<func::FuncOp>(createCSEPass());
  }
  passes.addPass(createFormKernelsPass({options.target}));
  backend.addKernelPasses(passes, options);
}

void quant_peft::buildPlanPipeline(OpPassManager &passes,
                                   const CompileOptions &options) {
  buildKernelsPipeline(passes, options);
  if (!options.plain)
    passes.addPass(createGroupKernelsPass({options.target}));
  passes.addPass(createAssignBuffersPass());
  passes.addNestedPass<exec::EntryOp>(createCSEPass());
  passes.addPass(createVerifyStagePass({"plan"}));
}

void quant_peft::buildGeneratePipeline(OpPassManager &passes,
                                       const CompileOptions &options) {
  getBackend(options).addGeneratorPasses(passes, options);
  passes.addPass(createExpandMathPass({options.target}));
  passes.addPass(createCSEPass());
  passes.addPass(createSCFToControlFlowPass());
  passes.addPass(createAssertToReturnPass());
  passes.addPass(createConvertVectorToLLVMPass());
  passes.addPass(createConvertMathToLLVMPass());
  passes.addPass(createArithToLLVMConversionPass());
  passes.addPass(createConvertControlFlowToLLVMPass());
  passes.addPass(createConvertFuncToLLVMPass());
  passes.addPass(createUBToLLVMConversionPass());
  passes.addPass(createReconcileUnrealizedCastsPass());
  passes.addPass(createVerifyStagePass({"generate"}));
}

namespace {
/// CompileOptions, as text.
struct StageOptions : PassPipelineOptions<StageOptions> {
  OptionParsers parsers{*this};
};

struct StablehloOptions : PassPipelineOptions<StablehloOptions> {
  Option<bool> keepLongLoops{*this, "keep-long-loops",
                             llvm::cl::desc("For convert-stablehlo-ops")};
  ListOption<std::string> files{*this, "files",
                                llvm::cl::desc("For quant-peft-mark-weights")};
};
} // namespace

FailureOr<CompileOptions> quant_peft::parseCompileOptions(StringRef text,
                                                          Location location) {
  StageOptions options;
  std::string problem;
  llvm::raw_string_ostream stream(problem);
  if (failed(options.parseFromString(text, stream)))
    return emitError(location)
           << "bad options '" << text << "'" << (problem.empty() ? "" : ": ")
           << StringRef(problem).trim();
  CompileOptions parsed = options.parsers.get();
  if (failed(checkPassOptions(parsed, location)))
    return failure();
  return parsed;
}

static void registerAll() {
  registerQuantPeftTransformPasses();
  registerQuantPeftConversionPasses();
  registerQuantPeftLibraryPasses();
  auto add = [](StringRef name, StringRef description,
                void (*build)(OpPassManager &, const CompileOptions &)) {
    auto buildFromText =
        [build](OpPassManager &passes, StringRef text,
                function_ref<LogicalResult(const Twine &)> report) {
          StageOptions options;
          if (failed(options.parseFromString(text)) ||
              failed(checkOptions(options.parsers.get(), report)))
            return failure();
          build(passes, options.parsers.get());
          return success();
        };
    registerPassPipeline(
        name, description, buildFromText,
        [](function_ref<void(const mlir::detail::PassOptions &)> visit) {
          visit(StageOptions());
        });
  };
  PassPipelineRegistration<StablehloOptions>(
      "quant-peft-convert-stablehlo", "Convert StableHLO and CHLO to linalg",
      [](OpPassManager &passes, const StablehloOptions &options) {
        addStablehloPasses(passes, options.files, options.keepLongLoops);
      });
  add("quant-peft-import-pipeline",
      "StableHLO or linalg to linalg with named weights", buildImportPipeline);
  add("quant-peft-raise-pipeline", "Find the layers", buildRaisePipeline);
  add("quant-peft-rewrite-pipeline", "Quantize the layers, or simulate that",
      buildRewritePipeline);
  add("quant-peft-kernels-pipeline", "The plan stage, without buffers",
      buildKernelsPipeline);
  add("quant-peft-plan-pipeline", "Pack, fuse and assign buffers",
      buildPlanPipeline);
  add("quant-peft-generate-pipeline",
      "Generate code in the LLVM and NVVM dialects", buildGeneratePipeline);
}

void quant_peft::registerPassesAndPipelines() {
  static std::once_flag once;
  std::call_once(once, registerAll);
}

void quant_peft::registerDialects(DialectRegistry &registry) {
  registry
      .insert<QuantPeftDialect, exec::ExecDialect, affine::AffineDialect,
              arith::ArithDialect, cf::ControlFlowDialect, func::FuncDialect,
              linalg::LinalgDialect, LLVM::LLVMDialect, math::MathDialect,
              ml_program::MLProgramDialect, quant::QuantDialect,
              scf::SCFDialect, tensor::TensorDialect, vector::VectorDialect>();
  registerBufferizationModels(registry);
  registerTilingModels(registry);
  tensor::registerInferTypeOpInterfaceExternalModels(registry);
  registerBuiltinDialectTranslation(registry);
  registerLLVMDialectTranslation(registry);
  for (const Backend *backend : listBackends())
    backend->registerDialects(registry);
}
