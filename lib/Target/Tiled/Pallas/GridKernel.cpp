//===- GridKernel.cpp - The body of a Pallas kernel -----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "GridPrinter.h"

#include "quant-peft/Dialect/Exec/Exec.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace mlir::quant_peft;
using namespace mlir::quant_peft::pallas;

//===----------------------------------------------------------------------===//
// Steps and tiles
//===----------------------------------------------------------------------===//

void GridPrinter::printWhen(const Texts &conditions,
                            function_ref<void()> body) {
  if (conditions.empty())
    return body();
  out.line(format(conditions.size() > 1 ? "@pl.when(({0}))" : "@pl.when({0})",
                  llvm::join(conditions, ") & (")));
  out.indent("def _()", body);
}

void GridPrinter::printKernelBody(ArrayRef<Operation *> pending) {
  Texts isFirstVisit;
  blockIndex.resize(rank);
  for (auto [place, axis] : llvm::enumerate(grid.getOrder())) {
    if (!grid.hasOneBlock(axis))
      blockIndex[axis] = out.bind(format("pl.program_id({0})", place),
                                  format("block{0}", axis));
    if (grid.isSequential(axis))
      isFirstVisit.push_back(blockIndex[axis] + " == 0");
  }
  for (auto &[buffer, window] : windows)
    if (buffer.getDefiningOp<tiled::AllocOp>().getZeroed())
      printWhen(isFirstVisit, [&] {
        for (const std::string &ref : window.refs)
          out.line(format("{0}[...] = jnp.zeros({0}.shape, {0}.dtype)", ref));
      });
  for (Operation *op : pending)
    printOp(op);
  for (Operation &op : grid.getOps())
    printOp(&op);
}

void GridPrinter::printPhase(tiled::TilesOp op) {
  temporaries.clear();
  Texts isDue, needed;
  for (auto [place, axis] : llvm::enumerate(grid.getOrder())) {
    if (op.runsOnce() && grid.isSequential(axis))
      isDue.push_back(
          format(op.getFirst() ? "{0} == 0" : "{0} == pl.num_programs({1}) - 1",
                 blockIndex[axis], place));
    if (!op.runsOnce() && mayBeEmpty(axis))
      needed.push_back(extents[axis]);
  }
  auto print = [&] { printWhen(isDue, [&] { printTiles(op, /*axis=*/0); }); };
  needed.empty() ? print()
                 : out.indent("if " + llvm::join(needed, " and "), print);
}

void GridPrinter::printTiles(tiled::TilesOp op, int64_t axis) {
  tile = op.getShape();
  tileIndex.resize(rank);
  corner.resize(rank);
  if (axis == rank) {
    view = llvm::to_vector(llvm::seq(rank));
    for (auto [coordinate, text] :
         llvm::zip(op.getBody()->getArguments(), corner))
      scalars.values[coordinate] = {text, /*isHost=*/text == "0"};
    for (Operation &inner : op.getOps())
      printOp(&inner);
    return;
  }
  int64_t block = grid.getBlock()[axis];
  std::string first = blockIndex[axis].empty()
                          ? ""
                          : format("{0} * {1}", blockIndex[axis], block);
  if (block == tile[axis] || op.skips(axis)) {
    tileIndex[axis] = "0";
    corner[axis] = first.empty() ? "0" : "(" + first + ")";
    return printTiles(op, axis + 1);
  }
  std::string count = format("i32({0})", block / tile[axis]),
              number = out.claim(format("tile{0}", axis));
  if (int64_t extent = grid.getStaticExtents()[axis]; grid.hasOneBlock(axis))
    count = format("i32({0})", llvm::divideCeilSigned(extent, tile[axis]));
  else if (isRagged(axis, block))
    count = format("jnp.minimum({0}, lax.div(i32({1} + {2}){3}, i32({4})))",
                   count, extents[axis], tile[axis] - 1,
                   first.empty() ? "" : " - " + first, tile[axis]);
  out.line(format("@pl.loop(i32(0), {0})", count));
  out.indent(format("def _({0})", number), [&] {
    tileIndex[axis] = number;
    corner[axis] = format("({0}{1} * {2})", first.empty() ? "" : first + " + ",
                          number, tile[axis]);
    printTiles(op, axis + 1);
  });
}

