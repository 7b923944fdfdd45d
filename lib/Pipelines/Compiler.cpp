//===- Compiler.cpp - From model files to a .qpf --------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Pipelines/Compiler.h"
#include "quant-peft/Conversion/Passes.h"

#include "quant-peft/Target/Tiled/Pallas.h"

#include "quant-peft/Dialect/StablehloReader/ModelText.h"

#include "quant-peft/Target/QpfWriter.h"
#include "quant-peft/Transforms/Passes.h"

#include "mlir/AsmParser/AsmParser.h"
#include "mlir/Bytecode/BytecodeImplementation.h"
#include "mlir/Bytecode/BytecodeReader.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Parser/Parser.h"
#include "llvm/Support/Path.h"

using namespace mlir;
using namespace mlir::quant_peft;

LogicalResult quant_peft::checkBytecodeVersion(llvm::MemoryBufferRef source,
                                               MLIRContext &context) {
  if (!isBytecode(source))
    return success();
  // MLIR shows versions only to the readers of attributes, and each op's
  // location is one.
  bool hasVersion = false;
  // Resources stay in a context, where they would rename those of the model.
  MLIRContext trial(context.getDialectRegistry(),
                    MLIRContext::Threading::DISABLED);
  trial.allowUnregisteredDialects();
  ParserConfig config(&trial, /*verifyAfterParse=*/false);
  config.getBytecodeReaderConfig().attachAttributeCallback(
      [&](DialectBytecodeReader &reader, StringRef, Attribute &) {
        hasVersion = succeeded(reader.getDialectVersion<QuantPeftDialect>());
        return success();
      });
  Block block;
  // Any other problem is reported when the file is really read.
  bool hasProblem = false;
  ScopedDiagnosticHandler quiet(&trial,
                                [&](Diagnostic &) { hasProblem = true; });
  if (failed(readBytecodeFile(source, &block, config)) || hasProblem)
    return success();
  auto findOurs = [](Operation *op) {
    return isa_and_present<QuantPeftDialect>(op->getDialect())
               ? WalkResult::interrupt()
               : WalkResult::advance();
  };
  if (hasVersion || !block.walk(findOurs).wasInterrupted())
    return success();
  return emitError(UnknownLoc::get(&context))
         << "'" << source.getBufferIdentifier()
         << "' has no version of the quant_peft dialect, and so is older than "
            "the first release; compile it again from its source";
}

static OwningOpRef<ModuleOp> parseModel(const std::string &path,
                                        llvm::SourceMgr &sources,
                                        MLIRContext &context) {
  Location nowhere = UnknownLoc::get(&context);
  auto file = llvm::MemoryBuffer::getFileOrSTDIN(path);
  if (!file) {
    emitError(nowhere) << "cannot open '" << path
                       << "': " << file.getError().message();
    return nullptr;
  }
  StringRef text = (*file)->getBuffer();
  if (text.contains('\0') && text.contains("vhlo")) {
    emitError(nowhere) << "'" << path
                       << "' holds serialized StableHLO; save the text of "
                       << "exported.mlir_module() or of "
                          "lowered.as_text(debug_info=True) instead";
    return nullptr;
  }
  auto prepared = prepareModelText(std::move(*file));
  if (!prepared) {
    emitError(nowhere, toString(prepared.takeError()));
    return nullptr;
  }
  if (failed(checkBytecodeVersion(**prepared, context)))
    return nullptr;
  unsigned buffer = sources.AddNewSourceBuffer(std::move(*prepared), SMLoc());
  // The parser reads only the first buffer of a manager.
  llvm::SourceMgr one;
  one.AddNewSourceBuffer(
      llvm::MemoryBuffer::getMemBuffer(
          sources.getMemoryBuffer(buffer)->getMemBufferRef()),
      SMLoc());
  return parseSourceFile<ModuleOp>(one, &context);
}

OwningOpRef<ModuleOp> quant_peft::loadModels(ArrayRef<std::string> paths,
                                             llvm::SourceMgr &sources,
                                             MLIRContext &context,
                                             const CompileOptions &options) {
  if (paths.size() == 1)
    return parseModel(paths.front(), sources, context);

  if (failed(checkPassOptions(options, UnknownLoc::get(&context))))
    return nullptr;
  OwningOpRef<ModuleOp> merged = ModuleOp::create(UnknownLoc::get(&context));
  for (const std::string &path : paths) {
    // These leave no helper functions and no meshes, whose names could clash.
    OwningOpRef<ModuleOp> model = parseModel(path, sources, context);
    PassManager passes(&context);
    buildConversionPipeline(passes, options);
    if (!model || failed(passes.run(*model)))
      return nullptr;
    for (auto function : model->getOps<func::FuncOp>()) {
      if (function.getName() == "main")
        function.setName(llvm::sys::path::stem(path));
      if (merged->lookupSymbol(function.getName())) {
        emitError(merged->getLoc())
            << "'" << path << "' defines a second function '"
            << function.getName() << "'";
        return nullptr;
      }
    }
    if (Attribute mark = model.get()->getDiscardableAttr(inferenceAttrName))
      merged.get()->setDiscardableAttr(inferenceAttrName, mark);
    merged->getBody()->getOperations().splice(
        merged->end(), model->getBody()->getOperations());
  }
  merged.get()->setDiscardableAttr(checkedAttrName, UnitAttr::get(&context));
  return merged;
}

