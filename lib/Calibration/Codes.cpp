//===- Codes.cpp - Finds codes by a method --------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Execution.h"

#include "quant-peft/Transforms/Instrumentation.h"
#include "quant-peft/Transforms/LayerSelection.h"
#include "quant-peft/Transforms/Passes.h"
#include "quant-peft/Weights/Evaluator.h"
#include "quant-peft/Weights/Methods.h"

#include "llvm/ADT/MapVector.h"

using namespace mlir;
using namespace mlir::quant_peft;

namespace {
/// Collects codes on disk, since a header must come first, and all of them
/// might not fit in memory.
class CodesWriter {
public:
  CodesWriter(const WeightStore &store, const std::string &scratchPath)
      : store(store), scratchPath(scratchPath), scratch(scratchPath) {
    llvm::sys::RemoveFileOnSignal(scratch.getTemporaryPath());
  }

  void add(const SelectedLayer &layer, const QuantizedTensor &quantized);
  qpf::Status write(const std::string &path);

private:
  const WeightStore &store;
  std::string scratchPath;
  qpf::OutputFile scratch;
  std::vector<std::pair<std::string, qpf::TensorSpec>> tensors;
  qpf::Metadata metadata;
};

/// One set of codes, and what its layers have seen.
struct Job {
  const SelectedLayer *layer = nullptr;
  bool isLookedUp = false, isMultiplied = false, isDone = false;
  /// The layers whose moments are still to come.
  int64_t awaited = 0;
  InputMoments moments = {};
};

class CodeFinder {
public:
  CodeFinder(ArrayRef<SelectedLayer> layers, const WeightStore &store,
             Method method, CodesWriter &writer);

  /// Runs the stages, and finishes each job as soon as its moments are whole.
  LogicalResult calibrate(ModuleOp stages, const Samples &samples,
                          ArrayRef<std::string> weights, Progress &progress);
  LogicalResult finishOthers(Progress &progress);
  int64_t countJobs() const { return std::ssize(jobs); }

private:
  Job &getJob(int64_t layer) { return jobs[layers[layer].getCodesKey()]; }
  LogicalResult addMoments(int64_t layer, ArrayRef<float> sums, float rows,
                           Progress &progress);
  LogicalResult finish(Job &job, Progress &progress);

  ArrayRef<SelectedLayer> layers;
  const WeightStore &store;
  Method method;
  CodesWriter &writer;
  llvm::MapVector<Attribute, Job> jobs;
  bool hasWarnedOfRows = false;
};

/// Runs stages one after another, each over all samples.
class StageRunner {
public:
  StageRunner(ModuleOp stages, const Samples &samples);

  /// Returns the sum of each result that is not carried.
  FailureOr<llvm::StringMap<std::vector<float>>>
  run(func::FuncOp stage, ArrayRef<std::string> weights, Progress &progress);

private:
  const Samples &samples;
  /// For each sample, what later stages take.
  llvm::StringMap<std::vector<Output>> carried;
  llvm::StringMap<int64_t> readersLeft;
};
} // namespace

void CodesWriter::add(const SelectedLayer &layer,
                      const QuantizedTensor &quantized) {
  StoredCodes entry{"",
                    StoredCodes::nameWeight(layer.weight),
                    StoredCodes::describeView(layer.weight),
                    layer.scheme,
                    layer.axes,
                    quantized.relativeError};
  entry.name = entry.weight;
  for (int number = 2;
       store.find((entry.name + StoredCodes::codesSuffix).str()) ||
       !metadata
            .try_emplace((StoredCodes::keyPrefix + entry.name).str(),
                         entry.describe())
            .second;
       ++number)
    entry.name = entry.weight + "#" + std::to_string(number);
  for (auto [suffix, tensor] :
       {std::pair(StoredCodes::codesSuffix, &quantized.codes),
        std::pair(StoredCodes::scaleSuffix, &quantized.scale)}) {
    tensors.emplace_back((entry.name + suffix).str(),
                         getTensorSpec(tensor->getType()));
    scratch.append(tensor->getBytes());
  }
}

qpf::Status CodesWriter::write(const std::string &path) {
  if (qpf::Status status = scratch.commit(); !status)
    return status;
  qpf::Result<qpf::MappedFile> data = qpf::MappedFile::open(scratchPath);
  if (!data)
    return data.getFailure();
  qpf::NamedTensors named;
  qpf::Bytes rest = data->getBytes();
  for (const auto &[name, spec] : tensors) {
    size_t size = spec.getByteSize().value_or(0);
    named[name] = {spec, std::exchange(rest, rest.subspan(size)).first(size)};
  }
  return qpf::writeSafetensors(path, named, metadata);
}