SmallVector<int64_t> GridPrinter::inView(ArrayRef<int64_t> numbers) const {
  return llvm::map_to_vector(view, [&](int64_t axis) { return numbers[axis]; });
}

void GridPrinter::printCompute(tiled::ComputeOp op) {
  llvm::SaveAndRestore outer(view, op.getAxes());
  for (auto [axis, coordinate] :
       llvm::enumerate(op.getBody()->getArguments())) {
    if (coordinate.use_empty())
      continue;
    std::string index = format("i32({0})", corner[axis]);
    if (auto *place = llvm::find(view, axis); place != view.end())
      index = format(corner[axis] == "0" ? "coordinates({1}, {2})"
                                         : "{0} + coordinates({1}, {2})",
                     corner[axis], getTileShape(), place - view.begin());
    std::string name = out.bind(index, format("index{0}", axis));
    scalars.values[coordinate] = {name};
  }
  for (Operation &inner : op.getOps())
    printOp(&inner);
}

std::string GridPrinter::getInside(ArrayRef<int64_t> axes) {
  Texts conditions;
  for (auto [place, axis] : llvm::enumerate(view))
    if (llvm::is_contained(axes, axis) && isRagged(axis, tile[axis]))
      conditions.push_back(format("({0} + coordinates({1}, {2}) < {3})",
                                  corner[axis], getTileShape(), place,
                                  extents[axis]));
  return llvm::join(conditions, " & ");
}

std::string GridPrinter::mask(const std::string &values, ArrayRef<int64_t> axes,
                              StringRef neutral) {
  std::string inside = getInside(axes);
  return inside.empty() ? values
                        : out.bind(format("jnp.where({0}, {1}, {2})", inside,
                                          values, neutral));
}

//===----------------------------------------------------------------------===//
// Buffers
//===----------------------------------------------------------------------===//

std::string GridPrinter::locateTile(Operation *op, const Window &window,
                                    Every every) {
  Texts slices = window.spell(
      [&](int64_t axis) -> std::string {
        int64_t extent = window.getExtent(axis),
                group = tiled::getDivisor(every, axis),
                length = llvm::divideCeilSigned(tile[axis], group);
        if (extent > 1 &&
            extent != llvm::divideCeilSigned(grid.getBlock()[axis], group))
          refuse(op, "a copied buffer of another size than a block");
        if (llvm::is_contained(view, axis))
          return extent == 1 || extent == length
                     ? ":"
                     : format("part({0}, {1})", tileIndex[axis], length);
        if (extent == 1 || tileIndex[axis] == "0")
          return "0";
        return format(tile[axis] == group ? "{0}"
                                          : "lax.div({0} * {1}, i32({2}))",
                      tileIndex[axis], tile[axis], group);
      },
      "0");
  return llvm::all_of(slices, [](StringRef slice) { return slice == ":"; })
             ? "[...]"
             : "[" + list(slices) + "]";
}

/// A scale is repeated for its group by a reshape, which has to keep whole
/// registers together.
void GridPrinter::checkGroups(tiled::LoadOp op) {
  if (!op.getEvery() || !op.getParentOp().getAlong())
    return;
  for (auto [axis, unit, name] :
       {std::tuple(view.front(), tiled::sublanes, "down the columns"),
        std::tuple(view.back(), tiled::lanes, "along the rows")})
    if (int64_t group = (*op.getEvery())[axis];
        group > 1 && group < tile[axis] && group % unit &&
        !std::exchange(hasWarnedOfGroups, true))
      emitWarning(grid.getLoc(), "this kernel may not compile for a TPU: ")
          << "groups that run " << name << " of a matrix must be multiples of "
          << unit << ", but these have " << group << " elements; groups of "
          << llvm::divideCeilSigned(group, unit) * unit << " would do";
}

