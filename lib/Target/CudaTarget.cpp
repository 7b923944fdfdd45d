//===- CudaTarget.cpp - A GPU, and how to tile for it ---------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Target/CudaTarget.h"

#include "mlir/IR/BuiltinAttributes.h"
#include "mlir/IR/Diagnostics.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/MemoryBuffer.h"

#include <cmath>

using namespace mlir;
using namespace mlir::quant_peft;

static constexpr const char *builtInTiles =
#include "CudaTiles.inc"
    ;

/// What is wrong with a tile, or null.
static const char *findProblem(const MatmulTile &tile, bool isHopper) {
  if (!llvm::is_contained({8, 16, 32, 64, 128}, tile.rows))
    return "a tile needs 8, 16, 32, 64 or 128 rows";
  if (!llvm::is_contained({1, 2, 4, 8}, tile.warps) || tile.panels > 2)
    return "a tile needs 1, 2, 4 or 8 warps, of 1 or 2 panels";
  if (tile.stages < MatmulTile::minStages || tile.stages > 16)
    return "a tile needs 2 to 16 stages";
  if (tile.usesWarpGroups && (!isHopper || tile.warps < 4))
    return "wgmma needs sm_90a, and 4 or 8 warps";
  return nullptr;
}

LogicalResult CudaTarget::readTiles(StringRef text, StringAttr name) {
  text.consume_front("\xef\xbb\xbf");
  unsigned lineNumber = 0;
  for (StringRef line : llvm::split(text, '\n')) {
    Location place = FileLineColLoc::get(name, ++lineNumber, 1);
    SmallVector<StringRef> fields;
    llvm::SplitString(line.split('#').first, fields);
    if (fields.empty())
      continue;

    Entry entry = {};
    MatmulTile &tile = entry.tile;
    std::array numbers = {&entry.rows,  &entry.depth, &entry.columns,
                          &tile.rows,   &tile.warps,  &tile.panels,
                          &tile.stages, &tile.blocks};
    if (fields.size() != 2 + numbers.size() ||
        !llvm::is_contained({"sm_80", "sm_90a"}, fields[0]) ||
        !llvm::is_contained({"mma", "wgmma"}, fields[1]))
      return emitError(place,
                       "expected sm_80 or sm_90a, mma or wgmma, and 8 numbers");
    for (auto [number, field] : llvm::zip(numbers, llvm::drop_begin(fields, 2)))
      if (field.getAsInteger(10, *number) || *number < 1 || *number > INT32_MAX)
        return emitError(place)
               << "'" << field << "' is no positive 32-bit number";
    tile.usesWarpGroups = fields[1] == "wgmma";
    if (const char *problem = findProblem(tile, fields[0] == "sm_90a"))
      return emitError(place, problem);
    if (fields[0] == getChip())
      entries.push_back(entry);
  }
  if (entries.empty())
    return emitError(UnknownLoc::get(name.getContext()))
           << "'" << name.getValue() << "' has no tile for " << getChip();
  return success();
}

FailureOr<CudaTarget> CudaTarget::get(StringRef chip, StringRef tilesPath,
                                      Location location) {
  if (chip != "sm_80" && chip != "sm_90a")
    return emitError(location)
           << "unknown GPU '" << chip
           << "'; use sm_90a for Hopper, or sm_80 for any chip from Ampere on";
  auto file =
      tilesPath.empty()
          ? llvm::MemoryBuffer::getMemBuffer(builtInTiles, "CudaTiles.txt")
          : llvm::MemoryBuffer::getFile(tilesPath);
  if (!file)
    return emitError(location) << "cannot open '" << tilesPath
                               << "': " << file.getError().message();
  CudaTarget target;
  target.hopper = chip == "sm_90a";
  if (failed(target.readTiles((*file)->getBuffer(),
                              StringAttr::get(location.getContext(),
                                              (*file)->getBufferIdentifier()))))
    return failure();
  return target;
}

MatmulTile CudaTarget::chooseTile(int64_t rows, int64_t depth,
                                  int64_t columns) const {
  auto rank = [&](const Entry &entry) {
    auto distance = [](int64_t lhs, int64_t rhs) {
      return std::abs(
          std::log2(static_cast<double>(lhs) / static_cast<double>(rhs)));
    };
    return std::tuple(entry.rows < rows, std::abs(entry.rows - rows),
                      distance(entry.depth, depth) +
                          distance(entry.columns, columns));
  };
  return std::ranges::min(entries, {}, rank).tile;
}