static SmallVector<StringRef> getCarriedInputs(func::FuncOp stage) {
  SmallVector<StringRef> names;
  for (unsigned index : llvm::seq(stage.getNumArguments()))
    if (StringRef name =
            stage.getArgAttrOfType<StringAttr>(index, nameAttrName);
        name.starts_with(carriedPrefix))
      names.push_back(name);
  return names;
}

StageRunner::StageRunner(ModuleOp stages, const Samples &samples)
    : samples(samples) {
  for (auto stage : stages.getOps<func::FuncOp>())
    for (StringRef name : getCarriedInputs(stage))
      ++readersLeft[name];
}

FailureOr<llvm::StringMap<std::vector<float>>>
StageRunner::run(func::FuncOp stage, ArrayRef<std::string> weights,
                 Progress &progress) {
  SmallVector<StringRef> taken = getCarriedInputs(stage);
  FailureOr<Executable> executable = Executable::compile(stage, weights);
  if (failed(executable))
    return failure();
  llvm::StringMap<std::vector<float>> sums;
  llvm::StringMap<Output> outputs;
  for (int64_t sample : llvm::seq(samples.size())) {
    auto getInput = [&](StringRef name) -> qpf::TensorData {
      auto found = carried.find(name);
      if (found == carried.end())
        return samples.get(sample, name);
      return {found->second[sample].spec, found->second[sample].bytes};
    };
    if (failed(executable->call(getInput, outputs)))
      return failure();
    for (auto &[name, output] : outputs) {
      if (name.starts_with(carriedPrefix)) {
        carried[name].push_back(std::exchange(output, {}));
        continue;
      }
      ArrayRef<float> terms = output.getFloats();
      std::vector<float> &sum =
          sums.try_emplace(name, terms.size()).first->second;
      std::ranges::transform(sum, terms, sum.begin(), std::plus());
    }
    progress.advance("running the calibration inputs");
  }
  for (StringRef name : taken)
    if (--readersLeft[name] == 0)
      carried.erase(name);
  return sums;
}

CodeFinder::CodeFinder(ArrayRef<SelectedLayer> layers, const WeightStore &store,
                       Method method, CodesWriter &writer)
    : layers(layers), store(store), method(method), writer(writer) {
  for (const SelectedLayer &layer : layers) {
    if (!layer.needsRounding())
      continue;
    Job &job = jobs[layer.getCodesKey()];
    job.layer = job.layer ? job.layer : &layer;
    (isa<EmbedOp>(layer.getOp()) ? job.isLookedUp : job.isMultiplied) = true;
  }
}

static std::string nameLayer(const SelectedLayer &layer) {
  StringAttr path = getLayerPath(layer.getOp());
  return path ? path.str() : StoredCodes::nameWeight(layer.weight);
}

LogicalResult CodeFinder::finish(Job &job, Progress &progress) {
  const SelectedLayer &layer = *job.layer;
  QuantizationErrors errors;
  Evaluator evaluator(store, errors);
  auto nearest =
      evaluator.quantizeWeight(layer.weight, layer.scheme, layer.axes);
  if (failed(nearest))
    return failure();
  auto &[values, quantized] = *nearest;
  if (method != Method::Rtn) {
    quantized = job.moments.rows > 0
                    ? feedErrorsBack(values, quantized, layer.scheme,
                                     layer.axes, job.moments, job.isLookedUp)
                    : searchScales(values, quantized, layer.scheme, layer.axes);
    quantized.relativeError =
        measureError(values, quantized, layer.scheme, layer.axes);
  }
  writer.add(layer, quantized);
  job.moments = {};
  job.isDone = true;
  progress.advance("finding codes");
  return success();
}

LogicalResult CodeFinder::addMoments(int64_t number, ArrayRef<float> sums,
                                     float rows, Progress &progress) {
  const SelectedLayer &layer = layers[number];
  Location nowhere = UnknownLoc::get(layer.scheme.getContext());
  Job &job = getJob(number);
  InputMoments &moments = job.moments;
  Contraction contraction =
      cast<LayerOpInterface>(layer.getOp()).getContraction();
  if (moments.sums.empty())
    moments = {contraction, std::vector<float>(sums.size())};
  // A second layer may pair the kernel's other axes with its input otherwise.
  if (contraction.getBatchAxes() == moments.contraction.getBatchAxes()) {
    std::ranges::transform(moments.sums, sums, moments.sums.begin(),
                           std::plus());
    moments.rows += rows;
  }
  if (--job.awaited > 0)
    return success();

  if (!llvm::all_of(moments.sums, [](float sum) { return std::isfinite(sum); }))
    return emitError(nowhere)
           << "on the calibration inputs, the input of '" << nameLayer(layer)
           << "' is NaN, infinite, or too large to square";
  int64_t depth = ShapedType::getNumElements(
      llvm::map_to_vector(contraction.getContractedAxes(), [&](int64_t axis) {
        return layer.weight.getShape()[axis];
      }));
  if (moments.rows < static_cast<double>(depth) &&
      !std::exchange(hasWarnedOfRows, true))
    emitWarning(nowhere) << "too little calibration data: '" << nameLayer(layer)
                         << "' has " << depth << " inputs but saw only "
                         << static_cast<int64_t>(moments.rows)
                         << " rows, so gptq gains little over mse";
  return finish(job, progress);
}