void GridPrinter::printLoad(tiled::LoadOp op) {
  auto [value, axes] = temporaries.lookup(op.getBuffer());
  if (auto *found = windows.find(op.getBuffer()); found != windows.end()) {
    checkGroups(op);
    auto load = [&](const std::string &ref) {
      std::string text = widen(
          ref + locateTile(op, found->second, op.getEvery()), op.getType());
      if (Every every = op.getEvery();
          every && *llvm::max_element(inView(*every)) > 1)
        text = format("spread({0}, {1}, {2})", text, tuple(inView(*every)),
                      getTileShape());
      return out.bind(text);
    };
    Texts loaded = llvm::map_to_vector(found->second.refs, load);
    value = loaded.size() == 1 ? Scalar{loaded[0]}
                               : Scalar{"", false, loaded[0], loaded[1]};
  } else if (op.getEvery() || axes != view) {
    refuse(op, "this read of a scratch buffer");
  }
  scalars.values[op] = value;
}

Scalar GridPrinter::getScalar(Value value) {
  if (!scalars.ranges.fits(value))
    refuse(value.getParentRegion()->getParentOp(),
           "an index of more than 32 bits");
  if (!isPair(value.getType()))
    return {scalars.get(value)};
  auto [low, high] = scalars.getWords(value);
  return {"", false, low, high};
}

static Texts getParts(const Scalar &value) {
  return value.text.empty() ? Texts{value.low, value.high} : Texts{value.text};
}

void GridPrinter::printStore(Operation *op, Value buffer, const Scalar &value) {
  auto *found = windows.find(buffer);
  if (found == windows.end()) {
    if (cast<tiled::BufferType>(buffer.getType()).getShape() !=
        ArrayRef(tiled::keepAxes(tile, view)))
      refuse(op, "a scratch buffer of several tiles");
    temporaries[buffer] = {value, view};
    return;
  }
  const Window &window = found->second;
  if (window.array && buffer != output)
    refuse(op, "a write to an input's buffer");
  for (auto [ref, text] : llvm::zip(window.refs, getParts(value)))
    out.line(format(
        "{0}{1} = {2}", ref, locateTile(op, window, {}),
        toStored(format("jnp.broadcast_to({0}, {1})", text, getTileShape()),
                 window.type.getElementType())));
}

std::string GridPrinter::readTemporary(Operation *op, Value buffer) {
  if (!temporaries.contains(buffer))
    refuse(op, "an operand that no compute of its tile has stored");
  Scalar value;
  std::tie(value, view) = temporaries.lookup(buffer);
  return format("jnp.broadcast_to({0}, {1})", value.text, getTileShape());
}

//===----------------------------------------------------------------------===//
// Combining elements
//===----------------------------------------------------------------------===//

void GridPrinter::printKeepExtreme(tiled::KeepExtremeOp op) {
  if (op.getBuffer() != output || op.getParentOp().getAlong())
    return refuse(op, "an extreme outside the result's buffer");
  const Window &window = windows.find(output)->second;
  SmallVector<int64_t> groups(rank, 1);
  for (int64_t axis : op.findReducedAxes())
    groups[axis] =
        window.getExtent(axis) == 1
            ? tile[axis]
            : std::min(tile[axis], tiled::getDivisor(op.getEvery(), axis));
  std::string values = mask(scalars.get(op.getValue()), view, "f32(0)");
  out.line(format(
      "{0} = keep_extreme({0}, jnp.broadcast_to({1}, {2}), {3}, {4})",
      window.refs[0] + locateTile(op, window, op.getEvery()), values,
      getTileShape(), tuple(groups), op.getIsSigned() ? "True" : "False"));
}

void GridPrinter::printDot(tiled::DotOp op) {
  llvm::SaveAndRestore outer(view);
  ArrayRef<int64_t> axes = op.getAxes();
  Type element = op.getLhs().getType().getElementType();
  // What lies beyond the contraction's end may be NaN, on either side.
  auto read = [&](Value buffer) {
    std::string values = readTemporary(op, buffer);
    return toStored(mask(values, axes[1], "0"), element);
  };
  std::string lhs = read(op.getLhs());
  if (ArrayRef(view) != axes.drop_back())
    return refuse(op, "a left factor that is not along its rows and its depth");
  std::string rhs = read(op.getRhs());
  if (view.size() != 2)
    return refuse(op, "a right factor that is not along two axes");
  std::string product =
      out.bind(format(view.back() == axes[1] ? "dot({0}, {1}, transposed=True)"
                                             : "dot({0}, {1})",
                      lhs, rhs),
               "product");
  view = {axes.front(), axes.back()};
  printStore(op, op.getProduct(), {product});
}

