//===- Tuning.h - Methods, budgets and rules files --------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_TOOLS_QUANT_PEFT_COMPILE_TUNING_H
#define QUANT_PEFT_TOOLS_QUANT_PEFT_COMPILE_TUNING_H

#include "../Reporting.h"

#include "quant-peft/Calibration/Calibration.h"
#include "quant-peft/Pipelines/ScratchFile.h"

#include "llvm/Support/CommandLine.h"

namespace mlir::quant_peft {

/// What happens between reading a model and compiling it.
struct Tuning {
  /// Adds to `options` the rules and the file of codes that it makes, which may
  /// be `scratch`. Gives the damage, if that was asked for.
  FailureOr<LayerDamages> run(ModuleOp model, CompileOptions &options,
                              ScratchFile &scratch) const;

  Method method;
  CalibrationOptions calibration;
  std::optional<Budget> budget;
  std::string codesPath, rulesPath;
  bool measuresDamage;
  /// Whether the user did not choose `rulesPath`.
  bool keepsOlderRules = false;
};

struct TuningFlags {
  /// `output` and the `sideFiles` may be empty. No file that is written may be
  /// another, or one of `inputs`.
  qpf::Result<Tuning> get(const std::string &output,
                          std::vector<std::string> sideFiles,
                          std::vector<std::string> inputs) const;
  /// Whether a file is asked for, so that nothing has to be compiled.
  bool saveSomething() const {
    return !saveCodes.empty() || !saveRules.empty();
  }
  /// Appends the rules of each `--rules` file.
  qpf::Status readRules(std::vector<std::string> &rules) const;

  llvm::cl::OptionCategory category{"Accuracy options"};
  llvm::cl::list<std::string> rulesFiles{
      "rules", llvm::cl::value_desc("file"),
      llvm::cl::desc(
          "A file with a rule on each line, which follow any --rule"),
      llvm::cl::cat(category)};
  llvm::cl::opt<Method> method{
      "method", llvm::cl::desc("How codes are found"),
      llvm::cl::values(
          clEnumValN(Method::Rtn, "rtn", "Round to the nearest (default)"),
          clEnumValN(Method::Mse, "mse",
                     "Search for the scales with the least error"),
          clEnumValN(Method::Gptq, "gptq",
                     "Also make up for errors; needs --calibration"),
          clEnumValN(
              Method::Best, "best",
              "Minimize the loss of the whole model; needs --calibration")),
      llvm::cl::cat(category)};
  llvm::cl::list<std::string> samples{
      "calibration", llvm::cl::value_desc("file"),
      llvm::cl::desc("Safetensors inputs, each with a leading axis of samples"),
      llvm::cl::cat(category)};
  llvm::cl::opt<int64_t> stageMemory{
      "stage-memory", llvm::cl::value_desc("bytes"),
      llvm::cl::init(CalibrationOptions().sectionBytes),
      llvm::cl::desc("For gptq: the weights and moments to hold at once"),
      llvm::cl::cat(category)};
  llvm::cl::opt<double> timeLimit{
      "time-limit", llvm::cl::value_desc("seconds"),
      llvm::cl::init(CalibrationOptions().timeLimit),
      llvm::cl::desc("For best: take only as many samples as fit in this time"),
      llvm::cl::cat(category)};
  llvm::cl::opt<std::string> resumeFolder{
      "resume-folder", llvm::cl::value_desc("folder"),
      llvm::cl::desc(
          "For best: where it saves its work; by default beside the output"),
      llvm::cl::cat(category)};
  llvm::cl::opt<std::string> saveCodes{
      "save-codes", llvm::cl::value_desc("file"),
      llvm::cl::desc("Write the codes, for --weights to read"),
      llvm::cl::cat(category)};
  llvm::cl::opt<std::string> budget{
      "budget", llvm::cl::value_desc("bits or size"),
      llvm::cl::desc(
          "Choose schemes for so many bits a weight, or a size such as 90MB"),
      llvm::cl::cat(category)};
  llvm::cl::opt<bool> wholeBlocks{
      "whole-blocks",
      llvm::cl::desc(
          "For --budget: no block scales in rows that are no whole blocks"),
      llvm::cl::cat(category)};
  llvm::cl::list<std::string> candidates{
      "candidate", llvm::cl::value_desc("scheme"),
      llvm::cl::desc("A scheme for --budget to choose from"),
      llvm::cl::cat(category)};
  llvm::cl::opt<std::string> saveRules{
      "save-rules", llvm::cl::value_desc("file"),
      llvm::cl::desc(
          "Where --budget writes its choice; by default beside the output"),
      llvm::cl::cat(category)};
  llvm::cl::opt<bool> damage{
      "damage",
      llvm::cl::desc("Report what each layer's rounding adds to the loss"),
      llvm::cl::cat(category)};
  llvm::cl::opt<bool> logits{
      "logits",
      llvm::cl::desc("The loss is a KL divergence, not a squared error"),
      llvm::cl::cat(category)};
  llvm::cl::opt<bool> progress{
      "progress", llvm::cl::desc("Print a line for each step, even to a pipe"),
      llvm::cl::cat(category)};
  llvm::cl::opt<std::string> progressFile{
      "progress-file", llvm::cl::value_desc("file"),
      llvm::cl::desc("Write each step there instead, as a line of JSON"),
      llvm::cl::cat(category)};
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_TOOLS_QUANT_PEFT_COMPILE_TUNING_H
