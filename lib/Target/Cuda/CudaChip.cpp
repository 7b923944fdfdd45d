//===- CudaChip.cpp - A GPU, and how to tile for it -----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Target/Cuda/CudaChip.h"

#include "quant-peft/Runtime/Format.h"
#include "quant-peft/Support/Text.h"
#include "quant-peft/Target/TargetInfo.h"

#include "mlir/IR/BuiltinAttributes.h"
#include "mlir/IR/Diagnostics.h"
#include "llvm/ADT/StringExtras.h"

#include <cmath>

using namespace mlir;
using namespace mlir::quant_peft;

static constexpr CudaChipRow chips[] = {
    // An A100. Later chips run this code too, and some have less shared memory.
    {.name = "sm_80",
     .description = "any chip from Ampere on",
     .ptxVersion = "+ptx81",
     .processors = 108,
     .sharedBytesPerProcessor = 164 << 10,
     .threadsPerProcessor = 2048,
     .bytesPerCycle = 11,
     .productsPerCycle = 1024},
    // An RTX 3090.
    {.name = "sm_86",
     .description = "GeForce 30",
     .ptxVersion = "+ptx81",
     .processors = 82,
     .bytesPerCycle = 6,
     .productsPerCycle = 256},
    // An RTX 4090.
    {.name = "sm_89",
     .description = "GeForce 40",
     .ptxVersion = "+ptx81",
     .processors = 128,
     .bytesPerCycle = 3,
     .productsPerCycle = 256},
    // An H100, whose groups vary from one to the next. The blocks of a split
    // form a cluster, which has at most 8.
    {.name = "sm_90a",
     .description = "Hopper",
     .ptxVersion = "+ptx81",
     .sharedBytes = 227 << 10,
     .processors = 132,
     .sharedBytesPerProcessor = 228 << 10,
     .threadsPerProcessor = 2048,
     .bytesPerCycle = 12.5,
     .productsPerCycle = 1280,
     .maxSplits = 8,
     .clusterGroups = {16, 16, 16, 16, 16, 16, 16, 8},
     .hasBulkCopies = true,
     .hasWarpGroups = true},
    // An RTX 5090. Given its own instructions, ptxas 13.0 fuses `mul.rn.f32x2`
    // with `add.rn.f32x2`, and so rounds once where the program rounds twice.
    {.name = "sm_120",
     .description = "GeForce 50",
     .ptxVersion = "+ptx81",
     .instructionSet = "sm_90",
     .processors = 170,
     .bytesPerCycle = 4,
     .productsPerCycle = 256,
     .extraRegisters = 16},
};

static_assert(std::ranges::equal(chips, qpf::format::gpuNames, {},
                                 [](const CudaChipRow &row) {
                                   return std::string_view(row.name);
                                 }),
              "the runtime recommends these");

static const CudaChipRow *findChip(StringRef name) {
  const CudaChipRow *row = std::ranges::find(chips, name, &CudaChipRow::name);
  return row == std::end(chips) ? nullptr : row;
}

static std::string
listChips(function_ref<std::string(const CudaChipRow &)> spell) {
  SmallVector<std::string> names = llvm::map_to_vector(chips, spell);
  return listAlternatives(llvm::to_vector_of<StringRef>(names));
}

bool CudaChip::overlapsLaunches() const {
  return qpf::format::GpuArchitecture(name).overlapsLaunches();
}

int64_t CudaChip::countRegisters(int64_t threads, int64_t blocks) {
  // With all 255, ptxas schedules so eagerly that it then has to spill.
  constexpr int64_t most = 248;
  // Each quarter of a processor has its own, and hands them out in eights.
  constexpr int64_t perLane = 512, lanes = 32, quarters = 4;
  int64_t warps = llvm::divideCeilSigned(threads, lanes) * blocks;
  return std::min(most,
                  perLane / llvm::divideCeilSigned(warps, quarters) / 8 * 8);
}

int64_t CudaChip::countSharedBytes(int64_t blocks) const {
  constexpr int64_t reserved = 1 << 10, unit = 128;
  return std::min(sharedBytes,
                  sharedBytesPerProcessor / blocks / unit * unit - reserved);
}

