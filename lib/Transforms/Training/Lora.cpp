//===- Lora.cpp - Low-rank adapters ---------------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Transforms/Training/Signature.h"

#include "quant-peft/Analysis/NamePattern.h"
#include "quant-peft/Analysis/WeightPath.h"
#include "quant-peft/Transforms/Passes.h"

#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/Support/Endian.h"
#include "llvm/Support/SHA1.h"

#include <cmath>

namespace mlir::quant_peft {
#define GEN_PASS_DEF_LORAPASS
#include "quant-peft/Transforms/Passes.h.inc"
} // namespace mlir::quant_peft

using namespace mlir;
using namespace mlir::quant_peft;

static constexpr int64_t maxRank = 1 << 16;

namespace {
/// The uses of one weight by one module, which share an adapter.
struct Site {
  SmallVector<LayerOpInterface> uses;
  StringRef path, weight;
  /// Whether a lookup or another module reads the same weight.
  bool isTied = false;

  std::string name = {};
  int64_t rank = 0;
  bool isBatched = false;
  RankedTensorType a = {}, b = {};

  bool matches(const NamePattern &pattern) const {
    auto matchesPath = [&](Operation *use) {
      StringAttr own = getLayerPath(use);
      return own && pattern.matches(own);
    };
    return llvm::any_of(uses, matchesPath) ||
           (!isTied && pattern.matches(weight, "/."));
  }
};

/// `(x · a) · b`, as two contractions.
struct Factoring {
  Contraction down, up;
};
} // namespace

static Factoring factor(const Contraction &layer, bool isBatched) {
  unsigned rank = layer.getNumLabels();
  auto isInInput = [&](unsigned label) {
    return llvm::is_contained(layer.input, label);
  };
  Contraction::Labels a = llvm::filter_to_vector(layer.kernel, isInInput),
                      between = llvm::filter_to_vector(layer.output, isInInput),
                      b;
  if (isBatched)
    b = layer.getKernelLabels(layer.getBatchAxes());
  for (Contraction::Labels *labels : {&a, &between, &b})
    labels->push_back(rank);
  b.append(llvm::filter_to_vector(layer.kernel, std::not_fn(isInInput)));
  return {{layer.input, a, between}, {between, b, layer.output}};
}

/// gemma.peft's einsum of the input and both factors, in the layer's letters.
static std::string spellEquation(LayerOpInterface layer,
                                 const Factoring &factoring) {
  auto given = layer->getAttrOfType<StringAttr>("equation");
  std::string equation = given ? given.str() : Contraction::denseEquation.str();
  llvm::erase(equation, ' ');
  auto [operands, output] = StringRef(equation).split("->");
  auto [input, kernel] = operands.split(',');
  StringRef letters = "rABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqstuvwxyz?";
  std::string known =
      kernel.str() + letters[letters.find_first_not_of(equation)];
  auto spell = [&](ArrayRef<unsigned> labels) {
    std::string term;
    for (int64_t axis :
         Contraction::findAxes(labels, layer.getContraction().kernel))
      term += known[axis];
    return term;
  };
  return (input + "," + spell(factoring.down.kernel) + "," +
          spell(factoring.up.kernel) + "->" + output)
      .str();
}

/// The stored floats or codes behind a kernel, however it is quantized.
static std::optional<WeightPath> findStored(Value kernel) {
  kernel = skipReordering(kernel, "kernel");
  while (isa_and_present<QuantizeOp, DequantizeOp, SimulateQuantOp>(
      kernel.getDefiningOp()))
    kernel = kernel.getDefiningOp()->getOperand(0);
  std::optional<WeightPath> path = WeightPath::trace(skipPrecomputed(kernel));
  if (path)
    path->conversions.clear();
  return path;
}

/// A weight's name without what Flax puts around it.
static StringRef dropWrappers(StringRef weight) {
  weight.consume_front("variables/");
  weight.consume_front("params/");
  weight.consume_back("/value");
  return weight;
}

/// The module that a weight's name gives, or the empty string.
static StringRef getDeclaringModule(StringRef weight) {
  size_t last = weight.find_last_of("/.");
  return last == StringRef::npos ? "" : weight.take_front(last);
}

