//===- ScratchFile.h - A temporary file -------------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_PIPELINES_SCRATCHFILE_H
#define QUANT_PEFT_PIPELINES_SCRATCHFILE_H

#include "mlir/IR/Diagnostics.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/Signals.h"

namespace mlir::quant_peft {

/// A temporary file, which goes with this object, or when a signal ends the
/// process.
class ScratchFile {
public:
  ScratchFile() = default;
  ScratchFile(const ScratchFile &) = delete;
  ScratchFile &operator=(const ScratchFile &) = delete;
  ~ScratchFile() {
    if (!path.empty())
      std::ignore = llvm::sys::fs::remove(path);
    llvm::sys::DontRemoveFileOnSignal(path);
  }

  LogicalResult create(StringRef extension, Location location) {
    SmallString<128> created;
    if (std::error_code error = llvm::sys::fs::createTemporaryFile(
            "quant-peft", extension, created))
      return emitError(location, "cannot create a temporary file: ")
             << error.message();
    path = created.str();
    llvm::sys::RemoveFileOnSignal(path);
    return success();
  }

  const std::string &getPath() const { return path; }

private:
  std::string path;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_PIPELINES_SCRATCHFILE_H