void GridPrinter::printReduce(tiled::ReduceOp op) {
  llvm::SaveAndRestore outer(view);
  std::string values = readTemporary(op, op.getValues());
  auto *found = windows.find(op.getAccumulator());
  if (found == windows.end() || std::ssize(view) != rank)
    return refuse(op, "a reduction that does not outlive its tile");
  auto axes = llvm::filter_to_vector(
      view, [&](int64_t axis) { return op.reduces(axis); });
  Type element = found->second.type.getElementType();
  std::string inside = getInside(axes),
              kept = found->second.refs[0] + locateTile(op, found->second, {});
  std::string combined =
      format("accumulate({0}, {1}, {2}, {3}{4})",
             quote(stringifyEnum(op.getKind())), widen(kept, element), values,
             tuple(axes), inside.empty() ? "" : ", " + inside);
  out.line(format("{0} = {1}", kept, toStored(combined, element)));
}

void GridPrinter::printScatter(tiled::ScatterOp op) {
  if (op.getLine() != output || !windows.contains(op.getTargets()) ||
      !windows.contains(op.getUpdates()))
    return refuse(op, "a scatter that is not from inputs to the result");
  ArrayRef<int64_t> block = grid.getBlock();
  auto subtractCorner = [&](const std::string &index, int64_t axis) {
    return blockIndex[axis].empty() ? index
                                    : format("{0} - {1} * {2}", index,
                                             blockIndex[axis], block[axis]);
  };
  auto toScalar = [](const Texts &parts) {
    return parts.size() == 1 ? Scalar{parts[0]}
                             : Scalar{"", false, parts[0], parts[1]};
  };
  Type element = op.getLine().getType().getElementType();
  ArrayRef<std::string> lines = windows[output].refs;
  std::string number = out.claim("number");
  out.line(format("@pl.loop(i32(0), jnp.minimum(i32({0}), {1}))", block.front(),
                  subtractCorner(format("i32({0})", extents.front()), 0)));
  out.indent(format("def _({0})", number), [&] {
    std::string place = out.bind(
        subtractCorner(
            format("{0}[0, {1}]", windows[op.getTargets()].refs[0], number),
            rank - 1),
        "place");
    printWhen({place + " >= 0", format("{0} < {1}", place, block.back())}, [&] {
      std::string lanes = out.claim("lanes"), isTarget = out.claim("is_target");
      out.line(format("{0}, {1} = find_lanes({2}, {3})", lanes, isTarget, place,
                      lines[0]));
      Texts old = llvm::map_to_vector(lines, [&](const std::string &ref) {
        return out.bind(widen(format("{0}[..., {1}]", ref, lanes), element),
                        "old");
      });
      Texts update = llvm::map_to_vector(
          windows[op.getUpdates()].refs, [&](const std::string &ref) {
            return out.bind(format(element.isInteger(1) ? "{0}[0, {1}] != 0"
                                                        : "{0}[0, {1}]",
                                   ref, number),
                            "update");
          });
      Block *body = op.getBody();
      scalars.values[body->getArgument(0)] = toScalar(old);
      scalars.values[body->getArgument(1)] = toScalar(update);
      for (Operation &inner : body->without_terminator())
        printOp(&inner);
      for (auto [ref, before, after] : llvm::zip(
               lines, old, getParts(getScalar(body->back().getOperand(0)))))
        out.line(format("{0}[..., {1}] = {2}", ref, lanes,
                        toStored(format("jnp.where({0}, {1}, {2})", isTarget,
                                        after, before),
                                 element)));
    });
  });
}

//===----------------------------------------------------------------------===//
// Checks and random bits
//===----------------------------------------------------------------------===//