namespace {
/// A result of a stage, by the number in its name, and the layers it describes.
struct Probe {
  StringRef number;
  ArrayRef<int64_t> layers;
};
} // namespace

static SmallVector<Probe> findProbes(func::FuncOp stage) {
  SmallVector<Probe> probes;
  for (unsigned index : llvm::seq(stage.getNumResults()))
    if (auto layers =
            stage.getResultAttrOfType<DenseI64ArrayAttr>(index, layersAttrName))
      probes.push_back(
          {stage.getResultAttrOfType<StringAttr>(index, nameAttrName)
               .getValue()
               .drop_front(momentsPrefix.size()),
           layers});
  return probes;
}

LogicalResult CodeFinder::calibrate(ModuleOp stages, const Samples &samples,
                                    ArrayRef<std::string> weights,
                                    Progress &progress) {
  auto functions = llvm::to_vector(stages.getOps<func::FuncOp>());
  for (func::FuncOp stage : functions)
    for (Probe probe : findProbes(stage))
      for (int64_t layer : probe.layers)
        ++getJob(layer).awaited;
  StageRunner runner(stages, samples);
  for (func::FuncOp stage : functions) {
    SmallVector<Probe> probes = findProbes(stage);
    auto sums = runner.run(stage, weights, progress);
    if (failed(sums))
      return failure();
    for (Probe probe : probes)
      for (int64_t layer : probe.layers)
        if (failed(addMoments(
                layer, sums->at((momentsPrefix + probe.number).str()),
                sums->at((rowsPrefix + probe.number).str()).front(), progress)))
          return failure();
  }
  return success();
}

LogicalResult CodeFinder::finishOthers(Progress &progress) {
  for (Job &job : llvm::make_second_range(jobs)) {
    if (job.isDone)
      continue;
    if (method == Method::Gptq && job.isMultiplied)
      emitWarning(job.layer->getOp()->getLoc())
          << "'" << nameLayer(*job.layer)
          << "' takes mse, since calibration sees only "
          << "the layers of the first function that are in no scf op";
    if (failed(finish(job, progress)))
      return failure();
  }
  return success();
}

LogicalResult quant_peft::writeCodes(ModuleOp model,
                                     const CompileOptions &options,
                                     Method method,
                                     const CalibrationOptions &calibration,
                                     const std::string &path) {
  Location nowhere = UnknownLoc::get(model.getContext());
  OwningOpRef<ModuleOp> raised = raiseCopy(model, options);
  if (!raised)
    return failure();
  FailureOr<WeightStore> store = WeightStore::open(options.weights, nowhere);
  ScratchFile scratch;
  if (failed(store) || failed(scratch.create("codes", nowhere)))
    return failure();
  auto layers = selectLayers(*raised, options.scheme, options.rules,
                             /*needsCodes=*/true, *store);
  if (failed(layers))
    return failure();
  CodesWriter writer(*store, scratch.getPath());
  CodeFinder finder(*layers, *store, method, writer);
  Progress progress(calibration);
  progress.expect(finder.countJobs());

  if (method == Method::Gptq) {
    FailureOr<Samples> samples = Samples::open(calibration.samples, *raised);
    if (failed(samples))
      return failure();
    OwningOpRef<ModuleOp> stages = instrumentCopy(
        *raised,
        createInstrumentInputsPass(
            {options.scheme, llvm::to_vector(options.rules),
             llvm::to_vector(options.weights), calibration.stageBytes}));
    if (!stages)
      return failure();
    progress.expect(samples->size() * static_cast<int64_t>(llvm::range_size(
                                          stages->getOps<func::FuncOp>())));
    if (failed(finder.calibrate(*stages, *samples, options.weights, progress)))
      return failure();
  }
  if (failed(finder.finishOthers(progress)))
    return failure();
  if (qpf::Status status = writer.write(path); !status)
    return emitError(nowhere, status.getMessage());
  return success();
}