/// Tells the modules that read one weight apart. A path also has the loops,
/// branches and methods through which a module was called, and those do not
/// count. Empty for the module that declares the weight.
static std::string identifyReader(StringRef path, StringRef weight) {
  SmallVector<StringRef> scopes, declaring;
  llvm::SplitString(path, scopes, "/.");
  // Flax's variables may lie within a larger state.
  if (size_t start = weight.rfind("/params/"); start != StringRef::npos)
    weight = weight.drop_front(start + 1);
  llvm::SplitString(getDeclaringModule(dropWrappers(weight)), declaring, "/.");
  llvm::erase_if(scopes, [](StringRef scope) {
    return scope.starts_with("branch_") ||
           llvm::is_contained({"body", "checkpoint", "closed_call", "cond",
                               "rematted_computation", "scan", "while"},
                              scope);
  });
  ArrayRef<StringRef> unseen = declaring;
  for (StringRef scope : scopes)
    if (!unseen.empty() && scope == unseen.front())
      unseen = unseen.drop_front();
  return unseen.empty() && !declaring.empty() ? "" : llvm::join(scopes, "/");
}

static SmallVector<Site> findSites(ModuleOp module) {
  llvm::MapVector<std::pair<const void *, StringAttr>, Site> sites;
  DenseMap<StringRef, llvm::SmallDenseSet<std::pair<StringAttr, int>>> readers;
  module.walk([&](Operation *op) {
    auto layer = dyn_cast<LayerOpInterface>(op);
    if (!layer && !isa<EmbedOp>(op))
      return;
    Value kernel = op->getOperand(layer ? 1 : 0);
    std::optional<WeightPath> stored = findStored(kernel);
    StringAttr path = getLayerPath(op);
    Site found{{},
               path ? path.getValue() : "",
               stored ? stored->getOriginalName() : ""};
    auto reader = StringAttr::get(module.getContext(),
                                  identifyReader(found.path, found.weight));
    readers[found.weight].insert({reader, isa<EmbedOp>(op)});
    const void *identity = stored ? stored->getKey().getAsOpaquePointer()
                                  : kernel.getAsOpaquePointer();
    if (layer)
      sites.try_emplace({identity, reader}, found)
          .first->second.uses.push_back(layer);
  });
  for (Site &site : llvm::make_second_range(sites))
    site.isTied = !site.path.empty() && readers[site.weight].size() > 1;
  return llvm::to_vector(llvm::make_second_range(sites));
}

/// Where gemma.peft and PEFT put an adapter: beside its kernel.
static StringRef findOwner(const Site &site) {
  if (site.weight.empty() || site.isTied)
    return site.path.empty() ? "layer" : site.path;
  StringRef name = dropWrappers(site.weight), module = getDeclaringModule(name);
  if (module.empty())
    return site.path.empty() ? name : site.path;
  return llvm::is_contained({"kernel", "w", "weight"},
                            name.substr(module.size() + 1))
             ? module
             : name;
}

/// What Flax folds into the root key for the first parameter of `PATH/lora`.
static int32_t hashPath(std::string path) {
  llvm::erase(path, '/');
  path += "lora\1";
  return static_cast<int32_t>(llvm::support::endian::read32be(
      llvm::SHA1::hash(llvm::arrayRefFromStringRef(path)).data()));
}

static Value foldIn(TensorBuilder &b, Value key, int32_t number) {
  return FoldInOp::create(b, key,
                          b.fill({}, b.constant(b.getI32Type(), number)));
}

static std::string nameFactor(const Site &site, StringRef factor) {
  return (adapterPrefix + site.name + "/lora/" + factor).str();
}

namespace {
class Lora : public quant_peft::impl::LoraPassBase<Lora> {
public:
  using Base::Base;

private:
  void runOnOperation() override {
    SmallVector<Site> sites = findSites(getOperation());
    if (failed(checkOptions()) || failed(select(sites)))
      return signalPassFailure();
    for (auto function : getOperation().getOps<func::FuncOp>())
      if (!function.isExternal() && failed(adapt(Signature(function), sites)))
        return signalPassFailure();
    if (failed(addInitializer(sites)))
      return signalPassFailure();
    getOperation()->setDiscardableAttr(
        adaptersAttrName,
        ArrayAttr::get(&getContext(),
                       llvm::map_to_vector(sites, [&](const Site &site) {
                         return describe(site);
                       })));
  }

