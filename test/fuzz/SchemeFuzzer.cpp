//===- SchemeFuzzer.cpp - Fuzzes the parser of schemes --------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Fuzzer.h"
#include "QuietContext.h"

#include "quant-peft/Dialect/QuantPeft/QuantPeft.h"

using namespace mlir;
using quant_peft::SchemeAttr;

/// A scheme is refused with an error, or reads back as it is printed.
void fuzz(std::string_view input) {
  static QuietContext context;
  context.loadDialect<quant_peft::QuantPeftDialect>();
  auto parse = [](StringRef text) {
    return SchemeAttr::fromString(
        [] { return emitError(UnknownLoc::get(&context)); }, &context, text);
  };
  context.numErrors = 0;
  SchemeAttr scheme = parse(input);
  expect(scheme ? parse(scheme.str()) == scheme : context.numErrors > 0);
}
