//===- quant-peft-compile.cpp - The compiler's driver ---------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "../ModelReader.h"

#include "Tuning.h"

#include "quant-peft/Transforms/LayerSelection.h"

#include "llvm/Support/CommandLine.h"
#include "llvm/Support/InitLLVM.h"
#include "llvm/Support/Signals.h"

using namespace mlir;
using namespace mlir::quant_peft;
namespace cl = llvm::cl;

namespace {
enum class Activations : uint8_t { Float, Int8, F16, BF16 };

/// Refuses an option that only other back ends than that of `target` read.
qpf::Status checkSuitsTarget(StringRef option, StringRef flag,
                             StringRef target) {
  SmallVector<StringRef> readers;
  for (const Backend *backend : listBackends())
    if (llvm::is_contained(backend->getOptionNames(), option))
      readers.push_back(backend->getInfo().name);
  if (readers.empty() || llvm::is_contained(readers, target) ||
      !findBackend(target))
    return qpf::ok();
  return qpf::fail(flag.str(), " needs --target ", listAlternatives(readers));
}

struct Flags {
  cl::OptionCategory category{"Compiler options"};
  cl::list<std::string> models{cl::Positional, cl::OneOrMore,
                               cl::desc("MODEL.mlir..."), cl::cat(category)};
  cl::opt<std::string> output{"o", cl::value_desc("file"),
                              cl::desc("The .qpf file to write"),
                              cl::cat(category)};
  OptionParsers shared{category, [](StringRef) { return true; }};
  cl::opt<std::string> quantize{
      "quantize", cl::value_desc("scheme"),
      cl::desc("A format with any options, such as q4_0 or int4:group=128"),
      cl::cat(category)};
  cl::opt<std::string> simulate{
      "simulate", cl::value_desc("scheme"),
      cl::desc("Round the weights to a scheme, but keep them float"),
      cl::cat(category)};
  cl::opt<std::string> table{
      "table", cl::value_desc("scheme"),
      cl::desc("The scheme of tables and tied heads (default: 8 bits)"),
      cl::cat(category)};
  cl::opt<Activations> activations{
      "activations", cl::desc("The arithmetic of quantized layers"),
      cl::values(
          clEnumValN(Activations::Float, "float", "As given (default)"),
          clEnumValN(Activations::Int8, "int8", "Quantized in blocks of 32"),
          clEnumValN(Activations::F16, "f16", "For cuda: f32 rounded to f16"),
          clEnumValN(Activations::BF16, "bf16",
                     "For cuda: f32 rounded to bf16")),
      cl::cat(category)};
  cl::opt<std::string> report{
      "report", cl::value_desc("file"),
      cl::desc("Also write the table of layers as JSON"), cl::cat(category)};
  cl::opt<std::string> explain{
      "explain", cl::ValueOptional, cl::value_desc("category"),
      cl::desc("Say why each choice was made, or only those of quantize, pack, "
               "fuse, lower or generate"),
      cl::cat(category)};
  cl::opt<bool> assembly{
      "S", cl::desc("Write assembly, or PTX, in place of a .qpf file"),
      cl::cat(category)};

  cl::opt<bool> toPallas{
      "to-pallas",
      cl::desc("For tiled: write a Python module in place of a .qpf file"),
      cl::cat(category)};
  cl::opt<std::string> packedWeights{
      "packed-weights", cl::value_desc("file"),
      cl::desc("With --to-pallas: the safetensors file for the weights"),
      cl::cat(category)};
  cl::opt<Stage> lastStage{
      "compile-to",
      cl::desc("Write the IR after a stage, by default to standard output"),
      cl::values(
          clEnumValN(Stage::Import, "import", "linalg, with named weights"),
          clEnumValN(Stage::Raise, "raise", "With layers"),
          clEnumValN(Stage::Rewrite, "rewrite", "With quantized layers"),
          clEnumValN(Stage::Plan, "plan", "Kernels and buffers"),
          clEnumValN(Stage::Generate, "generate",
                     "The LLVM and NVVM dialects")),
      cl::cat(category)};

  TuningFlags tuning;

  qpf::Status checkOutputFlags(const CompileOptions &options) const {
    if (output.empty() && !lastStage.getNumOccurrences() &&
        !tuning.saveSomething())
      return qpf::fail("-o must name the file to write");
    if (lastStage.getNumOccurrences() &&
        (assembly || !report.empty() || tuning.damage))
      return qpf::fail("--compile-to writes only IR, and so excludes -S and "
                       "--report, and --damage too");
    if (lastStage.getNumOccurrences() && tuning.method != Method::Rtn &&
        tuning.saveCodes.empty())
      return qpf::fail("the IR names the codes that --method finds, so "
                       "--compile-to needs --save-codes");
    if (options.externalWeights && tuning.method != Method::Rtn &&
        tuning.saveCodes.empty())
      return qpf::fail("with --method, the external weights are its codes, "
                       "which need --save-codes");
    if (toPallas && (options.target != "tiled" || output.empty()))
      return qpf::fail("--to-pallas needs --target tiled and -o");
    if (toPallas &&
        (assembly || lastStage.getNumOccurrences() || options.externalWeights))
      return qpf::fail("--to-pallas excludes -S, --compile-to and "
                       "--external-weights");
    if (!packedWeights.empty() && !toPallas)
      return qpf::fail("--packed-weights needs --to-pallas");
    if (!explain.empty() && !llvm::is_contained(choiceNames, explain))
      return qpf::fail(
          "--explain takes ",
          listAlternatives(llvm::to_vector_of<StringRef>(choiceNames)));
    return qpf::ok();
  }

