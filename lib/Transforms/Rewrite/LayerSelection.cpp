//===- LayerSelection.cpp - Which layer gets which scheme -----------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Transforms/LayerSelection.h"

#include "Tables.h"

#include "quant-peft/Analysis/NamePattern.h"
#include "quant-peft/Analysis/Names.h"
#include "quant-peft/Analysis/Remarks.h"
#include "quant-peft/Formats/Rules.h"
#include "quant-peft/Transforms/OpInputs.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;
using namespace mlir::quant_peft;

namespace {
struct Rule {
  StringRef text;
  NamePattern pattern;
  SchemeAttr scheme;
  /// Whether it is read as a pattern for weights' names; see matches().
  bool namesWeights = false;

  bool selectsTables() const {
    return text.split('=').first.trim() == tablesPattern;
  }

  /// Module paths come first, since only they tell the uses of a tied weight
  /// apart. Names count for a layer without a path, and for a rule that matches
  /// no path in the whole model.
  bool matches(const SelectedLayer &layer) const {
    if (selectsTables())
      return layer.usesTable;
    // A rule for a layer also matches the paths of its adapter.
    if (layer.isFactor && !text.contains_insensitive("lora"))
      return false;
    StringAttr path = getLayerPath(layer.operand->getOwner());
    if (path && !namesWeights)
      return pattern.matches(path);
    return layer.weight.source && pattern.matches(layer.weight.getName(), "/.");
  }
};
} // namespace

/// "none" gives a null scheme.
static FailureOr<SchemeAttr> parseScheme(StringRef text, Location location) {
  if (text.trim().equals_insensitive("none"))
    return SchemeAttr();
  if (auto scheme = SchemeAttr::fromString([&] { return emitError(location); },
                                           location.getContext(), text))
    return scheme;
  return failure();
}

static FailureOr<std::vector<Rule>> parseRules(ArrayRef<std::string> texts,
                                               Location location) {
  std::vector<Rule> rules;
  for (StringRef text : texts) {
    qpf::Result<qpf::Rule> parts = qpf::Rule::parse(text);
    if (!parts)
      return emitError(location, parts.getMessage());
    FailureOr<NamePattern> pattern =
        NamePattern::parse(parts->pattern, location);
    FailureOr<SchemeAttr> scheme = parseScheme(parts->scheme, location);
    if (failed(pattern) || failed(scheme))
      return failure();
    rules.push_back({text, std::move(*pattern), *scheme});
  }
  return rules;
}

static std::vector<SelectedLayer> findLayers(ModuleOp module) {
  std::vector<SelectedLayer> layers;
  module.walk([&](Operation *op) {
    if (!isa<DenseOp, EinsumOp, ExpertsOp, EmbedOp>(op))
      return;
    OpOperand &operand = op->getOpOperand(isa<EmbedOp>(op) ? 0 : 1);
    auto simulation = operand.get().getDefiningOp<SimulateQuantOp>();
    if (simulation && !simulation.resolveScheme())
      operand.set(std::exchange(simulation, {}).getInput());
    WeightPath weight =
        WeightPath::trace(simulation ? simulation.getInput() : operand.get())
            .value_or(WeightPath());
    weight.conversions.clear();
    layers.push_back({&operand, weight, {}, {}, true, simulation});
  });
  return layers;
}

static bool isFactor(const SelectedLayer &layer) {
  StringAttr path = getLayerPath(layer.getOp());
  return layer.weight.source && (namesLoraFactor(layer.weight.getName()) ||
                                 (path && namesLoraFactor(path)));
}

/// The nearest layers behind a choice of experts that give each of those a
/// score. A small error there would change the choice.
static DenseSet<Operation *> findRouters(ModuleOp module) {
  DenseSet<Operation *> routers;
  module.walk([&](LayerOpInterface stack) {
    SetVector<Value> seen;
    if (stack.getExperts())
      seen.insert(stack.getExperts());
    for (size_t next = 0; next < seen.size(); ++next) {
      Operation *op = seen[next].getDefiningOp();
      ArrayRef<int64_t> shape;
      if (isa_and_present<LayerOpInterface>(op))
        shape = getTensorType(seen[next]).getShape();
      else if (op && !isa<tensor::DimOp>(op))
        seen.insert_range(getInputs(op));
      // Some routers also score experts that have no weights.
      int64_t experts = stack.getKernel().getType().getDimSize(0);
      if (!shape.empty() && shape.back() >= experts &&
          shape.back() <= 2 * experts)
        routers.insert(op);
    }
  });
  return routers;
}

/// A table is scaled per row, as the head that is tied to it would be.
static SmallVector<int64_t> getContractedAxes(const SelectedLayer &layer) {
  if (auto op = dyn_cast<LayerOpInterface>(layer.operand->getOwner()))
    return op.getContraction().getContractedAxes();
  return llvm::to_vector(
      llvm::seq<int64_t>(1, getTensorType(layer.operand->get()).getRank()));
}

