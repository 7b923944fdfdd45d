//===- Reporting.h - How the tools print errors -----------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_TOOLS_REPORTING_H
#define QUANT_PEFT_TOOLS_REPORTING_H

#include "quant-peft/Support/File.h"

#include "mlir/IR/Diagnostics.h"
#include "llvm/Support/Signals.h"
#include "llvm/Support/WithColor.h"

namespace mlir::quant_peft {

/// Prints the message of a failure, and returns whether there was none.
template <typename T>
bool check(const qpf::Result<T> &result) {
  if (!result)
    llvm::WithColor::error() << result.getMessage() << "\n";
  return bool(result);
}

/// To standard output if `path` is empty or "-".
inline bool writeText(const std::string &path, StringRef text) {
  if (path.empty() || path == "-") {
    (llvm::outs() << text).flush();
    std::error_code error = llvm::outs().error();
    llvm::outs().clear_error();
    return !error ||
           check(qpf::Status(qpf::fail("cannot write to standard output: ",
                                       error.message())));
  }
  qpf::OutputFile file(path);
  llvm::sys::RemoveFileOnSignal(file.getTemporaryPath());
  file.append(text);
  return check(file.commit());
}

/// A diagnostic without a place in a source file needs no "<unknown>:0".
inline LogicalResult printIfPlaceless(Diagnostic &diagnostic) {
  if (diagnostic.getLocation()->findInstanceOf<FileLineColLoc>())
    return failure();
  bool isError = diagnostic.getSeverity() == DiagnosticSeverity::Error;
  (isError ? llvm::WithColor::error() : llvm::WithColor::warning())
      << diagnostic << "\n";
  return success();
}

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_TOOLS_REPORTING_H
