//===- NamePattern.h - Selects paths by regular expression ------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_ANALYSIS_NAMEPATTERN_H
#define QUANT_PEFT_ANALYSIS_NAMEPATTERN_H

#include "mlir/IR/Diagnostics.h"
#include "llvm/Support/Regex.h"

namespace mlir::quant_peft {

/// A regular expression that must match one or more whole components of a
/// path: `Dense_1` matches `MLP/Dense_1` but not `MLP/Dense_10`.
class NamePattern {
public:
  static FailureOr<NamePattern> parse(StringRef text, Location location);

  /// Components end at any of `separators`.
  bool matches(StringRef path, StringRef separators = "/") const;

private:
  NamePattern(StringRef expression, std::string literal)
      : regex(expression), literal(std::move(literal)) {}

  llvm::Regex regex;
  /// Text that every match holds, which is much quicker to look for.
  std::string literal;
};

/// Patterns for the names of arguments or weights, each of which must be of
/// use.
class NameSelection {
public:
  static FailureOr<NameSelection> parse(ArrayRef<std::string> texts,
                                        Location location);

  bool matches(StringRef name);
  /// Reports a pattern that has matched no `candidate` so far.
  LogicalResult checkAllMatched(StringRef candidate, Location location) const;

private:
  struct Entry {
    std::string text;
    NamePattern pattern;
    bool hasMatched = false;
  };
  std::vector<Entry> entries;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_ANALYSIS_NAMEPATTERN_H