  Location getNowhere() { return UnknownLoc::get(&getContext()); }
  InFlightDiagnostic refuse() { return emitError(getNowhere()); }
  LogicalResult checkOptions();
  LogicalResult select(SmallVector<Site> &sites);
  LogicalResult chooseShapes(Site &site);
  double getScale(const Site &site) const {
    auto rank = static_cast<double>(site.rank);
    return alpha == 0 ? 1 : alpha / (rslora ? std::sqrt(rank) : rank);
  }
  LogicalResult adapt(Signature signature, ArrayRef<Site> sites);
  LogicalResult addInitializer(ArrayRef<Site> sites);
  Attribute describe(const Site &site);
};
} // namespace

LogicalResult Lora::checkOptions() {
  if (rank < 1 || rank > maxRank)
    return refuse() << "the rank must be from 1 to " << maxRank << ", but is "
                    << rank.getValue();
  if (!(alpha >= 0 && std::isfinite(alpha) && dropout >= 0 && dropout < 1) ||
      (rslora && alpha == 0))
    return refuse() << "alpha must be finite and, for rslora, positive; and "
                       "dropout in [0, 1)";
  if (init != "gemma" && init != "peft")
    return refuse() << "init must be gemma or peft, but is '" << init.getValue()
                    << "'";
  if (getOperation().lookupSymbol(initFunctionName))
    return refuse() << "the model already has a function '" << initFunctionName
                    << "'";
  return success();
}

LogicalResult Lora::select(SmallVector<Site> &sites) {
  // Backwards, so that the first match decides.
  for (Site &site : sites)
    site.rank = layers.empty() ? rank : 0;
  for (StringRef rule : llvm::reverse(*layers)) {
    auto [text, number] = rule.rsplit('=');
    int64_t chosen = rank;
    if (text.size() != rule.size() && (number.trim().getAsInteger(10, chosen) ||
                                       chosen < 0 || chosen > maxRank))
      return refuse() << "'" << rule << "' must be PATTERN or PATTERN=RANK";
    FailureOr<NamePattern> pattern =
        NamePattern::parse(text.trim(), getNowhere());
    if (failed(pattern))
      return failure();
    auto matched = llvm::make_filter_range(
        sites, [&](const Site &site) { return site.matches(*pattern); });
    if (matched.empty())
      return refuse() << "'" << rule << "' matches no layer";
    for (Site &site : matched)
      site.rank = chosen;
  }
  llvm::erase_if(sites, [](const Site &site) { return site.rank == 0; });
  if (sites.empty())
    return refuse() << "there is no layer to add an adapter to";

  FailureOr<NamePattern> general = NamePattern::parse(batched, getNowhere());
  if (failed(general))
    return failure();
  llvm::StringMap<int> counts;
  for (Site &site : sites) {
    site.name = findOwner(site);
    if (int count = counts[site.name]++)
      site.name += "/" + std::to_string(count);
    site.isBatched = site.matches(*general);
    if (failed(chooseShapes(site)))
      return failure();
  }
  return success();
}

LogicalResult Lora::chooseShapes(Site &site) {
  for (LayerOpInterface layer : site.uses) {
    Contraction contraction = layer.getContraction();
    Factoring factoring = factor(contraction, site.isBatched);
    SmallVector<int64_t> extents(layer.getKernel().getType().getShape());
    extents.push_back(site.rank);
    auto getType = [&](ArrayRef<unsigned> labels) {
      return RankedTensorType::get(
          llvm::map_to_vector(Contraction::findAxes(labels, contraction.kernel),
                              [&](int64_t axis) { return extents[axis]; }),
          Float32Type::get(&getContext()));
    };
    std::pair types(getType(factoring.down.kernel),
                    getType(factoring.up.kernel));
    if (ShapedType::isDynamicShape(extents) ||
        (site.a && types != std::pair(site.a, site.b)))
      return emitError(layer.getLoc())
             << "the adapter of '" << site.name
             << "' needs a static kernel that is contracted in one way";
    std::tie(site.a, site.b) = types;
  }
  return success();
}

