//===- TiledBackend.cpp - The back end for a TPU-like accelerator ---------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "BuiltInTargets.h"
#include "quant-peft/Conversion/TiledToLLVM/TiledGenerator.h"
#include "quant-peft/Dialect/Tiled/Tiled.h"
#include "quant-peft/Target/Cpu/CpuSerializer.h"
#include "quant-peft/Transforms/Passes.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Transforms/Passes.h"

using namespace mlir;
using namespace mlir::quant_peft;

namespace {
/// A CPU runs the grids, with a local memory for each thread.
struct TiledSerializer : CpuSerializer {
  using CpuSerializer::CpuSerializer;

  void describe(ModuleOp planned, qpf::Manifest &manifest) const override {
    CpuSerializer::describe(planned, manifest);
    planned.walk([&](tiled::GridOp grid) {
      manifest.target = "tiled";
      manifest.localMemorySize =
          std::max<uint64_t>(manifest.localMemorySize, grid.getUsedBytes());
    });
  }
};

struct TiledBackend : Backend {
  const TargetInfo &getInfo() const override { return getTiledInfo(); }
  SmallVector<StringRef> getOptionNames() const override {
    return {"cpu",          "tile",      "block",  "grid-order",
            "local-memory", "alignment", "scratch"};
  }

  void registerDialects(DialectRegistry &registry) const override {
    registry.insert<tiled::TiledDialect>();
    registerTiledGenerator(registry);
  }

  bool recognizesPlan(ModuleOp planned) const override {
    return planned.walk([](tiled::GridOp) { return WalkResult::interrupt(); })
        .wasInterrupted();
  }

  void addPackingPasses(OpPassManager &passes,
                        const TargetOptions &) const override {
    passes.addPass(createLowerLayersForTilesPass());
  }

  void addLoweringPasses(OpPassManager &passes,
                         const TargetOptions &) const override {
    passes.addPass(createLowerForTilesPass());
    passes.addPass(createConvertQuantPeftToLinalgPass({.keepWeights = true}));
    passes.addPass(createNormalizePass());
    passes.addPass(createDecomposeForTilesPass());
  }

  void addKernelPasses(OpPassManager &passes,
                       const TargetOptions &options) const override {
    const TilingOptions &tiling = options.tiling;
    passes.addPass(
        createConvertKernelsToTiledPass({.tile = tiling.tile,
                                         .block = tiling.block,
                                         .gridOrder = tiling.gridOrder,
                                         .localMemory = tiling.localMemory,
                                         .alignment = tiling.alignment,
                                         .scratch = tiling.scratch}));
    passes.addNestedPass<func::FuncOp>(createCSEPass());
  }

  void addGeneratorPasses(OpPassManager &passes,
                          const TargetOptions &options) const override {
    passes.addPass(createGenerateCpuCodePass({options.cpu}));
  }

  std::unique_ptr<Serializer>
  createSerializer(const TargetOptions &options,
                   Location location) const override {
    FailureOr<CpuChip> chip = CpuChip::get(options.cpu, location);
    return failed(chip) ? nullptr : std::make_unique<TiledSerializer>(*chip);
  }
};
} // namespace

const Backend &quant_peft::getTiledBackend() {
  static const TiledBackend backend;
  return backend;
}
