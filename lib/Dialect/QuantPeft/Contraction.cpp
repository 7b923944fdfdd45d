//===- Contraction.cpp - The axes of an einsum ----------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Dialect/QuantPeft/Contraction.h"

#include "llvm/ADT/SmallVectorExtras.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;
using namespace mlir::quant_peft;
using llvm::is_contained;

static constexpr StringLiteral ellipsis = "...";

FailureOr<Contraction> Contraction::parse(std::optional<Location> location,
                                          StringRef equation, int64_t inputRank,
                                          int64_t kernelRank) {
  auto reject = [&](const Twine &why) -> LogicalResult {
    return emitOptionalError(location, "equation '", equation, "' ", why);
  };
  std::string compact = equation.str();
  llvm::erase(compact, ' ');
  auto [operands, outputTerm] = StringRef(compact).split("->");
  auto [inputTerm, kernelTerm] = operands.split(',');
  if (operands.size() == compact.size() || operands.count(',') != 1)
    return reject("must have the form input,kernel->output");
  bool hasEllipsis = inputTerm.contains(ellipsis);
  if (kernelTerm.contains(ellipsis) || inputTerm.count(ellipsis) > 1 ||
      outputTerm.count(ellipsis) > 1 ||
      hasEllipsis != outputTerm.contains(ellipsis))
    return reject("may have '...' only in both the input and the output");
  int64_t hiddenAxes = inputRank - std::ssize(inputTerm) + std::ssize(ellipsis);

  // A symbol is a letter, or the negative number of an axis in the ellipsis.
  SmallVector<int64_t> symbols;
  Contraction result;
  for (auto [term, labels] : {std::pair(inputTerm, &result.input),
                              std::pair(kernelTerm, &result.kernel),
                              std::pair(outputTerm, &result.output)}) {
    SmallVector<int64_t> termSymbols;
    while (!term.empty()) {
      if (term.consume_front(ellipsis)) {
        for (int64_t axis = 0; axis < hiddenAxes; ++axis)
          termSymbols.push_back(-1 - axis);
      } else if (llvm::isAlpha(term.front())) {
        termSymbols.push_back(term.front());
        term = term.drop_front();
      } else {
        return reject("has a label that is no letter");
      }
    }
    for (int64_t symbol : termSymbols) {
      if (llvm::count(termSymbols, symbol) > 1)
        return reject("repeats a label within a term");
      if (!is_contained(symbols, symbol))
        symbols.push_back(symbol);
      labels->push_back(llvm::find(symbols, symbol) - symbols.begin());
    }
  }
  if (std::ssize(result.input) != inputRank ||
      std::ssize(result.kernel) != kernelRank)
    return reject("does not fit an input of rank " + Twine(inputRank) +
                  " and a kernel of rank " + Twine(kernelRank));
  if (symbols.size() > maxLabels)
    return reject("has more than " + Twine(maxLabels) + " axes");
  for (auto [label, symbol] : llvm::enumerate(symbols))
    if (!is_contained(result.kernel, label) &&
        is_contained(result.input, label) != is_contained(result.output, label))
      return reject("has the label '" + Twine(static_cast<char>(symbol)) +
                    "' in only one term");
  return result;
}

std::string Contraction::getEquation() const {
  // Letter the labels in order of appearance, so equal einsums read alike.
  Labels seen;
  auto spell = [&](ArrayRef<unsigned> term) {
    std::string text;
    for (unsigned label : term) {
      if (!is_contained(seen, label))
        seen.push_back(label);
      int64_t rank = llvm::find(seen, label) - seen.begin();
      text += static_cast<char>(rank < 26 ? 'a' + rank : 'A' + rank - 26);
    }
    return text;
  };
  std::string equation = spell(input) + ",";
  equation += spell(kernel) + "->";
  return equation + spell(output);
}

unsigned Contraction::getNumLabels() const {
  return input.size() + getFeatureAxes().size() + getUnpairedAxes().size();
}

bool Contraction::isDense() const {
  return kernel.size() == 2 && !input.empty() && !output.empty() &&
         input.back() == kernel[0] && output.back() == kernel[1] &&
         ArrayRef(input).drop_back() == ArrayRef(output).drop_back();
}

static SmallVector<int64_t> selectKernelAxes(const Contraction &contraction,
                                             bool inInput, bool inOutput) {
  SmallVector<int64_t> axes;
  for (auto [axis, label] : llvm::enumerate(contraction.kernel))
    if (is_contained(contraction.input, label) == inInput &&
        is_contained(contraction.output, label) == inOutput)
      axes.push_back(static_cast<int64_t>(axis));
  return axes;
}

SmallVector<int64_t> Contraction::getBatchAxes() const {
  return selectKernelAxes(*this, /*inInput=*/true, /*inOutput=*/true);
}

SmallVector<int64_t> Contraction::getFeatureAxes() const {
  return selectKernelAxes(*this, /*inInput=*/false, /*inOutput=*/true);
}

SmallVector<int64_t> Contraction::getContractedAxes() const {
  return llvm::filter_to_vector(
      llvm::seq<int64_t>(std::ssize(kernel)),
      [&](int64_t axis) { return !is_contained(output, kernel[axis]); });
}

SmallVector<int64_t> Contraction::getUnpairedAxes() const {
  return selectKernelAxes(*this, /*inInput=*/false, /*inOutput=*/false);
}

Contraction::Labels Contraction::getKernelLabels(ArrayRef<int64_t> axes) const {
  return llvm::map_to_vector(axes, [&](int64_t axis) { return kernel[axis]; });
}

Contraction::Labels Contraction::getRowLabels() const {
  return llvm::filter_to_vector(
      output, [&](unsigned label) { return !is_contained(kernel, label); });
}

Contraction::Labels Contraction::getBiasLabels() const {
  return llvm::filter_to_vector(
      output, [&](unsigned label) { return is_contained(kernel, label); });
}

SmallVector<int64_t> Contraction::findAxes(ArrayRef<unsigned> labels,
                                           ArrayRef<unsigned> term) {
  return llvm::map_to_vector(labels, [&](unsigned label) -> int64_t {
    return llvm::find(term, label) - term.begin();
  });
}
