//===- Tuning.cpp - Methods, budgets and rules files ----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Tuning.h"

#include "quant-peft/Formats/Rules.h"

#include "llvm/Support/JSON.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Path.h"

using namespace mlir;
using namespace mlir::quant_peft;

qpf::Status TuningFlags::readRules(std::vector<std::string> &rules) const {
  for (const std::string &path : rulesFiles) {
    qpf::Result<std::vector<std::string>> found = qpf::readRules(path);
    if (!found)
      return found.getFailure();
    llvm::append_range(rules, *found);
  }
  return qpf::ok();
}

static qpf::Status writeProgressTo(const std::string &path,
                                   CalibrationOptions &options) {
  std::error_code error;
  auto file = std::make_shared<llvm::raw_fd_ostream>(path, error);
  if (error)
    return qpf::fail("cannot write '", path, "': ", error.message());
  options.progress = [file](int64_t done, int64_t total, StringRef what) {
    using namespace llvm::json;
    *file << llvm::json::Value(
                 Object{{"done", done},
                        {"total", total},
                        {"what", isUTF8(what) ? what.str() : fixUTF8(what)}})
          << "\n";
    file->flush();
    // The work is worth more than its progress.
    file->clear_error();
  };
  return qpf::ok();
}

static void printProgressLine(int64_t done, int64_t total, StringRef what) {
  llvm::errs() << "progress: " << done << "/" << total << " " << what << "\n";
}

/// On a terminal, each step replaces the one before, and the last leaves none.
static void redrawProgress(int64_t done, int64_t total, StringRef what) {
  llvm::errs() << "\x1b[K";
  if (done < total)
    llvm::errs() << done << "/" << total << " " << what << "\r";
}

/// Rules that were written beside an earlier output may have been edited since.
static qpf::Status keepOlderRules(const std::string &path, StringRef newText) {
  auto older = llvm::MemoryBuffer::getFile(path);
  if (!older || (*older)->getBuffer() == newText)
    return qpf::ok();
  std::string backup;
  for (int number = 1; backup.empty() || llvm::sys::fs::exists(backup);
       ++number)
    backup = path + "." + std::to_string(number);
  qpf::OutputFile file(backup);
  file.append((*older)->getBuffer());
  llvm::WithColor::note() << "the older '" << path << "' is kept as '" << backup
                          << "'\n";
  return file.commit();
}

qpf::Result<Tuning> TuningFlags::get(const std::string &output,
                                     std::vector<std::string> sideFiles,
                                     std::vector<std::string> inputs) const {
  bool hasBudget = budget.getNumOccurrences(), measures = hasBudget || damage;
  if ((method >= Method::Gptq || measures) && samples.empty())
    return qpf::fail(
        "--method gptq or best, --budget and --damage need --calibration");
  if (method == Method::Rtn && !measures && !samples.empty())
    return qpf::fail("only --method, --budget and --damage read --calibration");
  if (!hasBudget && (!candidates.empty() || !saveRules.empty() || wholeBlocks))
    return qpf::fail(
        "--candidate, --whole-blocks and --save-rules need --budget");
  if (logits && !measures && method != Method::Best)
    return qpf::fail("--logits needs --method best, --budget or --damage");

  if (method != Method::Best &&
      (timeLimit.getNumOccurrences() || !resumeFolder.empty()))
    return qpf::fail("--time-limit and --resume-folder need --method best");
  if (!(timeLimit > 0))
    return qpf::fail("--time-limit must be a positive number of seconds");
  Tuning tuning{method,
                {{samples.begin(), samples.end()},
                 logits,
                 stageMemory,
                 timeLimit,
                 resumeFolder},
                std::nullopt,
                saveCodes,
                saveRules,
                damage};
  if (const std::string &result =
          saveCodes.empty() ? output : saveCodes.getValue();
      resumeFolder.empty() && !result.empty() && result != "-" &&
      (!llvm::sys::fs::exists(result) ||
       llvm::sys::fs::is_regular_file(result)))
    tuning.calibration.resumeFolder = result + ".resume";
  if (progress || llvm::errs().is_displayed())
    tuning.calibration.progress = progress ? printProgressLine : redrawProgress;
  if (hasBudget) {
    tuning.budget = Budget::parse(budget);
    if (!tuning.budget)
      return qpf::fail(
          "--budget must be a positive number of bits, or a size such as 90MB");
    tuning.budget->candidates.assign(candidates.begin(), candidates.end());
    tuning.budget->needsWholeBlocks = wholeBlocks;
    SmallString<128> beside(output.empty() ? saveCodes.getValue() : output);
    if (saveRules.empty() && (beside.empty() || beside == "-"))
      return qpf::fail("--budget needs -o or --save-rules, to know where to "
                       "write its rules");
    llvm::sys::path::replace_extension(beside, "rules");
    tuning.keepsOlderRules = saveRules.empty();
    tuning.rulesPath =
        saveRules.empty() ? std::string(beside) : saveRules.getValue();
  }
  llvm::append_range(inputs, samples);
  llvm::append_range(inputs, rulesFiles);
  // Better now than after minutes of work.
  llvm::append_values(sideFiles, tuning.codesPath, tuning.rulesPath);
  std::vector<std::string> outputs = {output, progressFile};
  llvm::append_range(outputs, sideFiles);
  QPF_TRY(qpf::checkOutputs(outputs, inputs));
  if (!progressFile.empty())
    QPF_TRY(writeProgressTo(progressFile, tuning.calibration));
  for (const std::string &path : sideFiles)
    // The reader of a pipe would take this trial for the whole file.
    if (!path.empty() && llvm::sys::fs::get_file_type(path) !=
                             llvm::sys::fs::file_type::fifo_file)
      QPF_TRY(qpf::OutputFile(path).getStatus());
  return tuning;
}

FailureOr<LayerDamages> Tuning::run(ModuleOp model, CompileOptions &options,
                                    ScratchFile &scratch) const {
  Location nowhere = UnknownLoc::get(model.getContext());
  if (budget) {
    FailureOr<std::string> text =
        chooseRules(model, options, *budget, calibration);

    if (failed(text) ||
        (keepsOlderRules && !check(keepOlderRules(rulesPath, *text))) ||
        !writeText(rulesPath, *text))
      return failure();
    qpf::Result<std::vector<std::string>> rules =
        qpf::parseRules(*text, rulesPath);
    if (!check(rules))
      return failure();
    options.rules = *rules;
  }
  if (method != Method::Rtn || !codesPath.empty()) {
    if (codesPath.empty() && failed(scratch.create("safetensors", nowhere)))
      return failure();
    std::string path = codesPath.empty() ? scratch.getPath() : codesPath;
    if (failed(writeCodes(model, options, method, calibration, path)))
      return failure();
    options.weights.push_back(path);
  }
  return measuresDamage ? measureDamage(model, options, calibration)
                        : LayerDamages();
}
