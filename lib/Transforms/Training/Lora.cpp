//===- Lora.cpp - Low-rank adapters ---------------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Transforms/Training/Signature.h"

#include "AdapterSites.h"
#include "AdapterSlots.h"
#include "quant-peft/Analysis/WeightPath.h"
#include "quant-peft/Transforms/GradientMarks.h"
#include "quant-peft/Transforms/Passes.h"
#include "quant-peft/Transforms/SliceCloner.h"
#include "quant-peft/Transforms/Training/Tape.h"
#include "quant-peft/Weights/Evaluator.h"

#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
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
static constexpr StringLiteral gainsFunctionName = "find_gains";

namespace {
/// `(x · a) · b`, as two contractions.
struct Factoring {
  Contraction down, up;
};

/// The arguments of one adapter. `third` is DoRA's magnitude or gain.
struct Factors {
  Value a, b, third = {};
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
static std::string spellEquation(WeightUse layer, const Factoring &factoring) {
  auto given = layer.op->getAttrOfType<StringAttr>("equation");
  std::string equation = given ? given.str()
                         : layer.getExperts()
                             ? layer.getContraction().getEquation()
                             : Contraction::denseEquation.str();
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

/// It has the axes of `b` but the rank.
static RankedTensorType getMagnitudeType(const Site &site) {
  return site.b.clone(site.b.getShape().drop_front());
}

/// The floats that `use` multiplies by. `import` brings a value of its function
/// to the builder's place.
static Value restoreWeights(TensorBuilder &b, WeightUse use,
                            function_ref<Value(Value)> import) {
  Value kernel = import(use.getKernel());
  auto quantized = dyn_cast<IntLayerOpInterface>(use.op);
  if (!quantized)
    return b.convert(kernel, b.getF32Type());
  return DequantizeOp::create(b, getTensorType(kernel).clone(b.getF32Type()),
                              kernel, import(quantized.getScale()),
                              quantized.getScheme(),
                              use.getContraction().getContractedAxes());
}

/// The same for a new function, which reads the weights again.
static Value restoreWeights(TensorBuilder &b, const Site &site) {
  SliceCloner cloner(b.getBlock(), b.getContext(),
                     [](Value) { return Value(); });
  cloner.getBuilder().restoreInsertionPoint(b.saveInsertionPoint());
  return restoreWeights(b, site.uses.front(),
                        [&](Value value) { return cloner.clone(value); });
}

/// The norm of each output's weights, with any `update` in the labels of a
/// dense kernel. In that order, vectors run along packed weights.
static Value computeNorms(TensorBuilder &b, const Site &site, Value weights,
                          Value update, double scale) {
  Contraction layer = site.uses.front().getContraction();
  SmallVector<int64_t> order = layer.getContractedAxes();
  auto outputs = llvm::to_vector(
      llvm::seq<int64_t>(std::ssize(order), std::ssize(layer.kernel)));
  order.append(layer.getFeatureAxes());
  SmallVector<Value> terms = {b.transpose(weights, order)};
  if (update)
    terms.push_back(update);
  Value squares = b.map(terms, [&](ArrayRef<Term> x) {
    Term sum = update ? x[0] + x[1] * scale : x[0];
    return sum * sum;
  });
  return b.map(sumOverOthers(b, squares, outputs),
               [](ArrayRef<Term> x) { return x[0].apply<math::SqrtOp>(); });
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
    if (failed(addInitializer(sites)) ||
        (dora && storedGains && failed(addGainsFunction(sites))))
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
  Value computeGains(TensorBuilder &b, const Site &site, Value weights,
                     const Factors &factors);
  Value adaptUse(TensorBuilder &b, const Site &site, WeightUse use,
                 const Factors &factors, function_ref<Value(Value)> drop);
  LogicalResult addInitializer(ArrayRef<Site> sites);
  LogicalResult addGainsFunction(ArrayRef<Site> sites);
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
  if (slots && (dora || dropout > 0))
    return refuse() << "slots go with neither DoRA nor dropout";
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
    site.rank = layers.empty() && !site.isLookup() ? rank : 0;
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
    // Only a pattern that matches no layer means lookups.
    bool wantsLookups = llvm::none_of(sites, [&](const Site &site) {
      return !site.isLookup() && site.matches(*pattern);
    });
    auto matched = llvm::make_filter_range(sites, [&](const Site &site) {
      return site.isLookup() == wantsLookups && site.matches(*pattern);
    });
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
    site.isBatched = site.matches(*general) || site.uses.front().getExperts();
    if (failed(chooseShapes(site)))
      return failure();
  }
  return success();
}

LogicalResult Lora::chooseShapes(Site &site) {
  for (WeightUse layer : site.uses) {
    Contraction contraction = layer.getContraction();
    Factoring factoring = factor(contraction, site.isBatched);
    SmallVector<int64_t> extents(getTensorType(layer.getKernel()).getShape());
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
      return emitError(layer.op->getLoc())
             << "the adapter of '" << site.name
             << "' needs a static kernel that is contracted in one way";
    auto restored = layer.getKernel().getDefiningOp<DequantizeOp>();
    if (dora &&
        (!getConstantKey(restored ? restored.getCodes() : layer.getKernel()) ||
         !contraction.getBatchAxes().empty() ||
         !contraction.getUnpairedAxes().empty() ||
         skipReordering(layer.op->getOperand(0), "input") !=
             layer.op->getOperand(0)))
      return emitError(layer.op->getLoc())
             << "DoRA on '" << site.name
             << "' needs stored weights in their own order, without batch axes "
                "or experts";
    if (slots && !canHaveSlots(layer))
      return emitError(layer.op->getLoc())
             << "'" << site.name
             << "' cannot have an adapter for each row, since it is no dense "
                "layer";
    std::tie(site.a, site.b) = types;
  }
  return success();
}

Value Lora::computeGains(TensorBuilder &b, const Site &site, Value weights,
                         const Factors &factors) {
  Factoring factoring = factor(site.uses.front().getContraction(), false);
  Contraction product{factoring.down.kernel, factoring.up.kernel,
                      factoring.down.kernel};
  product.output.pop_back();
  llvm::append_range(product.output, ArrayRef(product.kernel).drop_front());
  Value norms =
      computeNorms(b, site, weights,
                   b.contract(product, factors.a, factors.b, b.getF32Type()),
                   getScale(site));
  return b.map({factors.third, stopGradient(b, norms)}, [](ArrayRef<Term> x) {
    return x[1].equals(0).select(1, x[0] / x[1]);
  });
}

/// `drop` applies dropout, if there is any.
Value Lora::adaptUse(TensorBuilder &b, const Site &site, WeightUse use,
                     const Factors &factors, function_ref<Value(Value)> drop) {
  Value base = use.op->getResult(0), x, input;
  auto layer = dyn_cast<LayerOpInterface>(use.op);
  Contraction contraction = use.getContraction();
  Factoring factoring = factor(contraction, site.isBatched);
  Type type = getElementTypeOrSelf(base), sumType = getSumType(type);
  auto multiply = [&](const Contraction &product, Value rows,
                      Value factor) -> Value {
    if (!use.getExperts())
      return b.contract(product, rows, factor, sumType);
    SmallVector<int64_t> shape(getTensorType(base).getShape());
    shape.back() = getTensorType(factor).getShape().back();
    return ExpertsOp::create(b, RankedTensorType::get(shape, sumType), rows,
                             factor, use.getExperts(), /*transposed=*/false,
                             StringAttr());
  };
  if (layer) {
    input = drop(skipReordering(layer.getInput(), "input"));
    sumType = getSumType({input.getType(), type});
    x = multiply(factoring.down, input, factors.a);
  } else {
    x = b.lookUp(factors.a, cast<EmbedOp>(use.op).getIds());
  }
  if (getScale(site) != 1)
    x = b.map(x, [&](ArrayRef<Term> each) { return each[0] * getScale(site); });
  Value update = multiply(factoring.up, x, factors.b);
  if (!dora)
    return b.map({base, update}, [&](ArrayRef<Term> each) {
      return (each[0].to(sumType) + each[1]).to(type);
    });

  // As in PEFT, the gain applies to what dropout leaves, and not to the bias.
  Value gains = storedGains
                    ? factors.third
                    : computeGains(b, site,
                                   restoreWeights(
                                       b, use, [](Value same) { return same; }),
                                   factors),
        own = base;
  if (layer && input != layer.getInput()) {
    Operation *copy = b.clone(*layer);
    copy->setOperand(0, input);
    own = copy->getResult(0);
  }
  auto alongOutputs = [&](Value tensor, ArrayRef<unsigned> labels) {
    return b.along(tensor, Contraction::findAxes(labels, contraction.output));
  };
  SmallVector<TensorBuilder::Access> operands = {
      b.whole(base), b.whole(own), b.whole(update),
      alongOutputs(gains, ArrayRef(factoring.up.kernel).drop_front())};
  if (layer && layer.getBias())
    operands.push_back(
        alongOutputs(layer.getBias(), contraction.getBiasLabels()));
  return b.generate(b.getShape(base), operands, [&](ArrayRef<Term> each) {
    Term product = each[1].to(sumType), gain = each[3].to(sumType);
    if (each.size() > 4)
      product = product - each[4].to(sumType);
    return (each[0].to(sumType) + (gain - 1) * product + gain * each[2])
        .to(type);
  });
}

LogicalResult Lora::adapt(Signature signature, ArrayRef<Site> sites) {
  TensorBuilder b(signature.function.getLoc(), &getContext());
  b.setInsertionPointToStart(&signature.function.front());
  Value key, isTraining;
  std::optional<AdapterSlots> rowSlots;
  int32_t draws = 0;
  auto drop = [&](Value x) -> Value {
    if (!key)
      return x;
    Value dropped = DropoutOp::create(b, x, foldIn(b, key, draws++),
                                      APFloat(dropout.getValue()));
    if (!isTraining)
      return dropped;
    return b.generate(
        b.getShape(x), {b.whole(isTraining), b.whole(dropped), b.whole(x)},
        [](ArrayRef<Term> each) { return each[0].select(each[1], each[2]); });
  };
  auto addFactor = [&](const Site &site, StringRef name,
                       RankedTensorType type) {
    if (slots)
      type = RankedTensorType::Builder(type).insertDim(ShapedType::kDynamic, 0);
    return signature.addArgument(nameFactor(site, name), type);
  };
  for (const Site &site : sites) {
    Factors factors;
    for (WeightUse use : site.uses) {
      if (use.op->getParentOfType<func::FuncOp>() != signature.function)
        continue;
      if (dropout > 0 && !key) {
        key = signature.addKeyArgument(b, dropoutKeyName);
        if (switchDropout)
          isTraining = signature.addArgument(
              "is_training", RankedTensorType::get({}, b.getI1Type()));
      }
      if (slots && !rowSlots)
        rowSlots.emplace(signature.addArgument(
            (adapterPrefix + "slots").str(),
            RankedTensorType::get(ShapedType::kDynamic, b.getI32Type())));
      if (!factors.a) {
        factors.a = addFactor(site, "a", site.a);
        factors.b = addFactor(site, "b", site.b);
        if (dora)
          factors.third = signature.addArgument(
              nameFactor(site, storedGains ? "gain" : "magnitude"),
              getMagnitudeType(site));
      }
      b.setInsertionPointAfter(use.op);
      b.setLoc(use.op->getLoc());
      auto readers =
          llvm::to_vector(llvm::make_pointer_range(use.op->getUses()));
      Value sum =
          slots ? rowSlots->adapt(b, use, factors.a, factors.b, getScale(site))
                : adaptUse(b, site, use, factors, drop);
      for (OpOperand *reader : readers)
        reader->set(sum);
    }
  }
  return signature.finish();
}

LogicalResult Lora::addGainsFunction(ArrayRef<Site> sites) {
  Signature signature = Signature::create(getOperation(), gainsFunctionName);
  TensorBuilder b(getOperation().getLoc(), signature.getReturn());
  for (const Site &site : sites) {
    Factors factors{signature.addArgument(nameFactor(site, "a"), site.a),
                    signature.addArgument(nameFactor(site, "b"), site.b),
                    signature.addArgument(nameFactor(site, "magnitude"),
                                          getMagnitudeType(site))};
    signature.addResult(
        nameFactor(site, "gain"),
        computeGains(b, site, restoreWeights(b, site), factors));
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
    if (site.uses.front().getExperts())
      inputs = static_cast<double>(site.a.getDimSize(1));
    float bound = init == "gemma"
                      ? std::sqrt(3 * static_cast<float>(2 / inputs))
                      : static_cast<float>(1 / std::sqrt(inputs));
    Value own = foldIn(b, key, hashPath(site.name));
    auto zeros = [&](RankedTensorType type) {
      return b.fill(b.getShape(type.getShape()), b.constant(b.getF32Type(), 0));
    };
    // As in PEFT, a lookup's adapter starts the other way round.
    signature.addResult(
        nameFactor(site, "a"),
        site.isLookup()
            ? zeros(site.a)
            : b.map({UniformOp::create(b, site.a, own, bounds, ValueRange())},
                    [&](ArrayRef<Term> x) { return x[0] * bound; }));
    signature.addResult(
        nameFactor(site, "b"),
        site.isLookup()
            ? NormalOp::create(b, site.b, own, ValueRange(), ValueRange())
            : zeros(site.b));
    if (dora)
      signature.addResult(
          nameFactor(site, "magnitude"),
          computeNorms(b, site, restoreWeights(b, site), {}, 0));
  }
  return signature.finish();
}

Attribute Lora::describe(const Site &site) {
  Builder b(&getContext());
  WeightUse layer = site.uses.front();
  return b.getDictionaryAttr({
      {"name", b.getStringAttr(site.name)},
      {"layer", b.getStringAttr(site.path)},
      {"weight", b.getStringAttr(site.weight)},
      {"equation", b.getStringAttr(spellEquation(
                       layer, factor(layer.getContraction(), site.isBatched)))},
      {"is_lookup", b.getBoolAttr(site.isLookup())},
      {"rank", b.getI64IntegerAttr(site.rank)},
      {"scale", b.getF64FloatAttr(getScale(site))},
      {"a_shape", b.getI64ArrayAttr(site.a.getShape())},
      {"b_shape", b.getI64ArrayAttr(site.b.getShape())},
      {"kernel_shape",
       b.getI64ArrayAttr(getTensorType(layer.getKernel()).getShape())},
      {"contracted_axes",
       b.getI64ArrayAttr(layer.getContraction().getContractedAxes())},
  });
}
