//===- EinsumFuzzer.cpp - Fuzzes the parser of einsum equations -----------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Fuzzer.h"
#include "QuietContext.h"

#include "quant-peft/Dialect/QuantPeft/Contraction.h"

#include "mlir/IR/Location.h"

using namespace mlir;
using quant_peft::Contraction;

/// The first two bytes are the operands' ranks. An equation is refused with an
/// error, or reads back as it is printed.
void fuzz(std::string_view input) {
  static QuietContext context;
  if (input.size() < 2)
    return;
  int64_t inputRank = input[0] & 63, kernelRank = input[1] & 63;
  auto parse = [&](StringRef equation) {
    return Contraction::parse(UnknownLoc::get(&context), equation, inputRank,
                              kernelRank);
  };
  context.numErrors = 0;
  FailureOr<Contraction> parsed = parse(input.substr(2));
  if (failed(parsed))
    return expect(context.numErrors > 0);
  expect(std::ssize(parsed->input) == inputRank &&
         std::ssize(parsed->kernel) == kernelRank);
  FailureOr<Contraction> again = parse(parsed->getEquation());
  expect(succeeded(again) && again->getEquation() == parsed->getEquation());
}
