//===- Budget.cpp - A scheme for each weight ------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Damage.h"

#include "quant-peft/Dialect/Exec/Exec.h"

#include "llvm/ADT/MapVector.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/Regex.h"

using namespace mlir;
using namespace mlir::quant_peft;

namespace {
struct Choice {
  SchemeAttr scheme;
  double bits = 0, damage = 0;
};

/// The layers that one rule selects: all uses of a weight.
struct Unit {
  std::string name;
  SmallVector<size_t> layers = {};
  double weights = 0;
  SmallVector<Choice> choices = {};
  size_t chosen = 0;

  const Choice &get() const { return choices[chosen]; }
};
} // namespace

std::optional<Budget> Budget::parse(StringRef text) {
  StringRef number =
      text.take_while([](char c) { return llvm::isDigit(c) || c == '.'; });
  double amount = 0, unit = llvm::StringSwitch<double>(
                                text.drop_front(number.size()).trim().lower())
                                .Case("", 0)
                                .Case("b", 1)
                                .Case("kb", 1e3)
                                .Case("mb", 1e6)
                                .Case("gb", 1e9)
                                .Case("kib", 0x1p10)
                                .Case("mib", 0x1p20)
                                .Case("gib", 0x1p30)
                                .Default(-1);
  if (number.getAsDouble(amount) || unit < 0 || amount <= 0 || amount > 1e12)
    return std::nullopt;
  if (unit == 0)
    return Budget{amount};
  return Budget{0, static_cast<int64_t>(std::clamp(amount * unit, 1.0, 1e18))};
}

static std::vector<std::string> listUsualCandidates() {
  return {"q2_k", "q3_k",   "int4:channel", "iq4_xs", "mxfp4",
          "q4_0", "iq4_nl", "q4_k",         "nvfp4",  "q4_1",
          "q5_0", "q5_k",   "q5_1",         "q6_k",   "q8_0"};
}

static double countElements(ArrayRef<int64_t> shape) {
  return static_cast<double>(ShapedType::getNumElements(shape));
}

static double countBits(const SelectedLayer &layer) {
  ArrayRef<int64_t> shape = layer.weight.getShape();
  auto groups = layer.scheme.getGroupsShape(shape, layer.axes);
  int64_t perRow = layer.axes.empty() ? 1 : groups[layer.axes.back()];
  return countElements(shape) * layer.scheme.getBits() +
         countElements(groups) *
             layer.scheme.getValue().getBitsPerGroup(perRow);
}

/// Of the weights that the budget cannot change.
static double countFixedBits(const DamageTable &table) {
  double bits = 0;
  DenseSet<Attribute> counted;
  DenseSet<Value> quantized;
  for (const SelectedLayer &layer : table.columns.front().layers) {
    if (!layer.scheme)
      continue;
    quantized.insert(layer.weight.source);
    if (!layer.takesDefault && counted.insert(layer.getCodesKey()).second)
      bits += countBits(layer);
  }
  table.raised.get().walk([&](WeightOp op) {
    if (!quantized.contains(op) && counted.insert(op.getNameAttr()).second)
      bits += 8 * static_cast<double>(exec::getByteSize(op.getType()));
  });
  return bits;
}

static bool hasWholeBlocks(const SelectedLayer &layer) {
  const qpf::Scheme &scheme = layer.scheme.getValue();
  int64_t depth = 1;
  for (int64_t axis : layer.axes)
    depth *= layer.weight.getShape()[axis];
  // A file has one float for a whole tensor whose multipliers are floats, and
  // stores at most 64 of its weights together.
  const qpf::BlockScales &blocks = scheme.getBlockScales();
  return !scheme.hasBlockScales() ||
         depth % (blocks.kind == qpf::Multipliers::Integers
                      ? scheme.groupSize * blocks.groups
                      : 64) ==
             0;
}

