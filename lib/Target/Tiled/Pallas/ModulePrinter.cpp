//===- ModulePrinter.cpp - Functions on arrays as JAX ---------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// Reshapes, slices and concatenations are left to XLA, between the kernels.
//
//===----------------------------------------------------------------------===//

#include "FunctionPrinter.h"
#include "Globals.h"

#include "quant-peft/Analysis/Extents.h"
#include "quant-peft/Dialect/Exec/Exec.h"
#include "quant-peft/Target/Tiled/Pallas.h"

#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/Path.h"

using namespace mlir;
using namespace mlir::quant_peft;
using namespace mlir::quant_peft::pallas;

static Type getElement(Value array) {
  return getTensorType(array).getElementType();
}

Texts FunctionPrinter::getShape(Value array) const {
  Texts shape;
  for (auto [axis, extent] : llvm::enumerate(getTensorType(array).getShape()))
    shape.push_back(ShapedType::isStatic(extent)
                        ? std::to_string(extent)
                        : format("{0}.shape[{1}]", arrays.lookup(array), axis));
  return shape;
}

std::string FunctionPrinter::getStoredShape(Type element, Texts shape) const {
  if (isPair(element))
    shape.emplace_back("2");
  return tuple(shape);
}

void FunctionPrinter::printExtract(tensor::ExtractOp op, StringRef flat) {
  std::string number = "0";
  for (auto [index, extent] :
       llvm::zip(op.getIndices(), getShape(op.getTensor()))) {
    std::string text = scalars.getHost(index).value_or(scalars.get(index));
    number = number == "0" ? text
                           : format("({0} * {1} + {2})", number, extent, text);
  }
  auto read = [&](const std::string &place) {
    return out.bind(format(
        op.getType().isInteger(1) ? "{0}[{1}] != 0" : "{0}[{1}]", flat, place));
  };
  if (!isPair(op.getType())) {
    scalars.values[op] = {read(number)};
    return;
  }
  std::string low = read(number == "0" ? "0" : number + " * 2"),
              high = read(number == "0" ? "1" : number + " * 2 + 1");
  scalars.values[op] = {"", false, low, high};
}

namespace {
class ModulePrinter {
public:
  ModulePrinter(ModuleOp module, PallasWeights *weights)
      : module(module), weights(weights) {}
  FailureOr<std::string> run();

private:
  LogicalResult printFunction(func::FuncOp function);
  Texts printArguments(FunctionPrinter &f, func::FuncOp function);
  void printReturn(FunctionPrinter &f, func::ReturnOp op);
  LogicalResult printBody(FunctionPrinter &f, func::FuncOp function);
  FailureOr<std::string> spellArrayOp(FunctionPrinter &f, Operation *op);

  ModuleOp module;
  PallasWeights *weights;
  ModuleState state;
  GlobalArrays globals;
  DenseMap<StringAttr, std::string> names;
  /// A kernel takes the names of its arguments, and its messages, from here.
  DenseMap<StringAttr, func::CallOp> firstCalls;
};
} // namespace

