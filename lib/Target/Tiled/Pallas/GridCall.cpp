//===- GridCall.cpp - The operands and blocks of a pallas_call ------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "GridPrinter.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

#include <set>

using namespace mlir;
using namespace mlir::quant_peft;
using namespace mlir::quant_peft::pallas;

//===----------------------------------------------------------------------===//
// Windows
//===----------------------------------------------------------------------===//

SmallVector<int64_t> Window::getArrayAxes() const {
  SmallVector<int64_t> own;
  for (int64_t axis : axes)
    if (std::optional<unsigned> found = findArrayAxis(axis))
      own.push_back(*found);
  return own;
}

Texts Window::spell(function_ref<std::string(int64_t)> getEntry,
                    StringRef unit) const {
  Texts entries = llvm::map_to_vector(axes, getEntry);
  if (keepsRowsApart)
    entries.insert(entries.end() - 1, unit.str());
  return entries;
}

bool GridPrinter::isCut(const Window &window, unsigned arrayAxis) {
  auto loop = dyn_cast<AffineDimExpr>(window.map.getResult(arrayAxis));
  int64_t extent = getTensorType(window.array).getDimSize(arrayAxis);
  return loop && window.array != grid && grid.hasOneBlock(loop.getPosition()) &&
         !(window.isPicked && loop.getPosition() == 0) &&
         (ShapedType::isDynamic(extent) ||
          extent > window.getExtent(loop.getPosition()));
}

void GridPrinter::checkBlock(const Window &window) {
  SmallVector<int64_t> block(window.type.getShape()), legal = block;
  for (auto [axis, multiple, isApart] :
       {std::tuple(window.getRowAxis(), tiled::sublanes, window.keepsRowsApart),
        std::tuple(window.axes.back(), tiled::lanes, window.keepsLanesApart)})
    if (std::optional<unsigned> own = window.findArrayAxis(axis);
        own && !isApart && !isCut(window, *own) &&
        block[axis] != getTensorType(window.array).getDimSize(*own))
      legal[axis] = llvm::divideCeilSigned(block[axis], multiple) * multiple;
  auto spell = [&](ArrayRef<int64_t> shape) {
    return tiled::spellShape(llvm::map_to_vector(
        window.axes, [&](int64_t axis) { return shape[axis]; }));
  };
  if (legal != block)
    warn() << "the last two extents of a block must be multiples of 8 and 128, "
              "or equal those of its array, but "
           << getTensorType(window.array) << " has blocks of " << spell(block)
           << "; " << spell(legal) << " would do";
}

LogicalResult GridPrinter::addWindow(Value buffer, Window window,
                                     StringRef name) {
  SetVector<SmallVector<int64_t>, SmallVector<SmallVector<int64_t>>,
            std::set<SmallVector<int64_t>>>
      views;
  for (Operation *user : buffer.getUsers()) {
    auto scatter = dyn_cast<tiled::ScatterOp>(user);
    window.isInScalarMemory |= scatter && buffer != scatter.getLine();
    if (auto compute = dyn_cast<tiled::ComputeOp>(user->getParentOp()))
      views.insert(compute.getAxes());
    else if (isa<tiled::ReduceOp, tiled::ScatterOp>(user))
      views.insert(window.isInScalarMemory ? SmallVector<int64_t>{rank - 1, 0}
                                           : llvm::to_vector(llvm::seq(rank)));
  }
  if (views.size() > 1)
    return emitError(buffer.getLoc(), "a buffer that is used along different "
                                      "axes has no form in Pallas");
  window.axes = llvm::filter_to_vector(llvm::seq(rank), [&](int64_t axis) {
    return views.empty() || (!llvm::is_contained(views.front(), axis) &&
                             (window.map ? window.map.isFunctionOfDim(axis)
                                         : window.getExtent(axis) > 1));
  });
  if (!views.empty())
    window.axes.append(views.front());

  if (isPair(window.type.getElementType()))
    window.refs = {out.claim((name + "_low").str()),
                   out.claim((name + "_high").str())};
  else
    window.refs = {out.claim((name + "_ref").str())};
  if (window.array) {
    auto holdsGroups = [&](int64_t axis) {
      return window.findArrayAxis(axis) &&
             window.getExtent(axis) < grid.getBlock()[axis];
    };
    int64_t lanes = window.axes.back();
    window.keepsRowsApart = holdsGroups(window.getRowAxis());
    window.keepsLanesApart = holdsGroups(lanes) && !grid.hasOneBlock(lanes) &&
                             window.getExtent(lanes) % tiled::lanes;
    checkBlock(window);
  }
  if (!windows.try_emplace(buffer, window).second)
    return emitError(buffer.getLoc(),
                     "a buffer with two copies has no form in Pallas");
  return success();
}

