//===- MemoryReport.cpp - What tiled kernels keep where -------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Pipelines/MemoryReport.h"

#include "quant-peft/Dialect/Tiled/Tiled.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace mlir::quant_peft;

static StringRef getRole(tiled::AllocOp buffer) {
  if (llvm::any_of(buffer->getUsers(), llvm::IsaPred<tiled::CopyOutOp>))
    return "output";
  if (llvm::any_of(buffer->getUsers(), llvm::IsaPred<tiled::CopyInOp>))
    return "input";
  return buffer.isAccumulator() ? "accumulator" : "scratch";
}

MemoryReport::MemoryReport(ModuleOp module) {
  module.walk([&](tiled::GridOp grid) {
    auto place = grid.getLoc()->findInstanceOf<FileLineColLoc>();
    auto tiles = llvm::to_vector(grid.getOps<tiled::TilesOp>());
    if (tiles.size() > 1 && tiles.front().getFirst())
      tiles.erase(tiles.begin());
    Kernel kernel{
        grid->getParentOfType<func::FuncOp>().getName().str(),
        place ? place.getLine() : 0,
        llvm::to_vector(grid.getStaticExtents()),
        llvm::to_vector(grid.getBlock()),
        llvm::to_vector(tiles.empty() ? grid.getBlock()
                                      : tiles.front().getShape()),
        grid.getUsedBytes(),
        static_cast<int64_t>(grid.getMemory()),
        llvm::to_vector(grid.getScratch().value_or(ArrayRef<int64_t>()))};
    kernel.scratch.resize(3);
    if (grid.getExtents().empty()) {
      kernel.movedBytes =
          grid.countMovedBytes(grid.getBlock(), grid.getOrder());
      kernel.operations = grid.countOperations();
    }
    for (auto buffer : grid.getOps<tiled::AllocOp>())
      kernel.buffers.push_back(
          {getRole(buffer), llvm::to_vector(buffer.getType().getShape()),
           llvm::formatv("{0}", buffer.getType().getElementType()),
           static_cast<int64_t>(buffer.getSlots()),
           static_cast<int64_t>(buffer.getOffset()), buffer.getBytes()});
    llvm::sort(kernel.buffers, [](const Buffer &lhs, const Buffer &rhs) {
      return lhs.offset < rhs.offset;
    });
    kernels.push_back(std::move(kernel));
  });
}

static std::string spell(ArrayRef<int64_t> shape) {
  return llvm::join(llvm::map_to_vector(shape,
                                        [](int64_t extent) {
                                          return ShapedType::isDynamic(extent)
                                                     ? "?"
                                                     : std::to_string(extent);
                                        }),
                    "x");
}

void MemoryReport::printTable(raw_ostream &stream) const {
  for (const Kernel &kernel : kernels) {
    llvm::printEscapedString(kernel.name, stream);
    if (kernel.line)
      stream << " (line " << kernel.line << ")";
    stream << ": " << spell(kernel.extents) << " in blocks of "
           << spell(kernel.block) << " and tiles of " << spell(kernel.tile)
           << "; " << kernel.usedBytes << " of " << kernel.localMemory
           << " bytes\n";
    for (const Buffer &buffer : kernel.buffers)
      stream << llvm::formatv("  {0,-12}{1} of {2,-18}{3,9} bytes at {4}\n",
                              buffer.role, buffer.slots,
                              spell(buffer.shape) + "x" + buffer.type,
                              buffer.bytes, buffer.offset);
    if (std::optional<double> intensity = kernel.getIntensity())
      stream << llvm::formatv(
          "  moves {0} bytes, with {1:f2} operations for each\n",
          std::llround(*kernel.movedBytes), *intensity);
    if (kernel.scratch.back())
      stream << "  useful scratch: " << kernel.scratch.front() << " to "
             << kernel.scratch.back() << " bytes\n";
  }
}

llvm::json::Array MemoryReport::toJson() const {
  using namespace llvm::json;
  Array all;
  for (const Kernel &kernel : kernels) {
    Array extents, buffers;
    for (int64_t extent : kernel.extents)
      extents.push_back(
          ShapedType::isDynamic(extent) ? llvm::json::Value(nullptr) : extent);
    for (const Buffer &buffer : kernel.buffers)
      buffers.push_back(Object{{"role", buffer.role},
                               {"shape", Array(buffer.shape)},
                               {"type", buffer.type},
                               {"slots", buffer.slots},
                               {"offset", buffer.offset},
                               {"bytes", buffer.bytes}});
    all.push_back(Object{
        {"kernel", isUTF8(kernel.name) ? kernel.name : fixUTF8(kernel.name)},
        {"line", kernel.line},
        {"extents", std::move(extents)},
        {"block", Array(kernel.block)},
        {"tile", Array(kernel.tile)},
        {"buffers", std::move(buffers)},
        {"used_bytes", kernel.usedBytes},
        {"local_memory", kernel.localMemory},
        {"bytes_moved", kernel.movedBytes},
        {"operations", kernel.operations},
        {"arithmetic_intensity", kernel.getIntensity()},
        {"min_scratch", kernel.scratch[0]},
        {"scratch", kernel.scratch[1]},
        {"max_scratch", kernel.scratch[2]}});
  }
  return all;
}
