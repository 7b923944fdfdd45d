//===- Options.h - The options of a compilation -----------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// forEachOption() declares each option once. The command line, the pipelines
// and the C API all read them through it, and so share their defaults.
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_PIPELINES_OPTIONS_H
#define QUANT_PEFT_PIPELINES_OPTIONS_H

#include "quant-peft/Target/Backend.h"

#include "llvm/Support/CommandLine.h"

namespace mlir::quant_peft {

/// The choices that shape a compilation. Each stage reads those that it needs.
struct CompileOptions : TargetOptions {
  std::vector<std::string> weights, inputs;
  std::string scheme = "none";
  std::vector<std::string> rules;
  bool simulate = false, int8Activations = false;
  std::string target = defaultTargetName.str();
  bool externalWeights = false;
  /// Each of these passes runs if it has options, even empty ones.
  std::optional<std::string> lora, grad, train;
  /// Patterns for the weights that become inputs.
  std::vector<std::string> trainable;
  bool forTraining = false;
  std::optional<bool> preferControlFlow;

  /// Whether a gradient is, or may later be, taken.
  bool needsGradients() const { return forTraining || grad || train; }
  /// `preferControlFlow`, or else whether nothing stands against it.
  bool keepsControlFlow() const;
};

struct OptionInfo {
  /// In a pipeline's options.
  StringLiteral name;
  StringLiteral valueName, help;
  /// On the command line, if that differs. "-" is for an option that the
  /// command line sets in another way.
  StringLiteral flag = "";
};

/// Calls `visit(field, info)` for each option.
template <typename Visitor>
void forEachOption(CompileOptions &o, Visitor visit) {
  using Info = OptionInfo;
  visit(o.weights,
        Info{"weights", "file", "Safetensors files with the weights"});
  visit(o.inputs,
        Info{"inputs", "pattern",
             "Keep the matching arguments as run-time inputs", "input"});
  visit(o.scheme, Info{"scheme", "scheme",
                       "The scheme of layers that no rule selects", "-"});
  visit(o.rules,
        Info{"rules", "pattern=scheme",
             "A scheme, or none, for some layers; the first match decides",
             "rule"});
  visit(o.simulate, Info{"simulate", "",
                         "Fake quantization in place of integer layers", "-"});
  visit(o.int8Activations,
        Info{"int8-activations", "", "Quantize activations too", "-"});

  visit(o.lora,
        Info{"lora", "options", "Add adapters, as in 'rank=8 alpha=16'"});
  visit(o.grad,
        Info{"grad", "options", "Add functions for gradients, as in 'wrt=x'"});
  visit(o.train, Info{"train", "options",
                      "Compile a training step, as in 'learning-rate=1e-4'"});
  visit(o.trainable, Info{"trainable", "pattern",
                          "Take the matching weights as inputs, in float "
                          "unless they are simulated"});
  visit(o.forTraining,
        Info{"for-training", "",
             "Leave IR that can be trained or calibrated later"});
  visit(o.preferControlFlow,
        Info{"prefer-control-flow", "",
             "Keep long loops, and branch on weights that data picks (default: "
             "for inference without adapters, where the target can)"});

  visit(o.target, Info{"target", "name",
                       "Where the model runs: cpu (default), cuda or tiled"});
  visit(o.plain, Info{"plain", "",
                      "Use the plain lowering in place of the tuned kernels"});
  visit(o.externalWeights,
        Info{"external-weights", "",
             "Leave the weights out, and add a function that packs them"});
  visit(o.cpu,
        Info{"cpu", "name", "host (default), or a name such as x86-64-v3"});
  visit(o.gpu, Info{"gpu", "chip",
                    "For cuda: a chip, such as sm_80 (default) or sm_90a"});
  visit(o.tiles,
        Info{"tiles", "file", "For cuda: a table of matmul tiles to use"});
  visit(o.roundActivations,
        Info{"round-activations", "type",
             "For cuda: round f32 activations to f16 or bf16", "-"});

  TilingOptions &tiling = o.tiling;
  visit(tiling.tile, Info{"tile", "extents",
                          "For tiled: the shape of a tile (default 8,128)"});
  visit(tiling.block, Info{"block", "extents",
                           "For tiled: the shape of a block (default: the one "
                           "that moves least)"});
  visit(tiling.gridOrder,
        Info{"grid-order", "axes",
             "For tiled: from the slowest axis to the fastest, such as 1,0"});
  visit(tiling.localMemory, Info{"local-memory", "bytes",
                                 "For tiled: of one core (default 4194304)"});
  visit(tiling.alignment, Info{"alignment", "bytes",
                               "For tiled: of each local buffer (default 32)"});
  visit(tiling.scratch,
        Info{"scratch", "bytes",
             "For tiled: for intermediate values (default: what is left)"});
}

/// The parsers of all options, which live as long as this does.
class OptionParsers {
public:
  /// Adds the options to those of a pipeline.
  explicit OptionParsers(mlir::detail::PassOptions &pipeline);
  /// Adds the options that `isWanted` by name to the command line.
  OptionParsers(llvm::cl::OptionCategory &category,
                function_ref<bool(StringRef)> isWanted);
  OptionParsers(const OptionParsers &) = delete;
  OptionParsers &operator=(const OptionParsers &) = delete;

  /// The defaults, and over them what was parsed.
  CompileOptions get();
  /// The names of the options that were given.
  SmallVector<StringRef> listGiven() const;

private:
  struct Entry {
    StringRef name;
    std::unique_ptr<llvm::cl::Option> parser;
    std::function<void()> assign;
  };

  template <typename Parser, typename Field>
  void add(std::unique_ptr<Parser> parser, Field &field, StringRef name);

  CompileOptions values;
  std::vector<Entry> entries;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_PIPELINES_OPTIONS_H