LogicalResult GridPrinter::addWindows() {
  for (auto copy : grid.getOps<tiled::CopyInOp>()) {
    Window window{copy.getBuffer().getType(), copy.getSource(), copy.getMap()};
    window.isPicked = copy.getIds() != nullptr;
    if (window.isPicked && std::exchange(ids, copy.getIds()))
      refuse(copy, "a second copy that picks its blocks");
    if (failed(addWindow(copy.getBuffer(), window,
                         function.arrays[copy.getSource()])))
      return failure();
  }
  tiled::CopyOutOp copy = grid.getCopyOut();
  output = copy.getBuffer();
  if (failed(addWindow(
          output, {copy.getBuffer().getType(), grid, copy.getMap()}, "out")))
    return failure();
  for (auto buffer : grid.getOps<tiled::AllocOp>())
    if (buffer.isAccumulator() &&
        failed(addWindow(buffer, {buffer.getType()}, "accumulator")))
      return failure();
  return success();
}

//===----------------------------------------------------------------------===//
// The call
//===----------------------------------------------------------------------===//

static bool hasPhases(tiled::GridOp grid) {
  return llvm::any_of(grid.getOps<tiled::TilesOp>(),
                      std::mem_fn(&tiled::TilesOp::runsOnce));
}

bool GridPrinter::mayBeEmpty(int64_t axis) {
  return hasPhases(grid) && grid.getStaticExtents()[axis] <= 0 &&
         !grid.getCopyOut().getMap().isFunctionOfDim(axis);
}

/// For each of `numbers`, how many are smaller.
static SmallVector<int64_t> rankNumbers(ArrayRef<int64_t> numbers) {
  return llvm::map_to_vector(numbers, [&](int64_t number) -> int64_t {
    return llvm::count_if(numbers,
                          [&](int64_t other) { return other < number; });
  });
}

std::string GridPrinter::arrange(const Window &window, size_t word) {
  auto subscript = [](const Texts &entries) {
    return llvm::all_of(entries, [](StringRef entry) { return entry == ":"; })
               ? ""
               : "[" + list(entries) + "]";
  };
  std::string text = function.arrays[window.array];
  if (window.refs.size() > 1)
    text += format("[..., {0}]", word);
  if (window.isInScalarMemory)
    text = format("scalars({0})", text);
  if (llvm::any_of(window.axes, [&](int64_t axis) {
        return mayBeEmpty(axis) && window.findArrayAxis(axis);
      }))
    text = format("not_empty({0})", text);
  Texts entries;
  for (auto [arrayAxis, index] : llvm::enumerate(window.map.getResults())) {
    if (auto constant = dyn_cast<AffineConstantExpr>(index))
      entries.push_back(std::to_string(constant.getValue()));
    else if (isCut(window, arrayAxis))
      entries.push_back(format(
          ":{0}", window.getExtent(window.map.getDimPosition(arrayAxis))));
    else
      entries.emplace_back(":");
  }
  text += subscript(entries);
  if (SmallVector<int64_t> order = window.getArrayAxes();
      !llvm::is_sorted(order))
    text += ".transpose" + tuple(rankNumbers(order));
  text += subscript(window.spell(
      [&](int64_t axis) { return window.findArrayAxis(axis) ? ":" : "None"; },
      "None"));
  return window.keepsLanesApart ? format("split_lanes({0}, {1})", text,
                                         window.getExtent(window.axes.back()))
                                : text;
}