  qpf::Result<CompileOptions> getOptions() {
    CompileOptions options = shared.get();
    bool simulates = simulate.getNumOccurrences(),
         quantizes = quantize.getNumOccurrences();
    options.simulate = simulates;
    options.int8Activations = activations == Activations::Int8;
    options.roundActivations = activations == Activations::F16    ? "f16"
                               : activations == Activations::BF16 ? "bf16"
                                                                  : "";
    if (simulates || quantizes)
      options.scheme = simulates ? simulate.getValue() : quantize.getValue();
    if (!tuning.samples.empty() && !options.preferControlFlow)
      options.preferControlFlow = false;

    QPF_TRY(checkOutputFlags(options));
    for (StringRef name : shared.listGiven())
      QPF_TRY(checkSuitsTarget(name, ("--" + name).str(), options.target));
    if (!options.roundActivations.empty())
      QPF_TRY(checkSuitsTarget("round-activations",
                               "--activations " + options.roundActivations,
                               options.target));
    if (!options.roundActivations.empty() && (simulates || options.plain))
      return qpf::fail("16-bit --activations are for tensor cores, which "
                       "--simulate and --plain do not use");
    if (quantizes && simulates)
      return qpf::fail("--quantize and --simulate exclude each other");
    if (tuning.budget.getNumOccurrences() && (quantizes || simulates))
      return qpf::fail("--budget chooses the schemes, and so excludes "
                       "--quantize and --simulate");
    if (options.int8Activations && simulates)
      return qpf::fail("--activations int8 needs integer layers, which "
                       "--simulate does not make");
    if (options.grad && options.train)
      return qpf::fail("--grad and --train exclude each other");
    QPF_TRY(tuning.readRules(options.rules));
    if (table.getNumOccurrences())
      options.rules.push_back((tablesPattern + "=" + table.getValue()).str());
    return options;
  }
};
} // namespace

/// With locations, since selection rules and messages come from them.
static bool writeStage(ModuleOp module, const CompileOptions &options,
                       Stage last, const std::string &path) {
  if (failed(compileTo(module, options, last)))
    return false;
  std::string text;
  llvm::raw_string_ostream stream(text);
  module->print(stream, OpPrintingFlags().enableDebugInfo());
  return writeText(path, text);
}

/// Without a `file`, stops once the layers are known.
static FailureOr<LayerReport>
compileOrDescribe(ModuleOp module, const CompileOptions &options,
                  std::optional<qpf::OutputFile> &file, OutputKind kind) {
  if (file)
    return compile(module, options, *file, kind);
  if (failed(compileTo(module, options, Stage::Rewrite)))
    return failure();
  return LayerReport(module);
}

static bool writeReport(const LayerReport &report, const std::string &path) {
  std::string json;
  llvm::raw_string_ostream stream(json);
  report.printJson(stream);
  qpf::OutputFile file(path);
  file.append(json);
  return check(file.commit());
}

/// Leaves `file` empty if `path` is.
static bool open(std::optional<qpf::OutputFile> &file,
                 const std::string &path) {
  if (path.empty())
    return true;
  if (!check(file.emplace(path).getStatus()))
    return false;
  llvm::sys::RemoveFileOnSignal(file->getTemporaryPath());
  return true;
}

static bool run(Flags &flags) {
  qpf::Result<CompileOptions> options = flags.getOptions();
  if (!check(options))
    return false;
  std::vector<std::string> inputs = options->weights;
  llvm::append_range(inputs, flags.models);
  inputs.push_back(options->tiles);
  qpf::Result<Tuning> tuning = flags.tuning.get(
      flags.output, {flags.report, flags.packedWeights}, inputs);
  if (!check(tuning))
    return false;

  // Linking resets the flags, so read what is needed after it now.
  const std::string outputPath = flags.output, reportPath = flags.report;
  const std::optional<Stage> lastStage =
      flags.lastStage.getNumOccurrences()
          ? std::optional(flags.lastStage.getValue())
          : std::nullopt;
  const OutputKind kind =
      flags.assembly ? OutputKind::Assembly : OutputKind::Qpf;
  const bool toPallas = flags.toPallas;
  std::optional<qpf::OutputFile> output, packed;
  if ((!lastStage && !open(output, outputPath)) ||
      !open(packed, flags.packedWeights))
    return false;
  ModelReader reader;
  if (flags.explain.getNumOccurrences())
    reader.explain(flags.explain);
  OwningOpRef<ModuleOp> module = reader.load(flags.models, *options);
  if (!module)
    return false;
  ScratchFile codes;
  FailureOr<LayerDamages> damages = tuning->run(*module, *options, codes);
  if (failed(damages))
    return false;
  if (lastStage)
    return writeStage(*module, *options, *lastStage, outputPath);

  FailureOr<LayerReport> report =
      toPallas ? compileToPallas(*module, *options, *output,
                                 packed ? &*packed : nullptr)
               : compileOrDescribe(*module, *options, output, kind);
  if (failed(report) || (output && !check(output->getStatus())) ||
      (packed && !check(packed->getStatus())))
    return false;
  report->addDamages(*damages);
  if ((!reportPath.empty() && !writeReport(*report, reportPath)) ||
      (packed && !check(packed->commit())) ||
      (output && !check(output->commit())))
    return false;
  if (kind == OutputKind::Qpf)
    report->printTable(llvm::outs());
  return true;
}

int main(int argc, char **argv) {
  llvm::InitLLVM init(argc, argv);
  Flags flags;
  registerPassManagerCLOptions();
  registerDefaultTimingManagerCLOptions();
  cl::HideUnrelatedOptions({&flags.category, &flags.tuning.category});
  cl::ParseCommandLineOptions(argc, argv,
                              "Compiles StableHLO or linalg to a .qpf file\n");
  return run(flags) ? 0 : 1;
}
