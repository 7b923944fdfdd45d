//===- InstrumentInputs.cpp - Moments of the inputs of layers -------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// The model is cut into sections, so that only a few layers' weights and
// moments are in memory at once. Its activations pass from section to section
// instead.
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Transforms/OpInputs.h"
#include "quant-peft/Transforms/Training/Signature.h"

#include "quant-peft/Codegen/Builders/Experts.h"
#include "quant-peft/Dialect/Exec/Exec.h"
#include "quant-peft/Transforms/Instrumentation.h"
#include "quant-peft/Transforms/LayerSelection.h"
#include "quant-peft/Transforms/Passes.h"

#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/IRMapping.h"

namespace mlir::quant_peft {
#define GEN_PASS_DEF_INSTRUMENTINPUTSPASS
#include "quant-peft/Transforms/Passes.h.inc"
} // namespace mlir::quant_peft

using namespace mlir;
using namespace mlir::quant_peft;

namespace {
/// An input that layers contract in one way.
struct Probe {
  Value input;
  SmallVector<int64_t> batchAxes, depthAxes;
  SmallVector<int64_t> layers = {};
  /// For a stack: what each row picks, and from how many.
  Value experts = {};
  int64_t numExperts = 0;

  bool measures(const Probe &other) const {
    return input == other.input && experts == other.experts &&
           numExperts == other.numExperts && batchAxes == other.batchAxes &&
           depthAxes == other.depthAxes;
  }
};

struct Section {
  SmallVector<Probe, 0> probes;
  /// Its last layer, which a later section computes.
  Operation *end = nullptr;
  /// The values that later sections take from it.
  SetVector<Value> carried = {};
};

class SectionBuilder {
public:
  SectionBuilder(func::FuncOp model, std::vector<Section> sections);

  /// From the last to the first, since each says what earlier ones must give.
  LogicalResult build(bool isWeighted);

private:
  Section *findEarlierSource(Value value, size_t number);
  std::string nameCarried(Value value);
  void copySlice(size_t number, Signature &signature, IRMapping &mapping);

  func::FuncOp model;
  std::vector<Section> sections;
  /// The values that depend on a layer. Others are cheap to compute again.
  DenseSet<Value> costly;
  DenseMap<Value, size_t> carriedNumbers;
};
} // namespace

/// Each expert has the moments of its own rows.
static void addExpertMoments(TensorBuilder &b, Signature &signature,
                             const Probe &probe, size_t number, Value input,
                             Value experts, bool isWeighted) {
  Type f32 = b.getF32Type();
  Value terms = input;
  TensorBuilder::Shape rows = b.getShape(experts), shape = rows;
  shape.push_back(b.getShape(input).back());
  if (isWeighted) {
    Value factors = signature.addArgument(factorsPrefix + Twine(number),
                                          getTensorType(experts).clone(f32));
    auto loops = llvm::to_vector(llvm::seq(getTensorType(input).getRank()));
    loops.back() = std::ssize(rows);
    terms = b.generate(shape, {b.along(input, loops), b.whole(factors)},
                       [&](ArrayRef<Term> x) { return x[0].to(f32) * x[1]; });
  }
  signature.addResult(momentsPrefix + Twine(number),
                      ExpertBlocks(b, experts, probe.numExperts)
                          .sumOuterProducts(input, terms));
  signature.addResult(
      rowsPrefix + Twine(number),
      b.fill({}, b.countElements(rows).to(b.getI64Type()).to(f32) /
                     probe.numExperts));
}

static void addMoments(TensorBuilder &b, Signature &signature,
                       const Probe &probe, size_t number, Value input,
                       bool isWeighted) {
  unsigned rank = getTensorType(input).getRank();
  Contraction product;
  product.input = product.kernel = llvm::to_vector(llvm::seq(rank));
  product.output.assign(probe.batchAxes.begin(), probe.batchAxes.end());
  product.output.append(probe.depthAxes.begin(), probe.depthAxes.end());
  for (auto [number, axis] : llvm::enumerate(probe.depthAxes))
    product.output.push_back(product.kernel[axis] = rank + number);

  TensorBuilder::Shape shape = b.getShape(input), rows;
  SmallVector<int64_t> rowAxes;
  for (unsigned axis : llvm::seq(rank)) {
    if (llvm::is_contained(product.output, axis))
      continue;
    rowAxes.push_back(axis);
    rows.push_back(shape[axis]);
  }

  Type f32 = b.getF32Type();
  Value terms = input = b.convert(input, f32);
  if (isWeighted) {
    Value factors = signature.addArgument(
        factorsPrefix + Twine(number),
        RankedTensorType::get(decomposeMixedValues(rows).first, f32));
    terms = b.generate(shape, {b.whole(input), b.along(factors, rowAxes)},
                       [](ArrayRef<Term> x) { return x[0] * x[1]; });
  }
  signature.addResult(momentsPrefix + Twine(number),
                      b.contract(product, input, terms, f32));
  signature.addResult(
      rowsPrefix + Twine(number),
      b.fill({}, b.countElements(rows).to(b.getI64Type()).to(f32)));
}

SectionBuilder::SectionBuilder(func::FuncOp model,
                               std::vector<Section> sections)
    : model(model), sections(std::move(sections)) {
  for (Operation &op : model.front())
    if (isa<LayerOpInterface>(op) ||
        llvm::any_of(getInputs(&op),
                     [&](Value input) { return costly.contains(input); }))
      costly.insert_range(op.getResults());
}

/// The section before section `number` that should hand `value` on, or null.
Section *SectionBuilder::findEarlierSource(Value value, size_t number) {
  auto type = dyn_cast<RankedTensorType>(value.getType());
  if (!costly.contains(value) || !type || !type.hasStaticShape() ||
      !type.getElementType().isFloat())
    return nullptr;
  for (Section &section : MutableArrayRef(sections).take_front(number))
    if (value.getDefiningOp()->isBeforeInBlock(section.end))
      return &section;
  return nullptr;
}