std::string GridPrinter::restore(const Window &window, std::string array,
                                 const Texts &shape) {
  Type element = window.type.getElementType();
  SmallVector<int64_t> order = window.getArrayAxes();
  if (window.keepsLanesApart)
    array = format(isPair(element) ? "[join_lanes(word, {1}) for word in {0}]"
                                   : "join_lanes({0}, {1})",
                   array, shape[order.back()]);
  if (isPair(element))
    array = format("jnp.stack({0}, -1)", array);
  auto reshape = [&](size_t rankNow, const Texts &wanted) {
    if (rankNow != wanted.size() || order.size() != rankNow)
      array +=
          format(".reshape({0})", function.getStoredShape(element, wanted));
  };
  size_t rankNow = window.axes.size() + window.keepsRowsApart;
  if (!llvm::is_sorted(order)) {
    reshape(
        std::exchange(rankNow, order.size()),
        llvm::map_to_vector(order, [&](int64_t axis) { return shape[axis]; }));
    SmallVector<int64_t> back = invertPermutationVector(rankNumbers(order));
    if (isPair(element))
      back.push_back(std::ssize(back));
    array += ".transpose" + tuple(back);
  }
  reshape(rankNow, shape);
  return array;
}

std::string GridPrinter::describeBlock(const Window &window) {
  auto name = [](int64_t axis) { return "i" + std::to_string(axis); };
  Texts shape = window.spell(
      [&](int64_t axis) { return std::to_string(window.getExtent(axis)); },
      "1");
  Texts index = window.spell(
      [&](int64_t axis) -> std::string {
        if (window.isPicked && axis == 0)
          return "ids[i0]";
        return window.findArrayAxis(axis) ? name(axis) : "i32(0)";
      },
      "i32(0)");
  if (window.keepsLanesApart) {
    shape.insert(shape.begin(), "None");
    index.insert(index.begin(), std::exchange(index.back(), "i32(0)"));
  }
  Texts parameters = llvm::map_to_vector(grid.getOrder(), name);
  if (ids)
    parameters.emplace_back("ids");
  return format("pl.BlockSpec({0}, lambda {1}: {2}{3})", tuple(shape),
                list(parameters), tuple(index),
                window.isInScalarMemory ? ", memory_space=pltpu.SMEM" : "");
}

std::string GridPrinter::printCall(StringRef kernel, const Texts &resultShape) {
  Texts operands, inputSpecs, accumulators, steps, semantics;
  if (ids)
    operands.push_back(function.arrays[ids]);
  for (auto &[array, ref] : scalarRefs) {
    operands.push_back(format("scalars({0})", function.arrays[array]));
    inputSpecs.emplace_back("pl.BlockSpec(memory_space=pltpu.SMEM)");
  }
  for (auto &[buffer, window] : windows) {
    for (size_t word : llvm::seq(window.refs.size())) {
      if (!window.array) {
        accumulators.push_back(
            format("pltpu.VMEM({0}, {1})",
                   tuple(llvm::map_to_vector(
                       window.axes,
                       [&](int64_t axis) { return window.getExtent(axis); })),
                   getStoredDtype(window.type.getElementType())));
      } else if (buffer != output) {
        operands.push_back(arrange(window, word));
        inputSpecs.push_back(describeBlock(window));
      }
    }
  }
  for (int64_t axis : grid.getOrder()) {
    steps.push_back(grid.hasOneBlock(axis)
                        ? "1"
                        : format(mayBeEmpty(axis) ? "max(1, pl.cdiv({0}, {1}))"
                                                  : "pl.cdiv({0}, {1})",
                                 extents[axis], grid.getBlock()[axis]));
    semantics.push_back(
        quote(grid.isSequential(axis) ? "arbitrary" : "parallel"));
  }

  const Window &result = windows.find(output)->second;
  Type element = result.type.getElementType();
  Texts shape = result.spell(
      [&](int64_t axis) -> std::string {
        std::optional<unsigned> own = result.findArrayAxis(axis);
        return own ? resultShape[*own] : "1";
      },
      "1");
  if (result.keepsLanesApart) {
    int64_t length = result.getExtent(result.axes.back());
    shape.insert(shape.begin(),
                 format("pl.cdiv({0}, {1})",
                        std::exchange(shape.back(), std::to_string(length)),
                        length));
  }
  const char *each = isPair(element) ? "[{0}] * 2" : "{0}";
  std::string inputs = out.bind("[]", "in_specs");
  for (const std::string &spec : inputSpecs)
    out.line(format("{0} += [{1}]", inputs, spec));
  Texts layout = {"grid=" + tuple(steps), "in_specs=" + inputs,
                  "out_specs=" + format(each, describeBlock(result))};
  if (!accumulators.empty())
    layout.push_back("scratch_shapes=[" + list(accumulators) + "]");
  if (ids) {
    for (std::string &line : layout)
      line.insert(0, "    ");
    layout.insert(
        layout.begin(),
        "grid_spec=pltpu.PrefetchScalarGridSpec(num_scalar_prefetch=1");
    layout.emplace_back(")");
  }

  std::string given = out.bind("[" + list(operands) + "]", "operands"),
              called = out.claim("result");
  out.line(called + " = pl.pallas_call(");
  Texts arguments = {
      kernel.str(),
      "out_shape=" +
          format(each, format("result_of({0}, {1}, {2})", given, tuple(shape),
                              getStoredDtype(element)))};
  arguments.append(layout);
  arguments.append(
      {format("compiler_params=pltpu.CompilerParams(dimension_semantics={0})",
              tuple(semantics)),
       "interpret=interpret"});
  for (const std::string &argument : arguments)
    out.line("    " + argument + ",");
  out.line(")(*" + given + ")");
  return restore(result, called, resultShape);
}

