//===- QuantPeftDialect.cpp - The quant_peft dialect ----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Dialect/QuantPeft/QuantPeft.h"

#include "mlir/IR/Builders.h"
#include "mlir/IR/DialectImplementation.h"
#include "mlir/Transforms/InliningUtils.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::quant_peft;

#include "quant-peft/Dialect/QuantPeft/QuantPeftDialect.cpp.inc"
#include "quant-peft/Dialect/QuantPeft/QuantPeftEnums.cpp.inc"
#include "quant-peft/Dialect/QuantPeft/QuantPeftInterfaces.cpp.inc"

#define GET_ATTRDEF_CLASSES
#include "quant-peft/Dialect/QuantPeft/QuantPeftAttrs.cpp.inc"

#define GET_OP_CLASSES
#include "quant-peft/Dialect/QuantPeft/QuantPeftOps.cpp.inc"

namespace {
struct AlwaysInlinable : DialectInlinerInterface {
  using DialectInlinerInterface::DialectInlinerInterface;
  bool isLegalToInline(Operation *, Region *, bool, IRMapping &) const final {
    return true;
  }
};
} // namespace

void QuantPeftDialect::initialize() {
  addAttributes<
#define GET_ATTRDEF_LIST
#include "quant-peft/Dialect/QuantPeft/QuantPeftAttrs.cpp.inc"
      >();
  addOperations<
#define GET_OP_LIST
#include "quant-peft/Dialect/QuantPeft/QuantPeftOps.cpp.inc"
      >();
  addInterfaces<AlwaysInlinable>();
}