static void addChoice(Unit &unit, const DamageTable::Column &column) {
  // Damage is measured with rtn, and a method mends far less of a table's.
  constexpr double tableFactor = 2.5;
  Choice &choice = unit.choices.emplace_back();
  llvm::SmallDenseSet<Attribute> counted;
  unit.weights = 0;
  for (size_t number : unit.layers) {
    const SelectedLayer &layer = column.layers[number];
    choice.scheme = layer.scheme;
    choice.damage += column.damages[number].value_or(0) *
                     (layer.usesTable ? tableFactor : 1);
    if (!counted.insert(layer.getCodesKey()).second)
      continue;
    unit.weights += countElements(layer.weight.getShape());
    choice.bits += countBits(layer);
  }
}

static FailureOr<std::vector<Unit>> findUnits(const DamageTable &table,
                                              bool needsWholeBlocks) {
  llvm::MapVector<StringRef, Unit> units;
  for (auto [number, layer] : llvm::enumerate(table.columns.front().layers)) {
    if (!layer.takesDefault)
      continue;
    StringRef name = layer.weight.getName();
    if (StringAttr path = getLayerPath(layer.getOp()); name.empty() && path)
      name = path;
    if (name.empty() || name != name.trim() ||
        name.find_first_of("=#\r\n") != StringRef::npos)
      return emitError(layer.getOp()->getLoc())
             << "a budget needs a name without '=', '#', outer spaces or a "
                "line break for this layer's rule, but its weight or path is '"
             << name << "'";
    units.try_emplace(name, Unit{name.str()})
        .first->second.layers.push_back(number);
  }
  std::vector<Unit> list;
  for (Unit &unit : llvm::make_second_range(units)) {
    if (llvm::none_of(unit.layers, [&](size_t number) {
          return table.columns.front().damages[number].has_value();
        }))
      return emitError(table.columns.front()
                           .layers[unit.layers.front()]
                           .getOp()
                           ->getLoc())
             << "a budget cannot weigh '" << unit.name
             << "', on which the first function's first float result does not "
                "depend; give it a rule";
    for (const DamageTable::Column &column : table.columns)
      if (!needsWholeBlocks ||
          hasWholeBlocks(column.layers[unit.layers.front()]))
        addChoice(unit, column);
    if (unit.choices.empty())
      return emitError(table.raised.get().getLoc())
             << "the rows of '" << unit.name
             << "' are whole blocks of no candidate";
    list.push_back(std::move(unit));
  }
  return list;
}

/// Starts each unit at its smallest choice, and returns the bits of all.
static double chooseSmallest(MutableArrayRef<Unit> units) {
  double bits = 0;
  for (Unit &unit : units) {
    unit.chosen = llvm::min_element(unit.choices,
                                    [](const Choice &lhs, const Choice &rhs) {
                                      return std::pair(lhs.bits, lhs.damage) <
                                             std::pair(rhs.bits, rhs.damage);
                                    }) -
                  unit.choices.begin();
    bits += unit.get().bits;
  }
  return bits;
}

/// Again and again buys the change that saves the most damage for each bit.
static void spend(MutableArrayRef<Unit> units, double spare) {
  while (true) {
    Unit *best = nullptr;
    size_t bestChoice = 0;
    double bestRate = 0;
    for (Unit &unit : units) {
      for (auto [index, choice] : llvm::enumerate(unit.choices)) {
        double cost = choice.bits - unit.get().bits,
               rate = (unit.get().damage - choice.damage) / std::max(cost, 1.0);
        if (cost <= spare && rate > bestRate)
          std::tie(best, bestChoice, bestRate) = std::tuple(&unit, index, rate);
      }
    }
    if (!best)
      return;
    spare -= best->choices[bestChoice].bits - best->get().bits;
    best->chosen = bestChoice;
  }
}

/// A pattern also matches the names that hold its own, so theirs come first.
static void putLongerNamesFirst(std::vector<Unit> &units) {
  auto rank = [](const Unit &unit) {
    StringRef name = unit.name;
    return std::pair(-static_cast<int64_t>(name.count('/') + name.count('.')),
                     unit.layers.front());
  };
  llvm::sort(units, [&](const Unit &lhs, const Unit &rhs) {
    return rank(lhs) < rank(rhs);
  });
}