using StageBuilder = void (*)(OpPassManager &, const CompileOptions &);

static LogicalResult runStages(ModuleOp module, const CompileOptions &options,
                               ArrayRef<StageBuilder> stages) {
  PassManager passes(module.getContext());
  // Fails only if the program has registered no such flags, which is fine.
  std::ignore = applyPassManagerCLOptions(passes);
  applyDefaultTimingPassManagerCLOptions(passes);
  for (StageBuilder stage : stages)
    stage(passes, options);
  return passes.run(module);
}

bool quant_peft::isPlanned(ModuleOp module) {
  return !module.getOps<exec::EntryOp>().empty();
}

LogicalResult quant_peft::compileTo(ModuleOp module,
                                    const CompileOptions &options, Stage last) {
  constexpr std::array builders = {buildImportPipeline, buildRaisePipeline,
                                   buildRewritePipeline, buildPlanPipeline,
                                   buildGeneratePipeline};
  size_t first = isPlanned(module) ? llvm::to_underlying(Stage::Generate) : 0,
         end = llvm::to_underlying(last) + 1;
  if (failed(checkPassOptions(options, UnknownLoc::get(module.getContext()))))
    return failure();
  if (first == 0 &&
      llvm::none_of(module.getOps<func::FuncOp>(),
                    [](func::FuncOp function) { return function.isPublic(); }))
    return emitError(UnknownLoc::get(module.getContext()),
                     "the model has no public function");
  return runStages(
      module, options,
      ArrayRef(builders).take_front(end).drop_front(std::min(first, end)));
}

/// That of the options, unless they leave the default and `module` is already
/// planned for another.
static const Backend &chooseBackend(ModuleOp module,
                                    const CompileOptions &options) {
  if (options.target == defaultTargetName && isPlanned(module))
    for (const Backend *backend : listBackends())
      if (backend->recognizesPlan(module))
        return *backend;
  return *findBackend(options.target);
}

/// Runs the stages that know of layers, and lists those.
static FailureOr<LayerReport> rewriteLayers(ModuleOp module,
                                            const CompileOptions &options) {
  if (failed(compileTo(module, options, Stage::Rewrite)))
    return failure();
  LayerReport report(module);
  if (!report.hasRoundedLayer() &&
      (options.scheme != "none" || options.int8Activations))
    emitWarning(UnknownLoc::get(module.getContext()))
        << "no layer is quantized"
        << (options.weights.empty() ? "; no weights file was given" : "");
  return report;
}

FailureOr<LayerReport> quant_peft::compile(ModuleOp module,
                                           const CompileOptions &given,
                                           qpf::OutputFile &file,
                                           OutputKind kind) {
  Location nowhere = UnknownLoc::get(module.getContext());
  if (failed(checkPassOptions(given, nowhere)))
    return failure();
  const Backend &backend = chooseBackend(module, given);
  CompileOptions options = given;
  options.target = backend.getInfo().name;
  std::unique_ptr<Serializer> serializer =
      backend.createSerializer(options, nowhere);
  FailureOr<WeightStore> store = WeightStore::open(options.weights, nowhere);
  if (!serializer || failed(store))
    return failure();

  FailureOr<LayerReport> report = rewriteLayers(module, options);
  if (failed(report) || (!isPlanned(module) &&
                         failed(runStages(module, options, buildPlanPipeline))))
    return failure();
  report->memory = MemoryReport(module);
  QpfWriter writer(module, *serializer);
  if (failed(runStages(module, options, buildGeneratePipeline)))
    return failure();
  FailureOr<std::string> code = kind == OutputKind::Qpf
                                    ? serializer->buildCode(module)
                                    : serializer->buildAssembly(module);
  if (failed(code))
    return failure();
  QuantizationErrors errors;
  if (kind == OutputKind::Assembly)
    file.append(*code);
  else if (failed(writer.write(file, *code, *store, errors)))
    return failure();
  report->complete(errors, writer.getWeightsSize());
  return report;
}

FailureOr<std::string>
quant_peft::compileToPallas(ModuleOp module, const TilingOptions &tiling) {
  CompileOptions options;
  options.target = "tiled";
  options.tiling = tiling;
  if (!findBackend(options.target)->recognizesPlan(module) &&
      failed(runStages(module, options,
                       {buildImportPipeline, buildKernelsPipeline})))
    return failure();
  return translateToPallas(module);
}

FailureOr<LayerReport>
quant_peft::compileToPallas(ModuleOp module, const CompileOptions &options,
                            qpf::OutputFile &file, qpf::OutputFile *packed) {
  FailureOr<WeightStore> store =
      WeightStore::open(options.weights, UnknownLoc::get(module.getContext()));
  if (failed(store))
    return failure();
  FailureOr<LayerReport> report = rewriteLayers(module, options);
  if (failed(report) ||
      failed(runStages(module, options, buildKernelsPipeline)))
    return failure();
  report->memory = MemoryReport(module);
  std::optional<PallasWeights> weights;
  if (packed)
    weights.emplace(*store, *packed);
  FailureOr<std::string> text =
      translateToPallas(module, weights ? &*weights : nullptr);
  if (failed(text))
    return failure();
  file.append(*text);
  if (weights)
    report->complete(weights->errors, weights->bytes);
  return report;
}