FailureOr<std::string> ModulePrinter::spellArrayOp(FunctionPrinter &f,
                                                   Operation *op) {
  bool needsData = false;
  auto getHost = [&](OpFoldResult index) {
    std::optional<std::string> text = f.scalars.getHost(index);
    needsData |= !text;
    return text.value_or("");
  };
  auto getShape = [&](ArrayRef<OpFoldResult> extents) {
    return f.getStoredShape(getElement(op->getResult(0)),
                            llvm::map_to_vector(extents, getHost));
  };
  auto getOperand = [&](Value value) {
    return value.getType().isIndex() ? getHost(value) : f.arrays[value];
  };
  auto locate = [&](OffsetSizeAndStrideOpInterface slice) {
    Texts indices;
    bool isPlain = llvm::all_of(slice.getMixedOffsets(),
                                [&](OpFoldResult offset) {
                                  return f.scalars.getHost(offset).has_value();
                                }) &&
                   llvm::all_of(slice.getStaticStrides(),
                                [](int64_t stride) { return stride == 1; });
    for (auto [offset, size, stride] :
         llvm::zip(slice.getMixedOffsets(), slice.getMixedSizes(),
                   slice.getMixedStrides())) {
      std::optional<std::string> first = f.scalars.getHost(offset);
      indices.push_back(
          format(!isPlain       ? "{0} + {1} * jnp.arange({2})"
                 : first == "0" ? ":{2}"
                                : "{0}:{0} + {2}",
                 first ? *first : f.scalars.get(cast<Value>(offset)),
                 getHost(stride), getHost(size)));
    }
    return format(isPlain && !indices.empty() ? "[{0}]" : "[jnp.ix_({0})]",
                  list(indices));
  };

  std::string text =
      TypeSwitch<Operation *, std::string>(op)
          .Case([&](func::CallOp call) {
            Texts operands =
                llvm::map_to_vector(call.getOperands(), getOperand);
            operands.emplace_back("interpret");
            return format("{0}({1})", names[call.getCalleeAttr().getAttr()],
                          list(operands));
          })
          .Case([&](exec::ConstantOp constant) {
            return globals[constant.getGlobalAttr().getAttr()];
          })
          .Case([&](tensor::CastOp cast) { return f.arrays[cast.getSource()]; })
          .Case([&](tensor::ExpandShapeOp expand) {
            return format("{0}.reshape({1})", f.arrays[expand.getSrc()],
                          getShape(expand.getMixedOutputShape()));
          })
          .Case([&](tensor::CollapseShapeOp collapse) {
            Texts extents = f.getShape(collapse.getSrc()), shape;
            for (const ReassociationIndices &group :
                 collapse.getReassociationIndices())
              shape.push_back(llvm::join(
                  ArrayRef(extents).slice(group.front(), group.size()), " * "));
            return format("{0}.reshape({1})", f.arrays[collapse.getSrc()],
                          f.getStoredShape(getElement(collapse), shape));
          })
          .Case([&](tensor::ConcatOp concat) {
            return format(
                "jnp.concatenate([{0}], {1})",
                list(llvm::map_to_vector(concat.getInputs(), getOperand)),
                concat.getDim());
          })
          .Case([&](tensor::ExtractSliceOp slice) {
            return format(
                "{0}{1}.reshape({2})", f.arrays[slice.getSource()],
                locate(slice),
                getShape(getMixedValues(slice.getType().getShape(),
                                        slice.getSizes(), op->getContext())));
          })
          .Case([&](tensor::InsertSliceOp slice) {
            return format("{0}.at{1}.set({2}.reshape({3}))",
                          f.arrays[slice.getDest()], locate(slice),
                          f.arrays[slice.getSource()],
                          getShape(slice.getMixedSizes()));
          })
          .Default(std::string());
  if (text.empty())
    return emitError(op->getLoc())
           << "'" << op->getName() << "' has no form in Pallas";
  if (needsData)
    return emitError(op->getLoc(),
                     "a shape that depends on data has no form in Pallas");
  return text;
}

LogicalResult ModulePrinter::printBody(FunctionPrinter &f,
                                       func::FuncOp function) {
  bool hasGrid = !function.getOps<tiled::GridOp>().empty();
  SmallVector<Operation *> pending;
  llvm::StringSet<> checked = {"True"};
  for (Operation &op : function.front().without_terminator()) {
    if (auto dim = dyn_cast<tensor::DimOp>(op); dim && dim.getConstantIndex()) {
      f.scalars.values[dim] = {
          f.getShape(dim.getSource())[*dim.getConstantIndex()],
          /*isHost=*/true};
    } else if (auto check = dyn_cast<cf::AssertOp>(op)) {
      std::string condition = f.scalars.values.lookup(check.getArg()).text;
      if (condition.empty())
        return emitError(op.getLoc(), "this check has no form in Pallas");
      if (checked.insert(condition).second)
        f.out.indent("if not " + condition, [&] {
          f.out.line(format("raise ValueError({0})", quote(check.getMsg())));
        });
    } else if (exec::isScalarOp(&op)) {
      if (hasGrid && !f.scalars.isHost(&op))
        pending.push_back(&op);
      else if (auto read = dyn_cast<tensor::ExtractOp>(op))
        f.printExtract(read,
                       format("scalars({0})", f.arrays[read.getTensor()]));
      else if (failed(f.scalars.print(&op)))
        return failure();
    } else {
      auto grid = dyn_cast<tiled::GridOp>(op);
      func::CallOp call = firstCalls.lookup(function.getSymNameAttr());
      FailureOr<std::string> text =
          grid ? printGrid(
                     f, grid, pending,
                     call ? call->getAttrOfType<ArrayAttr>(exec::checksAttrName)
                          : nullptr)
               : spellArrayOp(f, &op);
      if (failed(text))
        return failure();
      Value array = op.getResult(0);
      bool isLast = array.hasOneUse() &&
                    *array.user_begin() == op.getNextNode() &&
                    op.getNextNode()->hasTrait<OpTrait::IsTerminator>();
      f.arrays[array] = isLast ? *text : f.out.bind(*text, "a");
    }
  }
  if (f.scalars.isWide && !hasGrid)
    f.out.line("require_x64()");
  printReturn(f, cast<func::ReturnOp>(function.front().getTerminator()));
  return success();
}