/// A weight's name could also be the path of another layer.
static LogicalResult checkRules(const DamageTable &table, ArrayRef<Unit> units,
                                ArrayRef<std::string> rules) {
  auto layers = selectLayers(*table.raised, "none", rules, /*needsCodes=*/true,
                             table.store);
  if (failed(layers))
    return failure();
  for (const Unit &unit : units)
    for (size_t number : unit.layers)
      if ((*layers)[number].scheme != unit.get().scheme)
        return emitError((*layers)[number].getOp()->getLoc())
               << "no rule can select '" << unit.name
               << "' alone, since its name is in the path of another layer; "
                  "give it a rule of your own";
  return success();
}

FailureOr<std::string>
quant_peft::chooseRules(ModuleOp model, const CompileOptions &options,
                        const Budget &budget,
                        const CalibrationOptions &calibration) {
  Location nowhere = UnknownLoc::get(model.getContext());
  model.getContext()->loadDialect<QuantPeftDialect>();
  std::vector<std::string> candidates =
      budget.candidates.empty() ? listUsualCandidates() : budget.candidates;
  // llama.cpp gets its factor wrong in some layers that have a bias.
  if (budget.candidates.empty() && budget.needsWholeBlocks)
    std::erase(candidates, "nvfp4");
  bool isSize = budget.bytes > 0;
  for (StringRef candidate : candidates)
    if (!SchemeAttr::fromString([&] { return emitError(nowhere); },
                                model.getContext(), candidate))
      return failure();
  FailureOr<DamageTable> table = DamageTable::measure(
      model, options, candidates, calibration, /*includesTables=*/isSize);
  if (failed(table))
    return failure();
  FailureOr<std::vector<Unit>> found =
      findUnits(*table, budget.needsWholeBlocks);
  if (failed(found))
    return failure();
  std::vector<Unit> &units = *found;
  if (units.empty())
    return emitError(nowhere, "the budget has no layer to choose a scheme for");

  auto sum = [&](auto get) {
    return std::transform_reduce(units.begin(), units.end(), 0.0, std::plus(),
                                 get);
  };
  double weights = sum([](const Unit &unit) { return unit.weights; }),
         least = chooseSmallest(units), fixed = countFixedBits(*table),
         allowed = isSize ? 8 * static_cast<double>(budget.bytes) - fixed
                          : budget.bits * weights;
  if (least > allowed && isSize)
    return emitError(nowhere)
           << "a budget of " << budget.bytes
           << " bytes is too small: with the smallest candidates, the weights "
              "take "
           << static_cast<int64_t>(std::ceil((least + fixed) / 8));
  if (least > allowed)
    return emitError(nowhere)
           << llvm::formatv("a budget of {0} bits is too small: the smallest "
                            "candidates take {1:f3}",
                            budget.bits,
                            std::ceil(least / weights * 1000) / 1000)
                  .str();
  spend(units, allowed - least);
  putLongerNamesFirst(units);

  std::string text =
      "# PATTERN=SCHEME. The first rule that matches a layer decides.\n";
  std::vector<std::string> rules = options.rules;
  if (!isSize && llvm::any_of(table->columns.front().layers,
                              [](const SelectedLayer &layer) {
                                return layer.usesTable && layer.scheme;
                              }))
    rules.push_back((tablesPattern + "=int8").str());
  for (const std::string &rule : rules)
    text += rule + "\n";
  text += llvm::formatv(
      "\n# Chosen for a budget of {0}: they take {1:f3} bits, with a damage of "
      "{2:e2}.\n",
      isSize ? llvm::formatv("{0} bytes", budget.bytes).str()
             : llvm::formatv("{0} bits", budget.bits).str(),
      sum([](const Unit &unit) { return unit.get().bits; }) / weights,
      sum([](const Unit &unit) { return unit.get().damage; }));
  for (const Unit &unit : units) {
    rules.push_back(llvm::Regex::escape(unit.name) + "=" +
                    unit.get().scheme.str());
    text += llvm::formatv("{0}  # {1:f2} bits, damage {2:e2}\n", rules.back(),
                          unit.get().bits / unit.weights, unit.get().damage);
  }
  if (failed(checkRules(*table, units, rules)))
    return failure();
  return text;
}