int64_t CudaChip::countResident(int64_t perProcessor,
                                int64_t clusterSize) const {
  // Processors come in pairs, some of which belong to no larger group.
  if (clusterSize <= 2)
    return processors * perProcessor;
  int64_t blocks = 0;
  for (int64_t group : clusterGroups)
    blocks += group * perProcessor / clusterSize * clusterSize;
  return blocks;
}

/// What is wrong with a tile, or null.
static const char *findProblem(const MatmulTile &tile,
                               const CudaChipRow &chip) {
  if (tile.buffers < MatmulTile::minBuffers || tile.buffers > 16)
    return "a tile needs 2 to 16 buffers";
  if (tile.engine == MatmulTile::Direct)
    return tile.rows > 8 || tile.warps > 16 || tile.panels > 32
               ? "a direct tile has at most 8 rows, 16 warps and 32 panels"
               : nullptr;
  if (!llvm::is_contained({8, 16, 32, 64, 128}, tile.rows))
    return "a tile needs 8, 16, 32, 64 or 128 rows";
  if (!llvm::is_contained({1, 2, 4, 8}, tile.warps) || tile.panels > 2)
    return "a tile needs 1, 2, 4 or 8 warps, of 1 or 2 panels";
  if (tile.usesWarpGroups() && (!chip.hasWarpGroups || tile.warps < 4))
    return "wgmma needs a chip that has it, and 4 or 8 warps";
  return nullptr;
}

LogicalResult CudaChip::readTiles(StringRef text, StringAttr file) {
  unsigned lineNumber = 0;
  for (StringRef line : qpf::splitLines(text)) {
    Location place = FileLineColLoc::get(file, ++lineNumber, 1);
    SmallVector<StringRef> fields;
    llvm::SplitString(line.split('#').first, fields);
    bool saysExact = fields.size() == 1 && fields[0] == "exact";
    isExact |= saysExact;
    if (fields.empty() || saysExact)
      continue;

    Entry entry = {};
    MatmulTile &tile = entry.tile;
    std::array numbers = {&entry.rows,   &entry.depth, &entry.columns,
                          &tile.rows,    &tile.warps,  &tile.panels,
                          &tile.buffers, &tile.blocks};
    const CudaChipRow *chip = findChip(fields[0]);
    if (fields.size() != 2 + numbers.size() || !chip ||
        !llvm::is_contained(MatmulTile::engineNames, fields[1]))
      return emitError(place)
             << "expected "
             << listChips([](const CudaChipRow &row) { return row.name.str(); })
             << ", then direct, mma or wgmma, and 8 numbers";
    for (auto [number, field] : llvm::zip(numbers, llvm::drop_begin(fields, 2)))
      if (field.getAsInteger(10, *number) || *number < 1 || *number > INT32_MAX)
        return emitError(place)
               << "'" << field << "' is no positive 32-bit number";
    tile.engine = static_cast<MatmulTile::Engine>(
        llvm::find(MatmulTile::engineNames, fields[1]) -
        MatmulTile::engineNames);
    if (const char *problem = findProblem(tile, *chip))
      return emitError(place, problem);
    if (chip->name == name)
      entries.push_back(entry);
  }
  if (entries.empty() && !isExact)
    return emitError(UnknownLoc::get(file.getContext()))
           << "'" << file.getValue() << "' has no tile for " << name;
  return success();
}

FailureOr<CudaChip> CudaChip::get(StringRef name, StringRef tilesPath,
                                  Location location) {
  const CudaChipRow *row = findChip(name);
  if (!row)
    return emitError(location)
           << "unknown GPU '" << name << "'; use "
           << listChips([](const CudaChipRow &row) {
                return (row.name + " for " + row.description).str();
              });
  CudaChip chip(*row);
  if (tilesPath.empty())
    return chip;
  qpf::Result<std::string> text = qpf::readText(tilesPath.str());
  if (!text)
    return emitError(location, text.getMessage());
  if (failed(chip.readTiles(*text,
                            StringAttr::get(location.getContext(), tilesPath))))
    return failure();
  return chip;
}

std::optional<MatmulTile> CudaChip::findTile(int64_t rows, int64_t depth,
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
  auto best = std::ranges::min_element(entries, {}, rank);
  if (best == entries.end() ||
      (isExact && rank(*best) != std::tuple(false, 0, 0)))
    return std::nullopt;
  return best->tile;
}