std::string SectionBuilder::nameCarried(Value value) {
  return (carriedPrefix +
          Twine(carriedNumbers.try_emplace(value, carriedNumbers.size())
                    .first->second))
      .str();
}

/// Copies the ops that the results of a section depend on.
void SectionBuilder::copySlice(size_t number, Signature &signature,
                               IRMapping &mapping) {
  SetVector<Value> needed = sections[number].carried;
  for (const Probe &probe : sections[number].probes) {
    needed.insert(probe.input);
    if (probe.experts)
      needed.insert(probe.experts);
  }
  SmallVector<NamedValue> arguments = Signature(model).getArguments();
  DenseSet<Operation *> slice;
  for (size_t next = 0; next < needed.size(); ++next) {
    Value value = needed[next];
    if (auto argument = dyn_cast<BlockArgument>(value)) {
      unsigned index = argument.getArgNumber();
      mapping.map(value,
                  signature.addArgument(
                      arguments[index].name, value.getType(),
                      model.getArgAttr(index, unsignedAttrName) != nullptr));
    } else if (Section *source = findEarlierSource(value, number)) {
      source->carried.insert(value);
      mapping.map(value,
                  signature.addArgument(nameCarried(value), value.getType()));
    } else if (slice.insert(value.getDefiningOp()).second) {
      needed.insert_range(getInputs(value.getDefiningOp()));
    }
  }
  OpBuilder builder(signature.getReturn());
  for (Operation &op : model.front())
    if (slice.contains(&op))
      builder.clone(op, mapping);
}

LogicalResult SectionBuilder::build(bool isWeighted) {
  auto module = cast<ModuleOp>(model->getParentOp());
  size_t probes = 0;
  for (size_t number : llvm::reverse(llvm::seq(sections.size()))) {
    Signature signature =
        Signature::create(module, "stage" + std::to_string(number));
    signature.function->moveAfter(model);
    IRMapping mapping;
    copySlice(number, signature, mapping);
    TensorBuilder b(model.getLoc(), signature.getReturn());
    for (const Probe &probe : sections[number].probes) {
      b.setLoc(probe.input.getLoc());
      Value input = mapping.lookup(probe.input);
      if (probe.experts)
        addExpertMoments(b, signature, probe, probes++, input,
                         mapping.lookup(probe.experts), isWeighted);
      else
        addMoments(b, signature, probe, probes++, input, isWeighted);
    }
    for (Value value : sections[number].carried)
      signature.addResult(nameCarried(value), mapping.lookup(value));
    if (failed(signature.finish()))
      return failure();
    for (auto [index, probe] : llvm::enumerate(sections[number].probes))
      signature.function.setResultAttr(2 * index, layersAttrName,
                                       b.getDenseI64ArrayAttr(probe.layers));
  }
  return success();
}

static std::vector<Section> planSections(func::FuncOp model,
                                         ArrayRef<SelectedLayer> layers,
                                         int64_t memory) {
  std::vector<Section> sections;
  int64_t used = 0;
  for (auto [number, layer] : llvm::enumerate(layers)) {
    auto op = dyn_cast<LayerOpInterface>(layer.getOp());
    if (!op || op->getParentOp() != model || !layer.needsRounding() ||
        !layer.fitsContraction)
      continue;
    Contraction contraction = op.getContraction();
    Value input =
        op.getExperts()
            ? op.getInput()
            : TensorBuilder(op.getLoc(), op)
                  .repeatForKernel(contraction, op.getInput(), op.getKernel());
    SmallVector<int64_t> batchAxes = contraction.getBatchAxes(),
                         depthAxes = contraction.getContractedAxes();
    auto findInInput = [&](ArrayRef<int64_t> axes) {
      return Contraction::findAxes(contraction.getKernelLabels(axes),
                                   contraction.input);
    };
    Probe probe{input,
                findInInput(batchAxes),
                findInInput(depthAxes),
                {},
                op.getExperts(),
                op.getExperts() ? layer.weight.getShape().front() : 0};

    Probe *shared = nullptr;
    if (!sections.empty() && sections.back().probes.back().measures(probe))
      shared = &sections.back().probes.back();
    if (!shared) {
      if (sections.empty() || used >= memory) {
        sections.emplace_back();
        used = 0;
      }
      shared = &sections.back().probes.emplace_back(probe);
      int64_t bytes = sizeof(float);
      for (int64_t axis :
           llvm::concat<int64_t>(batchAxes, depthAxes, depthAxes))
        bytes *= layer.weight.getShape()[axis];
      used += bytes;
    }
    shared->layers.push_back(static_cast<int64_t>(number));
    sections.back().end = op;
    used += exec::getByteSize(op.getKernel().getType());
  }
  return sections;
}

namespace {
struct InstrumentInputs
    : quant_peft::impl::InstrumentInputsPassBase<InstrumentInputs> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    FailureOr<func::FuncOp> model = findCalibratedFunction(module);
    FailureOr<WeightStore> store = WeightStore::open(*files, module.getLoc());
    if (failed(model) || failed(store))
      return signalPassFailure();
    auto layers =
        selectLayers(module, scheme, *rules, /*needsCodes=*/true, *store);
    auto functions = llvm::to_vector(module.getOps<func::FuncOp>());
    if (failed(layers) ||
        failed(SectionBuilder(*model, planSections(*model, *layers, memory))
                   .build(weighted)))
      return signalPassFailure();
    for (func::FuncOp function : functions)
      function.erase();
  }
};
} // namespace
