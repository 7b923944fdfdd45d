//===- QuantPeftDialect.cpp - The quant_peft dialect ----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "OpSyntax.h"
#include "quant-peft/Dialect/QuantPeft/QuantPeft.h"

#include "mlir/Bytecode/BytecodeImplementation.h"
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

#define GET_TYPEDEF_CLASSES
#include "quant-peft/Dialect/QuantPeft/QuantPeftTypes.cpp.inc"

#define GET_OP_CLASSES
#include "quant-peft/Dialect/QuantPeft/QuantPeftOps.cpp.inc"

namespace {
struct AlwaysInlinable : DialectInlinerInterface {
  using DialectInlinerInterface::DialectInlinerInterface;
  bool isLegalToInline(Operation *, Region *, bool, IRMapping &) const final {
    return true;
  }
};

/// Stamps bytecode, so that a later release can upgrade what this one wrote,
/// and this one refuses what it might misread.
struct VersionedBytecode : BytecodeDialectInterface {
  explicit VersionedBytecode(Dialect *dialect)
      : BytecodeDialectInterface(dialect) {}
  static constexpr uint64_t currentVersion = 1;

  void writeVersion(DialectBytecodeWriter &writer) const final {
    writer.writeVarInt(currentVersion);
  }

  std::unique_ptr<DialectVersion>
  readVersion(DialectBytecodeReader &reader) const final {
    uint64_t version = 0;
    if (failed(reader.readVarInt(version)))
      return nullptr;
    if (version <= currentVersion)
      return std::make_unique<DialectVersion>();
    reader.emitError()
        << "the bytecode has version " << version
        << " of the quant_peft dialect, but this build reads up to "
        << currentVersion << "; update quant-peft";
    return nullptr;
  }
};
} // namespace

void QuantPeftDialect::initialize() {
  addAttributes<
#define GET_ATTRDEF_LIST
#include "quant-peft/Dialect/QuantPeft/QuantPeftAttrs.cpp.inc"
      >();
  addTypes<KeyType>();
  addOperations<
#define GET_OP_LIST
#include "quant-peft/Dialect/QuantPeft/QuantPeftOps.cpp.inc"
      >();
  addInterfaces<AlwaysInlinable, VersionedBytecode>();
}

LogicalResult quant_peft::verifyAxis(Operation *op, int64_t axis,
                                     int64_t rank) {
  if (axis < -rank || axis >= rank)
    return op->emitOpError("has axis ")
           << axis << ", expected one in [" << -rank << ", " << rank << ")";
  return success();
}

LogicalResult quant_peft::verifySizes(Operation *op, ArrayRef<int64_t> shape,
                                      ValueRange sizes) {
  int64_t expected = llvm::count_if(shape, ShapedType::isDynamic);
  if (std::ssize(sizes) != expected)
    return op->emitOpError("has ")
           << sizes.size() << " sizes, expected " << expected
           << ": one for each dynamic extent that it creates";
  return success();
}