void ModulePrinter::printReturn(FunctionPrinter &f, func::ReturnOp op) {
  func::FuncOp function = op.getParentOp();
  Texts results;
  for (auto [number, result] : llvm::enumerate(op.getOperands())) {
    std::string dtype = getPublicDtype(
        getElement(result),
        function.getResultAttr(number, unsignedAttrName) != nullptr);
    bool converts =
        function.isPublic() && dtype != getStoredDtype(getElement(result));
    results.push_back(converts
                          ? format("give({0}, {1})", f.arrays[result], dtype)
                          : f.arrays[result]);
  }
  f.out.line("return " + (results.empty() ? "()" : list(results)));
}

/// Null unless `value` is an argument with a name.
static StringAttr findName(Value value) {
  auto argument = dyn_cast<BlockArgument>(value);
  return argument ? cast<func::FuncOp>(argument.getOwner()->getParentOp())
                        .getArgAttrOfType<StringAttr>(argument.getArgNumber(),
                                                      nameAttrName)
                  : nullptr;
}

/// Names the arguments, and returns a line for each that checks it.
Texts ModulePrinter::printArguments(FunctionPrinter &f, func::FuncOp function) {
  Texts checks;
  for (BlockArgument argument : function.getArguments()) {
    unsigned number = argument.getArgNumber();
    func::CallOp call = firstCalls.lookup(function.getSymNameAttr());
    StringAttr given = findName(call ? call.getOperand(number) : argument);
    auto type = dyn_cast<RankedTensorType>(argument.getType());
    std::string name = f.out.claim(given  ? given.getValue()
                                   : type ? "array"
                                          : "n");
    f.arrays[argument] = name;
    f.scalars.values[argument] = {name, /*isHost=*/!type};
    if (!type || !function.isPublic())
      continue;
    Texts shape = llvm::map_to_vector(type.getShape(), [](int64_t extent) {
      return ShapedType::isDynamic(extent) ? "None" : std::to_string(extent);
    });
    Type element = type.getElementType();
    checks.push_back(format(
        "{0} = take({1}, {0}, {2}, {3})", name, quote(name), tuple(shape),
        element.isInteger(4)
            ? getStoredDtype(element)
            : getPublicDtype(element,
                             function.getArgAttr(number, unsignedAttrName) !=
                                 nullptr)));
  }
  return checks;
}

LogicalResult ModulePrinter::printFunction(func::FuncOp function) {
  if (!function.getBody().hasOneBlock() ||
      !llvm::all_of(function.getResultTypes(), llvm::IsaPred<RankedTensorType>))
    return emitError(
        function.getLoc(),
        "a function for Pallas needs one block, and tensors as results");
  FunctionPrinter f(state);
  Texts checks = printArguments(f, function),
        parameters =
            llvm::map_to_vector(function.getArguments(), [&](Value argument) {
              return f.arrays[argument];
            });
  if (weights && function.isPublic())
    parameters.insert(parameters.begin(), weightsParameter.str());
  parameters.emplace_back(function.isPublic() ? "*, interpret=False"
                                              : "interpret");
  LogicalResult status = success();
  f.out.line("\n");
  f.out.indent(
      format("def {0}({1})", names[function.getSymNameAttr()],
             list(parameters)),
      [&] {
        if (auto place = function.getLoc()->findInstanceOf<FileLineColLoc>())
          f.out.line(quote(format(
              "From {0}:{1}.", llvm::sys::path::filename(place.getFilename()),
              place.getLine())));
        for (const std::string &check : checks)
          f.out.line(check);
        status = printBody(f, function);
      });
  state.writer.append(f.out);
  return status;
}

FailureOr<std::string> ModulePrinter::run() {
  for (Operation &op : module.getOps()) {
    if (!isa<func::FuncOp, exec::GlobalOp>(op))
      return emitError(op.getLoc())
             << "'" << op.getName()
             << "' has no form in Pallas; stop before buffers are assigned";
    if (auto function = dyn_cast<func::FuncOp>(op))
      names[function.getSymNameAttr()] = state.writer.claim(function.getName());
  }
  module.walk([&](func::CallOp call) {
    firstCalls.try_emplace(call.getCalleeAttr().getAttr(), call);
  });
  if (weights)
    state.writer.claim(weightsParameter);
  FailureOr<GlobalArrays> arrays =
      weights ? packGlobals(module, state.writer, *weights)
              : embedGlobals(module, state.writer);
  if (failed(arrays))
    return failure();
  globals = *arrays;
  Texts entries;
  for (auto function : module.getOps<func::FuncOp>()) {
    if (failed(printFunction(function)))
      return failure();
    if (function.isPublic())
      entries.push_back(quote(function.getName()) + ": " +
                        names[function.getSymNameAttr()]);
  }
  state.writer.line("\n\nFUNCTIONS = {" + list(entries) + "}");
  return "\"\"\"Pallas kernels, written by quant-peft.\"\"\"\n\n" +
         state.writer.buildPrelude() + state.writer.text;
}

FailureOr<std::string> quant_peft::translateToPallas(ModuleOp module,
                                                     PallasWeights *weights) {
  return ModulePrinter(module, weights).run();
}