void GridPrinter::printCheck(cf::AssertOp op) {
  SmallVector<Operation *> checks = exec::findChecks(grid);
  size_t number = llvm::find(checks, op) - checks.begin();
  StringRef given = messages && number < messages.size()
                        ? cast<StringAttr>(messages[number]).getValue()
                        : op.getMsg();
  // JAX formats the message.
  std::string message, fails = "~" + scalars.get(op.getArg());
  for (char character : given)
    message.append(character == '{' || character == '}' ? 2 : 1, character);
  if (std::string inside = getInside(view); !inside.empty())
    fails += " & " + inside;
  out.line(format("pl.debug_check(~jnp.any({0}), {1})", fails, quote(message)));
}

static bool usesHardware(tiled::PrngSeedOp seed) {
  return KeyType::get(seed.getContext(), seed.getGenerator()).isPallas();
}

void GridPrinter::printSeed(tiled::PrngSeedOp op) {
  auto next = dyn_cast_if_present<tiled::PrngRandomBitsOp>(op->getNextNode());
  if (usesHardware(op) && !(next && next.getPosition()))
    out.line(format("pltpu.prng_seed({0})",
                    list(llvm::map_to_vector(op.getWords(), [&](Value word) {
                      return scalars.get(word);
                    }))));
}

void GridPrinter::printDraw(tiled::PrngRandomBitsOp op) {
  auto getAll = [&](ValueRange values) {
    return llvm::map_to_vector(values,
                               [&](Value value) { return scalars.get(value); });
  };
  tiled::PrngSeedOp seed = op.findSeed();
  std::string key = list(getAll(seed.getWords()));
  if (usesHardware(seed)) {
    if (op.getPosition())
      out.line(format("seed_at({0}, {1})", scalars.get(op.getPosition()), key));
    return printStore(
        op, op.getBuffer(),
        {out.bind(
            format("pltpu.prng_random_bits({0}).astype(i32)", tuple(tile)),
            "bits")});
  }
  std::string numbers = out.bind(
      op.getPosition()
          ? format("number_tile({0}, {1}, {2})", scalars.get(op.getPosition()),
                   tuple(getAll(op.getStrides())), tuple(tile))
          : format("number_tile(i32({0}), {1}, {2})", op.countEarlierWords(),
                   tuple(computeStrides(tile)), tuple(tile)),
      "numbers");
  bool isPhilox = seed.getGenerator() == Generator::Philox;
  Texts words;
  while (words.size() < (isPhilox ? 4 : 2))
    words.push_back(out.claim("v"));
  out.line(list(words) +
           format(isPhilox ? " = philox({0}, i32(0), {1}, i32(0), i32(0))"
                           : " = threefry({0}, i32(0), {1})",
                  key, numbers));
  printStore(op, op.getBuffer(),
             isPair(op.getBuffer().getType().getElementType())
                 ? Scalar{"", false, words[1], words[0]}
                 : Scalar{out.bind(llvm::join(words, " ^ "), "bits")});
}

void GridPrinter::printOp(Operation *op) {
  TypeSwitch<Operation *>(op)
      .Case<tiled::AllocOp, tiled::CopyInOp, tiled::CopyOutOp, tiled::WaitOp>(
          [](Operation *) {})
      .Case([&](tiled::TilesOp tiles) { printPhase(tiles); })
      .Case([&](tiled::ComputeOp compute) { printCompute(compute); })
      .Case([&](tiled::LoadOp load) { printLoad(load); })
      .Case([&](tiled::StoreOp store) {
        printStore(op, store.getBuffer(), getScalar(store.getValue()));
      })
      .Case([&](tiled::KeepExtremeOp keep) { printKeepExtreme(keep); })
      .Case([&](tiled::DotOp dot) { printDot(dot); })
      .Case([&](tiled::ReduceOp reduce) { printReduce(reduce); })
      .Case([&](tiled::ScatterOp scatter) { printScatter(scatter); })
      .Case([&](cf::AssertOp check) { printCheck(check); })
      .Case([&](tiled::PrngSeedOp seed) { printSeed(seed); })
      .Case([&](tiled::PrngRandomBitsOp draw) { printDraw(draw); })
      .Case([&](tensor::ExtractOp read) {
        function.printExtract(read, scalarRefs[read.getTensor()]);
      })
      .Default([&](Operation *) {
        hasFailed = hasFailed || failed(scalars.print(op));
      });
}