static SmallVector<int64_t> getQuantizedAxes(const SelectedLayer &layer) {
  auto op = dyn_cast<LayerOpInterface>(layer.operand->getOwner());
  if (!op || op.getExperts() ||
      layer.scheme.getGranularity() != qpf::Granularity::LastAxis)
    return getContractedAxes(layer);
  auto axes =
      llvm::to_vector(llvm::seq<int64_t>(std::ssize(layer.weight.getShape())));
  if (SmallVector<int64_t> features = op.getContraction().getFeatureAxes();
      !features.empty())
    llvm::erase(axes, features.back());
  return axes;
}

/// Why a layer cannot be quantized under any scheme, or the empty string.
static StringRef findObstacle(const SelectedLayer &layer) {
  if (SimulateQuantOp simulation = layer.simulation)
    return simulation.resolveScheme().hasCodes()
               ? ""
               : "its simulated scheme has no integer codes";
  if (!layer.weight.source)
    return "its kernel is not a stored weight";
  if (llvm::is_contained(layer.weight.getShape(), 0) ||
      getContractedAxes(layer).empty())
    return "its kernel contracts nothing";
  return "";
}

/// Where parameters have names, a constant that is only looked up in is a table
/// of something else, such as rotary angles.
static bool isComputedTable(const SelectedLayer &layer,
                            ArrayRef<SelectedLayer> layers) {
  if (!layer.weight.source || !layer.weight.getName().empty())
    return false;
  auto isNamed = [](const SelectedLayer &other) {
    return other.weight.source && !other.weight.getName().empty();
  };
  auto multipliesByIt = [&](const SelectedLayer &other) {
    return other.weight.source == layer.weight.source &&
           !isa<EmbedOp>(other.operand->getOwner());
  };
  return llvm::any_of(layers, isNamed) && llvm::none_of(layers, multipliesByIt);
}

/// What was trained is what is deployed, whichever scheme selected the layer.
static void followSimulation(SelectedLayer &layer) {
  SchemeAttr chosen =
      std::exchange(layer.scheme, layer.simulation.resolveScheme());
  if (chosen != layer.scheme)
    emitWarning(layer.operand->getOwner()->getLoc())
        << "this layer keeps the scheme '" << layer.scheme.str()
        << "' that it simulates, in place of '" << chosen.str() << "'";
  layer.axes = layer.simulation.resolveAxes();
  // An integer layer restores its weights in f32, and no other type.
  layer.fitsContraction =
      layer.simulation.getType().getElementType().isF32() &&
      (!layer.scheme.isGrouped() || layer.axes == getContractedAxes(layer));
}

static void useCodes(SelectedLayer &layer, const StoredCodes &entry) {
  layer.stored = &entry;
  layer.scheme = entry.getScheme();
  layer.axes = llvm::to_vector(entry.axes);
  layer.fitsContraction = (!entry.scheme.isGrouped() && !entry.hasOrder) ||
                          layer.axes == getContractedAxes(layer);
}

/// Takes the codes that were stored for the layer's scheme and axes, if any.
static void findCodes(SelectedLayer &layer, const WeightStore &store) {
  if (!store.hasCodes())
    return;
  std::string view = StoredCodes::describeView(layer.weight);
  for (const StoredCodes &entry :
       store.findCodes(StoredCodes::nameWeight(layer.weight)))
    if (entry.getScheme() == layer.scheme &&
        llvm::equal(entry.axes, layer.axes) &&
        (entry.view == view ||
         (view.empty() && entry.view == StoredCodes::stackedView)) &&
        llvm::equal(entry.codesShape, layer.weight.getShape()))
      return useCodes(layer, entry);
}

/// For a weight that has no floats. Returns why the layer stays in float, or
/// the empty string.
static StringRef followCodes(SelectedLayer &layer, const WeightStore &store,
                             const StoredCodes &substitute) {
  if (layer.scheme) {
    layer.axes = getQuantizedAxes(layer);
    findCodes(layer, store);
  }
  if (layer.stored)
    return "";
  if (!layer.weight.views.empty())
    return "it reads stored codes through a slice or a reshape, at run time";
  useCodes(layer, substitute);
  return "";
}

/// What a table gets where other layers get `scheme`. Stored codes for that
/// scheme were made on purpose, and so they count.
static SchemeAttr chooseTableScheme(const SelectedLayer &layer,
                                    SchemeAttr scheme,
                                    const WeightStore &store) {
  if (!scheme || !scheme.hasCodes() || scheme.getBits() >= 8 ||
      layer.simulation)
    return scheme;
  if (store.hasCodes() &&
      llvm::is_contained(
          llvm::map_range(
              store.findCodes(StoredCodes::nameWeight(layer.weight)),
              std::mem_fn(&StoredCodes::getScheme)),
          scheme))
    return scheme;
  return SchemeAttr::getBuiltIn(scheme.getContext(), "int8");
}

static LogicalResult reportUnused(const Rule &rule,
                                  ArrayRef<SelectedLayer> layers,
                                  Location location) {
  InFlightDiagnostic error = emitError(location)
                             << "rule '" << rule.text << "' matches no layer";
  const char *lead = "; the layers include ";
  for (const SelectedLayer &layer : layers.take_front(4))
    if (StringAttr path = getLayerPath(layer.operand->getOwner()))
      error << std::exchange(lead, ", ") << path.getValue();
    else if (layer.weight.source && !layer.weight.getName().empty())
      error << std::exchange(lead, ", ") << layer.weight.getName();
  return error;
}