FailureOr<std::string> GridPrinter::run(ArrayRef<Operation *> pending) {
  Texts resultShape;
  for (auto [all, texts] :
       {std::pair(grid.getMixedExtents(), &extents),
        std::pair(getMixedValues(grid.getType().getShape(), grid.getSizes(),
                                 grid.getContext()),
                  &resultShape)})
    for (OpFoldResult extent : all)
      if (texts->emplace_back(scalars.getHost(extent).value_or("")).empty())
        return emitError(grid.getLoc(),
                         "a shape that depends on data has no form in Pallas");

  Type element = grid.getType().getElementType();
  std::string zeros = format("jnp.zeros({0}, {1})",
                             function.getStoredShape(element, resultShape),
                             getStoredDtype(element));
  ArrayRef<int64_t> decisive =
      hasPhases(grid) ? grid.getType().getShape() : grid.getStaticExtents();
  if (llvm::is_contained(decisive, 0))
    return zeros;
  if (ShapedType::isDynamicShape(decisive) ||
      llvm::product_of(decisive) > INT32_MAX)
    out.indent(format("if is_empty({0})",
                      list(hasPhases(grid) ? resultShape : extents)),
               [&] { out.line("return " + zeros); });

  auto noteScalars = [&](tensor::ExtractOp read) {
    if (std::string &ref = scalarRefs[read.getTensor()]; ref.empty())
      ref = out.claim(function.arrays[read.getTensor()] + "_smem");
  };
  for (Operation *op : pending)
    op->walk(noteScalars);
  grid.walk(noteScalars);
  if (failed(addWindows()))
    return failure();

  Texts refs = llvm::to_vector(llvm::make_second_range(scalarRefs));
  if (ids)
    refs.insert(refs.begin(), out.claim("ids_smem"));
  for (auto &[buffer, window] : windows)
    refs.append(window.refs);
  std::string kernel = out.claim("kernel");
  if (!StringRef(out.text).ends_with(":\n"))
    out.line("");
  out.indent(format("def {0}({1})", kernel, list(refs)),
             [&] { printKernelBody(pending); });
  out.line("");

  if (scalars.isWide) {
    warn()
        << "it computes in 64 bits, and Pallas supports only types of up to 32";
    out.line("require_x64()");
  } else if (llvm::any_of(windows, [](const auto &entry) {
               return entry.second.type.getElementType().isF16();
             })) {
    emitWarning(grid.getLoc(), "this kernel may not compile for a TPU: Pallas "
                               "supports f32 and bf16 there, but not f16");
  }
  std::string result = printCall(kernel, resultShape);
  if (hasFailed)
    return failure();
  return result;
}

FailureOr<std::string> pallas::printGrid(FunctionPrinter &function,
                                         tiled::GridOp grid,
                                         ArrayRef<Operation *> pending,
                                         ArrayAttr messages) {
  return GridPrinter(function, grid, messages).run(pending);
}
