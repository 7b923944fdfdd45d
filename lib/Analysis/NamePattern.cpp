//===- NamePattern.cpp - Selects paths by regular expression --------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Analysis/NamePattern.h"

#include "llvm/ADT/Sequence.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;
using namespace mlir::quant_peft;

/// The only text that `expression` matches, or the empty string.
static std::string findLiteral(StringRef expression) {
  std::string text = expression.str();
  llvm::erase(text, '\\');
  return llvm::Regex::escape(text) == expression ? text : "";
}

FailureOr<NamePattern> NamePattern::parse(StringRef text, Location location) {
  auto reject = [&](const Twine &why) -> LogicalResult {
    return emitError(location) << "invalid pattern '" << text << "': " << why;
  };
  // POSIX reads `\d` as `d`, which nobody means.
  std::string expression;
  for (StringRef rest = text; !rest.empty();) {
    if (rest.consume_front("\\d")) {
      expression += "[0-9]";
    } else if (rest.consume_front("\\w")) {
      expression += "[0-9A-Za-z_]";
    } else {
      StringRef token = rest.take_front(rest.front() == '\\' ? 2 : 1);
      if (token.size() == 2 && llvm::isAlnum(token.back()))
        return reject("unknown escape " + token);
      expression += token;
      rest = rest.drop_front(token.size());
    }
  }
  std::string why;
  if (!llvm::Regex(expression).isValid(why))
    return reject(why);
  return NamePattern("^(" + expression + ")$", findLiteral(expression));
}

bool NamePattern::matches(StringRef path, StringRef separators) const {
  if (path.empty() || !path.contains(literal))
    return false;
  SmallVector<size_t> starts = {0};
  for (size_t end : llvm::seq_inclusive<size_t>(1, path.size())) {
    if (end < path.size() && !separators.contains(path[end]))
      continue;
    if (llvm::any_of(starts, [&](size_t start) {
          return regex.match(path.slice(start, end));
        }))
      return true;
    starts.push_back(end + 1);
  }
  return false;
}

FailureOr<NameSelection> NameSelection::parse(ArrayRef<std::string> texts,
                                              Location location) {
  NameSelection selection;
  for (const std::string &text : texts) {
    FailureOr<NamePattern> pattern = NamePattern::parse(text, location);
    if (failed(pattern))
      return failure();
    selection.entries.push_back({text, std::move(*pattern)});
  }
  return selection;
}

bool NameSelection::matches(StringRef name) {
  bool isSelected = false;
  for (Entry &entry : entries)
    if (entry.pattern.matches(name, "/."))
      isSelected = entry.hasMatched = true;
  return isSelected;
}

LogicalResult NameSelection::checkAllMatched(StringRef candidate,
                                             Location location) const {
  for (const Entry &entry : entries)
    if (!entry.hasMatched)
      return emitError(location)
             << "'" << entry.text << "' matches no " << candidate;
  return success();
}