LogicalResult Lora::adapt(Signature signature, ArrayRef<Site> sites) {
  TensorBuilder b(signature.function.getLoc(), &getContext());
  b.setInsertionPointToStart(&signature.function.front());
  Value key;
  int32_t draws = 0;
  for (const Site &site : sites) {
    Value first, second;
    for (LayerOpInterface layer : site.uses) {
      if (layer->getParentOfType<func::FuncOp>() != signature.function)
        continue;
      if (dropout > 0 && !key)
        key = signature.addKeyArgument(b, dropoutKeyName);
      if (!first) {
        first = signature.addArgument(nameFactor(site, "a"), site.a);
        second = signature.addArgument(nameFactor(site, "b"), site.b);
      }
      b.setInsertionPointAfter(layer);
      b.setLoc(layer.getLoc());
      Value base = layer->getResult(0),
            x = skipReordering(layer.getInput(), "input");
      Type type = getElementTypeOrSelf(base),
           sumType = getSumType({x.getType(), type});
      auto uses = llvm::to_vector(llvm::make_pointer_range(base.getUses()));
      Factoring factoring = factor(layer.getContraction(), site.isBatched);
      if (key)
        x = DropoutOp::create(b, x, foldIn(b, key, draws++),
                              APFloat(dropout.getValue()));
      x = b.contract(factoring.down, x, first, sumType);
      if (getScale(site) != 1)
        x = b.map(
            x, [&](ArrayRef<Term> each) { return each[0] * getScale(site); });
      Value sum = b.map({base, b.contract(factoring.up, x, second, sumType)},
                        [&](ArrayRef<Term> each) {
                          return (each[0].to(sumType) + each[1]).to(type);
                        });
      for (OpOperand *use : uses)
        use->set(sum);
    }
  }
  return signature.finish();
}

LogicalResult Lora::addInitializer(ArrayRef<Site> sites) {
  Signature signature = Signature::create(getOperation(), initFunctionName);
  TensorBuilder b(getOperation().getLoc(), signature.getReturn());
  Value key = signature.addKeyArgument(b, "key");
  SmallVector<Value> bounds = {b.constant(b.getF32Type(), -1),
                               b.constant(b.getF32Type(), 1)};
  for (const Site &site : sites) {
    double inputs = static_cast<double>(site.a.getNumElements()) /
                    static_cast<double>(site.rank);
    float bound = init == "gemma"
                      ? std::sqrt(3 * static_cast<float>(2 / inputs))
                      : static_cast<float>(1 / std::sqrt(inputs));
    Value drawn = UniformOp::create(
        b, site.a, foldIn(b, key, hashPath(site.name)), bounds, ValueRange());
    signature.addResult(
        nameFactor(site, "a"),
        b.map(drawn, [&](ArrayRef<Term> x) { return x[0] * bound; }));
    signature.addResult(
        nameFactor(site, "b"),
        b.fill(b.getShape(site.b.getShape()), b.constant(b.getF32Type(), 0)));
  }
  return signature.finish();
}

Attribute Lora::describe(const Site &site) {
  Builder b(&getContext());
  LayerOpInterface layer = site.uses.front();
  return b.getDictionaryAttr({
      {"name", b.getStringAttr(site.name)},
      {"layer", b.getStringAttr(site.path)},
      {"weight", b.getStringAttr(site.weight)},
      {"equation", b.getStringAttr(spellEquation(
                       layer, factor(layer.getContraction(), site.isBatched)))},
      {"rank", b.getI64IntegerAttr(site.rank)},
      {"scale", b.getF64FloatAttr(getScale(site))},
      {"a_shape", b.getI64ArrayAttr(site.a.getShape())},
      {"b_shape", b.getI64ArrayAttr(site.b.getShape())},
      {"kernel_shape",
       b.getI64ArrayAttr(layer.getKernel().getType().getShape())},
      {"contracted_axes",
       b.getI64ArrayAttr(layer.getContraction().getContractedAxes())},
  });
}