FailureOr<std::vector<SelectedLayer>>
quant_peft::selectLayers(ModuleOp module, StringRef defaultScheme,
                         ArrayRef<std::string> ruleTexts, bool needsCodes,
                         const WeightStore &store) {
  MLIRContext *context = module.getContext();
  Location location = UnknownLoc::get(context);
  FailureOr<SchemeAttr> fallback = parseScheme(defaultScheme, location);
  FailureOr<std::vector<Rule>> rules = parseRules(ruleTexts, location);
  if (failed(fallback) || failed(rules))
    return failure();

  SmallVector<SchemeAttr> schemes = {*fallback};
  for (const Rule &rule : *rules)
    schemes.push_back(rule.scheme);
  for (SchemeAttr scheme : schemes)
    if (needsCodes && scheme && !scheme.hasCodes())
      return emitError(location)
             << "scheme '" << scheme.str()
             << "' has no integer codes, and can only be simulated";

  std::vector<SelectedLayer> layers = findLayers(module);
  for (SelectedLayer &layer : layers)
    layer.isFactor = isFactor(layer);
  markTables(module, layers, store);
  DenseSet<Operation *> routers = findRouters(module);
  for (Rule &rule : *rules) {
    auto isSelected = [&](const SelectedLayer &layer) {
      return rule.matches(layer);
    };
    rule.namesWeights = llvm::none_of(layers, isSelected);
    if (llvm::none_of(layers, isSelected) && !rule.selectsTables())
      return reportUnused(rule, layers, location);
  }

  DenseMap<std::pair<Attribute, Attribute>, const SelectedLayer *> firstUses;
  for (SelectedLayer &layer : layers) {
    auto rule = llvm::find_if(
        *rules, [&](const Rule &rule) { return rule.matches(layer); });
    layer.scheme = rule != rules->end() ? rule->scheme
                   : layer.usesTable
                       ? chooseTableScheme(layer, *fallback, store)
                       : *fallback;
    std::string reason = findObstacle(layer).str();
    const StoredCodes *substitute =
        reason.empty() && !layer.simulation
            ? store.findSubstitute(layer.weight.getName())
            : nullptr;
    if (substitute)
      reason = followCodes(layer, store, *substitute);
    else if (!layer.scheme)
      reason = rule == rules->end() ? "no scheme was chosen"
                                    : ("rule '" + rule->text + "'").str();
    else if (rule == rules->end() && !layer.simulation &&
             isComputedTable(layer, layers))
      reason = "a constant table, which only a rule selects";
    else if (rule == rules->end() && !layer.simulation && layer.isFactor)
      reason = "a LoRA factor, which only a rule that names it selects";
    else if (rule == rules->end() && !layer.simulation &&
             routers.contains(layer.getOp()))
      reason = "a router, which only a rule selects";
    Operation *op = layer.operand->getOwner();
    op->removeDiscardableAttr(floatReasonAttrName);
    if (!reason.empty()) {
      explain(op->getLoc(), Choice::Quantize, "the layer stays in float: {0}",
              reason);
      layer.scheme = {};
      op->setDiscardableAttr(floatReasonAttrName,
                             StringAttr::get(context, reason));
      continue;
    }
    if (layer.simulation)
      followSimulation(layer);
    explain(op->getLoc(), Choice::Quantize, "the layer gets {0} from {1}",
            layer.scheme.str(),
            layer.simulation       ? "its simulation"
            : layer.stored         ? "its stored codes"
            : rule != rules->end() ? ("rule '" + rule->text + "'").str()
            : layer.usesTable      ? "the default for tables"
                                   : "the default scheme");
    if (layer.simulation || layer.stored)
      continue;
    layer.takesDefault = rule == rules->end() && !layer.usesTable;
    const SelectedLayer *first =
        firstUses.try_emplace({layer.weight.getKey(), layer.scheme}, &layer)
            .first->second;
    layer.axes = getQuantizedAxes(*first);
    layer.fitsContraction =
        getContractedAxes(layer) == getContractedAxes(*first);
    findCodes(layer, store);
  }
  return layers;
}

FailureOr<std::vector<SelectedLayer>>
quant_peft::selectForTrial(ModuleOp module, StringRef scheme,
                           ArrayRef<std::string> rules, bool includesTables,
                           const WeightStore &store) {
  auto select = [&](StringRef tableScheme) {
    std::vector<std::string> all = rules;
    if (includesTables)
      all.push_back((tablesPattern + "=" + tableScheme).str());
    return selectLayers(module, scheme, all, /*needsCodes=*/true, store);
  };
  if (!includesTables)
    return select(scheme);
  // A table that the last rule decides has no scheme in the first selection.
  auto without = select("none");
  auto layers = failed(without) ? without : select(scheme);
  if (succeeded(layers))
    for (auto [layer, other] : llvm::zip(*layers, *without))
      layer.takesDefault |= layer.needsRounding() && !other.scheme;
  return layers;
}
